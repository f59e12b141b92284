"""Bounds on a control's inputs."""

import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base.errors import ReluodeError

# The pair (low, high). Each is one number or one for each input, and None stands for no limit.
BoundsLike = tuple[ArrayLike | None, ArrayLike | None] | None


def as_bounds(bounds: BoundsLike, inputs: int) -> Float[np.ndarray, "2 q"]:
    """The least and the greatest value of each input."""
    # With two inputs, SciPy's list of one pair for each input has the same shape as ours.
    if isinstance(bounds, list) and all(isinstance(end, tuple) for end in bounds):
        raise ReluodeError(
            f"the bounds must be one pair (low, high), not a list of pairs such as {bounds!r}; "
            "for several inputs, write ([low1, low2], [high1, high2])"
        )
    try:
        pair = zip((None, None) if bounds is None else bounds, (-np.inf, np.inf), strict=True)
        ends = [_limits(end, endless) for end, endless in pair]
        low, high = (np.broadcast_to(end, inputs) for end in ends)
    except (TypeError, ValueError):
        raise ReluodeError(
            f"the bounds must be a pair (low, high), each one number or one for each of the "
            f"{inputs} inputs, not {bounds!r}"
        ) from None
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise ReluodeError(f"no input lies between the bounds {low} and {high}")
    return np.array([low, high])


def _limits(given: ArrayLike | None, endless: float) -> Float[np.ndarray, "..."]:
    entries = np.asarray(given, object)
    return np.array([endless if v is None else v for v in entries.flat], float).reshape(
        entries.shape
    )
