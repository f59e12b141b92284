"""The exact decision boundary of a closed-form flow in the plane, and distances from it.

The flow is a piecewise-affine homeomorphism, so the boundary is the strips' edges carried back
through the inverse ridge maps: a polyline, which gains a vertex at every knot that it crosses.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode.fields.neural.runs import runs_of
from reluode.models.classifier import Classifier
from reluode.verify.profiles import Profile, profile
from reluode.verify.relaxation import RidgeStep

# A boundary can double in length with every few runs. It is given up once it has this many
# segments, which bounds the memory, or once they would take this many steps through the runs left.
MOST_SEGMENTS = 2**22
MOST_WORK = 2**23
# Beyond this size the squares of coordinates could overflow. Its inverse square covers underflow.
HUGE = 1e140
# A node of the search tree has this many children, and this many pairs are compared at once.
BRANCHES = 8
PAIRS = 2**17
# Rounding grows with a segment's length, so a ridge map's last, unbounded piece is cut at these
# multiples of the height over which it moves points as far as its other numbers reach.
MARKS = 32.0 ** np.arange(1, 13)
# To sharpen a cut, a segment may be lengthened by this many times the least that would do.
STRETCH = 16

Vectors = Float[np.ndarray, "2 S"]
Window = Float[np.ndarray, "2 2"]


class Segments(NamedTuple):
    """The true curve lies on these segments, but for a sum of `terms` rounding errors.

    Each error is a multiple, between −1 and 1, of some vector g. `moments` holds the entries xx, xy
    and yy of Σ g gᵀ, and by Cauchy–Schwarz the errors move n·x by at most √(terms · Σ (n·g)²).
    Unlike a box, this ellipse does not grow when a shear turns it.
    """

    start: Vectors
    end: Vectors
    moments: Float[np.ndarray, "3 S"]
    terms: int

    def take(self, which: np.ndarray) -> "Segments":
        start, end, moments = (array.take(which, 1) for array in self[:3])
        return Segments(start, end, moments, self.terms)

    def doubt(self, n: np.ndarray) -> Float[np.ndarray, " S"]:
        """How far the true curve can be from each segment, in the value of n·x."""
        return np.sqrt(self.terms * _quadratic(self.moments, n))

    def boxes(self) -> tuple[Vectors, Vectors]:
        slack = np.sqrt(self.terms * self.moments[::2]) + 2 * EPS * self.size()
        return np.minimum(self.start, self.end) - slack, np.maximum(self.start, self.end) + slack

    def size(self) -> Vectors:
        return np.maximum(np.abs(self.start), np.abs(self.end))


def _quadratic(moments: np.ndarray, n: np.ndarray) -> np.ndarray:
    """An upper bound on Σ (n·g)², with room for the rounding of this and of the next few steps."""
    squares = n[0] ** 2 * moments[0] + n[1] ** 2 * moments[2]
    return (1 + 32 * EPS) * squares + 2 * n[0] * n[1] * moments[1]


def _lengthened(segments: Segments, a: Float[np.ndarray, " 2"]) -> Segments:
    """The same curve, with each error along a segment traded for a longer segment.

    Such errors can be far larger than those across it, and would blur the next cut, which is
    at heights a·x.
    """
    along = segments.end - segments.start
    spread = np.sqrt(segments.terms * segments.moments[::2])
    shares = np.where(along == 0, np.inf, (1 + 8 * EPS) * spread / np.abs(along))
    # What is left of the error lies along one axis. Either is sound, so it is the one that changes
    # the height less, unless the segment would have to grow much more for that.
    rises = np.abs(a[:, None] * along)
    affordable = shares.max(0) < STRETCH * shares.min(0)
    steep = np.where(affordable, rises[1] > rises[0], shares[1] < shares[0])
    share = np.where(steep, shares[1], shares[0])
    normal = along[::-1] * [[1], [-1]] / np.where(steep, along[1], along[0])
    across = _quadratic(segments.moments, normal)
    moments = np.where(share < np.inf, across * [steep, 0 * steep, ~steep], segments.moments)
    extra = np.where(share < np.inf, share * along, 0)
    moments[::2] += (3 * EPS * (segments.size() + spread + np.abs(extra))) ** 2
    return Segments(segments.start - extra, segments.end + extra, moments, segments.terms + 2)


def _cuts(ridge: Profile) -> Float[np.ndarray, " n"]:
    """The knots, and some heights beyond the last. They depend on no window."""
    reach = max(np.abs(ridge.values).max(), np.abs(ridge.knots).max() / np.abs(ridge.a).max())
    marks = ridge.knots[-1] + reach / np.abs(ridge.slopes[-1]).max() * MARKS
    return np.concatenate([ridge.knots[1:], marks[(marks > ridge.knots[-1]) & (marks < HUGE)]])


def _cut(segments: Segments, ridge: Profile) -> tuple[Segments, np.ndarray] | None:
    """The parts of the segments whose true points may lie on each piece of a ridge map, and those
    pieces. The parts overlap by what is in doubt."""
    start = ridge.a @ segments.start
    end = ridge.a @ segments.end
    doubt = segments.doubt(ridge.a) + 8 * EPS * (np.abs(ridge.a) @ segments.size())
    cuts = _cuts(ridge)
    first = np.searchsorted(cuts, np.minimum(start, end) - doubt)
    counts = np.searchsorted(cuts, np.maximum(start, end) + doubt) - first + 1
    if counts.sum() > MOST_SEGMENTS:
        return None
    parent = np.repeat(np.arange(len(counts)), counts)
    parts = segments.take(parent)
    pieces = first[parent]
    cut = np.flatnonzero(counts[parent] > 1)
    parent = parent[cut]
    # The parts follow the direction of their segment, so that neighbours in the list stay close.
    place = cut - (np.cumsum(counts) - counts)[parent]
    rise = (end - start)[parent]
    pieces[cut] += np.where(rise < 0, counts[parent] - 1 - place, place)
    edges = np.concatenate([[-np.inf], cuts, [np.inf]])
    low = (edges[pieces[cut]] - start[parent] - doubt[parent]) / rise
    high = (edges[pieces[cut] + 1] - start[parent] + doubt[parent]) / rise
    shares = np.where(rise == 0, [[0], [1]], np.clip(np.sort([low, high], 0), 0, 1))
    whole = segments.take(parent)
    for ends, share in zip(parts[:2], shares, strict=True):
        ends[:, cut] = whole.start + share * (whole.end - whole.start)
    parts.moments[::2, cut] += (3 * EPS * whole.size()) ** 2
    return parts._replace(terms=parts.terms + 2), np.minimum(pieces, len(ridge.knots) - 1)


def _moved(segments: Segments, ridge: Profile, pieces: np.ndarray) -> Segments:
    """Each segment under the affine map of its piece."""
    a = ridge.a
    knots = ridge.knots[pieces]
    values, slopes, value_errors, slope_errors = (t.T.take(pieces, 1) for t in ridge[2:])
    rises = [a @ ends - knots for ends in (segments.start, segments.end)]
    rise = np.maximum(np.abs(rises[0]), np.abs(rises[1]))
    size = segments.size()
    doubt = segments.doubt(a)
    blur = 2 * EPS * (np.abs(a) @ size + rise)

    # The Jacobian I + slope aᵀ carries the old errors. Its own rounding counts as a new error.
    rows = np.eye(2)[..., None] + slopes[:, None] * a[:, None]
    (p, q), (r, s) = rows
    xx, xy, yy = segments.moments
    mixed = p * r * xx + (p * s + q * r) * xy + q * s * yy
    moments = np.stack(
        [_quadratic(segments.moments, rows[0]), mixed, _quadratic(segments.moments, rows[1])]
    )
    spread = np.sqrt(segments.terms * segments.moments[::2])
    errors = value_errors + slope_errors * (rise + doubt + blur) + 1 / HUGE
    errors += (
        2 * EPS * (size + spread + np.abs(values) + np.abs(slopes) * (rise + np.abs(a) @ spread))
    )
    # An error in the height moves a point only along the slope.
    along = slopes * blur
    moments[::2] += errors**2 + (1 + 8 * EPS) * along**2
    moments[1] += along[0] * along[1]
    start, end = (x + (values + slopes * h) for x, h in zip(segments[:2], rises, strict=True))
    return Segments(start, end, moments, segments.terms + 3)


def _edges(count: int, window: Window) -> Segments:
    """The edges between the strips, as far as a window reaches. Rounding grows with a segment's
    length, so the segments end at powers of 4. Every window then gives the same distances."""
    top = np.frexp(np.abs(window[:, 1]).max())[1] // 2 + 1
    marks = 4.0 ** np.arange(top - 64, top + 1)
    marks = np.concatenate([-marks[::-1], marks])
    first, last = np.searchsorted(marks, window[:, 1])
    marks = marks[first - 1 : last + 1]
    start, end = (
        np.stack([np.repeat(np.arange(1.0, count), len(y)), np.tile(y, count - 1)])
        for y in (marks[:-1], marks[1:])
    )
    return Segments(start, end, np.zeros((3, start.shape[1])), 0)


@np.errstate(all="ignore")
def trace(model: Classifier, window: Window) -> Segments | None:
    """All of the boundary that lies between a window's lower and upper corner, and perhaps more.
    There is none if it is too long to hold, or too large for floats."""
    runs = list(runs_of(model.control.params, model.control.durations))
    windows = [window]
    for run in runs:
        windows.append(RidgeStep(run, 0).image(windows[-1]))
    if not (np.abs(windows) < HUGE).all():
        return None
    segments = _edges(len(model.labels), windows.pop())
    while runs:
        if segments.start.shape[1] * len(runs) > MOST_WORK:
            return None
        run = runs.pop()
        lower, upper = windows.pop()
        inverse = profile(run._replace(w=-run.w))
        if (cut := _cut(_lengthened(segments, inverse.a), inverse)) is None:
            return None
        segments = _moved(cut[0], inverse, cut[1])
        low, high = segments.boxes()
        if not np.isfinite(high - low).all():
            return None
        if not (kept := ((low <= upper[:, None]) & (high >= lower[:, None])).all(0)).all():
            segments = segments.take(np.flatnonzero(kept))
    return segments


def _box_distances(
    boxes: tuple[Vectors, Vectors], which: np.ndarray, x: Vectors, scale: np.ndarray
) -> np.ndarray:
    low, high = (corner.take(which, 1) for corner in boxes)
    return np.fmax(*(np.maximum(low - x, x - high) / scale[:, None]))


def _line_distances(segments: Segments, x: Vectors, scale: np.ndarray) -> np.ndarray:
    """Lower bounds on the distances from the segments, as seen along their normals."""
    normal = (segments.end - segments.start)[::-1] * [[1], [-1]]
    normal /= np.abs(normal).max(0)
    terms = normal * (np.stack(segments[:2]) - x)
    heights = terms.sum(1)
    slack = 4 * EPS * np.abs(terms).sum(1).max(0) + segments.doubt(normal)
    return (np.maximum(heights.min(0), -heights.max(0)) - slack) / (scale @ np.abs(normal))


@np.errstate(all="ignore")
def distances(
    segments: Segments, x: Points, scale: Float[np.ndarray, " 2"], limit: float
) -> tuple[Float[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Lower bounds on the points' ∞-norm distances from the curve in units of `scale`, up to a
    limit, and their nearest segments or else −1.

    A box misses a segment if they are apart along an axis or along the segment's normal. A tree of
    boxes around consecutive segments spares most comparisons.
    """
    best = np.full(len(x), limit)
    nearest = np.full(len(x), -1)
    points = np.ascontiguousarray(x.T)
    levels = [segments.boxes()]
    while (count := levels[-1][0].shape[1]) > 1:
        groups = np.arange(0, count, BRANCHES)
        low, high = levels[-1]
        levels.append((np.minimum.reduceat(low, groups, 1), np.maximum.reduceat(high, groups, 1)))
    stack: list[tuple[int, np.ndarray, np.ndarray]]
    stack = [(len(levels) - 1, np.arange(len(x)), np.zeros(len(x), int))] if count else []
    while stack:
        level, rows, nodes = stack.pop()
        if len(rows) > PAIRS:
            halves = (np.array_split(v, 2) for v in (rows, nodes))
            stack += [(level, some, theirs) for some, theirs in zip(*halves, strict=True)]
            continue
        near = _box_distances(levels[level], nodes, points.take(rows, 1), scale)
        kept = np.flatnonzero(~(near >= best[rows]))
        rows = rows[kept]
        nodes = nodes[kept]
        near = near[kept]
        # The first segment of each node is measured, which gives a distance for the rest to beat.
        leaves = nodes * BRANCHES**level
        own = points.take(rows, 1)
        found = np.fmax(
            _box_distances(levels[0], leaves, own, scale),
            _line_distances(segments.take(leaves), own, scale),
        )
        np.minimum.at(best, rows, np.nan_to_num(found, posinf=np.inf))
        nearest[rows[found == best[rows]]] = leaves[found == best[rows]]
        if level:
            children = (nodes[:, None] * BRANCHES + np.arange(BRANCHES)).ravel()
            real = children < levels[level - 1][0].shape[1]
            stack.append((level - 1, np.repeat(rows, BRANCHES)[real], children[real]))
    return np.maximum(best, 0) * (1 - 8 * EPS), nearest


@np.errstate(all="ignore")
def crossings(segments: Segments, x: Points, halves: Points) -> Float[np.ndarray, "tries N 2"]:
    """Points on both sides of each segment, near the middle of its part in the box x ± halves."""
    start, along = segments.start.T, (segments.end - segments.start).T
    enter, leave = np.sort([(x + sign * halves - start) / along for sign in (-1, 1)], 0)
    share = (np.fmax.reduce(enter, 1, initial=0) + np.fmin.reduce(leave, 1, initial=1)) / 2
    across = np.where(along[:, ::-1] * [1, -1] < 0, -halves, halves)
    steps = np.outer(8.0 ** -np.arange(12), [1, -1]).reshape(-1, 1, 1)
    return start + share[:, None] * along + steps * across
