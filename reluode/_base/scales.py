"""The units of data: a centre and a length for each coordinate."""

from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Float

# A value is an outlier if it is this many times as far from the median as nine in ten others are.
OUTLIER = 20
SAMPLE = 4096  # These many rows are enough to judge what an outlier is.

Points = TypeVar("Points", np.ndarray, Array)


def spreads(x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, " d"]:
    """Each column's deviation. A constant column gets a length that rounding cannot swamp."""
    x = np.asfortranarray(x)  # NumPy reduces long, thin tables many times faster by columns.
    size = np.maximum(np.abs(x).max(0), np.finfo(x.dtype).tiny)
    # Subtracting first keeps the digits of a distant column, and a power of two divides exactly.
    unit = np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1)
    deviation = (x / unit - x[:1] / unit).std(0) * unit
    return np.where(np.ptp(x, axis=0) > 0, deviation, np.maximum(size, 1))


def half_ranges(x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, " d"]:
    """Each column's half range, or the largest size that the points offer where it has none."""
    half = np.ptp(x, axis=0) / 2
    return np.where(half > 0, half, half.max() or np.abs(x).max() or 1)


class Units(NamedTuple):
    """Standard coordinates z = (x − centre)/scale."""

    centre: Float[np.ndarray, " d"]
    scale: Float[np.ndarray, " d"]

    @classmethod
    def identity(cls, dimension: int) -> "Units":
        return cls(np.zeros(dimension), np.ones(dimension))

    @classmethod
    def of(cls, x: Float[np.ndarray, "N d"]) -> "Units":
        """The mean and the deviation of each column, without its outliers."""
        sample = x[:: -(-len(x) // SAMPLE)]
        median = np.sort(sample, 0)[len(sample) // 2]
        distances = np.sort(np.abs(sample - median), 0)
        # Values at the median do not count, or a sparse column would be all outliers.
        rank = len(sample) - 1 - np.maximum((distances > 0).sum(0) - 1, 0) // 10
        usual = distances[rank, np.arange(len(rank))]
        x = np.where((usual > 0) & (np.abs(x - median) / OUTLIER > usual), median, x)
        # In a column that is nearly constant, the deviation alone would make rare values huge.
        return cls(x.mean(0), np.maximum(spreads(x), np.ptp(x, axis=0) / 6))

    def standard(self, x: Points) -> Points:
        """Points [N, d], or their leading coordinates, in standard units."""
        return (x - self.centre[None, : x.shape[1]]) / self.scale[None, : x.shape[1]]

    @property
    def fit_float32(self) -> bool:
        """Whether float32 keeps three digits of such points, and can hold their squares."""
        resolved = np.abs(self.centre) * np.finfo(np.float32).eps < self.scale / 1000
        return bool((resolved & (self.scale > 1e-15) & (self.scale < 1e15)).all())
