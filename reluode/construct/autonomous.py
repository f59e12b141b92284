"""Controls without a switch: one wide layer, and its relaxation to a measure."""

import math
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
from reluode.learn.sweeps import train
from reluode.learn.units import conjugate
from reluode.models.transport import Approximation, Transport, distinct_pairs


def steer_autonomous(
    sources: Any, targets: Any, width: int, *, key: Key, horizon: float = 1.0, steps: int = 3000
) -> Approximation:
    """A constant ReLU field of this width, trained so that its flow nears the targets.

    `error` is the largest distance from a target, by an adaptive solve of the ODE.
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
    error = float(np.linalg.norm(model.transform(x) - y, axis=1).max())
    return Approximation(
        model.control, columns=model.columns, converged=math.isfinite(error), error=error
    )


def autonomous_rate(dimension: int, width: ArrayLike) -> Float[np.ndarray, "..."]:
    """log₂κ/κ^{1/d} with κ = (d + 2)dP: the published bound on the error, up to its constant."""
    kappa = (dimension + 2) * dimension * np.asarray(width)
    return np.log2(kappa) / kappa ** (1 / dimension)


def relaxed(atoms: Control, weights: Float[ArrayLike, "*K P"]) -> Control:
    """The field ∫ w σ(a·x + b) dμ, where μ gives the neurons of each layer these weights.

    The weights are [P] or [K, P]. The field is linear in them, but its flow is not.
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
