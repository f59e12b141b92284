"""What the distances between rows tell training: how far apart the classes lie, how rough the
targets are, and which point can stand in for a new one."""

import numpy as np
from jaxtyping import Float, Int

from reluode._base.scales import Units, spreads
from reluode.gradients.objective import Batch

Rows = Int[np.ndarray, " rows"]

# The distances cost the product of two counts, so both are capped. Neighbours are sought among
# SAMPLE rows, for as many rows as the figure needs to be steady.
SAMPLE = 4096
FOR_A_MEDIAN = 128
FOR_A_MEAN = 256
FOR_CALIBRATION = 1024


def _sample(count: int) -> Rows:
    """The sample is the same for every key, so that the members of a sweep can share it."""
    return np.random.default_rng(0).permutation(count)[:SAMPLE]


def _distances(data: Batch, units: Units, count: int) -> tuple[Rows, Float[np.ndarray, "count N"]]:
    """A sample of rows, and the squared distances from the first `count` of them to them all."""
    rows = _sample(len(data.x))
    z = units.standard(np.asarray(data.x)[rows])
    z -= z.mean(0)
    lengths = (z**2).sum(1)
    return rows, lengths[:count, None] + lengths - 2 * z[:count] @ z.T


def _neighbours(data: Batch, units: Units, count: int) -> tuple[Rows, Rows]:
    """Up to `count` rows, and the nearest other row to each."""
    rows, squares = _distances(data, units, count)
    np.fill_diagonal(squares, np.inf)
    return rows[: len(squares)], rows[squares.argmin(1)]


def class_distance(data: Batch, units: Units) -> float:
    """The median distance from a point to the nearest of another class, or 0 if there is none."""
    rows, squares = _distances(data, units, FOR_A_MEDIAN)
    classes = data.y[rows]
    is_other = classes[:FOR_A_MEDIAN, None] != classes
    nearest = np.where(is_other, squares, np.inf).min(1)
    if not np.isfinite(nearest).all():
        return 0.0
    return float(np.sqrt(max(np.median(nearest), 0)))


def roughness(data: Batch, units: Units) -> float:
    """The mean squared difference of the targets of neighbours, as a share of their variance."""
    y = np.asarray(data.y)
    rows, nearest = _neighbours(data, units, FOR_A_MEAN)
    return float((((y[rows] - y[nearest]) / spreads(y)) ** 2).mean())


def calibration_rows(
    training: Batch, validation: Batch | None, is_original: np.ndarray, spread: np.ndarray
) -> Batch:
    """Points and classes to fit probabilities to: the validation rows, if there are any.

    A network can memorise the label of a training row, which then says nothing about new rows. So
    without validation rows, each label is paired with the nearest other point in its own stead.
    """
    if validation is not None:
        rows = _sample(len(validation.x))
        return Batch(validation.x[rows], validation.y[rows], None)
    x = training.x[is_original]
    y = training.y[is_original]
    rows, nearest = _neighbours(Batch(x, y, None), Units(0 * spread, spread), FOR_CALIBRATION)
    return Batch(x[nearest], y[rows], None)
