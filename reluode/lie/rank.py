"""`hormander_rank`: can these fields steer these points in every direction?"""

import time
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, get_args

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base import checks
from reluode._base.errors import ReluodeError, RowError
from reluode._base.results import Result
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.lie.algebra import Verdict
from reluode.lie.exact import exact_rank
from reluode.lie.numerical import numerical_rank
from reluode.lie.readings import Reading, readings
from reluode.lie.words import Bracket, Word, bracket_name, nested

Method = Literal["auto", "exact", "numerical"]
MAX_DIMENSION = 5000


class Rank(Result):
    """The rank of the brackets at a tuple of points, out of `dimension` = N·m.

    `growth[k]` is the rank up to length k + 1, and `brackets` span it. Unless the verdict is
    "full", or the algebra closed, these are lower bounds. `proved` says that the verdict does not
    rest on a tolerance. A numerical rank counts the `singular_values` above `tolerance`.
    """

    dimension: int = eqx.field(static=True)
    growth: tuple[int, ...] = eqx.field(static=True)
    _words: tuple[Word, ...] = eqx.field(static=True)
    verdict: Verdict = eqx.field(static=True)
    proved: bool = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    equal_rows: tuple[int, ...] = eqx.field(static=True)
    singular_values: Float[np.ndarray, " r"] | None = None
    tolerance: float | None = None

    @property
    def ok(self) -> bool:
        return self.verdict == "full"

    @property
    def brackets(self) -> tuple[Bracket, ...]:
        return tuple(map(nested, self._words))

    @property
    def rank(self) -> int:
        return self.growth[-1]

    @property
    def words(self) -> list[str]:
        return [bracket_name(bracket) for bracket in self.brackets]

    def __repr__(self) -> str:
        return (
            f"Rank({self.verdict}, {self.rank} of {self.dimension}, "
            f"proved={self.proved}: {self.reason})"
        )


def hormander_rank(
    fields: VectorFields | Sequence[VectorField],
    points: ArrayLike,
    method: Method = "auto",
    *,
    max_length: int | None = None,
    budget: float = 60.0,
) -> Rank:
    """The rank at the points [N, m] of the Lie algebra of the N-point stacked system.

    "exact" is for polynomial fields, and is the default for them. "numerical" takes any smooth
    JAX functions. No new brackets are begun after `budget` seconds. Integers and fractions are
    taken exactly, and a proof about floats holds both for their binary values and as they print.
    """
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_positive(budget, "the time budget")
    length = 10**6 if max_length is None else max_length
    checks.require_count(length, "max_length")
    x = checks.as_points(points)
    checks.require_size(x.size, "the stacked state", MAX_DIMENSION)
    system, deadline = as_fields(fields, x.shape[1]), time.monotonic() + budget
    exact = readings(points, x.shape)
    # For each reading and each row, this is the first row that equals it.
    firsts = np.array([_first_equal_rows(reading) for reading in exact])
    distinct = (firsts == np.arange(len(x))).all(0)
    coincident = (firsts == firsts[0]).all(0) & ~distinct
    rows = np.flatnonzero(distinct)
    inside = system.radius == np.inf or all(
        ((reading**2).sum(1) < Fraction(system.radius) ** 2).all() for reading in exact
    )
    polynomials = system.polynomials if inside and method != "numerical" else None
    if polynomials is not None:
        found = exact_rank(polynomials, [reading[rows] for reading in exact], length, deadline)
    elif method == "exact":
        raise ReluodeError(
            "an exact rank needs polynomial fields, with every point inside their cutoff"
        )
    else:
        checks.require_float64("A numerical rank")
        try:
            found = numerical_rank(system, x[rows], length, deadline)
        except RowError as error:
            raise RowError(rows[list(error.rows)], error.cause) from None

    verdict: Verdict = "undecided"
    reason = found.stopped or f"only brackets up to length {length} were tried"
    if coincident.any():
        verdict, reason = "deficient", "two points coincide, and every control moves them together"
    elif found.growth[-1] == x.size:
        how = "in exact arithmetic" if polynomials else "above the tolerance"
        reason = f"brackets up to length {len(found.growth)} span every direction {how}"
        verdict = "full"
    elif not distinct.all() or found.ambiguous:
        reason = (
            "the rank depends on whether the points are read as decimals or as binary floats; "
            "give them as fractions"
        )
    elif found.closed_dimension is not None:
        verdict, reason = "deficient", f"the algebra closes at dimension {found.closed_dimension}"
    return Rank(
        x.size,
        tuple(found.growth),
        tuple(found.words),
        verdict,
        verdict == "deficient" or (verdict == "full" and polynomials is not None),
        reason,
        tuple(int(row) for j in np.flatnonzero(coincident)[:1] for row in (firsts[0, j], j)),
        found.singular_values,
        found.tolerance,
    )


def _first_equal_rows(points: Reading) -> list[int]:
    seen: dict[tuple[tuple[int, int], ...], int] = {}  # Pairs hash much faster than Fractions.
    rows = (tuple(map(Fraction.as_integer_ratio, row)) for row in points)
    return [seen.setdefault(row, i) for i, row in enumerate(rows)]
