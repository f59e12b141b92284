"""Reading the ridge maps from a list of ReLU neurons, traced or not, in the time of one sort.

In its time t, neuron j moves a point by m_j σ(h − τ_j), where h = a·x is the height, τ_j = −b_j is
the threshold and m_j = w_j t exprel(z_j). That multiplies h − τ_j by exp(z_j), with z_j = t a·w_j.

An *arm* is a stretch of neurons with one normal whose joint map is a running sum. Number them by
their thresholds, and let E_j = exp(z_1 + … + z_j). The slope of the profile beyond knot j is

- Σ_{i ≤ j} m_i E_{i−1} if they act from the lowest up. Each reads heights that the lower ones have
  stretched, so knot j lies (τ_j − τ_{j−1})/E_{j−1} beyond the one before.
- E_j Σ_{i ≤ j} m_i/E_i if they act from the highest down. The knots are then the thresholds.

Shears have z = 0, so they may come in any order. One arm is a ridge map, and so are two that follow
each other and act on opposite sides of a slab.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from reluode._base.floats import Numbers, accurate_dot, backend, exact_products
from reluode._base.special import exprel
from reluode.fields.neural.commutation import orthogonal
from reluode.fields.neural.relu_flow import orientation
from reluode.ridges.chain import Pieces, RidgeChain, with_overwriting
from reluode.ridges.groups import Groups

# An arm is cut whenever its stretching adds up to this power of the largest float, so that no
# product of the formulas above overflows.
STRONGEST = 1 / 8

Scalars = Float[Numbers, " n"]
Flags = Bool[Numbers, " n"]


class GroupedNeurons(NamedTuple):
    """Neurons in the order in which they act, grouped into `arms` and those into `maps`.

    Idle neurons, which only a trace keeps, come last. `side` is 1 or −1, by which a neuron's
    normal is that of its map. An arm is `inward` if it acts from the highest threshold down.
    """

    w: Float[Numbers, "n d"]
    a: Float[Numbers, "n d"]
    threshold: Scalars
    times: Scalars
    exponent: Scalars
    side: Scalars
    inward: Flags
    unordered: Flags
    moving: Flags
    arms: Groups
    maps: Groups

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, w: Numbers, a: Numbers, b: Numbers, times: Numbers) -> "GroupedNeurons":
        """From at least one neuron, as `moving_neurons` lists them."""
        xp, w, a, threshold, times = backend(w, a, -b, times)
        exponent = _rates(a, w) * times
        moving = w.any(1)
        turns = xp.append(True, (a[1:] != a[:-1]).any(1)) | ~moving
        runs = Groups.of(turns)
        previous = xp.roll(threshold, 1)
        falls = runs.any(~turns & (threshold < previous))
        unordered = falls & runs.any(~turns & (threshold > previous))
        # In a run without an order, only neighbouring shears share an arm.
        shear = exponent == 0
        apart = unordered & ~(shear & xp.roll(shear, 1))
        arms = Groups.of(turns | apart | _too_strong(runs, exponent))
        inward = falls & ~unordered & (arms.last > arms.first)
        side = orientation(a)
        maps = _paired(arms, a, side, threshold, moving & ~unordered)
        # A height on a knot goes to the lower piece. For log-determinants that must be the side
        # that `divergence.active` takes, and for a lone arm of shears the side that stays.
        side = xp.where(maps.any(~shear | (arms.first != maps.first)), side, 1)
        return cls(w, a, threshold, times, exponent, side, inward, unordered, moving, arms, maps)

    @property
    def count(self) -> Int[Numbers, ""]:
        """The number of maps."""
        return (self.maps.starts & self.moving).sum()

    @np.errstate(over="ignore", invalid="ignore")
    def chain(self, room: int | None = None) -> RidgeChain:
        """The maps. A trace needs `room` for at least `count` of them, and the rest is padding."""
        xp = backend(self.w, self.a, self.threshold, self.times)[0]
        maps = self.maps
        heads = np.flatnonzero(maps.starts) if xp is np else xp.flatnonzero(maps.starts, size=room)
        index = xp.arange(len(self.side), dtype=np.int32)
        size = len(index) + len(heads)

        # A map lists its lower arm from the outside in, a piece that stays, and its upper arm.
        is_lower = self.side < 0
        lower, length = maps.total(xp.stack([is_lower, self.moving], 1).astype(np.int32)).T
        still = maps.first + maps.starts.cumsum(dtype=np.int32) - 1 + lower
        outwards = index - self.arms.first + 1
        place = still + xp.where(is_lower, -outwards, outwards)
        # The piece that stays shares its anchor with the innermost piece of the first arm.
        middle = xp.where(xp.arange(len(heads)) < self.count, still[heads], size)
        source = _placed(size, xp.append(place, middle), xp.append(index, heads))
        moves = place[source] == xp.arange(size)
        # A piece of an upper arm is anchored at its lower end, which is the top of the one before.
        top = _placed(size, xp.where(is_lower, place, place - 1), index)

        knots, images, log_det, value, slope = self._beyond_knots()
        pieces = Pieces(
            top=knots[top],
            top_image=images[top],
            anchor=knots[source],
            anchor_image=images[source],
            log_det=xp.where(moves, log_det[source], 0),
            value=xp.where(moves[:, None], value.take(source, 0), 0),
            slope=xp.where(moves[:, None], slope.take(source, 0), 0),
        )
        normals = self.a * self.side[:, None]
        sizes = (length[heads] + 1).astype(self.w.dtype)
        return RidgeChain(normals[heads], sizes, with_overwriting(pieces, normals.take(source, 0)))

    def _by_threshold(self) -> Int[Numbers, " n"]:
        """The order that sorts each arm from its lowest threshold up."""
        xp, first, last, unordered = backend(self.arms.first, self.arms.last, self.unordered)
        index = xp.arange(len(first), dtype=np.int32)
        order = xp.where(self.inward, first + last - index, index)
        if xp is np and not unordered.any():
            return order
        return order[xp.lexsort((self.threshold[order], first))]

    def _beyond_knots(self) -> tuple[Numbers, ...]:
        """Each arm's knots from the inside out, in the heights of its map. With them come their
        images, and the log-determinant, value and slope of the piece beyond each."""
        xp = backend(self.w, self.a, self.threshold, self.times)[0]
        arms = self.arms
        order = self._by_threshold()
        threshold = self.threshold[order]
        exponent = self.exponent[order]
        log_det = arms.cumsum(exponent)
        log_below = arms.previous(log_det)
        gaps = xp.where(arms.starts, 0, threshold - xp.roll(threshold, 1))
        # An inward arm's thresholds are its knots, and an outward arm's are their images.
        sign = xp.where(self.inward, 1, -1).astype(gaps.dtype)
        other, change = _stretched(arms, threshold, gaps, sign * log_below)
        knots = xp.where(self.inward, threshold, other)
        images = xp.where(self.inward, other, threshold)
        lengths = xp.where(self.inward, gaps, gaps * xp.exp(-log_below))

        weights = xp.exp(xp.where(self.inward, -log_det, log_below))
        gains = self.times[order] * exprel(exponent) * weights
        # No point reaches a knot beyond the largest float, and it must not spoil the others' sums.
        reached = xp.where(xp.isfinite(knots), lengths, 0)
        outer = xp.where(self.inward, xp.exp(log_det), 1)
        w = self.w.take(order, 0)
        value, slope = _summed(arms, w, gains, outer, reached)

        # In the height those sums telescope, and lose their digits if an arm stretches and then
        # contracts. The height is known already, so it fixes the coordinate that changes it most.
        telescoping = (arms.last > arms.first) & arms.any(exponent != 0)
        if xp is not np or telescoping.any():
            most = arms.total(abs(self.a * w)).argmax(1)
            pivot = telescoping[:, None] & (xp.arange(w.shape[1])[None] == most[:, None])
            value = _with_rise(self.a, value, pivot, sign * change)
            slope = _with_rise(self.a, slope, pivot, xp.expm1(log_det))
        return self.side * knots, self.side * images, log_det, value, self.side[:, None] * slope


def _summed(
    arms: Groups, w: Float[Numbers, "n d"], gains: Scalars, outer: Scalars, lengths: Scalars
) -> tuple[Numbers, Numbers]:
    """The profile's value at each knot and its slope beyond, which is `outer` times Σ gain·w."""
    xp, w, gains = backend(w, gains)
    # The host leaves out the coordinates that nothing moves.
    moved = np.flatnonzero(w.any(0)) if xp is np else slice(None)
    slope = arms.accurate_cumsum(*exact_products(w[:, moved], gains[:, None])) * outer[:, None]
    value = arms.accurate_cumsum(arms.previous(slope) * lengths[:, None])
    if xp is not np:
        return value, slope
    whole = np.zeros((2, *w.shape))
    whole[..., moved] = (value, slope)
    return whole[0], whole[1]


def _with_rise(a: Numbers, moves: Numbers, pivot: Bool[Numbers, "n d"], rise: Scalars) -> Numbers:
    """The moves [n, d], whose `pivot` coordinate is set so that each changes the height by its
    `rise`. The other coordinates stay as they are."""
    xp, a, moves, rise = backend(a, moves, rise)
    others = xp.where(pivot | (a == 0), 0, a * moves).sum(1)
    return xp.where(pivot, (rise - others)[:, None] / xp.where(pivot, a, 1), moves)


def _too_strong(runs: Groups, exponent: Scalars) -> Flags:
    """The neurons before which a run is cut, so that no arm stretches by much over `STRONGEST`."""
    xp, exponent = backend(exponent)
    strength = abs(exponent) / (STRONGEST * math.log(xp.finfo(exponent.dtype).max))
    level = xp.floor(runs.cumsum(strength))
    return (level != xp.roll(level, 1)) | (xp.roll(strength, 1) > 1)


def _paired(arms: Groups, a: Numbers, side: Scalars, threshold: Scalars, ordered: Flags) -> Groups:
    """The maps, in which an arm joins the one before it if they act on opposite sides of a slab."""
    xp, a, threshold = backend(a, threshold)
    lowest = xp.minimum(threshold[arms.first], threshold[arms.last])
    opposite = (a == -xp.roll(a, 1, 0)).all(1) & (side != xp.roll(side, 1))
    disjoint = lowest >= -xp.roll(lowest, 1)
    fits = arms.starts & (arms.first > 0) & opposite & disjoint & ordered & xp.roll(ordered, 1)
    # An arm that fits its own predecessor takes no partner, so that no map gets three.
    joins = fits & ~fits[xp.roll(arms.first, 1)]
    return Groups.of(arms.starts & ~joins)


def _stretched(
    arms: Groups, heights: Scalars, gaps: Scalars, logarithms: Scalars
) -> tuple[Scalars, Scalars]:
    """Where the rising heights of each arm lie once the gap below each is stretched, and how far
    they have moved.

    That is the first height plus the new gaps, or the height itself plus their changes. The smaller
    of the two sums has the smaller rounding, and for shears the second is 0.
    """
    xp, heights, logarithms = backend(heights, logarithms)
    terms = gaps[:, None] * xp.stack([xp.exp(logarithms), xp.expm1(logarithms)], 1)
    length, change = arms.cumsum(terms).T
    return xp.where(abs(change) < length, heights + change, heights[arms.first] + length), change


def _rates(a: Float[Numbers, "n d"], w: Float[Numbers, "n d"]) -> Scalars:
    """a·w, which is exactly 0 for a shear. The host spares shears the accurate product."""
    xp, a, w = backend(a, w)
    if xp is not np:
        return accurate_dot(a, w)[0]
    rates = np.zeros(len(a), a.dtype)
    stretching = ~orthogonal(a, w)
    rates[stretching] = accurate_dot(a[stretching], w[stretching])[0]
    return rates


def _placed(size: int, places: Int[Numbers, " n"], values: Int[Numbers, " n"]) -> Numbers:
    """Zeros with these entries set. Under a trace, places beyond the end are ignored."""
    xp, places, values = backend(places, values)
    table = xp.zeros(size, values.dtype)
    if xp is not np:
        return table.at[places].set(values, mode="drop")
    table[places] = values
    return table
