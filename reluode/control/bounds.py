"""Bounds on a control's inputs."""

import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base.errors import ReluodeError

# The pair (low, high). Each is one number, one for each input, or None for no limit.
BoundsLike = tuple[ArrayLike | None, ArrayLike | None] | None


def as_bounds(bounds: BoundsLike, inputs: int) -> Float[np.ndarray, "2 q"]:
    """The least and the greatest value of each input."""
    try:
        pair = zip((None, None) if bounds is None else bounds, (-np.inf, np.inf), strict=True)
        ends = [np.asarray(endless if end is None else end, float) for end, endless in pair]
        low, high = (np.broadcast_to(end, inputs) for end in ends)
    except (TypeError, ValueError):
        raise ReluodeError(
            f"the bounds must be a pair (low, high), each one number or one for each of the "
            f"{inputs} inputs, not {bounds!r}"
        ) from None
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise ReluodeError(f"no input lies between the bounds {low} and {high}")
    return np.array([low, high])
