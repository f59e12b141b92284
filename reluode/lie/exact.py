"""Proofs about polynomial fields: the rank at given points, and what the fields generate.

Floats are rationals, and reducing modulo a prime can only lower a rank. So full rank modulo a
prime proves full rank. A deficit is proved only over the rationals, once the algebra has closed.
"""

import itertools
import math
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from reluode._base.checks import require_count, require_positive
from reluode._base.errors import ReluodeError
from reluode.fields.polynomials import PolynomialField
from reluode.fields.systems import VectorFields
from reluode.lie.algebra import Algebra, Element
from reluode.lie.words import Bracket

PRIMES = (2147483629, 2147483587, 2147483579, 2147483563)  # below 2³¹, so products fit int64
MAX_MATRIX = 40_000_000


class ExactRank(NamedTuple):
    growth: list[int]
    words: list[Bracket]
    closed_dimension: int | None  # of the algebra, if it is proved to close; the rank is then exact
    stopped: str | None


def exact_rank(
    fields: Sequence[PolynomialField], points: np.ndarray, max_length: int, deadline: float
) -> ExactRank:
    """For distinct points."""
    found = _rank(Algebra(fields, _prime(fields, points), deadline), points, max_length)
    if found.closed_dimension is None or found.growth[-1] == points.size:
        return found._replace(closed_dimension=None)
    return _rank(Algebra(fields, None, deadline), points, max_length)


def _prime(fields: Sequence[PolynomialField], points: np.ndarray) -> int | None:
    """A prime under which no coefficient vanishes or blows up, and no two points meet."""
    numbers = [
        c.numerator * c.denominator for v in fields for terms in v.components for _, c in terms
    ]
    ratios = [[x.as_integer_ratio() for x in row] for row in points.tolist()]
    for p in PRIMES:
        images = {tuple(a * pow(b, -1, p) % p for a, b in row) for row in ratios}
        if len(images) == len(points) and all(number % p for number in numbers):
            return p
    return None


def _rank(algebra: Algebra, points: np.ndarray, max_length: int) -> ExactRank:
    values = _Values(algebra, points)
    elements: list[Element] = []
    ends, levels, wanted = [], itertools.islice(algebra.levels(), max_length), points.size * 1.02
    while True:
        for level in levels:
            elements += level
            ends.append(len(elements))
            if len(elements) >= wanted:
                break
        over = len(elements) < wanted or algebra.exhausted
        pivots = values.pivots(elements)
        growth = np.searchsorted(pivots, ends).tolist() or [0]
        words = [elements[k].word for k in pivots]
        if len(pivots) == points.size:
            return ExactRank(growth[: growth.index(points.size) + 1], words, None, None)
        wanted = len(elements) * max(1.25, points.size / max(len(pivots), 1))
        if algebra.exhausted or wanted * points.size > MAX_MATRIX:
            return ExactRank(
                growth, words, None, "longer brackets would pass the time budget or the size limit"
            )
        if over:
            return ExactRank(growth, words, len(elements) if algebra.closed else None, None)


class _Values:
    """The matrix of the elements' values at the points, grown a column at a time."""

    def __init__(self, algebra: Algebra, points: np.ndarray) -> None:
        self.prime, (self.n, self.m) = algebra.prime, points.shape
        numbers = [[algebra.number(Fraction(x)) for x in column] for column in points.T.tolist()]
        self.x = np.array(numbers, np.int64 if self.prime else object)
        self.monomials = {(0,) * self.m: np.ones_like(self.x[0])}
        self.columns: list[np.ndarray] = []

    def _reduced(self, values: np.ndarray) -> np.ndarray:
        return values % self.prime if self.prime else values

    def _monomial(self, exponents: tuple[int, ...]) -> np.ndarray:
        chain = []
        while exponents not in self.monomials:
            j = max(range(self.m), key=exponents.__getitem__)
            chain.append((exponents, j))
            exponents = (*exponents[:j], exponents[j] - 1, *exponents[j + 1 :])
        value = self.monomials[exponents]
        for exponents, j in reversed(chain):
            value = self.monomials[exponents] = self._reduced(value * self.x[j])
        return value

    def _column(self, field: Any) -> np.ndarray:
        column = np.zeros_like(self.x)
        for powers, c in zip(field.monoms(), field.coeffs(), strict=True):
            powers = tuple(map(int, powers))
            term = self._monomial(powers[: self.m]) * (int(c) if self.prime else c)
            column[powers.index(1, self.m) - self.m] += self._reduced(term)
        return self._reduced(column).ravel()

    def pivots(self, elements: list[Element]) -> list[int]:
        """The first independent columns."""
        import flint

        self.columns += [self._column(element.field) for element in elements[len(self.columns) :]]
        if not self.columns:
            return []
        rows = np.stack(self.columns, 1).tolist()
        echelon, rank = (
            flint.nmod_mat(rows, self.prime) if self.prime else flint.fmpq_mat(rows)
        ).rref()
        pivots: list[int] = []
        for k in range(len(self.columns)):
            if len(pivots) < rank and echelon[len(pivots), k] != 0:
                pivots.append(k)
        return pivots


class Generation(NamedTuple):
    """`found` of the `dimension` polynomial fields are proved to lie in the algebra. The verdict
    is "full", "deficient" if the algebra closed without the rest, or "undecided"."""

    verdict: str
    found: int
    dimension: int

    def __bool__(self) -> bool:
        return self.verdict == "full"


def generates_polynomials(fields: VectorFields, degree: int, *, budget: float = 60.0) -> Generation:
    """Whether the brackets span every polynomial field up to this degree, over the rationals.

    Low degrees may need brackets of higher ones, so the working degree rises until the answer is
    known or `budget` seconds have passed.
    """
    require_count(degree, "the degree", 0)
    require_positive(budget, "the time budget")
    if getattr(fields, "polynomials", None) is None:
        raise ReluodeError("this check needs polynomial fields: see polynomial_fields")
    assert fields.polynomials is not None
    dimension, deadline = fields.m * math.comb(fields.m + degree, degree), time.monotonic() + budget
    cap, found = degree, 0
    while True:
        algebra = Algebra(fields.polynomials, None, deadline, cap)
        for _ in algebra.levels():
            # In echelon form by degree, the low leading terms count the low-degree fields.
            found = max(found, sum(sum(lead) - 1 <= degree for lead in algebra.basis))
            if found == dimension:
                return Generation("full", found, dimension)
        if algebra.closed or algebra.exhausted or time.monotonic() > deadline:
            return Generation("deficient" if algebra.closed else "undecided", found, dimension)
        cap += 1 + cap // 4
