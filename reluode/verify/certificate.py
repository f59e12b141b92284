"""Proofs that a control takes each point to the strip of its label, or to its target."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from reluode._base.checks import Points, as_points, require_count
from reluode._base.columns import by_names, column_names, select
from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS
from reluode._base.labels import Classes, as_labels, classes_of, strip_bounds
from reluode._base.results import Result
from reluode.control import Control
from reluode.models.classifier import Classifier
from reluode.models.landing import Tolerance, given_tolerance
from reluode.models.regressor import Regressor
from reluode.models.transport import Transport
from reluode.verify.branching import depth_rounding, leads
from reluode.verify.enclosure import enclose_flow
from reluode.verify.misses import MissBounds, judge_map
from reluode.verify.radius import (
    SPLITS,
    Radii,
    as_scale,
    exact_states,
    prove_balls,
    require_unrounded,
)

# A bare control's classes are read from its labels, which cannot sensibly go past this.
MAX_CLASSES = 10**6


class Certificate(Result):
    """What `certify` proved about the true final states, with every rounding error bounded.

    Attributes:
        margin: For a classifier, a proved lower bound on every final state's distance from the edge
            of its strip, or with regions from the nearest state that has another label. It is in
            output space, and says nothing about how far an input can move. For a map of points, it
            is what is left of the tolerance.
        wrong: The rows for which the claim is proved false: they miss, or are `not_robust`.
        in_doubt: The rows that the precision cannot place, among them any that may meet a pole.
            With a radius, a row is also in doubt if its ball could be neither proved nor refuted.
        bits: The precision that the proof reached, in binary digits.
        lower: For each row, the lower corner of a box in which its true final state lies.
        upper: The upper corner of that box.
        error: For a map of points, a proved upper bound on its miss in any coordinate. For a
            classifier it is None.
        counterexamples: One point for each wrong row of a classifier, in the same order, which is
            proved not to have that row's label.
        not_robust: Those of the `wrong` rows that have their label, but whose ball holds a point
            with another.
    """

    margin: float
    wrong: tuple[int, ...] = eqx.field(static=True)
    in_doubt: tuple[int, ...] = eqx.field(static=True)
    bits: int = eqx.field(static=True)
    lower: Points
    upper: Points
    error: float | None = None
    counterexamples: Points | None = None
    not_robust: tuple[int, ...] = eqx.field(default=(), static=True, kw_only=True)

    @property
    def missed(self) -> tuple[int, ...]:
        """Those of the `wrong` rows that themselves have another label, or miss their target."""
        return tuple(sorted(set(self.wrong) - set(self.not_robust)))

    @property
    def proved(self) -> bool:
        """Whether no row is wrong or in doubt."""
        return not self.wrong and not self.in_doubt

    @property
    def ok(self) -> bool:
        """The same as `proved`."""
        return self.proved

    def __repr__(self) -> str:
        bound = f"margin={self.margin:.6g} in output space"
        bound = bound if self.error is None else f"error={self.error:.2g}"
        kinds = f" ({len(self.missed)} missed, {len(self.not_robust)} not robust)"
        return (
            f"Certificate(proved={self.proved}, {bound}, "
            f"wrong={len(self.wrong)}{kinds if self.not_robust else ''}, "
            f"in_doubt={len(self.in_doubt)}, bits={self.bits})"
        )


def certify(
    model: Classifier | Regressor | Transport | Control,
    x: Any,
    y: Any,
    *,
    radius: Any = 0.0,
    scale: Any = None,
    splits: int = 16 * SPLITS,
    tolerance: Tolerance = None,
    max_bits: int = 8192,
) -> Certificate:
    """Prove that a control takes each point x into the strip of its label y, or that a map of
    points takes it to within a `tolerance` of its target y. Otherwise say where it does not.

    It covers closed-form flows, and ResNets with a named activation. A bare control is a map of
    points if y has several columns. Otherwise y holds class numbers, and the greatest of them, or
    else 1, owns the last strip.

    Args:
        model: A classifier, a regression, a map of points or a control.
        x: The points, or a data frame whose columns are matched by name.
        y: Their labels, or their targets.
        radius: One number, or one for each point. The label is then proved for every point that
            differs from x by at most this much in each coordinate. A flow must be of ReLU neurons.
        scale: One length for each column, in which the radius is measured, as for `robust_radius`.
        splits: How often each ball may be split in two, before it is left in doubt.
        tolerance: The miss that a map of points is allowed, as one number or one for each
            coordinate. It defaults to the one that the map was built for. A regression has no
            default.
        max_bits: Precision rises up to this for the points whose enclosure is not yet tight.

    Returns:
        A `Certificate`, which is `proved` if no row is wrong or in doubt.
    """
    require_count(splits, "splits", 0)
    require_count(max_bits, "max_bits", 2)
    if isinstance(model, Control):
        is_map = np.shape(y)[1:] not in ((), (1,))
        model = Transport(model) if is_map else Classifier(model, _class_numbers(y, np.size(y)))
    model = model.as_saved() if isinstance(model, Classifier) else model  # type: ignore[assignment]
    if not isinstance(model, Transport | Regressor) and not (
        isinstance(model, Classifier) and model.labels
    ):
        raise ReluodeError(
            f"certify takes a control, a classifier or a map of points, not {model!r}"
        )
    states = exact_states(model, x)
    radii = _radii(radius, len(states))
    if isinstance(model, Transport | Regressor):
        if radii.any() or scale is not None:
            raise ReluodeError("a radius belongs to a classifier, and a map of points takes none")
        if isinstance(model, Regressor):
            return _certify_regression(model, states, y, tolerance, max_bits)
        targets = _targets(model, states, x, y)
        return _within(*judge_map(model, states, targets, tolerance, max_bits))
    if tolerance is not None:
        raise ReluodeError("a tolerance belongs to a map of points, and a classifier takes none")
    classes = classes_of(y, len(states), model.labels)
    lengths = as_scale(model, x, scale) if radii.any() or scale is not None else None
    judge = _in_regions if model.regions else _in_strips
    points = states[:, : model.features].copy()
    lower, upper, bits = enclose_flow(model.control, states, max_bits)
    least, wrong = judge(model, classes, lower, upper)
    settled = np.greater(least, 0)
    right = settled.copy()
    if lengths is not None:
        rows = np.flatnonzero(settled & (radii > 0))
        outcome = prove_balls(model, points[rows], classes[rows], radii[rows], lengths, splits)
        settled[rows] = outcome.proved
        found = ~np.isnan(outcome.witnesses[:, 0])
        if found.any():
            rows = rows[found]
            points[rows] = outcome.witnesses[found]
            boxes = enclose_flow(model.control, model.states(points[rows]), max_bits)[:2]
            wrong[rows] = judge(model, classes[rows], *boxes)[1]
    return Certificate(
        float(least.min()),
        *_rows(wrong, settled),
        bits,
        lower,
        upper,
        None,
        points[wrong],
        not_robust=tuple(np.flatnonzero(wrong & right).tolist()),
    )


def _radii(radius: Any, count: int) -> Radii:
    try:
        radii = np.broadcast_to(np.asarray(radius, float), count)
    except (TypeError, ValueError):
        raise ReluodeError(
            f"the radius must be one number, or one for each of the {count} points"
        ) from None
    if (bad := ~(np.isfinite(radii) & (radii >= 0))).any():
        raise ReluodeError(f"the radius must be finite and not negative, not {radii[bad][0]}")
    return radii


def _rows(wrong: np.ndarray, settled: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The rows that are wrong, and those in doubt."""
    return tuple(np.flatnonzero(wrong).tolist()), tuple(np.flatnonzero(~wrong & ~settled).tolist())


def _targets(model: Transport, states: Points, x: Any, y: Any) -> Points:
    # Beyond the line, a series is one row of a table.
    x, y = (v.to_frame().T if hasattr(v, "to_frame") and model.features > 1 else v for v in (x, y))
    y = by_names(y, model.columns or column_names(x))
    targets = as_points(np.atleast_2d(y) if model.features > 1 else y, "the targets")
    require_unrounded(np.asarray(y))
    if targets.shape != (shape := (len(states), model.features)):
        raise ReluodeError(f"the targets must have the sources' shape {shape}, not {targets.shape}")
    return targets


def _within(allowed: Float[np.ndarray, " m"], misses: MissBounds) -> Certificate:
    least, most, lower, upper, bits = misses
    margins = (allowed - most).min(1)
    wrong = np.asarray((least > allowed).any(1))
    rows = _rows(wrong, margins > 0)
    return Certificate(float(margins.min()), *rows, bits, lower, upper, float(most.max()))


@np.errstate(invalid="ignore", over="ignore")
def _certify_regression(
    model: Regressor, states: Points, y: Any, tolerance: Tolerance, max_bits: int
) -> Certificate:
    if tolerance is None:
        raise ReluodeError("a regression is not exact, so give the tolerance that it is to meet")
    targets = model.targets(y, len(states))
    require_unrounded(np.asarray(select(y, model.target_columns)))
    allowed = given_tolerance(tolerance, targets.shape[1])
    lower, upper, bits = enclose_flow(model.control, states, max_bits)
    readout = np.asarray(model.readout, float).reshape(states.shape[1], -1)
    offset = np.asarray(model.offset, float)
    misses = np.abs(lower @ readout + offset - targets)
    size = np.abs(lower) @ np.abs(readout) + np.abs(offset) + np.abs(targets)
    # The first term covers the box, and the second the rounding of the readout and the miss.
    doubt = 2 * (upper - lower) @ np.abs(readout) + 2 * (len(readout) + 4) * EPS * size
    most = np.nan_to_num(misses + doubt, nan=np.inf, posinf=np.inf)
    return _within(allowed, MissBounds(misses - doubt, most, lower, upper, bits))


def _class_numbers(y: Any, count: int) -> tuple[int, ...]:
    """The labels at hand may be only some of those that the control was built for, so their
    order among themselves says nothing about their strips."""
    labels = as_labels(y, count)
    numeric = labels.dtype.kind in "biuf"
    if not numeric or not ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all():
        raise ReluodeError(
            "a bare control knows only the class numbers 0, 1, …; for other labels, certify "
            "Classifier(control, labels) with all the labels in the order of their strips"
        )
    return tuple(range(max(int(labels.max(initial=0)), 1) + 1))


Verdicts = tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]


@np.errstate(invalid="ignore")
def _in_strips(model: Classifier, classes: Classes, lower: Points, upper: Points) -> Verdicts:
    """Each box's least margin, and whether it lies wholly outside."""
    low, high = strip_bounds(classes, len(model.labels))
    # A box that is unbounded proves nothing, as the point may have blown up on its way.
    bounded = np.isfinite(lower[:, 0]) | np.isfinite(upper[:, 0])
    least = np.where(bounded, np.fmin(lower[:, 0] - low, high - upper[:, 0]), -np.inf)
    # One step down covers the rounding of the subtraction.
    return np.nextafter(least, -np.inf), (upper[:, 0] < low) | (lower[:, 0] > high)


@np.errstate(invalid="ignore", over="ignore")
def _in_regions(model: Classifier, classes: Classes, lower: Points, upper: Points) -> Verdicts:
    """The same for regions, of which the deepest gives the label, even from outside them all.

    Half the lead over the other regions is 1-Lipschitz, as depth is. So it bounds the distance from
    another label, and a box's diagonal and the rounding of the depths bound its range.
    """
    depths = np.stack([region.depth(lower) for region in model.regions or ()])
    doubt = (upper - lower).sum(1) + depth_rounding(model, lower, depths)
    margins = leads(depths, classes) / 2
    return np.nan_to_num(margins - doubt, nan=-np.inf, posinf=np.inf), margins + doubt < 0
