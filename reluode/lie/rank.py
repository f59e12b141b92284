"""`hormander_rank`: in how many directions can these fields move these points?"""

import time
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, get_args

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base import checks
from reluode._base.errors import ReluodeError, RowError
from reluode._base.results import Result
from reluode.fields.affine.systems import Invariant, VectorField, VectorFields, as_fields
from reluode.lie.balls.enclosures import Enclosure, expand, radii_of
from reluode.lie.balls.proof import enclose_words, independent
from reluode.lie.brackets import generators
from reluode.lie.exact.rank import exact_rank
from reluode.lie.formulas import Formulas, formulas
from reluode.lie.invariants import Limits, limits
from reluode.lie.numerical import jacfwd
from reluode.lie.numerical.expansions import BallExpansions, JaxExpansions
from reluode.lie.numerical.growth import OUT_OF_TIME, grow
from reluode.lie.readings.constants import rounding_radius
from reluode.lie.readings.points import Reading, readings
from reluode.lie.span import UNLIMITED, Span
from reluode.lie.words import Bracket, Word, bracket_name, nested

Method = Literal["auto", "exact", "ball", "numerical", "jacfwd"]
Route = Literal["exact", "ball", "numerical"]

MAX_DIMENSION = 5000  # Elimination takes the cube of N·m, and beyond this outlasts usual budgets.
MAX_REPEATS = 16  # `growth` keeps this many lengths after the last one that added a direction.
MAX_PROVED = 1000  # By default, no proof in ball arithmetic is tried for a greater rank.
WIDENING = 1.01  # This covers the rounding of a gap between two readings to a float.

HOW: dict[Route, str] = {
    "exact": "in exact arithmetic",
    "ball": "in ball arithmetic, at all points within rounding of those given",
    "numerical": "above the tolerance",
}


class Rank(Result):
    """The rank of the brackets at a tuple of points.

    Attributes:
        dimension: The number of directions in all, N·m.
        greatest: The greatest rank that the invariants, and points that coincide or rest, allow.
        growth: `growth[k]` is the rank up to length k + 1. A long run of equal ranks at the end is
            cut short. Unless the verdict is decided, these are lower bounds.
        length: The length up to which all brackets were tried.
        question: "controllability", or "accessibility" for a system with a drift.
        verdict: "full", or "accessible" under a drift, if the brackets span every direction. Either
            is followed by "on the level set" if they span all that the given invariants leave.
            Otherwise it is "deficient" or "undecided".
        proved: Whether the verdict rests on no tolerance.
        reason: The grounds of the verdict, in words.
        invariants: The polynomial invariants that were found, as text.
        equal_rows: Two points that coincide, if any do.
        singular_values: In floating point, those of the brackets' balanced matrix.
        tolerance: The singular values above this were counted.
    """

    dimension: int = eqx.field(static=True)
    greatest: int = eqx.field(static=True)
    growth: tuple[int, ...] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    _words: tuple[Word, ...] = eqx.field(static=True)
    question: str = eqx.field(static=True)
    verdict: str = eqx.field(static=True)
    proved: bool = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    invariants: tuple[str, ...] = eqx.field(static=True)
    equal_rows: tuple[int, ...] = eqx.field(static=True)
    singular_values: Float[np.ndarray, " r"] | None = None
    tolerance: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the brackets span every direction, or all that the given invariants leave, and
        that was checked: by a proof if `proved`, and otherwise against a numerical tolerance."""
        return self.verdict not in ("deficient", "undecided")

    @property
    def brackets(self) -> tuple[Bracket, ...]:
        """Brackets that span the rank, as `lie.bracket_field` takes them."""
        return tuple(map(nested, self._words))

    @property
    def rank(self) -> int:
        """The number of independent directions that were found."""
        return self.growth[-1]

    @property
    def words(self) -> list[str]:
        """The names of `brackets`, such as "[V1, V2]". V0 is the drift."""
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
    invariants: Invariant | Sequence[Invariant] | None = None,
    max_length: int | None = None,
    budget: float = 60.0,
) -> Rank:
    """The number of directions in which the fields and their brackets move N points together.

    Without a drift, full rank means that every nearby tuple of points can be reached. With one it
    means only accessibility: the tuples that can be reached have an interior.

    Args:
        fields: A system, or a list of JAX functions from Rᵐ to Rᵐ.
        points: The points [N, m], or one point [m] of a system. Integers and fractions are taken
            exactly. A proof about floats holds both for their binary values and as they print.
        method: "exact" proves the rank of polynomial fields, and "ball" that of fields written with
            elementary functions. "numerical" uses Taylor series and a tolerance, and "jacfwd" uses
            nested `jax.jacfwd` and a tolerance. "auto" takes the first of these that applies.
        invariants: Quantities that no field changes, each a JAX function of one point or a
            polynomial such as "x1^2 + x2^2". They are checked, and the verdict is then about their
            level set. By default they are the system's own, and `[]` gives none.
        max_length: The length of the longest brackets to try. By default the method's cost decides.
        budget: The seconds after which no new brackets are begun or evaluated.

    Returns:
        The rank, its growth with the length of the brackets, and the verdict.
    """
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_positive(budget, "the time budget")
    if max_length is not None:
        checks.require_count(max_length, "max_length")
    x = checks.as_points(points)
    # A vector is points on the line, unless the fields are known to need it as one point.
    x = x.T if np.shape(points) == (getattr(fields, "m", 1),) else x
    checks.require_size(x.size, "the stacked state", MAX_DIMENSION)
    system = as_fields(fields, x.shape[1])
    deadline = time.monotonic() + budget
    exact = readings(points, x.shape)
    # For each reading and each row, this is the first row that equals it.
    firsts = np.array([_first_equal_rows(reading) for reading in exact])
    distinct = (firsts == np.arange(len(x))).all(0)
    coincident = (firsts == firsts[0]).all(0) & ~distinct
    rows = np.flatnonzero(distinct)

    letters = _near(generators(system), exact)
    if not letters.polynomials or method not in ("auto", "exact"):
        checks.require_float64("A numerical rank")
    read = formulas(letters.functions, system.m)
    balls = _enclosed(x, exact)
    given = _listed(system.invariants if invariants is None else invariants)
    bounds = limits(letters.functions, read, given, exact, balls, deadline)
    most = np.minimum(bounds.given, bounds.certain)
    try:
        found, route = _span(
            letters,
            read,
            method,
            [reading[rows] for reading in exact],
            Enclosure(*(part[rows] for part in balls)),
            int(most[rows].sum()),
            max_length,
            deadline,
        )
    except RowError as error:
        raise RowError(rows[list(error.rows)], error.cause) from None

    verdict = _verdict(found, route, bounds, system, distinct.all(), coincident.any())
    if verdict is None:
        reason = _tried(found)
        if read and route != "exact" and found.stopped != OUT_OF_TIME:
            reason += _roughest_constant(letters, len(system), x)
        verdict = _Verdict("undecided", False, reason)
    last_rise = found.growth.index(found.growth[-1])
    equal_rows: tuple[int, ...] = ()
    if coincident.any():
        repeat = int(coincident.argmax())
        equal_rows = (int(firsts[0, repeat]), repeat)
    # The drift is the last of the letters, and its index −1 names it V0.
    words = tuple(tuple(-1 if i == len(system) else i for i in word) for word in found.words)
    return Rank(
        dimension=x.size,
        greatest=int(most[~coincident].sum()),
        growth=tuple(found.growth[: last_rise + 1 + MAX_REPEATS]),
        length=len(found.growth),
        _words=words,
        question="controllability" if system.driftless else "accessibility",
        verdict=verdict.name,
        proved=verdict.proved,
        reason=verdict.reason,
        invariants=bounds.found,
        equal_rows=equal_rows,
        singular_values=found.singular_values,
        tolerance=found.tolerance,
    )


def _span(
    letters: VectorFields,
    read: list[Formulas],
    method: Method,
    exact: list[Reading],
    balls: Enclosure,
    greatest: int,
    max_length: int | None,
    deadline: float,
) -> tuple[Span, Route]:
    """What the brackets span at distinct points, and the route that vouches for it."""
    x = balls.mid
    if method == "jacfwd":
        source = jacfwd.NestedJacobians(letters, x)
        return grow(source, greatest, max_length or jacfwd.LONGEST, deadline), "numerical"
    if method in ("auto", "exact"):
        polynomials = letters.polynomials
        if not polynomials and read and read[0].exact:
            polynomials = read[0].polynomials()
        if polynomials:
            longest = max_length or UNLIMITED
            return exact_rank(polynomials, exact, greatest, longest, deadline), "exact"
        if method == "exact":
            raise ReluodeError(
                "an exact rank needs polynomial fields with exact coefficients, and every point "
                "inside their cutoff"
            )
    if read:
        used = sorted({j for reading in read for j in reading.used}) or [0]
        enclosed = BallExpansions(letters, x, balls.radius, used, wary=method == "numerical")
        try:
            found = grow(enclosed, greatest, max_length, deadline)
        except RowError:
            # At a kink there is no series to enclose, but JAX still has a rule for the derivative.
            if method == "ball":
                raise
        else:
            wanted = method == "ball" or (method == "auto" and greatest <= MAX_PROVED)
            if wanted and len(found.words) == greatest > 0:
                jets = expand(letters.functions, balls, used, len(found.growth) - 1)
                if independent(enclose_words(jets, len(used), found.words)):
                    return found, "ball"
            return found, "numerical"
    if method == "ball":
        raise ReluodeError(
            "ball arithmetic cannot follow these fields: they are too large, or use a loop or a "
            'function that it lacks; try method="numerical"'
        )
    return grow(JaxExpansions(letters, x), greatest, max_length, deadline), "numerical"


class _Verdict(NamedTuple):
    name: str
    proved: bool
    reason: str


def _verdict(
    found: Span, route: Route, bounds: Limits, system: VectorFields, distinct: bool, coincide: bool
) -> _Verdict | None:
    """The verdict from the lower bound `found` and the upper `bounds`, or None if all that can be
    said is how far the brackets went. The points may be `distinct` in every reading, two of them
    may `coincide` in every reading, or neither may hold."""
    rank = found.growth[-1]
    certain = int(bounds.certain.sum())
    if coincide:
        reason = "two points coincide, and every control moves them together"
        return _Verdict("deficient", True, reason)
    if rank == bounds.given.sum():
        return _spanning(found, route, bounds, system)
    if not distinct or found.ambiguous:
        reason = (
            "the rank depends on whether the points are read as decimals or as binary floats, "
            "or on a coordinate that may be the rounding of 0; give them as fractions"
        )
        return _Verdict("undecided", False, reason)
    if found.closed_dimension is not None:
        reason = f"the algebra closes at dimension {found.closed_dimension}"
        return _Verdict("deficient", True, reason)
    if certain < bounds.given.sum():
        cause = "invariants" if bounds.certain.all() else "invariants and points at rest"
        reached = f"brackets up to length {len(found.growth)} reach it {HOW[route]}"
        progress = reached if rank == certain else _tried(found)
        reason = f"{cause} allow a rank of at most {certain}, and {progress}"
        return _Verdict("deficient", True, reason)
    return None


def _spanning(found: Span, route: Route, bounds: Limits, system: VectorFields) -> _Verdict:
    """The verdict on brackets that span every direction that the given invariants leave."""
    name = "full" if system.driftless else "accessible"
    proved = route != "numerical"
    reason = f"brackets up to length {len(found.growth)} span every direction"
    if (bounds.given == system.m).all():
        reason += f" {HOW[route]}"
    else:
        name += " on the level set"
        reason += f" that the invariants leave, {HOW[route]}"
        if not bounds.proved:
            proved = False
            reason += "; the invariants were only checked numerically"
    if not system.driftless:
        reason += "; with a drift that does not imply controllability"
    return _Verdict(name, proved, reason)


def _tried(found: Span) -> str:
    why = f"; {found.stopped}" if found.stopped else ", and longer ones may add directions"
    return f"only brackets up to length {len(found.growth)} were tried{why}"


def _roughest_constant(letters: VectorFields, inputs: int, x: checks.Points) -> str:
    """A remark on the constant that is known to the fewest digits, if any is rounded."""
    doubts = [
        (radius / abs(constant), constant, radius, i)
        for i, field in enumerate(letters)
        for constant, radius in radii_of(field, x).items()
    ]
    if not doubts:
        return ""
    _, constant, radius, i = max(doubts)
    return (
        f"; the constant {constant:.9g} in {bracket_name(i if i < inputs else -1)} is rounded, and "
        f"a direction counts only if it is there for every value within {radius:.1g} of it"
    )


def _near(fields: VectorFields, exact: list[Reading]) -> VectorFields:
    """The fields as they are near the points: polynomials, if those all lie inside a cutoff."""
    if fields.radius == np.inf:
        inside = True
    else:
        inside = all(((x**2).sum(1) < Fraction(fields.radius) ** 2).all() for x in exact)
    functions = fields.polynomials if inside and fields.polynomials else fields.functions
    return fields if inside and functions == fields.functions else VectorFields(functions, fields.m)


def _enclosed(x: checks.Points, exact: list[Reading]) -> Enclosure:
    """Balls about the floats that hold their rounding, and every reading of the points."""
    floats = np.frompyfunc(Fraction, 1, 1)(x)
    gaps = np.max([np.abs(reading - floats).astype(float) for reading in exact], 0)
    return Enclosure(x, np.maximum(rounding_radius(x), WIDENING * gaps))


def _listed(invariants: Invariant | Sequence[Invariant]) -> list[Invariant]:
    return list(invariants) if isinstance(invariants, list | tuple) else [invariants]  # type: ignore[list-item]


def _first_equal_rows(points: Reading) -> list[int]:
    seen: dict[tuple[tuple[int, int], ...], int] = {}  # Pairs hash much faster than Fractions.
    rows = (tuple(map(Fraction.as_integer_ratio, row)) for row in points)
    return [seen.setdefault(row, i) for i, row in enumerate(rows)]
