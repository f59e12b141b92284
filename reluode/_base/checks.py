"""Validation shared by the eager front doors."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from reluode._base.errors import ReluodeError, RowError

MAX_ENTRIES = 200_000_000  # numbers in one table or one array of a control: 1.6 GB


def require_float64(job: str) -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ReluodeError(
            f"{job} needs float64. Add this line at the top of your program: "
            'jax.config.update("jax_enable_x64", True)'
        )


def require_size(entries: float, what: str, limit: int = MAX_ENTRIES) -> None:
    if entries > limit:
        raise ReluodeError(f"{what} would take {entries:.3g} numbers; the limit is {limit:.3g}")


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ReluodeError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_positive(value: Any, name: str) -> None:
    if not 0 < float(value) < math.inf:
        raise ReluodeError(f"{name} must be positive and finite, not {value}")


def require_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ReluodeError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def as_points(x: Any, name: str = "the points") -> np.ndarray:
    """A finite float64 table [N, d] on the host. A vector is N points on the line."""
    try:
        array = np.asarray(x)
        if array.dtype.kind in "cmM":
            raise TypeError(f"they have type {array.dtype}")
        require_size(array.size, name)
        points = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ReluodeError(f"{name} must be a table of real numbers: {error}") from error
    if points.ndim == 1:
        points = points[:, None]
    if points.ndim != 2 or points.size == 0:
        raise ReluodeError(f"{name} must have shape [N, d] with N, d ≥ 1, not {array.shape}")
    if not np.isfinite(points).all():
        row, column = np.argwhere(~np.isfinite(points))[0]
        raise RowError([row], f"column {column} of {name} is {points[row, column]}")
    return points


def column_names(x: Any) -> tuple[str, ...] | None:
    """The names of a data frame's columns; None for a plain array."""
    names = tuple(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def first_equal_row(x: np.ndarray) -> np.ndarray:
    """For each row, the index of the first row equal to it, in O(N log N)."""
    first = np.arange(len(x))
    # Only rows that tie in one column can be equal, and one column sorts far faster than rows.
    order = np.argsort(x[:, 0])
    tied = np.diff(x[order, 0]) == 0
    suspects = np.sort(order[np.append(tied, False) | np.append(False, tied)])
    if len(suspects):
        rows = np.ascontiguousarray(x[suspects] + 0.0)  # adding 0 turns −0 into +0
        keys = rows.view(f"V{rows[0].nbytes}").ravel()
        _, index, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first[suspects] = suspects[index[inverse]]
    return first


def select(x: Any, columns: tuple[str, ...] | None) -> Any:
    """A data frame's columns of these names, in this order. Plain arrays pass through."""
    if columns and (names := column_names(x)):
        if missing := [name for name in columns if name not in names]:
            raise ReluodeError(f"the points lack the columns {missing}")
        return x[list(columns)]
    return x
