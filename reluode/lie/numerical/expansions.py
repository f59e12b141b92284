"""Brackets as products of Taylor series.

The fields are expanded once at each point. A bracket is then a product of series that are one
order shorter, so the cost is polynomial in the length. The brackets [V_i, W] span the algebra, and
only a W whose series is independent of all earlier ones is needed.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode.fields.affine.systems import VectorFields
from reluode.lie import series
from reluode.lie.balls.enclosures import Enclosure, expand
from reluode.lie.numerical.growth import Level, Source, beyond, pivoted, require_finite
from reluode.lie.numerical.rounding import noise
from reluode.lie.numerical.twins import (
    SAFETY,
    SHAKE,
    SMALLEST,
    Jets,
    Matrix,
    as_columns,
    balanced,
    bulk,
    twin_series,
)
from reluode.lie.words import Word, witt

MAX_WORK = 2e10  # One length of brackets may take this many multiplications.
MAX_PAIRS = 6e6  # The product of two series may have this many terms.
MAX_ENTRIES = 4e7  # The series of the brackets of one length may hold this many numbers.
# After a plateau, lengths up to the first of these are tried while they take fewer multiplications
# than the second, and need no compilation.
LONGEST = 64
CHEAP = 2e6
SURPLUS = 2  # At the first depth, free fields would give this many times the brackets needed.
DEEPER = 4  # Each depth starts afresh, so it should take this many times the work of the last.
RADIUS_SHARE = 1 / 8  # The tolerance has a margin of its own, so this part of a radius is enough.
# A random projection onto this many more rows than there are columns keeps the rank. It pays if
# the matrix is so many times taller than that.
OVERSAMPLING = 16
TALL = 4

_twin_series = jax.jit(twin_series, static_argnums=(0, 2))


@dataclass
class Expansions(Source):
    """The brackets of the series that a subclass provides."""

    fields: VectorFields
    points: Points

    @property
    @abstractmethod
    def variables(self) -> int:
        """The number of coordinates in which the fields are expanded."""

    @abstractmethod
    def twins(self, order: int) -> Jets:
        """The series of the fields, beside their shaken copies."""

    def _work(self, order: int, words: int) -> float:
        each = series.bracket_work(self.variables, max(order, 0)) * self.variables
        return each * words * self.points.size

    def _affordable(self, order: int, words: int) -> bool:
        entries = 2 * series.size(self.variables, order + 1) * words * self.points.size
        pairs = series.size(2 * self.variables, order + 1)
        return (
            entries <= MAX_ENTRIES and pairs <= MAX_PAIRS and self._work(order, words) <= MAX_WORK
        )

    def depths(self, greatest: int, max_length: int) -> Iterator[int]:
        q = len(self.fields)

        def affordable(length: int) -> bool:
            return length <= max_length and self._affordable(length - 2, q * q)

        depth = min(2, max_length)
        while q > 1 and sum(witt(q, k + 1) for k in range(depth)) < SURPLUS * greatest:
            depth += 1
        while depth > 1 and not affordable(depth):
            depth -= 1
        yield depth
        while affordable(depth + 1):
            enough = DEEPER * self._work(depth, 1)
            depth += 1
            while affordable(depth + 1) and self._work(depth, 1) < enough:
                depth += 1
            yield depth

    def levels(self, depth: int) -> Iterator[Level]:
        q = len(self.fields)
        letters = self.twins(depth - 1)
        require_finite(np.isfinite(letters).all((0, 1, 2, 4)))
        level = letters
        earlier = letters[:, :, :0]
        words: list[Word] = [(i,) for i in range(q)]
        for order in range(depth - 2, -1, -1):
            yield words, as_columns(level)
            if not words:
                continue
            earlier = earlier[: len(level)]
            kept = _independent(level, earlier)
            if not self._affordable(order, q * len(kept)):
                return
            words = [(i, *words[k]) for i in range(q) for k in kept]
            level = level[:, :, kept]
            if words:
                earlier = np.concatenate([earlier, level], 2)
                lefts = (letters[: len(level), :, [i]] for i in range(q))
                brackets = [_bracket(left, level, self.variables, order) for left in lefts]
                level = _scaled(np.concatenate(brackets, 2))
        yield words, as_columns(level)


@dataclass
class JaxExpansions(Expansions):
    """Series of any smooth JAX function. Each order is compiled anew."""

    @property
    def variables(self) -> int:
        return self.fields.m

    def twins(self, order: int) -> Jets:
        return np.asarray(_twin_series(self.fields, self.points, order))


@dataclass
class BallExpansions(Expansions):
    """Series in ball arithmetic, whose radii say how much each coefficient is to be shaken.
    Nothing is compiled, and only the coordinates that are `used` are variables.

    The radii take each coordinate to be good to its own last digits. A `wary` source also allows
    for the rounding of the larger numbers from which a small coordinate may have come.
    """

    radius: Points
    used: Sequence[int]
    wary: bool

    @property
    def variables(self) -> int:
        return len(self.used)

    def twins(self, order: int) -> Jets:
        balls = Enclosure(self.points, self.radius)
        mid, radius = expand(self.fields.functions, balls, self.used, order)
        sizes = np.abs(mid) + radius * (RADIUS_SHARE / EPS)
        if self.wary:
            sizes += bulk(mid, self.points, self.variables, order)
        return _scaled(np.stack([mid, mid + SHAKE * noise(mid.shape) * sizes], -1))

    def is_cheap(self, depth: int) -> bool:
        return depth <= LONGEST and self._work(depth - 2, len(self.fields) ** 2) < CHEAP


def _bracket(v: Jets, w: Jets, m: int, order: int) -> Jets:
    """The two terms of [V, V] cancel in both twins, and would leave rounding that no difference
    shows. So one term is shaken as well."""
    return series.along(w, v, m, order) * [1, 1 + SHAKE] - series.along(v, w, m, order)


def _scaled(jets: Jets) -> Jets:
    """Each bracket at size 1, so that long ones stay within the range of floats."""
    sizes = np.abs(jets).max((0, 1, 3, 4), keepdims=True, where=np.isfinite(jets), initial=SMALLEST)
    return jets / sizes


def _independent(level: Jets, earlier: Jets) -> Int[np.ndarray, " kept"]:
    """Brackets whose series, with the earlier ones, span all of this level's to within rounding."""
    jets = np.concatenate([earlier, level], 2)
    old = earlier.shape[2]
    twins = np.moveaxis(jets, 2, 3).reshape(-1, jets.shape[2], 2)
    twins = twins[twins.any((1, 2))]
    if not len(twins):
        return np.zeros(0, int)
    values, errors = balanced(twins)
    rows = values.shape[1] + OVERSAMPLING
    if len(values) > TALL * rows:
        projection = np.random.default_rng(0).random((rows, len(values))) - 0.5
        values = projection @ values
        errors = projection @ errors
    tolerance = SAFETY * np.linalg.norm(errors, axis=0).max()

    def above_tolerance(matrix: Matrix) -> Int[np.ndarray, " kept"]:
        order, distances = pivoted(matrix)
        return order[: (distances > tolerance).sum()]

    known = values[:, above_tolerance(values[:, :old])] if old else values[:, :0]
    return above_tolerance(beyond(values[:, old:], known))
