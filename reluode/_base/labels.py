"""Labels, and the strips of the first coordinate that stand for them.

Class k owns k < x¹ < k + 1, and the outer two strips are unbounded. A single class is read as
the first of two, so that its margin stays finite.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import backend


def as_labels(y: Any, count: int) -> np.ndarray:
    """One label for each of `count` points, from a vector or a column."""
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and not isinstance(y, np.ndarray):
        labels = np.asarray(y, dtype=object)  # NumPy would spell a NaN among strings "nan"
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


def encode(y: Any, count: int) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each point's class, and the sorted labels. Strings that all spell numbers sort as numbers."""
    labels, classes = np.unique(as_labels(y, count), return_inverse=True)
    try:
        values = labels.astype(float) if labels.dtype.kind in "UT" else labels
    except ValueError:
        values = labels
    order = np.argsort(values, kind="stable")
    return np.argsort(order)[classes], tuple(labels[order].tolist())


def classes_of(y: Any, count: int, labels: Sequence[Any]) -> np.ndarray:
    """Each point's class among known labels. A file spells labels, so spellings match too."""
    seen, inverse = np.unique(as_labels(y, count), return_inverse=True)
    index = {key: k for k, label in enumerate(labels) for key in (str(label), label)}
    classes = np.array([index.get(v, index.get(str(v), -1)) for v in seen.tolist()])[inverse]
    if (classes < 0).any():
        row = (classes < 0).argmax()
        known = ", ".join(map(repr, labels[:20]))
        raise RowError([row], f"the label {seen[inverse[row]].item()!r} is not one of {known}")
    return classes


def strip_of(x1: Any, count: int) -> Any:
    """The class that owns each first coordinate. A boundary belongs to the lower class."""
    xp, x1 = backend(x1)
    return xp.clip(xp.ceil(x1) - 1, 0, count - 1).astype(int)


def strip_bounds(classes: Any, count: int) -> tuple[Any, Any]:
    """The lower and upper end of each class's strip."""
    xp, classes = backend(classes)
    last = max(count, 2) - 1
    return xp.where(classes > 0, classes, -xp.inf), xp.where(classes < last, classes + 1, xp.inf)


def margins(x1: Any, classes: Any, count: int) -> Any:
    """The distance from each first coordinate to the edge of its strip, negative outside."""
    xp, x1, classes = backend(x1, classes)
    lower, upper = strip_bounds(classes, count)
    with np.errstate(invalid="ignore"):  # an infinite x¹ has the margin NaN
        return xp.minimum(x1 - lower, upper - x1)
