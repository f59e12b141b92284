"""The growth of the numerical rank, through ever longer brackets.

A `Source` lists the brackets of each length, and `grow` counts the directions that they add.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float, Int

from reluode._base.errors import RowError
from reluode.lie.numerical.twins import Matrix, Twins, balanced, spectrum
from reluode.lie.span import UNLIMITED, Span
from reluode.lie.words import Word

# Unless a length is asked for, a plateau of this many lengths is the end, once more are costly.
PATIENCE = 8

OUT_OF_TIME = "the time budget ran out"
TOO_COSTLY = "longer brackets would cost too much"

# The brackets of one length, and their values.
Level = tuple[list[Word], Twins]


class Source(ABC):
    """A way to compute the brackets of some fields at some points."""

    @abstractmethod
    def depths(self, greatest: int, max_length: int) -> Iterator[int]:
        """Rising lengths to prepare for, up to what is affordable."""

    @abstractmethod
    def levels(self, depth: int) -> Iterator[Level]:
        """Brackets that span each length in turn. They end early if they would cost too much."""

    def is_cheap(self, depth: int) -> bool:
        """Whether this depth is worth trying even after a long plateau."""
        return False


def require_finite(finite: Bool[np.ndarray, " N"]) -> None:
    if not finite.all():
        raise RowError([finite.argmin()], "the fields are not finite and smooth at this point")


def grow(source: Source, greatest: int, max_length: int | None, deadline: float) -> Span:
    """Go deeper until the rank is `greatest`, or a limit is reached. A rank that stays level for
    some lengths may still rise, so no such plateau counts as a reason why it cannot."""
    best = Span([0], [])
    for depth in source.depths(greatest, max_length or UNLIMITED):
        plateau = best.growth.count(best.growth[-1]) - 1
        if max_length is None and plateau >= PATIENCE and not source.is_cheap(depth):
            return best
        found = _count(source.levels(depth), depth, greatest, deadline)
        if (found.growth[-1], len(found.growth)) < (best.growth[-1], len(best.growth)):
            # More rounding, or an early stop, must not take back what was clear before.
            longer = [best.growth[-1]] * (len(found.growth) - len(best.growth))
            found = best._replace(growth=best.growth + longer, stopped=found.stopped)
        best = found
        if best.growth[-1] >= greatest or best.stopped or depth == max_length:
            return best
        if time.monotonic() > deadline:
            return best._replace(stopped=OUT_OF_TIME)
    return best._replace(stopped=TOO_COSTLY)


def _count(levels: Iterator[Level], depth: int, greatest: int, deadline: float) -> Span:
    """The singular values say how many directions a length adds, and a pivoted QR factorisation
    which of its brackets add them."""
    blocks = []
    growth = []
    spanning = []
    chosen: list[int] = []
    stopped: str | None = TOO_COSTLY
    for words, block in levels:
        blocks.append(block)
        columns = np.concatenate(blocks, 1)
        if words:
            singular, tolerance = spectrum(columns)
        rank = min(int((singular > tolerance).sum()), greatest)
        if rank > len(chosen):
            values = balanced(columns)[0]
            old = columns.shape[1] - len(words)
            order, _ = pivoted(beyond(values[:, old:], values[:, chosen]))
            fresh = order[: rank - len(chosen)]
            chosen += (old + fresh).tolist()
            spanning += [words[k] for k in fresh]
        growth.append(len(chosen))
        if len(chosen) == greatest or len(growth) == depth:
            stopped = None
            break
        if time.monotonic() > deadline:
            stopped = OUT_OF_TIME
            break
    return Span(growth, spanning, stopped, singular_values=singular, tolerance=float(tolerance))


def beyond(new: Matrix, known: Matrix) -> Matrix:
    """The part of the new columns that is orthogonal to the known ones."""
    basis = np.linalg.qr(known)[0]
    return new - basis @ (basis.T @ new)


def pivoted(matrix: Matrix) -> tuple[Int[np.ndarray, " columns"], Float[np.ndarray, " r"]]:
    """The columns, most independent first, and the distance of each from those before it."""
    r, order = scipy.linalg.qr(matrix, mode="r", pivoting=True)
    return order, np.abs(np.diag(r))
