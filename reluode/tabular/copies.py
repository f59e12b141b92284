"""Which equal rows are copies of one observation, and which are separate ones that agree.

New rows never repeat a copy, so a score is honest only if copies are held out together. But where
the columns have few values, rows agree by chance, and new rows will agree with them just as often.
"""

import math

import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points, first_equal_row

Rows = Int[np.ndarray, " N"]

# Rows agree by chance if they do so at most this many times as often as independent columns would
# make them. The factor leaves room for columns that depend on each other.
DEPENDENCE = 3
# A column with at most this many values is taken to have no others, however they are spaced.
FEW_VALUES = 20
# A row that fills this share of a table, in more than `FEW_VALUES` places, is no copy but a value
# that the source really favours, such as the zeros of an idle machine.
FAVOURED = 0.05
# A table that holds this share of all the rows that its columns allow leaves no new row to meet.
COMPLETE = 0.9


def originals(x: Points, y: Points | None = None) -> Rows:
    """For each row, the first row of the same observation. The values must be free of rounding."""
    first = first_equal_row(x)
    if (first == np.arange(len(x))).all():
        return first
    chance = math.prod(map(_chance_of_agreeing, x.T))
    found = _originals(first, chance)
    if y is None:
        return found
    # Points may agree by chance while their targets do not. Then it is whole rows that are copied.
    whole = first_equal_row(np.column_stack([first, y]))
    if (whole != first).any() and (found != first).any():
        return _originals(whole, chance * math.prod(map(_chance_of_agreeing, y.T)))
    return found


def _chance_of_agreeing(column: Float[np.ndarray, " N"]) -> float:
    """The chance that two separate observations have the same value in this column."""
    values, counts = np.unique(column, return_counts=True)
    chance = ((counts / len(column)) ** 2).sum()
    if len(values) <= FEW_VALUES:
        return chance
    # The least gap shows how finely the column is recorded, and so how many values lie between
    # those that were seen.
    gaps = np.diff(values / 2)
    return chance * gaps.min() / np.median(gaps)


def _originals(first: Rows, chance: float) -> Rows:
    """`originals`, given each row's first equal one and the chance that two rows agree."""
    size = len(first)
    counts = np.bincount(first, minlength=size)
    agreeing = (counts * (counts - 1.0)).sum() / (size * (size - 1.0))
    if agreeing > DEPENDENCE * chance:
        favoured = counts[first] > max(FEW_VALUES, FAVOURED * size)
        return np.where(favoured, np.arange(size), first)

    # If every row occurs a multiple of k times, the table was copied k times over.
    complete = np.count_nonzero(counts) * chance >= COMPLETE
    times = 1 if complete else np.gcd.reduce(counts)
    order = np.argsort(first, kind="stable")
    found = np.empty(size, int)
    found[order] = order[::times].repeat(times)
    return found
