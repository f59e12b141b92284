"""The formulas of JAX functions, as polynomials in the coordinates and in opaque terms.

Whatever is no polynomial, such as sin(x1 − x2), becomes one more variable. An identity between the
polynomials therefore holds for the functions, although the converse fails: sin² + cos² is not 1.

FLINT cannot hold these polynomials well. It needs to know all the variables beforehand, and gives
every term an exponent for each, where a formula may come upon thousands of them one by one.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from reluode._base import balls
from reluode._base.ball_functions import Arithmetic, on_balls
from reluode._base.errors import ReluodeError
from reluode.fields.affine.polynomials import MAX_TERMS, PolynomialField
from reluode.fields.affine.systems import VectorField
from reluode.lie.balls.enclosures import MAX_ENTRIES, RULES
from reluode.lie.readings.constants import as_floats, origin
from reluode.lie.readings.points import as_decimal

# A monomial lists its variables in order, with repeats: x1² x3 is (0, 0, 2).
Terms = dict[tuple[int, ...], Fraction]


class Formula:
    """A polynomial in the variables of a `table`, which numbers each variable by its meaning."""

    def __init__(self, terms: Terms, table: dict[Hashable, int]) -> None:
        self.terms = {monomial: c for monomial, c in terms.items() if c}
        self.table = table

    def __add__(self, other: "Formula") -> "Formula":
        sums = {monomial: self.terms.get(monomial, 0) + c for monomial, c in other.terms.items()}
        return Formula(self.terms | sums, self.table)

    def __neg__(self) -> "Formula":
        return Formula({monomial: -c for monomial, c in self.terms.items()}, self.table)

    def __sub__(self, other: "Formula") -> "Formula":
        return self + -other

    def __mul__(self, other: "Formula") -> "Formula":
        if len(self.terms) * len(other.terms) > MAX_TERMS:
            return _opaque("mul", self, other)
        product: Terms = {}
        for p, c in self.terms.items():
            for q, d in other.terms.items():
                monomial = tuple(sorted(p + q))
                product[monomial] = product.get(monomial, 0) + c * d
        return Formula(product, self.table)

    def __truediv__(self, other: "Formula") -> "Formula":
        if list(other.terms) == [()]:
            return self * Formula({(): 1 / other.terms[()]}, self.table)
        return self * _opaque("reciprocal", other)


def _variable(meaning: Hashable, table: dict[Hashable, int]) -> Formula:
    return Formula({(table.setdefault(meaning, len(table)),): Fraction(1)}, table)


def _opaque(name: str, *args: Formula) -> Formula:
    meaning: tuple[Hashable, ...] = (name, *(frozenset(arg.terms.items()) for arg in args))
    return _variable(meaning, args[0].table)


_RULES: dict[str, Callable[..., Formula]] = {
    **{name: functools.partial(_opaque, name) for name in RULES},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "add_any": operator.add,
    "div": operator.truediv,
    "square": lambda x: x * x,
}


class Formulas(NamedTuple):
    """The components of some fields, in `variables` of which the m coordinates come first.

    The fields depend only on the coordinates that are `used`. They are `exact` unless one of their
    constants may be the rounding of another number.
    """

    fields: list[list[Formula]]
    variables: int
    used: list[int]
    exact: bool

    def polynomials(self, which: slice = slice(None)) -> tuple[PolynomialField, ...]:
        """Some of the fields, or none unless those are all polynomials in the coordinates."""
        fields = [[part.terms for part in v] for v in self.fields[which]]
        m = len(self.fields[0])
        if any(j >= m for v in fields for terms in v for monomial in terms for j in monomial):
            return ()
        return tuple(
            PolynomialField.of([{powers(p, m): c for p, c in terms.items()} for terms in v])
            for v in fields
        )


def powers(monomial: tuple[int, ...], count: int) -> tuple[int, ...]:
    return tuple(map(monomial.count, range(count)))


def _monomial(exponents: tuple[int, ...]) -> tuple[int, ...]:
    """The inverse of `powers`."""
    return tuple(j for j, n in enumerate(exponents) if n for _ in range(n))


def formulas(fields: Sequence[VectorField], m: int) -> list[Formulas]:
    """The formulas with the constants read in binary and, if that differs, as the decimals that
    they print as. There are none if a field is too large, or uses an operation that has no rule."""
    try:
        binary, differs = _read(fields, m, decimal=False)
        return [binary, _read(fields, m, decimal=True)[0]] if differs else [binary]
    except ReluodeError:
        return []


def _read(fields: Sequence[VectorField], m: int, decimal: bool) -> tuple[Formulas, bool]:
    """The formulas in one reading of the constants, and whether the other reading differs."""
    table: dict[Hashable, int] = {}
    x = np.array([_variable(j, table) for j in range(m)])
    # These are the decimals that differ from their floats. None is a rounded number that has none.
    rounded: set[Fraction | None] = set()

    def constant(value: float) -> Formula:
        if not math.isfinite(value):
            return _variable(repr(value), table)
        typed = as_decimal(value)
        if typed != Fraction(value):
            rounded.add(typed)
        return Formula({(): typed if decimal and typed else Fraction(value)}, table)

    def constants(values: np.ndarray) -> balls.Balls:
        # A large float32 is a short decimal too, and is no less rounded for that.
        if any(origin(value).eps for value in as_floats(values).flat):
            rounded.add(None)
        return balls.each(constant, np.asarray(values, float))

    def components(field: VectorField) -> list[Formula]:
        if isinstance(field, PolynomialField):
            return [Formula({_monomial(e): c for e, c in p}, table) for p in field.components]
        arithmetic = Arithmetic(constants, _RULES)
        limit = MAX_ENTRIES / len(fields)
        run = on_balls(
            lambda z: jnp.asarray(field(z), float), (m,), arithmetic=arithmetic, max_entries=limit
        )
        return list(run(x))

    read = list(map(components, fields))
    inner = [dict(arg) for meaning in table if isinstance(meaning, tuple) for arg in meaning[1:]]
    polynomials = [*inner, *(part.terms for field in read for part in field)]
    used = {v for terms in polynomials for monomial in terms for v in monomial if v < m}
    return Formulas(read, len(table), sorted(used), not rounded), any(rounded)
