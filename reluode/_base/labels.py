"""Labels, and the strips of the first coordinate that stand for them.

Class k owns k < x¹ < k + 1, and the outer two strips are unbounded. A single class is read as
the first of two, so that its margin stays finite.
"""

import unicodedata
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from reluode._base.checks import require_unmasked
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import backend
from reluode._base.spreadsheets import unguarded

Label = str | int | float | bool
Classes = Int[np.ndarray, "..."]
Heights = Float[np.ndarray, "..."]


def as_labels(y: Any, count: int) -> np.ndarray:
    """One label for each of `count` points, from a vector or a column."""
    require_unmasked(y, "the labels")
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # NumPy would spell a NaN among strings "nan".
    if labels.shape not in ((count,), (count, 1)):
        raise ReluodeError(f"{count} points need {count} labels, not shape {labels.shape}")
    labels = labels.ravel()
    if labels.dtype == object:
        known = (str, int, float, np.number, np.bool_)
        missing = np.array([not isinstance(v, known) or v != v for v in labels])
    elif labels.dtype.kind in "biufUST":
        missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(count, bool)
    else:
        raise ReluodeError(f"labels must be numbers, strings or booleans, not {labels.dtype}")
    if missing.any():
        row = missing.argmax()
        raise RowError([row], f"the label is {labels[row]}, not a finite number or a string")
    if labels.dtype == object:
        if len({isinstance(v, str) for v in labels}) > 1:
            raise ReluodeError("the labels mix strings and numbers, which cannot be sorted")
        labels = np.array(labels.tolist())
    return labels.astype(str) if labels.dtype.kind == "S" else labels


def encode(y: Any, count: int) -> tuple[Classes, tuple[Label, ...]]:
    """Each point's class, and the sorted labels. Strings that all spell numbers sort as numbers."""
    labels, classes = np.unique(as_labels(y, count), return_inverse=True)
    try:
        values = labels.astype(float) if labels.dtype.kind in "UT" else labels
    except ValueError:
        values = labels
    order = np.argsort(values, kind="stable")
    return np.argsort(order)[classes], tuple(labels[order].tolist())


def _spelling(label: Label) -> str:
    """One spelling for text that looks the same, however it is encoded or guarded."""
    return unicodedata.normalize("NFC", unguarded(str(label)))


def _number(label: Label) -> Decimal | None:
    try:
        value = Decimal(int(label) if isinstance(label, bool) else str(label).strip())
    except InvalidOperation:
        return None
    return value if value.is_finite() else None


def classes_of(y: Any, count: int, labels: Sequence[Label]) -> Classes:
    """Each point's class among known labels. Files spell labels, so "1" and 1.0 both match 1."""
    seen, inverse = np.unique(as_labels(y, count), return_inverse=True)
    spelled = {spell(label): k for spell in (_spelling, str) for k, label in enumerate(labels)}
    numbers: dict[Decimal | None, int] = {None: -1}
    for k, value in enumerate(map(_number, labels)):
        numbers[value] = -1 if value in numbers else k  # Two labels of one value decide nothing.
    found = [
        spelled.get(str(v), spelled.get(_spelling(v), numbers.get(_number(v), -1)))
        for v in seen.tolist()
    ]
    classes = np.array(found)[inverse]
    if (classes < 0).any():
        row = (classes < 0).argmax()
        known = ", ".join(map(repr, labels[:20]))
        raise RowError([row], f"the label {seen.tolist()[inverse[row]]!r} is not one of {known}")
    return classes


def strip_of(x1: ArrayLike, count: int) -> Classes:
    """The class that owns each first coordinate. A boundary belongs to the lower class."""
    xp, x = backend(x1)
    return xp.clip(xp.ceil(x) - 1, 0, count - 1).astype(int)


def strip_bounds(classes: ArrayLike, count: int) -> tuple[Heights, Heights]:
    """The lower and upper end of each class's strip."""
    xp, k = backend(classes)
    return xp.where(k > 0, k, -xp.inf), xp.where(k < max(count, 2) - 1, k + 1, xp.inf)


def margins(x1: ArrayLike, classes: ArrayLike, count: int) -> Heights:
    """The distance from each first coordinate to the edge of its strip, negative outside."""
    xp, x, k = backend(x1, classes)
    lower, upper = strip_bounds(k, count)
    with np.errstate(invalid="ignore"):  # An infinite x¹ has the margin NaN.
        return xp.minimum(x - lower, upper - x)
