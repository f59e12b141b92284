"""Values that lie far beyond the rest of their column, across an empty gap.

The gaps cut a column into its usual values and some *tiers*. A tier of one value is *wild*: nothing
can be learned from it, and it may well be a typing error. A larger tier is part of the source.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from reluode._base.checks import Points

Column = Float[np.ndarray, " N"]
Rows = Int[np.ndarray, " n"]

LEAST_ROWS = 10  # Fewer rows do not show what is usual.
# Across a gap, the distance from the median grows by at least a factor. A few far values do harm
# even when they are fairly near. Many hardly do, and among few values wide gaps are common.
NARROW_GAP = 3
WIDE_GAP = 10
RARE = 0.02  # Two values are rare, and so is this share of the rows.
FEW = 20  # So many values besides the median are no longer few.
# A heavy tail has wide gaps of its own. Hill's estimator measures its weight from so many values,
# and one such tail in 30 has a gap whose logarithm exceeds the second number times that weight.
TAIL_VALUES = 10
TAIL_GAP = 4
# Of few values, only one in so many belong to the tail. The others would make it look heavy.
TAIL_PART = 6
# With more gaps than this on one side, the values span many decades, and none of them stands alone.
MOST_TIERS = 3
# Missing-value codes fill at most this share of the targets, and each recurs about so often.
MOST_CODES = 0.1
RECURRENCES = 4
# Far targets count as signal if chance would tie them so closely to a column with this probability.
SIGNIFICANCE = 0.01
# These are in units of the usual values' reach. A squash begins so far beyond the last nearer
# value. It brings a tier so far beyond that again, and gives a wide one up to this much more room.
MARGIN = 0.25
ROOM = 2.0
DONORS = 2048  # A wild cell is filled from the nearest of at most this many rows.


class Tier(NamedTuple):
    """The values from `low` to `high`, which `count` rows have. They lie on one `side` (±1) of the
    `median`, where the usual values end at the distance `edge`."""

    low: float
    high: float
    count: int  # type: ignore[assignment]
    side: int
    median: float
    edge: float

    def holds(self, column: Column) -> Bool[np.ndarray, " N"]:
        return (column >= self.low) & (column <= self.high)


class Squash(NamedTuple):
    """Brings far values near: beyond the `knot`, distances in one column shrink by a `factor`."""

    column: int
    side: int
    knot: float
    factor: float


def squashes_of(column: int, far: Sequence[Tier]) -> Iterator[Squash]:
    """The squashes that bring a column's tiers, one after another, just beyond the usual values."""
    for side in (-1, 1):
        # Distances from the median beyond `start` have so far been moved to `reached`, and shrunk.
        start = 0.0
        reached = 0.0
        shrunk = 1.0
        knot = None
        for tier in (tier for tier in far if tier.side == side):
            knot = knot or (1 + MARGIN) * tier.edge
            distance = max(tier.high - tier.median, tier.median - tier.low)
            room = (MARGIN + ROOM * (tier.high - tier.low) / distance) * tier.edge
            excess = reached + shrunk * (distance - start) - knot
            if excess > room:
                yield Squash(column, side, tier.median + side * knot, room / excess)
                shrunk *= room / excess
            start = distance
            reached = knot + min(room, excess)
            knot = reached + MARGIN * tier.edge


def squashed(x: Points, squashes: tuple[Squash, ...]) -> Points:
    x = x.copy() if squashes else x
    for j, side, knot, factor in squashes:
        beyond = x[:, j] - knot
        x[:, j] = np.where(side * beyond > 0, knot + factor * beyond, x[:, j])
    return x


def tail_weight(distances: Column) -> float:
    """Hill's estimate of γ in a tail P(X > x) ∝ x^(−1/γ), from positive values in rising order."""
    logs = np.log(distances[-TAIL_VALUES - 1 :])
    return float((logs[1:] - logs[0]).mean()) if len(logs) > 1 else 0.0


def tiers(column: Column) -> Iterator[Tier]:
    """The tiers on each side, from the nearest to the farthest."""
    if len(column) < LEAST_ROWS:
        return
    ordered = np.sort(column)
    median = ordered[len(ordered) // 2]
    # Values at the median do not count, or the rare ones of a sparse column would all be far.
    ordered = ordered[ordered != median]
    with np.errstate(over="ignore"):
        distances = np.abs(ordered - median)
    if not len(distances) or not np.isfinite(distances).all():
        return
    every = np.sort(distances)
    nearer_half = every[: (len(distances) + 1) // 2]
    for side in (-1, 1):
        beyond = (side * ordered > side * median) & (distances > nearer_half[-1])
        values = ordered[beyond][::side]
        ladder = np.append(nearer_half, distances[beyond][::side])
        cuts = _cuts(ladder, len(values), every, len(column))
        for begin, end in zip(cuts, [*cuts[1:], len(ladder)], strict=False):
            tier = values[begin - len(nearer_half) : end - len(nearer_half)]
            yield Tier(tier.min(), tier.max(), len(tier), side, median, ladder[cuts[0] - 1])


def _cuts(ladder: Column, outer: int, every: Column, rows: int) -> list[int]:
    """The places of the values that follow a gap, among the `outer` last of rising distances. The
    tail is judged by `every` smaller distance, on both sides."""
    places = np.arange(len(ladder) - outer, len(ladder))
    places = places[ladder[places] / NARROW_GAP > ladder[places - 1]]
    rare = len(ladder) - places <= max(2, RARE * rows)
    factors = np.where(rare & (len(every) >= FEW), NARROW_GAP, WIDE_GAP)
    widths = np.log(ladder[places]) - np.log(ladder[places - 1])
    # Other far values must not make the tail look heavy, so it ends at the first gap of all.
    half = (len(every) + 1) // 2
    first_gap = half + np.append(every[half:] / NARROW_GAP > every[half - 1 : -1], True).argmax()
    ends = np.minimum(np.searchsorted(every, ladder[places]), first_gap)
    weights = [tail_weight(every[end - end // TAIL_PART - 1 : end]) for end in ends]
    cuts = places[widths > np.maximum(np.log(factors), TAIL_GAP * np.array(weights))].tolist()
    return cuts if len(cuts) <= MOST_TIERS else cuts[:1]


def are_errors(tier: Tier, target: Column, x: Points) -> bool:
    """Whether far targets are errors and no signal. They must be rare or a few codes. And by
    Kolmogorov and Smirnov's test, their rows must differ from the others in no column of the
    points, and in no column's distance from its median."""
    far = tier.holds(target)
    few_values = len(np.unique(target[far])) <= max(tier.count / RECURRENCES, 1)
    are_codes = few_values and tier.count <= MOST_CODES * len(x)
    if not (are_codes or tier.count <= max(2, RARE * len(x))):
        return False
    from scipy.special import smirnov

    columns = [*x.T, *np.abs(x - np.median(x, 0)).T]
    distance = max(_distance(column[far], column[~far]) for column in columns)
    return bool(2 * len(columns) * smirnov(tier.count, distance) > SIGNIFICANCE)


def _distance(few: Column, many: Column) -> float:
    """The greatest difference between the distribution functions of two samples."""
    few = np.sort(few)
    many = np.sort(many)
    differences = [
        np.searchsorted(few, few, side) / len(few) - np.searchsorted(many, few, side) / len(many)
        for side in ("left", "right")
    ]
    return float(np.abs(differences).max())


def donors(z: Points, unknown: Bool[np.ndarray, "N d"], rows: Rows) -> Rows:
    """For each of these rows, the nearest other row by the coordinates that it knows. Filling cells
    from such a row is called nearest-neighbour hot-deck imputation."""
    others = np.setdiff1d(np.arange(len(z)), rows) if len(rows) < len(z) else rows
    # The order is random, so that ties favour no part of a sorted table.
    others = np.random.default_rng(0).permutation(others)[:DONORS]
    known = np.where(unknown[rows], 0, z[rows])
    parts = np.array_split(np.arange(len(rows)), -(-len(rows) // DONORS))
    squares = (
        ~unknown[rows[part]] @ (z[others] ** 2).T - 2 * known[part] @ z[others].T for part in parts
    )
    return others[np.concatenate([block.argmin(1) for block in squares])]
