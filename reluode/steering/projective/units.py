"""Words of the five fields that bring data in any units to about the unit cube.

V₁, V₂, V₃ and V₅ generate the projective maps, so they can shift and rescale every coordinate.
These maps need only be near the intended ones: the points are flowed through them, and their
inverses are exact.
"""

import math

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.scales import Units, half_ranges
from reluode.fields.affine.five import V1, V2, V3, V5
from reluode.models.landing import own_lengths
from reluode.steering import words
from reluode.steering.projective import turns
from reluode.steering.words import Letter, Word

Vector = Float[np.ndarray, " m"]

FAR = 3  # Data within this factor of the unit cube stay as they are.
FLAT = 1e-6  # A coordinate this much narrower than the widest is constant but for noise.
THIN = 1e-3  # Beyond this ratio, sharing a unit would cost a coordinate digits that it needs.
STEPS = 3  # A walk with this many steps for each dimension has m well independent directions.
GREATEST_FACTOR = 2  # A scaling goes by stages of at most this factor, which stay well conditioned.


def box(x: Points) -> Units:
    """A box around the points. Few points, or points in a subspace, say nothing about the unit of
    a thin direction, which therefore gets the widest one."""
    half = half_ranges(x)
    unknown = (len(x) <= 2 * x.shape[1]) | (half < FLAT * half.max())
    return Units((x.max(0) + x.min(0)) / 2, np.where(unknown, half.max(), half))


def own_box(x: Points, lengths: Vector) -> Units:
    """`box`, but a coordinate that is far thinner than that keeps its own unit, as its tolerance
    does. Where the points have no range in it, a positive entry of `lengths` stands in."""
    centre, usual = box(x)
    own = own_lengths(x, x)
    own = np.where(own > 0, own, lengths)
    return Units(centre, np.where((own > 0) & (own < THIN * usual), own, usual))


def normalising(units: Units) -> Word:
    """A word that takes the box to about the unit cube, with no part that it can do without."""
    centre, half = units
    word = []
    sizes = np.abs(centre) + half
    if (np.abs(centre) > FAR * half).any():
        word += translation(-centre, half)
        sizes = half
    if (np.abs(np.log(half)) > np.log(FAR)).any():
        word += scaling(1 / half, sizes)
    return word


def _ratio(sizes: Vector) -> float:
    """The geometric mean of the ratios of each coordinate's size to the next one's."""
    return float(sizes[0] / sizes[-1]) ** (1 / (len(sizes) - 1))


def translation(shift: Vector, sizes: Vector) -> Word:
    """V₃ moves along e_m, and at m places on a walk in m independent directions. The coordinates
    have these `sizes`, and are mixed no more than those make necessary."""
    m = len(shift)
    ratio = _ratio(sizes)
    if not shift[:-1].any():
        return [Letter(V3, shift[-1])]
    walk = turns.Walk.of([Letter(V1, 1.0)], m) if m == 2 else turns.walk(m, STEPS * m)
    places = turns.most_independent(walk.backs[..., -1], m)
    times = np.linalg.solve(walk.backs[places, :, -1].T, shift / ratio ** np.arange(m)[::-1])
    word = []
    for start, end, time in zip([0, *places], places, times.tolist(), strict=False):
        word += [*walk.between(start, end), Letter(V3, time)]
    return words.in_units(word + walk.between(places[-1], 0), 1, ratio)


def _squeeze(first: int, second: int, sign: int, factor: float, time: float) -> Word:
    """Four shears in turn that make diag(factor, 1/factor), for any first `time`."""
    other = sign * (1 - factor) / (time * factor)
    return [
        Letter(first, time),
        Letter(second, other),
        Letter(first, -time * factor),
        Letter(second, -other / factor),
    ]


def scaling(factors: Vector, sizes: Vector) -> Word:
    """A word that multiplies the coordinates by these factors, for points within ±sizes."""
    m = len(factors)
    logs = np.log(factors)
    # V₃ and V₅ multiply the last coordinate by μ² and the others by μ. V₁ and V₂ do the rest.
    log_mu = logs.sum() / (m + 1)
    rest = logs - log_mu * (1 + (np.arange(m) == m - 1))
    count = math.ceil(max(abs(log_mu), np.abs(rest).max()) / math.log(GREATEST_FACTOR))
    word: Word = []
    turn = turns.diagonal(np.exp(rest / count)) if m > 2 else []
    for step in range(count):
        now = sizes * np.exp(logs * step / count)
        # A first shift of twice the points' size keeps them clear of V₅'s pole.
        word += _squeeze(V3, V5, -1, math.exp(log_mu / count), 2 * now[-1])
        if m == 2:
            turn = _squeeze(V1, V2, 1, math.exp(rest[0] / count), 1.0)
        word += words.in_units(turn, 1, _ratio(now))
    return word
