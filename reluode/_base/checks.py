"""Validation shared by the eager front doors."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from reluode._base.errors import ReluodeError, RowError

# One table, or one array of a control, may hold this many numbers, which take 1.6 GB.
MAX_ENTRIES = 200_000_000

Points = Float[np.ndarray, "N d"]


def require_float64(job: str) -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ReluodeError(
            f"{job} needs float64. Add this line at the top of your program: "
            'jax.config.update("jax_enable_x64", True)'
        )


def require_size(
    count: float, what: str, limit: float = MAX_ENTRIES, unit: str = "numbers"
) -> None:
    if count > limit:
        shown = f"{math.ceil(count):,}" if count < 1e15 else "more than 10¹⁵"
        raise ReluodeError(f"{what} would take {shown} {unit}; the limit is {int(limit):,} {unit}")


def require_count(value: object, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ReluodeError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_positive(value: Any, name: str) -> None:
    if isinstance(value, str | None) or not 0 < float(value) < math.inf:
        raise ReluodeError(f"{name} must be positive and finite, not {value}")


def require_choice(value: object, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ReluodeError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_unmasked(x: object, name: str) -> None:
    """NumPy's conversions drop a mask, and would let the values behind it pass for data."""
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        row = np.argwhere(np.atleast_1d(x.mask))[0, 0]
        raise RowError([row], f"a value of {name} is masked; fill it in or drop the row")


def as_points(x: Any, name: str = "the points") -> Points:
    """A finite float64 table [N, d] on the host. A vector is N points on the line."""
    require_unmasked(x, name)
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


def first_equal_row(x: Points) -> Int[np.ndarray, " N"]:
    """For each row, the index of the first row equal to it, in O(N log N)."""
    first = np.arange(len(x))
    # Only rows that tie in one column can be equal, and one column sorts far faster than rows.
    order = np.argsort(x[:, 0])
    tied = np.diff(x[order, 0]) == 0
    suspects = np.sort(order[np.append(tied, False) | np.append(False, tied)])
    if len(suspects):
        rows = np.ascontiguousarray(x[suspects] + 0.0)  # Adding 0 turns −0 into +0.
        keys = rows.view(f"V{rows[0].nbytes}").ravel()
        _, index, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first[suspects] = suspects[index[inverse]]
    return first
