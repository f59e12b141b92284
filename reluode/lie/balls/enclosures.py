"""Taylor series in ball arithmetic: each coefficient has a radius that is proved to cover it.

Midpoints and radii are float64 arrays, so whole series at all the points multiply at NumPy's speed.
FLINT encloses the elementary functions. A series is NaN at a point where it may not be smooth.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from reluode._base import balls
from reluode._base.ball_functions import Arithmetic, on_balls
from reluode._base.floats import EPS
from reluode.fields.affine.systems import VectorField
from reluode.lie import series
from reluode.lie.readings.constants import constant_radii

if TYPE_CHECKING:
    from flint import arb_series

MAX_ENTRIES = 30_000  # Larger formulas are too slow to follow one number at a time.
TINY = 1e-150  # No midpoint or radius lies between 0 and this, so no product underflows.
BITS = 128  # With this precision, FLINT's own rounding is nothing beside that of float64.
MAX_POWER = 100  # Whole powers up to this are products, which also hold for a base ≤ 0.

Table = Float[np.ndarray, "..."]
Bilinear = Callable[[Table, Table], Table]
Elementary = Callable[["arb_series"], "arb_series"]


class Enclosure(NamedTuple):
    """An array of numbers, each of which lies within `radius` of `mid`."""

    mid: Table
    radius: Table


def rounded(mid: Table, radius: Table, steps: int = 2) -> Enclosure:
    """An enclosure whose radius took this many floating-point operations to compute."""
    small = np.abs(mid) < TINY
    radius = (radius + np.where(small, np.abs(mid), 0)) * (1 + (steps + 2) * EPS)
    return Enclosure(np.where(small, 0, mid), np.where(radius > 0, radius + TINY, radius))


def bilinear(f: Bilinear, bound: Bilinear, a: Enclosure, b: Enclosure, steps: int) -> Enclosure:
    """f(a, b), for a sum of products that each pass through at most `steps` roundings. `bound` is
    the same sum with every sign positive."""
    size_a = np.abs(a.mid)
    size_b = np.abs(b.mid)
    radius = bound(size_a, b.radius + steps * EPS * size_b) + bound(a.radius, size_b + b.radius)
    return rounded(f(a.mid, b.mid), radius, steps + 3)


class BallSeries:
    """The series [coefficients, N] of one number at N points. A constant has one coefficient."""

    def __init__(self, enclosure: Enclosure, m: int, order: int) -> None:
        self.enclosure = enclosure
        self.mid, self.radius = enclosure
        self.m = m
        self.order = order

    def like(self, mid: Table, radius: Table) -> "BallSeries":
        return BallSeries(rounded(mid, radius), self.m, self.order)

    def constant(self, value: float | Table, radius: float | Table = 0.0) -> "BallSeries":
        mid = np.reshape(value, (1, -1)) * 1.0
        return self.like(mid, radius + 0 * mid)

    def padded(self, n: int) -> Enclosure:
        if len(self.mid) == n:
            return self.enclosure
        zeros = np.zeros((n - 1, self.mid.shape[1]))
        return Enclosure(*(np.vstack([part, zeros]) for part in self.enclosure))

    def nan_where_undefined(self) -> Table:
        return 0 * self.radius.sum(0)

    def __add__(self, other: "BallSeries") -> "BallSeries":
        n = max(len(self.mid), len(other.mid))
        a = self.padded(n)
        b = other.padded(n)
        mid = a.mid + b.mid
        return self.like(mid, a.radius + b.radius + EPS * np.abs(mid))

    def __neg__(self) -> "BallSeries":
        return self.like(-self.mid, self.radius)

    def __sub__(self, other: "BallSeries") -> "BallSeries":
        return self + -other

    def __mul__(self, other: "BallSeries") -> "BallSeries":
        times: Bilinear = operator.mul
        steps = 1
        if min(len(self.mid), len(other.mid)) > 1:
            times = functools.partial(series.product, m=self.m, order=self.order)
            steps = series.most_terms(self.m, self.order)
        mid, radius = bilinear(times, times, self.enclosure, other.enclosure, steps)
        # A sparse product skips zeros, which must not hide an undefined factor.
        return self.like(mid, radius + self.nan_where_undefined() + other.nan_where_undefined())

    def __truediv__(self, other: "BallSeries") -> "BallSeries":
        return self * other.composed(lambda s: 1 / s)

    def __pow__(self, other: "BallSeries") -> "BallSeries":
        n = other.mid.flat[0]
        exact = other.mid.size == 1 and not other.radius.any()
        if exact and n in range(-MAX_POWER, MAX_POWER + 1):
            power = math.prod([self] * abs(int(n)), start=self.constant(1))
            return power if n >= 0 else self.constant(1) / power
        return (other * self.composed(lambda s: s.log())).composed(lambda s: s.exp())

    def composed(self, f: Elementary) -> "BallSeries":
        """Σ f⁽ᵏ⁾(x₀) δᵏ/k! by Horner's rule, for this series x₀ + δ."""
        order = self.order if len(self.mid) > 1 else 0
        terms = list(map(self.constant, *_taylor(f, self.mid[0], self.radius[0], order)))
        moving = np.arange(len(self.mid))[:, None] > 0
        delta = self.like(self.mid * moving, self.radius * moving)
        return functools.reduce(lambda total, term: delta * total + term, terms[::-1])

    def positive(self) -> "BallSeries":
        """The constant 1 or 0 where the sign is certain, and NaN at a possible kink."""
        certain = np.abs(self.mid[0]) > self.radius[0]
        return self.constant(np.where(certain, self.mid[0] > 0, np.nan))

    def select(self, *cases: "BallSeries") -> "BallSeries":
        """At each point, the case whose number this constant holds."""
        padded = [case.padded(max(len(c.mid) for c in cases)) for case in cases]
        chosen: list[Bool[np.ndarray, "1 N"]] = [self.mid[:1] == k for k in range(len(cases))]
        return self.like(*(np.select(chosen, parts, np.nan) for parts in zip(*padded, strict=True)))


def _taylor(f: Elementary, mids: Table, radii: Table, order: int) -> Enclosure:
    """The coefficients [order + 1, N] of a function of one variable, over each of N balls."""
    from flint import arb, arb_series, ctx

    def coefficients(x: arb) -> list[arb]:
        try:
            known = f(arb_series([x, 1], prec=order + 2)).coeffs()
        except (ValueError, ZeroDivisionError):
            return [arb("nan")] * (order + 2)
        return known + [arb(0)] * (order + 2 - len(known))

    found = np.full((2, order + 1, len(mids)), np.nan)
    with balls.precision(BITS):
        cap = ctx.cap
        ctx.cap = order + 2
        try:
            for i in np.flatnonzero(np.isfinite(mids + radii)):
                centre = coefficients(arb(mids[i]))
                reach = arb(0, radii[i])
                # The mean value theorem is much tighter here than the series over the whole ball.
                slopes = coefficients(arb(mids[i]) + reach) if radii[i] else centre
                for k in range(order + 1):
                    ball = centre[k] + slopes[k + 1] * (k + 1) * reach
                    spread = 0 if ball.is_zero() else float(ball.rad()) + TINY
                    found[0, k, i] = float(ball)
                    found[1, k, i] = spread if slopes[k + 1].is_finite() else np.nan
        finally:
            ctx.cap = cap
    return Enclosure(found[0], found[1] + EPS * np.abs(found[0]))


def _tanh(s: "arb_series") -> "arb_series":
    sign = -1 if s[0] < 0 else 1  # This keeps the exponential small.
    return sign * (2 / (1 + (-2 * sign * s).exp()) - 1)


def _unequal(x: BallSeries, y: BallSeries) -> BallSeries:
    """JAX tests for NaN by comparing a number with itself."""
    if x is y:
        return x.constant(x.nan_where_undefined())
    return x.constant(1 + 0 * (x - y).positive().mid)  # It is NaN where the two may be equal.


_NAMED = "exp log sqrt rsqrt sin cos tan asin acos atan erf erfc"
_ELEMENTARY: dict[str, Elementary] = {
    **{name: operator.methodcaller(name) for name in _NAMED.split()},
    "expm1": lambda s: s.exp() - 1,
    "log1p": lambda s: (1 + s).log(),
    "sinh": lambda s: (s.exp() - (-s).exp()) / 2,
    "cosh": lambda s: (s.exp() + (-s).exp()) / 2,
    "tanh": _tanh,
    "logistic": lambda s: (1 + _tanh(s / 2)) / 2,
}
RULES: dict[str, Callable[..., BallSeries]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: operator.methodcaller("composed", f) for name, f in _ELEMENTARY.items()},
    **dict.fromkeys(("lt", "le"), lambda x, y: (y - x).positive()),
    **dict.fromkeys(("gt", "ge"), lambda x, y: (x - y).positive()),
    "add_any": operator.add,
    "div": operator.truediv,
    "square": lambda x: x * x,
    "abs": lambda x: x.positive().select(-x, x),
    "max": lambda x, y: (y - x).positive().select(x, y),
    "min": lambda x, y: (x - y).positive().select(x, y),
    "ne": _unequal,
    "and": operator.mul,
    "or": lambda x, y: x + y - x * y,
    "not": lambda x: x.constant(1) - x,
    "select_n": BallSeries.select,
}


def radii_of(field: VectorField, x: Table) -> dict[float, float]:
    """How far each inexact constant of a field may be off, as seen from the points x [N, m]."""
    return constant_radii(field, x.shape[1], float(np.abs(x).max()) or 1.0, RULES)


def expand(
    fields: Sequence[VectorField], points: Enclosure, used: Sequence[int], order: int
) -> Enclosure:
    """The series [coefficients, m, fields, N] about every point of the balls [N, m].

    The fields must depend only on the coordinates that are `used`. These are the variables of the
    series, and their components come first.
    """
    n, m = points.mid.shape
    count = series.size(len(used), order)
    blank = BallSeries(points, len(used), order)
    x = list(map(blank.constant, points.mid.T, points.radius.T))
    for place, j in enumerate(used if order else (), 1):
        mid, radius = x[j].padded(count)
        mid[place] = 1  # The coordinate is its value plus a variable of the series.
        x[j] = blank.like(mid, radius)

    def constants(radii: dict[float, float], value: Table) -> balls.Balls:
        return balls.each(lambda c: blank.constant(c, radii.get(c, 0.0)), np.asarray(value, float))

    found = np.empty((2, count, m, len(fields), n))
    rows = [*used, *(j for j in range(m) if j not in used)]
    with np.errstate(all="ignore"):
        for i, field in enumerate(fields):
            lifted = functools.partial(constants, radii_of(field, points.mid))
            run = on_balls(
                lambda z, field=field: jnp.asarray(field(z), float),
                (m,),
                arithmetic=Arithmetic(lifted, RULES),
            )
            for row, component in enumerate(run(x)[rows]):
                found[:, :, row, i] = component.padded(count)
    return Enclosure(*found)
