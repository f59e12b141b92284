"""Proved bounds on how far a map of points misses its targets."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode.models.transport import Transport, allowed_misses
from reluode.verify.enclosure import enclose_flow

# The balls of a steering control widen by some hundreds of bits, so a map starts with this many.
FIRST_BITS = 384


class MissBounds(NamedTuple):
    """Each point misses its target by between `least` and `most`, and ends within its box."""

    least: Points
    most: Points
    lower: Points
    upper: Points
    bits: int


@np.errstate(invalid="ignore", over="ignore")
def bound_misses(model: Transport, states: Points, targets: Points, max_bits: int) -> MissBounds:
    # Subtracting in balls keeps a miss that is smaller than the rounding of the final state.
    gain, left = (1.0, 0 * targets) if model.gain is None else (model.gain, targets)
    origins, width = np.zeros(states.shape), np.full(states.shape[1], np.inf)
    origins[:, : model.features] = targets if model.gain is None else states[:, : model.features]
    width[: model.features] = 1e-7 * allowed_misses(targets, None) / abs(gain)
    lower, upper, bits = enclose_flow(model.control, states, max_bits, FIRST_BITS, origins, width)
    ends = np.sort([gain * end[:, : model.features] for end in (lower, upper)], 0)
    # This covers the rounding of the readout, and of the subtraction that follows.
    slack = 4 * EPS * (np.abs(ends).max(0) + np.abs(left))
    return MissBounds(
        np.maximum(ends[0] - left, left - ends[1]) - slack,
        np.nan_to_num(np.abs(ends - left).max(0) + slack, nan=np.inf, posinf=np.inf),
        np.nextafter(origins + lower, -np.inf),
        np.nextafter(origins + upper, np.inf),
        bits,
    )


def judge_map(
    model: Transport, states: Points, targets: Points, tolerance: float | None, max_bits: int
) -> tuple[Float[np.ndarray, " m"], MissBounds]:
    """The misses that are allowed, and bounds on the true ones."""
    sources = states[:, : model.features] if model.gain is None else None
    allowed = allowed_misses(targets, tolerance, sources)
    allowed = np.array(model.tolerance) if tolerance is None and model.tolerance else allowed
    return allowed, bound_misses(model, states, targets, max_bits)
