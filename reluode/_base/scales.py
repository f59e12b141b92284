"""The units of data: a centre and a length for each coordinate."""

import numpy as np


def spreads(x: np.ndarray) -> np.ndarray:
    """Each column's deviation. A constant column gets a length that rounding cannot swamp."""
    size = np.maximum(np.abs(x).max(0), np.finfo(x.dtype).tiny)
    return np.where(np.ptp(x, axis=0) > 0, (x / size).std(0) * size, np.maximum(size, 1))


def half_ranges(x: np.ndarray) -> np.ndarray:
    """Each column's half range, or the largest size that the points offer where it has none."""
    half = np.ptp(x, axis=0) / 2
    return np.where(half > 0, half, half.max() or np.abs(x).max() or 1)
