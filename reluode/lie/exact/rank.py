"""The exact rank of the brackets of polynomial fields at rational points.

Reducing modulo a prime can only lower a rank, so full rank modulo a prime proves full rank.
A deficit is proved only over the rationals, once the algebra has closed.
"""

import itertools
import time
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Shaped

from reluode.fields.affine.polynomials import PolynomialField
from reluode.lie.exact.algebra import Algebra, Element, Polynomial, residue
from reluode.lie.exact.echelon import BLOCK, Echelon
from reluode.lie.readings.points import Reading
from reluode.lie.span import Span

PRIMES = (2147483629, 2147483587, 2147483579, 2147483563)  # Their products fit in int64.
MAX_MATRIX = 40_000_000  # So many values of brackets take about a third of a GB.

Values = Shaped[np.ndarray, " n"]  # Its entries are residues, or FLINT's rationals.


def exact_rank(
    fields: Sequence[PolynomialField],
    readings: list[Reading],
    greatest: int,
    max_length: int,
    deadline: float,
) -> Span:
    """The span in the reading of least rank. The points must be distinct in every reading, and
    the work ends at the rank `greatest`, which none can pass."""
    modular = Algebra(fields, _prime(fields, readings), deadline)
    found = _rank(modular, readings, greatest, max_length)
    if found.closed_dimension is None:
        return found
    return _rank(Algebra(fields, None, deadline), readings, greatest, max_length)


def _prime(fields: Sequence[PolynomialField], readings: list[Reading]) -> int | None:
    """A prime under which no number blows up, no coefficient vanishes and no two points meet."""
    units = [c.numerator * c.denominator for v in fields for p in v.components for _, c in p]
    units += [x.denominator for points in readings for x in points.flat]
    for p in PRIMES:
        if all(unit % p for unit in units) and all(_distinct(points, p) for points in readings):
            return p
    return None


def _distinct(points: Reading, prime: int) -> bool:
    return len({tuple(residue(x, prime) for x in row) for row in points}) == len(points)


def _rank(algebra: Algebra, readings: list[Reading], greatest: int, max_length: int) -> Span:
    matrices = [_Matrix(algebra, points) for points in readings]
    elements: list[Element] = []
    ends: list[int] = []  # For each length, this is the number of elements up to it.
    done = 0  # So many elements have been evaluated.
    limited = False

    def fewest() -> list[int]:
        return min((matrix.pivots for matrix in matrices), key=len)

    def catch_up() -> bool:
        """Evaluate the waiting elements until the rank is reached. False if the time ran out."""
        nonlocal done
        while done < len(elements) and len(fewest()) < greatest:
            block = elements[done : done + BLOCK] if algebra.prime else elements[done:]
            for matrix in matrices:
                matrix.extend(block)
            done += len(block)
            if done < len(elements) and time.monotonic() > algebra.deadline:
                return False
        return True

    for level in itertools.islice(algebra.levels(), max_length):
        elements += level
        ends.append(len(elements))
        # Elements wait until they could complete the rank, or fill a block.
        if len(elements) - done >= min(BLOCK, greatest - len(fewest())):
            limited = not catch_up() or len(elements) * readings[0].size > MAX_MATRIX
            if limited or len(fewest()) >= greatest:
                break
    else:
        limited = not catch_up() or algebra.exhausted
    pivots = fewest()
    if len(pivots) >= greatest:
        growth = np.searchsorted(pivots, ends).tolist() or [0]
        return Span(growth[: growth.index(len(pivots)) + 1], [elements[k].word for k in pivots])
    growth = np.searchsorted(pivots, [end for end in ends if end <= done]).tolist() or [0]
    return Span(
        growth,
        [elements[k].word for k in pivots[: growth[-1]]],
        stopped="longer brackets would pass the time budget or the size limit" if limited else None,
        closed_dimension=len(elements) if algebra.closed and not limited else None,
        ambiguous=any(len(matrix.pivots) == greatest for matrix in matrices),
    )


class _Matrix:
    """The values of the elements at the points, with a column for each element. `pivots`
    lists the first independent columns."""

    def __init__(self, algebra: Algebra, points: Reading) -> None:
        self.prime = algebra.prime
        self.m = points.shape[1]
        numbers = [[algebra.number(x) for x in column] for column in points.T]
        self.x = np.array(numbers, np.int64 if self.prime else object)
        self.monomials = {(0,) * self.m: np.ones_like(self.x[0])}
        self.columns: list[Values] = []
        self.pivots: list[int] = []
        self.count = 0
        self.echelon = Echelon(self.prime) if self.prime else None

    def _reduced(self, values: Values) -> Values:
        return values % self.prime if self.prime else values

    def _monomial(self, exponents: tuple[int, ...]) -> Values:
        """Its values at the points, from the nearest monomial below it that is known."""
        chain = []
        while exponents not in self.monomials:
            j = max(range(self.m), key=exponents.__getitem__)
            chain.append((exponents, j))
            exponents = (*exponents[:j], exponents[j] - 1, *exponents[j + 1 :])
        value = self.monomials[exponents]
        for exponents, j in reversed(chain):
            value = self._reduced(value * self.x[j])
            self.monomials[exponents] = value
        return value

    def column(self, field: Polynomial) -> Values:
        column = np.zeros_like(self.x)
        for powers, c in zip(field.monoms(), field.coeffs(), strict=True):
            powers = tuple(map(int, powers))
            term = self._monomial(powers[: self.m]) * (int(c) if self.prime else c)
            component = powers.index(1, self.m) - self.m  # The term's factor e_i names it.
            column[component] += self._reduced(term)
        return self._reduced(column).ravel()

    def extend(self, elements: list[Element]) -> None:
        columns = [self.column(element.field) for element in elements]
        if self.echelon:
            self.pivots += [self.count + k for k in self.echelon.extend(np.stack(columns))]
        else:
            self.columns += columns
            self.pivots = _rational_pivots(np.stack(self.columns, 1).tolist())
        self.count += len(columns)


def _rational_pivots(rows: list[list]) -> list[int]:
    import flint

    echelon, rank = flint.fmpq_mat(rows).rref()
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
    return [_rational_pivots(rows) for rows in blocks.tolist()]


def moving(fields: Sequence[PolynomialField], points: Reading) -> Bool[np.ndarray, " N"]:
    """At each point, whether some field is not zero."""
    moves = np.zeros(len(points), bool)
    for field in fields:
        resting = np.flatnonzero(~moves)
        if len(resting):
            moves[resting] = list(map(bool, point_pivots([field], points[resting])))
    return moves
