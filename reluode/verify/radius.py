"""How far a point can move, in the ∞-norm, before a classifier changes its label."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from reluode._base.checks import Points, as_points, require_count
from reluode._base.columns import column_names, places_of, select
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import EPS, is_traced
from reluode._base.labels import Classes
from reluode.control import require_control
from reluode.models.base import lift
from reluode.models.classifier import Classifier
from reluode.verify import boundary
from reluode.verify.branching import CHECKPOINT, Outcome, Prover, Scale, inside, relabelled
from reluode.verify.enclosure import enclose_flow
from reluode.verify.relaxation import require_relaxable
from reluode.verify.replay import least_margins

SPLITS = 16
# The search for a radius ends when a proved one and a failed one differ by less than this factor.
# Attempts with splits cost much more, so they stop at the second.
RESOLUTION = 1.005
SPLIT_RESOLUTION = 1.02
# It gives up at this factor above or below its first guess.
SPAN = 2.0**64
# In the plane, the window in which the boundary is traced grows by these factors of the first.
WINDOWS = (1, 2.0**12, 2.0**30, SPAN)

Radii = Float[np.ndarray, " N"]


def robust_radius(
    model: Classifier, x: Any, *, scale: Any = None, splits: int | None = None
) -> Radii:
    """For each point, a proved radius r: its predicted label holds at every point that differs
    from it by at most r in each coordinate.

    The proof is about the exact map of the stored numbers, and allows for its own rounding. It
    covers closed-form ReLU flows, and ResNets with a named activation. For a closed-form flow in
    the plane the radius is the distance from the decision boundary. Elsewhere it is a lower bound
    on that distance. It runs on the host, and cannot be traced.

    Args:
        model: A classifier, such as a result of `classify` or `train`.
        x: The points, or a data frame whose columns are matched by name.
        scale: One length for each column, such as its standard deviation. Column j may then change
            by r·scale[j], so that 0 holds it fixed. A series or a dict is matched by name.
        splits: How often a ball may be split in two, where the boundary is not known exactly.
            More splits prove larger radii and take longer. The default is 16, or 0 for a control
            with more than 64 + 8d layers or runs of shears, where each split is slow.

    Returns:
        One radius for each point. It is 0 where nothing can be proved, as on the boundary itself,
        and ∞ if the classifier has only one label.
    """
    if is_traced(model, x, scale):
        raise ReluodeError("a proof needs the numbers themselves, so it cannot run under a trace")
    if not isinstance(model, Classifier) or not model.labels:
        raise ReluodeError(
            f"robust_radius takes a classifier, such as Classifier(control, labels), not {model!r}"
        )
    require_count(splits or 0, "splits", 0)
    points = exact_states(model, x)[:, : model.features]
    lengths = as_scale(model, x, scale)
    if len(model.labels) == 1:
        return np.full(len(points), np.inf)
    classes = np.ravel(model.classes(points))
    if is_planar(model) and (radii := _planar_radii(model, points, lengths)) is not None:
        return np.where(_certain(model, points, classes), radii, 0)

    prover = Prover(model, lengths)
    guess = _sizes(points, lengths) / 16
    if splits is None:
        splits = 0 if prover.is_deep else SPLITS

    def holds(splits: int) -> Callable[[Int[np.ndarray, " n"], Radii], Bool[np.ndarray, " n"]]:
        return lambda rows, radii: prover.prove(points[rows], classes[rows], radii, splits).proved

    radii = _search(holds(0), 0 * guess, guess, 4.0, 1.2 if splits else RESOLUTION)
    return _search(holds(splits), radii, 1.2 * radii, 1.2, SPLIT_RESOLUTION) if splits else radii


def prove_balls(
    model: Classifier, x: Points, classes: Classes, radii: Radii, scale: Scale, splits: int
) -> Outcome:
    """Whether the balls keep these classes, which must be the true classes of their centres."""
    if len(model.labels) == 1 or not len(x):
        return Outcome(np.ones(len(x), bool), np.full(x.shape, np.nan))
    reach = 2 * float(radii.max())
    if not is_planar(model) or (segments := _trace(model, x, scale, reach)) is None:
        return Prover(model, scale).prove(x, classes, radii, splits)
    states, lengths = (lift(v, model.added_dimensions) for v in (x, scale))
    found, nearest = boundary.distances(segments, states, lengths, reach)
    outcome = Outcome(found > radii, np.full(x.shape, np.nan))
    if len(rows := np.flatnonzero(~outcome.proved & (nearest >= 0))):
        halves = radii[rows, None] * lengths
        for tried in boundary.crossings(segments.take(nearest[rows]), states[rows], halves):
            tried = inside(tried, states[rows], halves)[:, : model.features]
            first = relabelled(model, tried, classes[rows]) & np.isnan(outcome.witnesses[rows, 0])
            outcome.witnesses[rows[first]] = tried[first]
    return outcome


def radius_work(model: Classifier, x: Points) -> float:
    """About how many numbers are handled in one attempt at all the points' radii."""
    lengths = as_scale(model, x, None)
    control = model.control
    if is_planar(model) and (segments := _trace(model, x, lengths, _span(x, lengths))) is not None:
        return float(len(x) * segments.start.shape[1])
    prover = Prover(model, lengths)
    depth = CHECKPOINT if prover.is_deep else len(prover.steps)
    widest = np.diff(prover.starts).max(initial=0)
    each = prover.starts[-1] * (control.dimension + 10 * widest + 54) / 2 + control.b.size
    return float(len(x) * depth * each)


def is_planar(model: Classifier) -> bool:
    """Whether the decision boundary is a polyline."""
    return model.control.dimension == 2 and not model.regions and model.control.is_ridge_flow


def exact_states(model: Any, x: Any) -> Points:
    """The initial states in float64, which must hold them exactly."""
    states = as_points(np.atleast_2d(model.states(x)))
    require_unrounded(np.asarray(select(x, model.columns)))
    return states


def require_unrounded(x: np.ndarray) -> None:
    """A proof about a rounded integer would be about another point."""
    if (
        x.dtype.kind in "iu"
        and (rounded := x.astype(float).astype(object) != x.astype(object)).any()
    ):
        row = np.argwhere(np.atleast_2d(rounded))[0, 0]
        raise RowError([row], "float64 cannot hold this integer; convert the points to floats")


def as_scale(model: Classifier, x: Any, scale: Any) -> Scale:
    """One length for each of the coordinates of a model whose radii can be proved."""
    require_control(model.control)
    require_relaxable(model.control)
    names = model.columns or column_names(x)
    if hasattr(scale, "keys") and (names or isinstance(scale, Mapping)):
        if not names:
            raise ReluodeError("these columns have no names, so give the scale as a list")
        given = list(scale.keys())
        places = [places_of(name, list(map(str, given))) for name in names]
        if lacking := [name for name, found in zip(names, places, strict=True) if len(found) != 1]:
            raise ReluodeError(f"the scale needs one length for each of the columns {lacking}")
        scale = [scale[given[j]] for (j,) in places]
    try:
        lengths = np.broadcast_to(np.asarray(1 if scale is None else scale, float), model.features)
    except (TypeError, ValueError):
        raise ReluodeError(
            f"the scale must be one number, or one for each of the {model.features} coordinates"
        ) from None
    if not (np.isfinite(lengths) & (lengths >= 0)).all() or not lengths.any():
        raise ReluodeError(f"a scale must be finite, not negative and not all 0, unlike {lengths}")
    return lengths


def _sizes(x: Points, scale: Scale) -> Radii:
    """The size of each point in units of the scale, as a first guess at a length."""
    sizes = np.abs(x[:, scale > 0] / scale[scale > 0]).max(1)
    return np.where(sizes > 0, sizes, 1 / scale.max())


def _span(x: Points, scale: Scale) -> float:
    """The size of the whole set of points in units of the scale."""
    ranges = np.ptp(x, axis=0)
    return float(_sizes(ranges[None] if ranges.any() else x[:1], scale)[0])


def _search(
    holds: Callable[[Int[np.ndarray, " n"], Radii], Bool[np.ndarray, " n"]],
    proved: Radii,
    guess: Radii,
    factor: float,
    resolution: float,
) -> Radii:
    """The largest radii that were found to hold: by ever larger factors, and then by bisection."""
    proved = proved.copy()
    failed = np.full(len(guess), np.inf)
    trial = guess.copy()
    rows = np.flatnonzero(guess > 0)
    while len(rows):
        good = holds(rows, trial[rows])
        proved[rows[good]] = trial[rows[good]]
        failed[rows[~good]] = trial[rows[~good]]
        low = proved[rows]
        high = failed[rows]
        middle = np.sqrt(low) * np.sqrt(np.where(low > 0, high, 0))
        trial[rows] = np.where(
            low == 0, high / factor, np.where(high < np.inf, middle, low * factor)
        )
        near = (trial[rows] > guess[rows] / SPAN) & (trial[rows] < guess[rows] * SPAN)
        rows = rows[near & (high > resolution * low) & (trial[rows] > low) & (trial[rows] < high)]
        factor = min(factor**1.5, 2.0**16)
    return proved


def _trace(model: Classifier, x: Points, scale: Scale, reach: float) -> boundary.Segments | None:
    """The boundary within a reach of the points."""
    states, halves = (lift(v, model.added_dimensions) for v in (x, 1.01 * reach * scale))
    lower = states.min(0) - halves
    upper = states.max(0) + halves
    return boundary.trace(model, np.nextafter([lower, upper], [[-np.inf], [np.inf]]))


def _planar_radii(model: Classifier, x: Points, scale: Scale) -> Radii | None:
    radii = np.zeros(len(x))
    rows = np.arange(len(x))
    first = _span(x, scale)
    states, lengths = (lift(v, model.added_dimensions) for v in (x, scale))
    for factor in WINDOWS:
        if (segments := _trace(model, x[rows], scale, first * factor)) is None:
            return None if factor == 1 else radii
        found, nearest = boundary.distances(segments, states[rows], lengths, first * factor)
        radii[rows] = np.maximum(radii[rows], found * (1 - 8 * EPS))
        if not len(rows := rows[nearest < 0]):
            break
    return radii


def _certain(model: Classifier, x: Points, classes: Classes) -> Bool[np.ndarray, " N"]:
    """Whether the exact map gives each point the class that floats gave it."""
    states = lift(x, model.added_dimensions)
    certain = least_margins(model, states, classes, replayable=False) > 0
    if len(rows := np.flatnonzero(~certain)):
        boxes = enclose_flow(model.control, states[rows], 768)[:2]
        certain[rows] = np.minimum(*(model.margins(end, classes[rows]) for end in boxes)) > 0
    return certain
