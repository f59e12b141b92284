"""Proofs that a control takes each point into the region of its label."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.checks import as_points, require_count
from reluode._base.floats import EPS
from reluode._base.labels import classes_of, encode, strip_bounds
from reluode.control import Control
from reluode.models.classifier import Classifier
from reluode.models.regions import depths
from reluode.verify.enclosure import enclose_flow


@dataclass(frozen=True, eq=False)
class Certificate:
    """The true final states lie in the boxes [`lower`, `upper`].

    `margin` is a proved lower bound on every point's distance from the edge of its strip.
    `wrong` lists the rows proved to lie outside their strip, and `in_doubt` those that `bits`
    of precision could not place.
    """

    margin: float
    wrong: tuple[int, ...]
    in_doubt: tuple[int, ...]
    bits: int
    lower: np.ndarray
    upper: np.ndarray

    @property
    def proved(self) -> bool:
        return not self.wrong and not self.in_doubt

    def __repr__(self) -> str:
        return (
            f"Certificate(proved={self.proved}, margin={self.margin:.6g}, "
            f"wrong={len(self.wrong)}, in_doubt={len(self.in_doubt)}, bits={self.bits})"
        )


def certify(model: Classifier | Control, x: Any, y: Any, *, max_bits: int = 8192) -> Certificate:
    """Prove that the control takes each point into the strip of its label, or say where not.

    It covers closed-form flows of neurons, and ResNets with a named activation. Precision rises, up
    to `max_bits`, for the points whose enclosure is not yet tight.
    """
    require_count(max_bits, "max_bits", 2)
    if isinstance(model, Control):
        model = Classifier(model, encode(y, len(as_points(x)))[1])
    states = model.states(x)
    classes = classes_of(y, len(states), model.labels)
    lower, upper, bits = enclose_flow(model.control, states, max_bits)
    if model.regions:
        least, wrong = _in_regions(model.regions, classes, lower, upper)
    else:
        low, high = strip_bounds(classes, len(model.labels))
        # One step down covers the rounding of the subtraction.
        least = np.nextafter(np.minimum(_gap(lower[:, 0], low), _gap(high, upper[:, 0])), -np.inf)
        wrong = (upper[:, 0] < low) | (lower[:, 0] > high)
    return Certificate(
        margin=float(least.min()),
        wrong=tuple(np.flatnonzero(wrong).tolist()),
        in_doubt=tuple(np.flatnonzero(~wrong & ~(least > 0)).tolist()),
        bits=bits,
        lower=lower,
        upper=upper,
    )


@np.errstate(invalid="ignore", over="ignore")
def _in_regions(
    regions: Any, classes: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Depth is 1-Lipschitz, so a box's diagonal and the rounding of the depth bound its range."""
    depth = depths(regions, classes, lower)
    size = (
        np.abs(lower).sum(1)
        + np.abs(depth)
        + max(np.abs(r.core().centre).sum() + r.core().radius for r in regions)
    )
    doubt = (upper - lower).sum(1) + 4 * (lower.shape[1] + 4) * EPS * size
    return np.nan_to_num(depth - doubt, nan=-np.inf), depth + doubt < 0


def _gap(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """above − below, where an unbounded strip holds even an unbounded enclosure."""
    return np.subtract(
        above, below, out=np.full(len(above), np.inf), where=np.isfinite(above) | (above != below)
    )
