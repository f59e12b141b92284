"""Proofs that a control takes each point into the strip or region of its label."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from reluode._base.checks import Points, as_points, require_count
from reluode._base.columns import select
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import EPS
from reluode._base.labels import Classes, as_labels, classes_of, strip_bounds
from reluode._base.results import Result
from reluode.control import Control
from reluode.models.classifier import Classifier
from reluode.verify.enclosure import enclose_flow

# A bare control's classes are read from its labels, which cannot sensibly go past this.
MAX_CLASSES = 10**6


class Certificate(Result):
    """The true final states lie in the boxes [`lower`, `upper`].

    `margin` is a proved lower bound on every final state's distance from the edge of its strip. It
    is in output space, and says nothing about how far an input can move. `wrong` lists the rows
    proved to lie outside their strip, and `in_doubt` those that `bits` of precision cannot place.
    """

    margin: float
    wrong: tuple[int, ...] = eqx.field(static=True)
    in_doubt: tuple[int, ...] = eqx.field(static=True)
    bits: int = eqx.field(static=True)
    lower: Points
    upper: Points

    @property
    def proved(self) -> bool:
        return not self.wrong and not self.in_doubt

    @property
    def ok(self) -> bool:
        return self.proved

    def __repr__(self) -> str:
        return (
            f"Certificate(proved={self.proved}, margin={self.margin:.6g} in output space, "
            f"wrong={len(self.wrong)}, in_doubt={len(self.in_doubt)}, bits={self.bits})"
        )


def certify(model: Classifier | Control, x: Any, y: Any, *, max_bits: int = 8192) -> Certificate:
    """Prove that the control takes each point into the strip of its label, or say where not.

    It covers closed-form flows of neurons, and ResNets with a named activation. Precision rises, up
    to `max_bits`, for the points whose enclosure is not yet tight. A bare control has no labels, so
    y then holds class numbers, and the greatest of them, or else 1, owns the last strip.
    """
    require_count(max_bits, "max_bits", 2)
    if isinstance(model, Control):
        model = Classifier(model, _class_numbers(y, np.size(y)))
    if not isinstance(model, Classifier) or not model.labels:
        raise ReluodeError(f"certify takes a control, or a classifier made of one, not {model!r}")
    states = as_points(np.atleast_2d(model.states(x)))
    _require_unrounded(np.asarray(select(x, model.columns)))
    classes = classes_of(y, len(states), model.labels)
    lower, upper, bits = enclose_flow(model.control, states, max_bits)
    least, wrong = (_in_regions if model.regions else _in_strips)(model, classes, lower, upper)
    return Certificate(
        margin=float(least.min()),
        wrong=tuple(np.flatnonzero(wrong).tolist()),
        in_doubt=tuple(np.flatnonzero(~wrong & ~(least > 0)).tolist()),
        bits=bits,
        lower=lower,
        upper=upper,
    )


def _require_unrounded(x: np.ndarray) -> None:
    """A proof about a rounded integer would be about another point."""
    if (
        x.dtype.kind in "iu"
        and (rounded := x.astype(float).astype(object) != x.astype(object)).any()
    ):
        row = np.argwhere(np.atleast_2d(rounded))[0, 0]
        raise RowError([row], "float64 cannot hold this integer; convert the points to floats")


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
    """Depth is 1-Lipschitz, so a box's diagonal and the rounding of the depth bound its range."""
    regions = model.regions or ()
    reach = max(np.abs(r.core().centre).sum() + r.core().radius for r in regions)
    depths = np.stack([region.depth(lower) for region in regions])
    size = np.abs(lower).sum(1) + np.abs(depths).max(0) + reach
    doubt = (upper - lower).sum(1) + 4 * (lower.shape[1] + 4) * EPS * size
    own = np.arange(len(regions))[:, None] == classes
    depth, rival = depths.T[own.T], np.where(own, -np.inf, depths).max(0)
    # Where regions overlap the deepest wins, so the lead over the others must be proved too.
    lead = np.minimum(depth, np.where(rival + doubt > 0, (depth - rival) / 2, np.inf))
    return np.nan_to_num(lead - doubt, nan=-np.inf), lead + doubt < 0
