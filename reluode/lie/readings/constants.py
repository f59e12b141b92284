"""How far the constants of a field may be from the numbers that were meant.

A typed constant, such as 0.1, is good to its own last digit. One that came out of a computation
holds the rounding of the numbers that it came from, so cos(π/2) is 6e-17 and stands for 0. Those
numbers are gone, and the field's largest term stands in for them: a computed constant may change by
whatever changes each of its terms by no more than a few roundings of that largest one.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from reluode._base import balls
from reluode._base.ball_functions import Arithmetic, on_balls
from reluode._base.floats import EPS
from reluode.fields.affine.polynomials import PolynomialField
from reluode.fields.affine.systems import VectorField
from reluode.lie.readings.points import ROUNDINGS, TYPED_DIGITS, as_decimal, digits_of

# A float32 keeps seven digits, so one that needs no more than this many was probably typed.
TYPED_SINGLE_DIGITS = 4
# A fraction with a numerator below this, such as 2⁻¹⁶ or 3/1024, is no sign of float32, unless it
# is as small as what float32 leaves when numbers of ordinary size cancel.
SHORT_NUMERATOR = 2**12
RESIDUE = 2.0**-20
OWN_ROUNDINGS = 2  # An inexact number may be off by this many roundings of itself.
SINGLE_EPS = float(np.finfo(np.float32).eps)


class Origin(NamedTuple):
    """Whether a constant was computed, and its format's relative precision, or 0 if it is exact."""

    computed: bool
    eps: float


@functools.lru_cache(2**15, typed=True)  # It holds the constants of the largest formula.
def origin(value: np.floating) -> Origin:
    """Where a constant seems to come from. JAX widens many a float32 before it can be seen, so a
    float64 that fills no more than float32's bits counts as one."""
    number = float(value)
    if number == 0 or not math.isfinite(number):
        return Origin(False, 0.0)
    exact = as_decimal(number) == number
    own = max(float(jnp.finfo(value.dtype).eps), EPS)
    with np.errstate(over="ignore"):
        single = np.float32(number)
    long = abs(number.as_integer_ratio()[0]) >= SHORT_NUMERATOR or abs(number) < RESIDUE
    widened = float(single) == number and long and digits_of(repr(number)) > TYPED_DIGITS
    if own > EPS or (widened and not (exact and number.is_integer())):
        typed = digits_of(str(single)) <= TYPED_SINGLE_DIGITS
        return Origin(not typed, 0.0 if typed and exact else max(own, SINGLE_EPS))
    if exact:
        return Origin(False, 0.0)
    return Origin(digits_of(repr(number)) > TYPED_DIGITS, EPS)


def rounding_radius(x: np.ndarray) -> np.ndarray:
    """How far the number that was meant may lie from each float. The float nearest π/2 is not
    π/2, and a few operations add more rounding. A float such as 3 or 0.25 means itself."""
    return OWN_ROUNDINGS * np.reshape([origin(value).eps for value in x.flat], x.shape) * np.abs(x)


def as_floats(constants: Any) -> np.ndarray:
    """An array of constants, which keeps its type if that is one of floats."""
    array = np.asarray(constants)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


@dataclass(frozen=True)
class Term:
    """The `size` of the largest term of a formula. For each computed constant, `shares` holds the
    size of the largest term that has it, as a share of that."""

    size: float
    shares: dict[float, float]

    def __add__(self, other: "Term") -> "Term":
        return _largest([self, other])

    def __mul__(self, other: "Term") -> "Term":
        return _joined(self.size * other.size, [(self, 1.0), (other, 1.0)])

    def __truediv__(self, other: "Term") -> "Term":
        return self * _power(other, -1.0)


def _joined(size: float, parts: Iterable[tuple[Term, float]]) -> Term:
    shares: dict[float, float] = {}
    for term, weight in parts:
        for constant, share in term.shares.items():
            shares[constant] = max(shares.get(constant, 0.0), weight * share)
    return Term(size, shares)


def _largest(terms: Sequence[Term]) -> Term:
    size = max(term.size for term in terms)
    return _joined(size, [(t, t.size / size if t.size < size else 1.0) for t in terms])


def _power(term: Term, exponent: float) -> Term:
    return Term(float(np.float64(term.size) ** exponent), term.shares)


def _of_unit_size(*terms: Term) -> Term:
    return _joined(1.0, [(term, 1.0) for term in terms])


_THROUGH_ZERO = "sin tan asin atan sinh tanh erf expm1 log1p"
# Any other operation gives a number of about size 1.
_RULES: dict[str, Callable[..., Term]] = {
    **dict.fromkeys(("add", "add_any", "sub", "max", "min"), operator.add),
    **dict.fromkeys(("neg", "abs"), lambda x: x),
    **dict.fromkeys(_THROUGH_ZERO.split(), lambda x: Term(min(x.size, 1.0), x.shares)),
    "mul": operator.mul,
    "div": operator.truediv,
    "square": lambda x: x * x,
    "sqrt": functools.partial(_power, exponent=0.5),
    "rsqrt": functools.partial(_power, exponent=-0.5),
    "select_n": lambda which, *cases: _of_unit_size(which) * _largest(cases),
}


def constant_radii(
    field: VectorField, m: int, reach: float, operations: Iterable[str]
) -> dict[float, float]:
    """The radius of each constant that is not exact, for points of about the size `reach`.

    Which term is largest depends on the size of the coordinates. A term counts as small only if it
    is so both at that size and at size 1, so that neither far points nor large units blur it.
    """
    origins: dict[float, Origin] = {}

    def constant(value: np.floating) -> Term:
        found = origin(value)
        number = float(value)
        if found.eps:
            origins[number] = max(found, origins.get(number, found))
        return Term(abs(number), {number: 1.0} if found.computed else {})

    def constants(values: Any) -> balls.Balls:
        array = as_floats(values)
        terms = np.fromiter(map(constant, array.flat), object, array.size)
        return terms.reshape(array.shape)

    rules = dict.fromkeys(operations, _of_unit_size) | _RULES
    run = on_balls(
        lambda z: jnp.asarray(field(z), float), (m,), arithmetic=Arithmetic(constants, rules)
    )
    with np.errstate(all="ignore"):
        wholes = [_largest(list(run([Term(size, {})] * m))) for size in {1.0, reach}]
    shares = _of_unit_size(*wholes).shares
    # One float32 among the computed constants shows in what precision they were all computed.
    coarsest = max((found.eps for found in origins.values() if found.computed), default=EPS)
    radii = {c: OWN_ROUNDINGS * found.eps * abs(c) for c, found in origins.items()}
    if isinstance(field, PolynomialField):  # Its coefficients are exact until they are traced.
        return radii
    return radii | {c: ROUNDINGS * coarsest * abs(c) / s for c, s in shares.items() if s > 0}
