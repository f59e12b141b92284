"""Which values of a column are equal, up to the rounding of the arithmetic that made them."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from reluode._base.checks import Points

Column = Float[np.ndarray, " N"]
Precision = Float[np.ndarray, " d"] | float

# Spreadsheets keep 15 digits, so no table is trusted to a smaller relative error than this.
SAVED_PRECISION = 5e-15
# A sum of some hundred terms stays within this many roundings of its true value.
ROUNDINGS = 16
# Merged values are at least this many times closer than neighbouring rows usually are. Otherwise
# the honest gaps of a column with a large offset would merge it into one value.
CLOSER = 100
# Values between these shares of a column's size are too large for rounding and too small for
# chance. They show that the column spans many decades, so that its small values mean something.
TINY = 1e-13, 1e-9
# What rounding leaves of a cancelled value is seldom a smaller share of the column's size.
LEAST_RESIDUE = 1e-18


def precision_of(x: Any) -> Precision:
    """The relative error that the type of each column allows, in an array or a data frame."""

    def of_type(dtype: Any) -> float:
        dtype = getattr(dtype, "numpy_dtype", dtype)
        single = isinstance(dtype, np.dtype) and dtype == np.float32
        return float(np.finfo(np.float32).eps) if single else SAVED_PRECISION

    if hasattr(x, "columns"):
        return np.array([of_type(dtype) for dtype in x.dtypes])
    return of_type(getattr(x, "dtype", None))


def is_constant(x: Points, precision: Precision = SAVED_PRECISION) -> Bool[np.ndarray, " d"]:
    """Whether each column's values differ by rounding at most."""
    low = x.min(0)
    high = x.max(0)
    return high / 2 - low / 2 <= ROUNDINGS / 2 * precision * np.maximum(high, -low)


def without_rounding(x: Points, precision: Precision = SAVED_PRECISION) -> Points:
    """The table in which values that differ by rounding are equal. If there are none, it is x."""
    merged = x
    constant = is_constant(x, precision)
    for j, error in enumerate(np.broadcast_to(ROUNDINGS * precision, x.shape[1])):
        column = np.full(len(x), x[0, j]) if constant[j] else _merged(x[:, j], error)
        if (column != x[:, j]).any():
            merged = x.copy() if merged is x else merged
            merged[:, j] = column
    return merged


@np.errstate(over="ignore")
def _merged(column: Column, error: float) -> Column:
    """The column with each run of values within this relative error set to its first."""
    ordered = np.sort(column)
    gaps = np.diff(ordered)
    if not ((gaps > 0) & (gaps <= 2 * error * max(ordered[-1], -ordered[0]))).any():
        return column

    median = ordered[len(ordered) // 2]
    spread = _spread(np.abs(ordered - median), error * abs(median), error)
    size = abs(median) + spread
    sizes = np.abs(ordered)
    # A small value is often a difference of large ones, and has their rounding error.
    if not ((sizes > TINY[0] * size) & (sizes < TINY[1] * size)).any():
        sizes = np.maximum(sizes, size)
    tolerance = np.minimum(error * sizes[1:], spread / (CLOSER * len(column)))
    firsts = ordered[np.append(True, gaps > tolerance)]
    return firsts[np.searchsorted(firsts, column, side="right") - 1]


def _spread(distances: Column, rounding: float, error: float) -> float:
    """The median of those distances from the median that are more than rounding."""
    distances = distances[distances > rounding]
    if not len(distances):
        return rounding
    middle = np.median(distances)
    large = np.quantile(distances, 0.9)
    # Most values may be zeros that a cancellation has left slightly off.
    if LEAST_RESIDUE * large < middle < error * large:
        middle = np.median(distances[distances > error * large])
    return float(middle)
