"""Controls without a switch: one wide layer, and its relaxation to a measure."""

from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base.columns import column_names
from reluode._base.errors import ReluodeError
from reluode._base.floats import is_traced
from reluode._base.keys import Key
from reluode._base.scales import Units
from reluode.control import Control
from reluode.flows import Diffrax
from reluode.models.landing import TRAINED_SHARE, Landing, Tolerance
from reluode.models.transport import Approximation, Transport, distinct_pairs
from reluode.training.train import train
from reluode.training.units import conjugate
from reluode.verify.misses import tolerance_of


def steer_autonomous(
    sources: Any,
    targets: Any,
    width: int,
    *,
    key: Key = 0,
    horizon: float = 1.0,
    steps: int = 3000,
    tolerance: Tolerance = None,
) -> Approximation:
    """One wide layer of ReLU neurons, trained so that its flow takes points near to their targets.

    The field does not change with time, which is what "autonomous" means.

    Args:
        sources: The points to move, of shape [N, d], as an array or a data frame.
        targets: Where each of them should go, in the same shape.
        width: The number of neurons in the layer. More of them can come closer to the targets.
        key: A JAX key or an integer, for the neurons from which training starts.
        horizon: The time for which the layer acts.
        steps: The number of steps of training.
        tolerance: The miss at which the result is `ok`, as one number or one for each coordinate.
            A coordinate's default is 1% of its targets' half range, or else of its move.

    Returns:
        A map whose `error` is the largest distance from a target, by an adaptive solve of the ODE.
        It is `ok` if every coordinate is within its tolerance.
    """
    x, y, _ = distinct_pairs(sources, targets)
    solver = Diffrax(diffrax.Bosh3(), diffrax.RecursiveCheckpointAdjoint(16), steps=16)
    # Sources and targets get the same units, so that no other layer has to change them.
    units = Units.of(np.vstack([x, y]))
    trained = train(
        units.standard(x),
        units.standard(y),
        key=key,
        loss="squared",
        layers=1,
        width=width,
        horizon=horizon,
        integrator=solver,
        steps=steps,
        standardise=False,
    )
    model = Transport(conjugate(trained.control, units), columns=column_names(sources))
    misses = np.abs(np.asarray(model.transform(x)) - y)
    landing = Landing(misses.max(0), tolerance_of(model, x, y, tolerance, TRAINED_SHARE))
    return Approximation(
        model.control,
        columns=model.columns,
        converged=landing.landed,
        tolerance=tuple(landing.allowed),
        error=float(np.linalg.norm(misses, axis=1).max()),
    )


def autonomous_rate(dimension: int, width: ArrayLike) -> Float[np.ndarray, "..."]:
    """The published bound on the error of one wide layer, up to its constant.

    Args:
        dimension: The number of coordinates d of a point.
        width: The number of neurons P, or an array of such numbers.

    Returns:
        log₂κ/κ^{1/d} with κ = (d + 2)dP, for each width.
    """
    kappa = (dimension + 2) * dimension * np.asarray(width)
    return np.log2(kappa) / kappa ** (1 / dimension)


def relaxed(atoms: Control, weights: Float[ArrayLike, "*K P"]) -> Control:
    """The field ∫ w σ(a·x + b) dμ, where μ is a probability measure on the neurons of each layer.

    The field is linear in the weights of μ, but its flow is not.

    Args:
        atoms: A control of neurons, with K layers of P neurons.
        weights: The weight of each neuron, of shape [K, P], or [P] if all layers share them. They
            cannot be negative, and those of a layer sum to 1.

    Returns:
        The control in which each neuron's w is multiplied by its weight.
    """
    weights = jnp.asarray(weights)
    if weights.shape not in (atoms.b.shape, atoms.b.shape[1:]):
        raise ReluodeError(
            f"the weights must have shape {atoms.b.shape[1:]} "
            f"or {atoms.b.shape}, not {weights.shape}"
        )
    if not is_traced(weights) and not ((weights >= 0).all() and np.allclose(weights.sum(-1), 1)):
        raise ReluodeError("the weights of a probability measure are not negative, and sum to 1")
    weights = jnp.broadcast_to(weights, atoms.b.shape)
    return atoms.replace(params={**atoms.params, "w": atoms.w * weights[..., None]})
