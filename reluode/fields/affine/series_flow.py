"""The flow of a polynomial system in ball arithmetic, by Taylor series with a proved remainder.

Suppose that each |fⁱ| is at most Mⁱ on the complex polydisc of radii rⁱ around x. The solution from
x then stays in it for |t| ≤ T = min rⁱ/Mⁱ. By Cauchy's estimate, the terms of its series from
order p on add up to at most rⁱ θᵖ/(1 − θ) at the time θT.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reluode._base.balls import BallMap, Balls, lost
from reluode.fields.affine.polynomials import Exponents, PolynomialField

Ball = Any  # FLINT's `arb` and `arb_series` have no type stubs.
Terms = list[dict[Exponents, Ball]]

SHARE = 1 / 16  # A step takes this share θ of the time T.
MIN_ORDER = 4  # Lower precision is given no fewer terms than this.
MAX_ORDER = 64  # Higher precision is given no more terms than this.
BITS_PER_TERM = 12  # The series has one term for so many bits of precision.
MOST_BITS = BITS_PER_TERM * MAX_ORDER  # Beyond this, all of a step's error is its remainder.
NARROW = 2**-10  # A ball below this share of the point's size is not what shortens its steps.
MAX_STEPS = 2000  # A point that needs more steps in one layer is taken to be near a pole.
RADII = 4.0 ** -np.arange(-1, 8)  # The polydisc is chosen among these multiples of the sizes.
THINNEST = 2**20  # No radius is smaller than the widest by more than this factor, so none is 0.
LONGEST = 2**30  # The time T stays below this where a coordinate has no speed.
TICKS = 2**24  # Steps are whole multiples of 1/TICKS, so the time that is left stays exact.
AMPLE = 64  # A longer time T is cut to this, which one step still takes to the layer's end.


def layer(fields: Sequence[PolynomialField], u: Sequence[float], duration: float) -> BallMap:
    """The flow of Σ uⁱ V_i for this duration. A point that may meet a pole becomes NaN."""
    from flint import arb

    terms: Terms = [{} for _ in fields[0].components]
    for weight, field in zip(u, fields, strict=True):
        for total, component in zip(terms, field.components, strict=True):
            for e, c in component:
                total[e] = total.get(e, 0) + arb(weight) * duration * c.numerator / c.denominator
    return lambda x: np.array([_follow(terms, list(point)) for point in x], dtype=object)


def _velocity(terms: Terms, x: Sequence[Ball]) -> list[Ball]:
    @functools.cache
    def monomial(exponents: Exponents) -> Ball:
        return math.prod(v for v, n in zip(x, exponents, strict=True) for _ in range(n))

    return [sum((monomial(e) * c for e, c in t.items()), 0 * x[0]) for t in terms]


def _follow(terms: Terms, x: list[Ball]) -> Balls | list[Ball]:
    """One point, for unit time."""
    from flint import arb, arb_poly, ctx

    if x[0] is lost():
        return x
    order = min(max(ctx.prec // BITS_PER_TERM, MIN_ORDER), MAX_ORDER)
    left = arb(1)
    majorant = [{e: abs(c).upper() for e, c in t.items()} for t in terms]
    for _ in range(MAX_STEPS):
        sizes = [abs(v).upper() for v in x]
        if not all(v.rad() < 1 + abs(v.mid()) for v in x):
            break
        # Any radii are valid. They follow each coordinate's size and speed, or else the widest's.
        speeds = _velocity(majorant, sizes)
        limit = max(*sizes, arb(1))
        units = [(s + min(f, limit)).upper() for s, f in zip(sizes, speeds, strict=True)]
        if max(units) == 0:  # The point rests at the origin.
            return x
        units = [max(v, max(units) / THINNEST) for v in units]
        swift = [(v + f).upper() for v, f in zip(units, speeds, strict=True)]  # For large units.
        shapes = units, [max(units)] * len(x), swift
        discs = (_disc(majorant, sizes, shape, factor) for shape in shapes for factor in RADII)
        time, radii = max(discs, key=lambda disc: disc[0])
        ticks = math.floor(float(min(time, AMPLE)) * SHARE * TICKS)
        h = min(left, arb(ticks) / TICKS)
        if not h > 0:
            break
        series = [arb_poly([v]) for v in x]
        for n in range(1, order):  # Each of Picard's iterations makes one more term right.
            rates = _velocity(terms, series)
            series = [f.truncate(n).integral() + v for f, v in zip(rates, x, strict=True)]
        tail = (h / time) ** order / (1 - h / time)
        x = [p(h) + arb(0, (r * tail).upper()) for p, r in zip(series, radii, strict=True)]
        left = left - h
        if left == 0:
            return x
    # If the steps ran out while the ball was narrow, they would do so at any precision.
    narrow = all(v.rad() < NARROW * max(abs(w.mid()) for w in x) for v in x)
    return [lost() if narrow else arb("nan")] * len(x)


def _disc(
    majorant: Terms, sizes: list[Ball], units: list[Ball], factor: float
) -> tuple[Ball, list[Ball]]:
    """A time for which the solution stays in a polydisc, and the radii of that."""
    radii = [(factor * unit).upper() for unit in units]
    speeds = _velocity(majorant, [s + r for s, r in zip(sizes, radii, strict=True)])
    return min((r / (f + r / LONGEST)).lower() for r, f in zip(radii, speeds, strict=True)), radii
