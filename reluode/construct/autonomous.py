"""Controls without a switch: one wide layer, and its relaxation to a measure."""

import math
from dataclasses import dataclass
from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.floats import is_traced
from reluode.control import Control
from reluode.flows import Diffrax, flow
from reluode.learn.training import train
from reluode.models.transport import Transport, distinct_pairs


@dataclass(frozen=True, eq=False, kw_only=True)
class Approximation(Transport):
    """`error` is the largest distance from a target, by an adaptive solve of the ODE."""

    error: float

    def __repr__(self) -> str:
        return f"Approximation(width={self.control.width}, error={self.error:.3g})"


def steer_autonomous(
    sources: Any, targets: Any, width: int, *, key: Any, horizon: float = 1.0, steps: int = 3000
) -> Approximation:
    """A constant ReLU field of this width, trained so that its flow nears the targets."""
    x, y, _ = distinct_pairs(sources, targets)
    solver = Diffrax(diffrax.Bosh3(), diffrax.RecursiveCheckpointAdjoint(16), steps=16)
    control = train(
        x,
        y,
        key=key,
        loss="squared",
        layers=1,
        width=width,
        horizon=horizon,
        integrator=solver,
        steps=steps,
    ).control
    error = float(np.linalg.norm(flow(control, x, Diffrax()) - y, axis=1).max())
    return Approximation(
        control, columns=checks.column_names(sources), converged=math.isfinite(error), error=error
    )


def autonomous_rate(dimension: int, width: Any) -> Any:
    """log₂κ/κ^{1/d} with κ = (d + 2)dP: the published bound on the error, up to its constant."""
    kappa = (dimension + 2) * dimension * np.asarray(width)
    return np.log2(kappa) / kappa ** (1 / dimension)


def relaxed(atoms: Control, weights: Any) -> Control:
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
    return atoms.replace(params={**atoms.params, "w": atoms.w * weights[..., None]})
