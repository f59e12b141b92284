"""What it means to land: the miss that each coordinate of a map of points is allowed.

A default tolerance is a share of a length of that coordinate's own, plus some roundings of its
size. So it changes with the coordinate's unit, and with no other unit. The length is the half range
of the targets, or else the longest move to them, or else how far the coordinate goes on its way.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points, require_positive
from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS

Lengths = Float[np.ndarray, " m"]
Tolerance = float | Sequence[float] | Lengths | None

# This is about half the digits of float64, which leaves the other half for a flow's stretch.
SHARE = 1e-7
# A map that is trained by gradient descent is held to about what a plot can show.
TRAINED_SHARE = 1e-2
# `predict` rounds in each of some hundreds of steps, which adds up to some tens of roundings.
ROUNDING = 32 * EPS
# A velocity is only as good as the stored state that it reads, so a move that so few roundings of
# the state would make is none. More would let another coordinate's origin excuse a real miss.
INHERITED = 2 * EPS
# A move can be as small as the miss of an earlier control, so no tolerance is below this share of
# the coordinate's path. That is about what the solver of `predict` can hold.
PATH_SHARE = 1e-9
# A coordinate that is 0 all the way has no unit. It must stay 0, as nearly as a proof can show.
AT_ZERO = 1e-50


class Way(NamedTuple):
    """How far each coordinate goes from its source, and the `traffic` that is rounded meanwhile:
    the integral of the sizes of the terms in its velocity. Changing the whole state by a small
    share would move the coordinate by that share of what is `inherited`."""

    distance: Lengths
    traffic: Lengths
    inherited: Lengths


class Landing(NamedTuple):
    """Each coordinate's largest miss, and the miss that it is allowed."""

    misses: Lengths
    allowed: Lengths

    @property
    def landed(self) -> bool:
        return bool((self.misses <= self.allowed).all())

    @property
    @np.errstate(over="ignore")
    def excess(self) -> float:
        """The largest miss, as a multiple of what is allowed."""
        return float((self.misses / self.allowed).max())


def given_tolerance(tolerance: Tolerance, m: int) -> Lengths:
    """A caller's tolerance, checked, with one entry for each of the m coordinates."""
    try:
        allowed = np.broadcast_to(np.asarray(tolerance, float), m)
    except (TypeError, ValueError):
        raise ReluodeError(
            f"the tolerance must be one number, or one for each of the {m} coordinates, "
            f"not {tolerance}"
        ) from None
    for value in allowed.tolist():
        require_positive(value, "the tolerance")
    return allowed


def own_lengths(x: Points, y: Points, blur: Lengths | float = 0.0) -> Lengths:
    """Each coordinate's half range of targets, or else its longest move, or else 0. A length
    within the rounding of the ends, or within `blur`, is none."""
    half_range = y.max(0) / 2 - y.min(0) / 2
    move = np.abs(y - x).max(0)
    noise = np.maximum(ROUNDING * np.abs(y).max(0), blur)
    return np.select([half_range > noise, move > noise], [half_range, move], 0.0)


def allowed_misses(
    x: Points, y: Points, tolerance: Tolerance, way: Callable[[], Way], share: float = SHARE
) -> Lengths:
    """The miss that is allowed in each coordinate of a map from x to y. Only a default needs the
    `way`, which may be costly to find."""
    if tolerance is not None:
        return given_tolerance(tolerance, y.shape[1])
    distance, traffic, inherited = way()
    blur = ROUNDING * traffic + INHERITED * inherited
    # A move such as cos(π/2) is lost in the rounding of the way, and so is no move.
    own = own_lengths(x, y, blur)
    moving = np.maximum.reduce([share * own, PATH_SHARE * distance, blur])
    staying = np.maximum(share * distance, ROUNDING * (traffic + inherited))
    allowed = np.where(own > 0, moving, staying) + ROUNDING * np.abs(y).max(0)
    return np.where(allowed > 0, allowed, AT_ZERO)
