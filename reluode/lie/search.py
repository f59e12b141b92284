"""The search through ever longer brackets in floating point.

A `Source` lists the brackets of each length, and `search` counts the directions that they add.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float, Int

from reluode._base.checks import Points
from reluode._base.errors import RowError
from reluode._base.floats import EPS
from reluode.fields.affine.systems import VectorFields
from reluode.lie import numerical, series
from reluode.lie.ball_series import Enclosure, expand
from reluode.lie.numerical import SAFETY, SHAKE, Jets, Matrix, Twins, as_columns, balanced
from reluode.lie.rounding import noise
from reluode.lie.words import Span, Word, witt

MAX_WORK = 2e10  # One length of brackets may take this many multiplications.
MAX_PAIRS = 6e6  # The product of two series may have this many terms.
MAX_ENTRIES = 4e7  # The series of the brackets of one length may hold this many numbers.
# Unless a length is asked for, the search goes on for this many lengths that add no direction.
# It goes further, up to `LONGEST`, while that takes fewer multiplications than `CHEAP`.
PATIENCE = 8
LONGEST = 64
CHEAP = 2e6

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
        return False


def require_finite(finite: Bool[np.ndarray, " N"]) -> None:
    if not finite.all():
        raise RowError([finite.argmin()], "the fields are not finite and smooth at this point")


def search(source: Source, greatest: int, max_length: int | None, deadline: float) -> Span:
    """Go deeper until the rank is `greatest`, or a limit is reached. A rank that stays level for
    some lengths may still rise, so no such plateau counts as a reason why it cannot."""
    best = Span([0], [])
    for depth in source.depths(greatest, max_length or 10**6):
        level = len(best.growth) - best.growth.index(best.growth[-1]) - 1
        if max_length is None and level >= PATIENCE and not source.is_cheap(depth):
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
    blocks = []
    spanning = []
    growth = [0]
    chosen: list[int] = []
    stopped: str | None = TOO_COSTLY
    for words, block in levels:
        blocks.append(block)
        columns = np.concatenate(blocks, 1)
        if words:
            singular, tolerance = numerical.spectrum(columns)
        growth.append(min(max(growth[-1], int((singular > tolerance).sum())), greatest))
        if gain := growth[-1] - len(chosen):
            values = balanced(columns)[0]
            old = columns.shape[1] - len(words)
            fresh = _pivots(_beyond(values[:, old:], values[:, chosen]))[0][:gain]
            chosen += (old + fresh).tolist()
            spanning += [words[k] for k in fresh]
            growth[-1] = len(chosen)
        if growth[-1] == greatest or len(blocks) == depth:
            stopped = None
            break
        if time.monotonic() > deadline:
            stopped = OUT_OF_TIME
            break
    return Span(growth[1:], spanning, stopped, singular_values=singular, tolerance=float(tolerance))


def _beyond(new: Matrix, known: Matrix) -> Matrix:
    basis = np.linalg.qr(known)[0]
    return new - basis @ (basis.T @ new)


def _pivots(matrix: Matrix) -> tuple[Int[np.ndarray, " columns"], Float[np.ndarray, " r"]]:
    r, pivots = scipy.linalg.qr(matrix, mode="r", pivoting=True)
    return pivots, np.abs(np.diag(r))


_twin_series = jax.jit(numerical.twin_series, static_argnums=(0, 2))


@dataclass
class TaylorSeries(Source):
    """Brackets as products of Taylor series, which JAX expands."""

    fields: VectorFields
    points: Points

    @property
    def variables(self) -> int:
        return self.fields.m

    def twins(self, order: int) -> Jets:
        return np.asarray(_twin_series(self.fields, self.points, order))

    def _work(self, order: int, words: int) -> float:
        pairs = series.size(2 * self.variables, max(order, 0))
        return 4.0 * pairs * self.variables * words * self.points.size

    def _affordable(self, order: int, words: int) -> bool:
        entries = 2 * series.size(self.variables, order + 1) * words * self.points.size
        small = entries <= MAX_ENTRIES and series.size(2 * self.variables, order + 1) <= MAX_PAIRS
        return small and self._work(order, words) <= MAX_WORK

    def depths(self, greatest: int, max_length: int) -> Iterator[int]:
        q = len(self.fields)
        depth = min(2, max_length)

        def affordable(length: int) -> bool:
            return length <= max_length and self._affordable(length - 2, q * q)

        # The first depth is the one at which free fields would give twice the brackets needed.
        while q > 1 and sum(witt(q, k + 1) for k in range(depth)) < 2 * greatest:
            depth += 1
        while depth > 1 and not affordable(depth):
            depth -= 1
        yield depth
        while affordable(depth + 1):
            # Each depth starts afresh, so it is worth several times the work of the last.
            enough = 4 * self._work(depth, 1)
            depth = depth + 1
            while affordable(depth + 1) and self._work(depth, 1) < enough:
                depth += 1
            yield depth

    def levels(self, depth: int) -> Iterator[Level]:
        """Brackets [V_i, W] span the algebra, and only a W whose series is new is needed."""
        q = len(self.fields)
        level = self.twins(depth - 1)
        require_finite(np.isfinite(level).all((0, 1, 2, 4)))
        letters = level
        earlier = level[:, :, :0]
        words: list[Word] = [(i,) for i in range(q)]
        for order in range(depth - 2, -1, -1):
            yield words, as_columns(level)
            if not words:
                continue
            earlier = earlier[: len(level)]
            kept = _new(level, earlier)
            if not self._affordable(order, q * len(kept)):
                return
            words = [(i, *words[k]) for i in range(q) for k in kept]
            level = level[:, :, kept]
            if words:
                earlier = np.concatenate([earlier, level], 2)
                pairs = ((letters[: len(level), :, [i]], level) for i in range(q))
                parts = [_bracket(v, w, self.variables, order) for v, w in pairs]
                level = _scaled(np.concatenate(parts, 2))
        yield words, as_columns(level)


@dataclass
class BallTaylorSeries(TaylorSeries):
    """The same from series in ball arithmetic, whose radii say how much each coefficient is to be
    shaken. Nothing is compiled, and only the coordinates that are `used` are variables.

    The radii take each coordinate to be good to its own last digits. A `wary` search also allows
    for the rounding of the larger numbers from which a small coordinate may have come.
    """

    radius: Points
    used: Sequence[int]
    wary: bool

    @property
    def variables(self) -> int:
        return len(self.used)

    def twins(self, order: int) -> Jets:
        mid, radius = expand(
            self.fields.functions, Enclosure(self.points, self.radius), self.used, order
        )
        # The tolerance has a margin of its own, so a part of the radius is enough.
        sizes = np.abs(mid) + radius / (8 * EPS)
        if self.wary:
            sizes += numerical.bulk(mid, self.points, self.variables, order)
        return _scaled(np.stack([mid, mid + SHAKE * noise(mid.shape) * sizes], -1))

    def is_cheap(self, depth: int) -> bool:
        return depth <= LONGEST and self._work(depth - 2, len(self.fields) ** 2) < CHEAP


def _bracket(v: Jets, w: Jets, m: int, order: int) -> Jets:
    """The two terms of [V, V] cancel in both twins, and would leave rounding that no difference
    shows. So one term is shaken as well."""
    return series.along(w, v, m, order) * [1, 1 + SHAKE] - series.along(v, w, m, order)


def _scaled(jets: Jets) -> Jets:
    sizes = np.abs(jets).max((0, 1, 3, 4), keepdims=True, where=np.isfinite(jets), initial=1e-300)
    return jets / sizes


def _new(level: Jets, earlier: Jets) -> Int[np.ndarray, " kept"]:
    """Brackets whose series, with the earlier ones, span all of this level's to within rounding."""
    jets = np.concatenate([earlier, level], 2)
    old = earlier.shape[2]
    twins = np.moveaxis(jets, 2, 3).reshape(-1, jets.shape[2], 2)
    if not len(twins := twins[twins.any((1, 2))]):
        return np.zeros(0, int)
    values, errors = balanced(twins)
    if len(values) > 4 * (rows := values.shape[1] + 16):
        # A random projection keeps the rank, and has far fewer rows.
        sketch = np.random.default_rng(0).random((rows, len(values))) - 0.5
        values = sketch @ values
        errors = sketch @ errors
    floor = SAFETY * np.linalg.norm(errors, axis=0).max()

    def clear(matrix: Matrix) -> Int[np.ndarray, " kept"]:
        pivots, sizes = _pivots(matrix)
        return pivots[: (sizes > floor).sum()]

    known = values[:, clear(values[:, :old])] if old else values[:, :0]
    return clear(_beyond(values[:, old:], known))
