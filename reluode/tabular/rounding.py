"""Which values of a column are equal, up to the rounding of the arithmetic that made them."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from reluode._base.checks import Points

Column = Float[np.ndarray, " N"]
Precision = Float[np.ndarray, " d"] | float

# Values within this share of their size are equal. It allows for a spreadsheet's 15 digits, and
# for the rounding of a long sum.
DOUBLE = 8e-14
# Float32 has so few digits that only four roundings are allowed, or real data would be lost.
SINGLE = 4 * float(np.finfo(np.float32).eps)
# Merged values are at least this many times closer than neighbouring rows usually are. Otherwise
# the honest gaps of a column with a large offset would merge it into one value.
CLOSER = 100
# Values between these shares of a column's size are too large for rounding and too small for
# chance. They show that the column spans many decades, so that its small values mean something.
TINY = 1e-13, 1e-9
# Rounding would vary the large values too, so if there are at most so many, they are codes.
MOST_CODES = 2
# What rounding leaves of a cancelled value is seldom a smaller share of the column's size.
LEAST_RESIDUE = 1e-18


def precision_of(x: Any) -> Precision:
    """The share of their size within which the values of each column are equal, for an array or a
    data frame. Whole numbers in float32, such as dates, have not come out of arithmetic."""
    if hasattr(x, "columns") and hasattr(x, "items"):
        return np.hstack([precision_of(column.to_numpy()) for _, column in x.items()])
    if str(getattr(x, "dtype", None)) != "float32":
        return DOUBLE
    columns = np.asarray(x).reshape(len(x), -1)
    return np.where((columns == np.round(columns)).all(0), DOUBLE, SINGLE)


def is_constant(x: Points, precision: Precision = DOUBLE) -> Bool[np.ndarray, " d"]:
    """Whether each column's values differ by rounding at most."""
    low = x.min(0)
    high = x.max(0)
    return high / 2 - low / 2 <= precision / 2 * np.maximum(high, -low)


def without_rounding(x: Points, precision: Precision = DOUBLE) -> Points:
    """The table in which values that differ by rounding are equal. If there are none, it is x."""
    merged = x
    constant = is_constant(x, precision)
    for j, error in enumerate(np.broadcast_to(precision, x.shape[1])):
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

    # A huge code for missing values must not make the real ones look like its rounding.
    real = np.abs(column) <= TINY[1] * max(ordered[-1], -ordered[0])
    if real.any() and len(np.unique(column[~real])) <= MOST_CODES:
        column = column.copy()
        column[real] = _merged(column[real], error)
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
    # Few values change in a long column, and searching for all of them would be slow.
    changes = np.isin(column, ordered[1:][(gaps > 0) & (gaps <= tolerance)])
    column = column.copy()
    column[changes] = firsts[np.searchsorted(firsts, column[changes], side="right") - 1]
    return column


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
