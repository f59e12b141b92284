"""`hormander_rank`: can these fields steer these points in every direction?"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from reluode._base import checks
from reluode._base.errors import ReluodeError, RowError
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.lie.exact import exact_rank
from reluode.lie.numerical import numerical_rank
from reluode.lie.words import Bracket, bracket_name

Method = Literal["auto", "exact", "numerical"]
MAX_DIMENSION = 5000


@dataclass(frozen=True, eq=False)
class Rank:
    """The rank of the brackets at a tuple of points, out of `dimension` = N·m.

    `growth[k]` is the rank up to length k + 1, and `brackets` span it. Unless the verdict is
    "full", or the algebra closed, these are lower bounds. `proved` says that the verdict does not
    rest on a tolerance. A numerical rank counts the `singular_values` above `tolerance`.
    """

    dimension: int
    growth: tuple[int, ...]
    brackets: tuple[Bracket, ...]
    verdict: Literal["full", "deficient", "undecided"]
    proved: bool
    reason: str
    singular_values: np.ndarray | None = None
    tolerance: float | None = None
    equal_rows: tuple[int, ...] = ()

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
    points: Any,
    method: Method = "auto",
    *,
    max_length: int | None = None,
    budget: float = 60.0,
) -> Rank:
    """The rank at the points [N, m] of the Lie algebra of the N-point stacked system.

    "exact" is for polynomial fields, and is the default for them. "numerical" takes any smooth
    JAX functions. No new brackets are begun after `budget` seconds.
    """
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_positive(budget, "the time budget")
    length = 10**6 if max_length is None else max_length
    checks.require_count(length, "max_length")
    x = checks.as_points(points)
    checks.require_size(x.size, "the stacked state", MAX_DIMENSION)
    system, deadline = as_fields(fields, x.shape[1]), time.monotonic() + budget
    first = checks.first_equal_row(x)
    rows = np.flatnonzero(first == np.arange(len(x)))
    inside = (
        system.radius == np.inf or (np.linalg.norm(x, axis=1) < system.radius * (1 - 1e-12)).all()
    )
    polynomials = system.polynomials if inside and method != "numerical" else None
    if method == "exact" and polynomials is None:
        raise ReluodeError(
            "an exact rank needs polynomial fields, with every point inside their cutoff"
        )

    found: Any
    extras: dict[str, Any] = {}
    if polynomials is not None:
        found = exact_rank(polynomials, x[rows], length, deadline)
    else:
        checks.require_float64("A numerical rank")
        try:
            found = numerical_rank(system, x[rows], length, deadline)
        except RowError as error:
            raise RowError(rows[list(error.rows)], error.cause) from None
        extras = {"singular_values": found.singular_values, "tolerance": found.tolerance}

    verdict: Any
    if len(rows) < len(x):
        j = int((first != np.arange(len(x))).argmax())
        verdict, reason = "deficient", "two points coincide, and every control moves them together"
        extras["equal_rows"] = (int(first[j]), j)
    elif found.growth[-1] == x.size:
        how = "in exact arithmetic" if polynomials else "above the tolerance"
        verdict, reason = (
            "full",
            f"brackets up to length {len(found.growth)} span every direction {how}",
        )
    elif polynomials and found.closed_dimension is not None:
        verdict, reason = "deficient", f"the algebra closes at dimension {found.closed_dimension}"
    else:
        verdict, reason = (
            "undecided",
            found.stopped or f"only brackets up to length {length} were tried",
        )
    proved = verdict == "deficient" or (verdict == "full" and polynomials is not None)
    return Rank(x.size, tuple(found.growth), tuple(found.words), verdict, proved, reason, **extras)
