"""Whether a ResNet is really the flow that it discretises."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from reluode._base.labels import strip_of
from reluode.control import Control
from reluode.flows import Euler, flow

REFINEMENT = 16
WORK = 2e10  # operations spent on determinants; beyond it the points are sampled


class FlowCheck(NamedTuple):
    """Of `points` checked, `folds` meet a layer with det(I + h Df) ≤ 0, and `flips` change label
    when each step is cut in 16, which moves an end point by at most `drift`."""

    points: int
    folds: int
    flips: int
    drift: float

    @property
    def is_flow(self) -> bool:
        return self.folds == 0 and self.flips == 0


def check_flow(control: Control, x: Any, classes: int = 2) -> FlowCheck:
    """Look for folds and label flips along the paths of the points x [N, d]."""
    x, d = np.asarray(x, control.durations.dtype), control.dimension
    if control.scheme == "ode":
        return FlowCheck(len(x), 0, 0, 0.0)
    affordable = max(int(WORK / (len(control.durations) * d * d * (d + control.width))), 16)
    x = x[:: -(-len(x) // affordable)]
    coarse, fine = (np.asarray(flow(control, x, Euler(steps))) for steps in (1, REFINEMENT))
    before, after = (strip_of(np.nan_to_num(end[:, 0]), classes) for end in (coarse, fine))
    with np.errstate(invalid="ignore"):
        drift = np.abs(coarse - fine).max()
    flips = (before != after) | ~np.isfinite(fine[:, 0])
    return FlowCheck(len(x), int(np.sum(_folds(control, x))), int(flips.sum()), float(drift))


@jax.jit
def _folds(control: Control, x: Array) -> Array:
    def advance(point: Array, layer: Any) -> tuple[Array, Array]:
        def step(z: Array) -> Array:
            return Euler().step(control.field, layer, z[:, None])[:, 0]

        return step(point), ~(jnp.linalg.slogdet(jax.jacfwd(step)(point))[0] > 0)

    batch = max(2**20 // (control.dimension * (control.dimension + control.width)), 1)
    return jax.lax.map(
        lambda z: jax.lax.scan(advance, z, Euler().prepare(control))[1].any(),
        x,
        batch_size=min(batch, len(x)),
    )
