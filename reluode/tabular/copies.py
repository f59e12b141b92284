"""Which equal rows are copies of one observation, and which are separate ones that agree.

New rows never repeat a copy, so a score is honest only if copies are held out together. But where
the source has few different rows, they agree by chance, and new rows will agree with them too.
"""

import math

import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points, first_equal_row

Rows = Int[np.ndarray, " N"]
Counts = Int[np.ndarray, " distinct"]

# Rows agree by chance if they do so at most this many times as often as independent columns would
# make them. The factor leaves room for columns that depend on each other.
DEPENDENCE = 3
# A column with at most this many values is taken to have no others, however they are spaced.
FEW_VALUES = 20
# Measurements are seldom resampled to more than this many copies of each, and labelled rows are
# seldom resampled to more than the second number, except those of a rare class.
MOST_COPIES = 20
MOST_LABELLED_COPIES = 6
# This share of a column's gaps may be due to stray values, such as an imputed mean.
STRAYS = 0.05
# One or two rows that fill this share of a table, in more places than copies would, are values
# that the source really favours, such as the zeros of an idle machine.
FAVOURED = 0.05
MOST_FAVOURED = 2
# This share stands for "nearly all", which allows for a few rows that were added or deleted.
NEARLY_ALL = 0.9


def originals(x: Points, y: Points, labelled: bool = False) -> Rows:
    """For each row, the first row of the same observation. The values must be free of rounding.
    The targets y may have no columns, or if the rows are `labelled` one column of classes."""
    alone = np.arange(len(x))
    same_point = first_equal_row(x)
    if (same_point == alone).all():
        return alone
    first = first_equal_row(np.column_stack([same_point, y]))
    counts = np.bincount(first)
    distinct = counts[counts > 0]
    # Targets make rows differ only if equal points can have different ones.
    columns = [*x.T, *y.T] if (first != same_point).any() else x.T
    chance = math.prod(map(_chance_of_agreeing, columns))
    agreeing = (distinct * (distinct - 1.0)).sum() / (len(x) * (len(x) - 1.0))
    if agreeing <= DEPENDENCE * chance:
        # If nearly all possible rows occur, there are no new ones, whether or not it was copied.
        complete = len(distinct) * chance >= NEARLY_ALL
        return alone if complete else _in_bundles(first, _times_copied(distinct))
    if _look_drawn(x, distinct, labelled):
        return _in_bundles(first, _times_copied(distinct))
    favoured = counts > max(MOST_COPIES, FAVOURED * len(x))
    return np.where(favoured[first] & (favoured.sum() <= MOST_FAVOURED), alone, first)


def _chance_of_agreeing(column: Float[np.ndarray, " N"]) -> float:
    """The chance that two separate observations have the same value in this column."""
    values, counts = np.unique(column, return_counts=True)
    chance = ((counts / len(column)) ** 2).sum()
    if len(values) <= FEW_VALUES:
        return chance
    # The least gaps show how finely the column is recorded, and so how many values lie between
    # those that were seen.
    gaps = np.diff(values / 2)
    return chance * np.quantile(gaps, STRAYS, method="higher") / np.median(gaps)


def _look_drawn(x: Points, counts: Counts, labelled: bool) -> bool:
    """Whether the rows look drawn again and again from a short list, as the attributes of some
    shops would be, or the answers to related questions."""
    # Such counts have a variance of at least their mean. Half is asked, as it is known roughly.
    if counts.var() < counts.mean() / 2 or counts[counts > 1].sum() < NEARLY_ALL * len(x):
        return False
    # Different rows of measurements do not share their values, and those of categories do.
    values = max(len(np.unique(column)) for column in x.T)
    if values <= min(FEW_VALUES, len(counts) / 2):
        return True
    return counts.mean() > (MOST_LABELLED_COPIES if labelled else MOST_COPIES)


def _times_copied(counts: Counts) -> int:
    """The number k, if nearly every row occurs a multiple of k times."""
    least = int(np.quantile(counts, 1 - NEARLY_ALL, method="lower"))
    return least if (counts % least == 0).mean() >= NEARLY_ALL else int(np.gcd.reduce(counts))


def _in_bundles(first: Rows, size: int) -> Rows:
    """For each row, the first of its bundle, where equal rows are cut into bundles of this size."""
    order = np.argsort(first, kind="stable")
    place = np.arange(len(first))
    turn = place - np.searchsorted(first[order], first[order])
    found = np.empty(len(first), int)
    found[order] = order[place - turn % size]
    return found
