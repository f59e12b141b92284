"""The first slices of a density, each of which makes one column normal."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy.special import log_ndtr, ndtri

from reluode._base.checks import Points
from reluode.fit.density.quantiles import Rows
from reluode.fit.density.slices import REACH
from reluode.ridges.chain import RidgeChain, Vector
from reluode.ridges.writing import fixed_knot
from reluode.tabular.outliers import TAIL_VALUES, tail_weight
from reluode.tabular.survey import Survey

KNOT_COUNTS = (3, 5, 9, 17, 33, 65)  # A column's map is tried with so many evenly spaced images.
KNOT_PRICE = 2.0  # A knot must gain this much in the observations' summed log-likelihood.
LEAST_BETWEEN = 4  # There are at least so many observations for each of those knots.
# A gap is a step between neighbouring values that is this many times the steps on one side of it.
# At most so many gaps get knots.
WIDE = 100
GAPS = 64
# A common value overlooks one stray neighbour, such as an imputed mean, for so many of its own
# rows, and at most the second number.
ROWS_PER_STRAY = 20
MOST_STRAYS = 4
# In up to three dimensions, smooth slices serve a column better than fixed knots do, unless it has
# long tails or its knots would gain more than this for each row.
FEW_DIMENSIONS = 3
SMOOTH_GAIN = 0.5
# Beyond the most extreme row, knots lie at these further distances in the normal law.
TAIL_STEPS = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 9])
LONGEST_TAIL = 40.0  # The logarithm of a tail's reach, in units of that of the rows, ends here.
LARGEST = 1e300  # Nor does it reach further than this, which leaves room to compute with its knots.


class ColumnMap(NamedTuple):
    """The increasing broken line that takes a column's `knots` to the `images`."""

    knots: Vector
    images: Vector

    @property
    def centre(self) -> float:
        """The knot that the map's neurons leave in place."""
        return self.knots[fixed_knot(self.slice(0, 1).pieces)]

    def slice(self, axis: int, d: int, origin: float = 0.0) -> RidgeChain:
        """The map of one of d columns, for values that are measured from this origin."""
        return RidgeChain.of_knots(np.eye(1, d, axis)[0], self.knots - origin, self.images)


def spread_repeats(survey: Survey, rng: np.random.Generator) -> tuple[Points, Vector]:
    """The points with each repeated value spread evenly over its own gap, which is the distance
    to the nearest other value. With them comes each column's usual gap, or 0 if none repeats."""
    spread = survey.x.copy()
    resolution = np.zeros(spread.shape[1])
    for j, column in enumerate(survey.x.T):
        values, place = np.unique(column, return_inverse=True)
        # Copies and filled cells say nothing about how a column was rounded.
        counts = np.bincount(place[survey.is_original & ~survey.filled], minlength=len(values))
        repeated = counts > 1
        if repeated.any():
            gaps = _own_gaps(values, counts)
            resolution[j] = np.quantile(gaps[place], 0.5, method="lower")
            gaps = np.where(repeated, gaps, np.minimum(gaps, resolution[j]))
            spread[:, j] += gaps[place] * rng.uniform(-0.5, 0.5, len(column))[survey.original]
    return spread, resolution


def _own_gaps(values: Vector, counts: Int[np.ndarray, " n"]) -> Vector:
    """The distance from each of the rising values to its nearest neighbour that is no stray."""
    steps = np.diff(values, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(steps[1:], steps[:-1])
    strays = np.minimum(counts // ROWS_PER_STRAY, MOST_STRAYS)
    beyond = np.full(MOST_STRAYS + 1, np.inf)
    rows = np.r_[-beyond, values.repeat(counts), beyond]
    ends = counts.cumsum() + len(beyond)
    gaps = np.minimum(rows[ends + strays] - values, values - rows[ends - counts - 1 - strays])
    return np.where(gaps < np.inf, gaps, nearest)


def column_map(rows: Rows, is_original: Bool[np.ndarray, " N"], axis: int, later: int) -> ColumnMap:
    """The quantile map of one column, with as many knots as pay for themselves. So many `later`
    slices may follow it."""
    d = rows.fitted.shape[1]
    h = np.sort(rows.fitted[:, axis])
    values = np.unique(rows.fitted[is_original, axis])
    # Dividing first keeps the squares of a column in huge units finite.
    unit = np.abs(h).max()
    ends = h[[0, -1]]
    affine = ColumnMap(ends, (ends - h.mean()) / ((h / unit).std() * unit))

    def merit(option: ColumnMap) -> float:
        (new,), log_det = option.slice(0, 1)(h[None])
        return (log_det - new * new / 2).mean() - KNOT_PRICE * len(option.knots) / rows.observations

    options = (ColumnMap(*pair) for pair in _quantile_knots(h, values))
    best = max(affine, *options, key=merit)
    smooth = later and 1 < d <= FEW_DIMENSIONS and np.abs(affine.images).max() < REACH
    if smooth and merit(best) < merit(affine) + SMOOTH_GAIN:
        best = affine
    return with_tails(best, values)


def _quantile_knots(h: Vector, values: Vector) -> Iterator[tuple[Vector, Vector]]:
    """The knots and images of ever finer quantile maps of sorted heights with these values."""
    distinct, counts = np.unique(h, return_counts=True)
    normal = ndtri((counts.cumsum() - counts / 2) / len(h))
    # A piece that straddled a gap would smear its rows over the emptiness.
    gaps = _gap_ends(values)
    for count in (2, *(n for n in KNOT_COUNTS if LEAST_BETWEEN * n <= len(values))):
        even = np.interp(np.linspace(normal[0], normal[-1], count), normal, distinct)
        knots = np.unique(np.r_[even, gaps])
        images = np.interp(knots, distinct, normal)
        rising = np.diff(images, prepend=-np.inf) > 0
        yield knots[rising], images[rising]


def _gap_ends(values: Vector) -> Vector:
    """Those of the rising values that lie on either side of the widest gaps."""
    inner = np.arange(LEAST_BETWEEN, len(values) - LEAST_BETWEEN - 1)
    below = values[inner] - values[inner - LEAST_BETWEEN]
    above = values[inner + 1 + LEAST_BETWEEN] - values[inner + 1]
    usual = np.minimum(below, above) / LEAST_BETWEEN
    widths = np.log(values[inner + 1] - values[inner]) - np.log(usual)
    widest = np.argsort(-widths)[:GAPS]
    gaps = inner[widest[widths[widest] > np.log(WIDE)]]
    return values[np.r_[gaps, gaps + 1]]


def with_tails(one: ColumnMap, values: Vector) -> ColumnMap:
    """The map with pieces beyond its end knots, which continue the tails of the rising values.

    A tail falls as a power, whose exponent is known only from a few values. Averaging over that
    doubt gives the chance S, relative to that of passing the end knot, of passing t times its
    distance from the median: log t = kγ (S^(−1/k) − 1), for Hill's estimate γ from k values.
    """
    median = values[len(values) // 2]
    knots = one.knots
    images = one.images
    for side in (-1, 1):
        end, inner = (-1, -2) if side > 0 else (0, 1)
        distances = side * (values - median)[::side]
        weight = tail_weight(distances[distances > 0])
        beyond = images[end] + side * TAIL_STEPS
        rarity = log_ndtr(-side * images[end]) - log_ndtr(-side * beyond)
        logs = TAIL_VALUES * weight * np.expm1(rarity / TAIL_VALUES)
        within = logs < min(LONGEST_TAIL, np.log(LARGEST) - np.log(distances[-1]))
        steps = np.diff(TAIL_STEPS[within], prepend=0)
        lengths = np.diff(distances[-1] * np.expm1(logs[within]), prepend=0)
        # A tail is never lighter than the end piece would make it.
        straight = steps * (knots[end] - knots[inner]) / (images[end] - images[inner])
        further = knots[end] + side * np.maximum(lengths, straight).cumsum()
        knots = np.sort(np.r_[knots, further])
        images = np.sort(np.r_[images, beyond[within]])
    return ColumnMap(knots, images)
