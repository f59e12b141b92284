"""The exact rank of the brackets of polynomial fields at rational points.

Reducing modulo a prime can only lower a rank, so full rank modulo a prime proves full rank.
A deficit is proved only over the rationals, once the algebra has closed.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Shaped

from reluode.fields.polynomials import PolynomialField
from reluode.lie.algebra import Algebra, Element, Polynomial, residue
from reluode.lie.readings import Reading
from reluode.lie.words import Span

PRIMES = (2147483629, 2147483587, 2147483579, 2147483563)  # Their products fit in int64.
MAX_MATRIX = 40_000_000

Values = Shaped[np.ndarray, " n"]  # Its entries are residues, or FLINT's rationals.


def exact_rank(
    fields: Sequence[PolynomialField],
    readings: list[Reading],
    greatest: int,
    max_length: int,
    deadline: float,
) -> Span:
    """The span in the reading of least rank. The points must be distinct in every reading, and
    the search ends at the rank `greatest`, which none can pass."""
    found = _rank(
        Algebra(fields, _prime(fields, readings), deadline), readings, greatest, max_length
    )
    if found.closed_dimension is None:
        return found
    return _rank(Algebra(fields, None, deadline), readings, greatest, max_length)


def _prime(fields: Sequence[PolynomialField], readings: list[Reading]) -> int | None:
    """A prime under which no number blows up, no coefficient vanishes and no two points meet."""
    units = [c.numerator * c.denominator for v in fields for p in v.components for _, c in p]
    units += [x.denominator for points in readings for x in points.flat]
    for p in PRIMES:
        if all(unit % p for unit in units) and all(
            len({tuple(residue(x, p) for x in row) for row in points}) == len(points)
            for points in readings
        ):
            return p
    return None


def _rank(algebra: Algebra, readings: list[Reading], greatest: int, max_length: int) -> Span:
    matrices, size = [_Matrix(algebra, points) for points in readings], readings[0].size
    elements: list[Element] = []
    ends, levels, wanted = (
        [],
        itertools.islice(algebra.levels(), max_length),
        max(greatest, 1) * 1.02,
    )
    while True:
        for level in levels:
            elements += level
            ends.append(len(elements))
            if len(elements) >= wanted:
                break
        ended, found = len(elements) < wanted, [matrices[0].pivots(elements)]
        wanted = len(elements) * max(1.25, greatest / max(len(found[0]), 1))
        limited = algebra.exhausted or wanted * size > MAX_MATRIX
        # The other reading matters only once the first would end the search.
        if not (ended or limited or len(found[0]) >= greatest):
            continue
        found += [matrix.pivots(elements) for matrix in matrices[1:]]
        pivots = min(found, key=len)
        growth = np.searchsorted(pivots, ends).tolist() or [0]
        words = [elements[k].word for k in pivots]
        if len(pivots) >= greatest:
            return Span(growth[: growth.index(len(pivots)) + 1], words)
        if ended or limited:
            cause = "longer brackets would pass the time budget or the size limit"
            closed = len(elements) if algebra.closed else None
            return Span(
                growth, words, cause if limited else None, closed, greatest in map(len, found)
            )


class _Matrix:
    """The values of the elements at the points, with a column for each element."""

    def __init__(self, algebra: Algebra, points: Reading) -> None:
        self.prime, self.m = algebra.prime, points.shape[1]
        numbers = [[algebra.number(x) for x in column] for column in points.T]
        self.x = np.array(numbers, np.int64 if self.prime else object)
        self.monomials = {(0,) * self.m: np.ones_like(self.x[0])}
        self.columns: list[Values] = []

    def _reduced(self, values: Values) -> Values:
        return values % self.prime if self.prime else values

    def _monomial(self, exponents: tuple[int, ...]) -> Values:
        chain = []
        while exponents not in self.monomials:
            j = max(range(self.m), key=exponents.__getitem__)
            chain.append((exponents, j))
            exponents = (*exponents[:j], exponents[j] - 1, *exponents[j + 1 :])
        value = self.monomials[exponents]
        for exponents, j in reversed(chain):
            value = self.monomials[exponents] = self._reduced(value * self.x[j])
        return value

    def column(self, field: Polynomial) -> Values:
        column = np.zeros_like(self.x)
        for powers, c in zip(field.monoms(), field.coeffs(), strict=True):
            powers = tuple(map(int, powers))
            term = self._monomial(powers[: self.m]) * (int(c) if self.prime else c)
            column[powers.index(1, self.m) - self.m] += self._reduced(term)
        return self._reduced(column).ravel()

    def pivots(self, elements: list[Element]) -> list[int]:
        """The first independent columns."""
        self.columns += [self.column(element.field) for element in elements[len(self.columns) :]]
        return _pivots(np.stack(self.columns, 1).tolist(), self.prime) if self.columns else []


def _pivots(rows: list[list], prime: int | None) -> list[int]:
    import flint

    # FLINT reads a list of integers faster than a list of residues.
    matrix = flint.nmod_mat(flint.fmpz_mat(rows), prime) if prime else flint.fmpq_mat(rows)
    echelon, rank = matrix.rref()
    pivots: list[int] = []
    for k in range(len(rows[0])):
        if len(pivots) < rank and echelon[len(pivots), k] != 0:
            pivots.append(k)
    return pivots


def point_pivots(fields: Sequence[PolynomialField], points: Reading) -> list[list[int]]:
    """At each point by itself, the first fields that are independent over the rationals."""
    if not fields:
        return [[] for _ in points]
    algebra = Algebra(fields)
    values = np.stack(list(map(_Matrix(algebra, points).column, algebra.generators)), 1)
    blocks = values.reshape(-1, len(points), len(fields)).swapaxes(0, 1)
    return [_pivots(rows, None) for rows in blocks.tolist()]


def moving(fields: Sequence[PolynomialField], points: Reading) -> Bool[np.ndarray, " N"]:
    """At each point, whether some field is not zero."""
    moves = np.zeros(len(points), bool)
    for field in fields:
        if len(resting := np.flatnonzero(~moves)):
            moves[resting] = list(map(bool, point_pivots([field], points[resting])))
    return moves
