"""A closed-form ReLU flow as a chain of ridge maps x ↦ x + D(a·x), D piecewise linear.

A run of K shears with one normal is a single ridge map, which moves Q points in
O((K + Q) log K) and never forms the huge intermediate states of a layer-by-layer replay.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._base import balls
from reluode._base.checks import Points
from reluode._base.floats import (
    EPS,
    Numbers,
    accurate_cumsum,
    accurate_dot,
    backend,
    exact_products,
    is_traced,
)
from reluode._base.special import exprel
from reluode.fields.base import Durations, Params
from reluode.fields.neural.commutation import starts_run

# Searching for the piece beats a scan over the layers once runs are this long on average.
LONG_RUN = 16
# Under a trace every run costs a sort of all the neurons, so only a few are worth it.
TRACED_RUNS = 64


class Run(NamedTuple):
    """Commuting shears with one normal, sorted by knot; or one neuron of any kind."""

    a: Float[np.ndarray, " d"]
    knots: Float[np.ndarray, " n"]
    w: Float[np.ndarray, "n d"]
    times: Float[np.ndarray, " n"]


class Ridge(NamedTuple):
    """D(h) = values[i] + slopes[i]·(h − knots[i]) on piece i. Piece 0 is the frozen side."""

    a: Float[np.ndarray, " d"]
    knots: Float[np.ndarray, " pieces"]
    values: Float[np.ndarray, "pieces d"]
    slopes: Float[np.ndarray, "pieces d"]
    value_errors: Float[np.ndarray, "pieces d"]
    slope_errors: Float[np.ndarray, "pieces d"]


def moving_neurons(params: Params, durations: Durations) -> list[Numbers]:
    """(w, a, b, duration) of the neurons that move something, in order. A trace cannot drop the
    others, so there they come last, with w = 0."""
    xp, w, a, b, times = backend(params["w"], params["a"], params["b"], durations)
    moving = (w != 0).any(-1) & (times != 0)[:, None]
    if xp is not np:
        w = xp.where(moving[..., None], w, 0)
    order = np.flatnonzero(moving) if xp is np else xp.argsort(~moving.ravel(), stable=True)
    layer, neuron = xp.divmod(order, b.shape[1])
    return [w[layer, neuron], a[layer, neuron], b[layer, neuron], times[layer]]


def runs(params: Params, durations: Durations) -> Iterator[Run]:
    """The runs of ReLU layers that have a closed form, on the host."""
    w, a, b, times = (v.astype(np.float64, copy=False) for v in moving_neurons(params, durations))
    starts = np.flatnonzero(starts_run(w, a))
    for begin, end in zip(starts, [*starts[1:], len(w)], strict=False):
        order = begin + np.argsort(-b[begin:end], kind="stable")
        yield Run(a[begin], -b[order], w[order], times[order])


def mostly_runs(params: Params, durations: Durations) -> Bool[Array, ""] | bool:
    """Whether the runs are long enough for their ridge maps to beat a scan over the layers."""
    if not is_traced(params, durations):
        normals = np.asarray(params["a"])[:, 0]
        turns = np.count_nonzero((normals[1:] != normals[:-1]).any(1))
        if LONG_RUN * turns > 4 * params["b"].size:  # This settles the usual case at once.
            return False
    w, a, _, _ = moving_neurons(params, durations)
    moving = (w != 0).any(1)
    count = (starts_run(w, a) & moving).sum()
    long = (count > 0) & (LONG_RUN * count <= moving.sum())
    return long & (count <= TRACED_RUNS) if is_traced(long) else bool(long)


def ridge(run: Run) -> Ridge:
    xp, a, knots, w, times = backend(*run)
    moved = np.flatnonzero(w.any(0)) if xp is np else slice(None)
    z = accurate_dot(a, w[0])[0] * times[0]  # It is exactly 0 in a run of shears.
    slopes, slope_errors = accurate_cumsum(*exact_products(w[:, moved], times[:, None] * exprel(z)))
    slope_errors += (z != 0) * 8 * EPS * (1 + xp.maximum(z, 0)) * xp.abs(slopes)
    lengths = xp.diff(knots, prepend=knots[:1])[:, None]
    rises = xp.roll(slopes, 1, 0) * lengths
    values, value_errors = accurate_cumsum(rises)
    value_errors += xp.cumsum(EPS * xp.abs(rises) + xp.roll(slope_errors, 1, 0) * lengths, 0)

    def table(columns: Numbers) -> Numbers:
        whole = xp.zeros((len(w) + 1, len(a)))
        if xp is not np:
            return whole.at[1:].set(columns)
        whole[1:, moved] = columns
        return whole

    tables = map(table, (values, slopes, value_errors, slope_errors))
    return Ridge(a, xp.append(knots[0], knots), *tables)


def traced_flow(params: Params, durations: Durations, x: Float[Array, "Q d"]) -> Array:
    """The ridge maps of traced parameters, one after another. It has no derivative."""
    w, a, b, times = moving_neurons(params, durations)
    moving = (w != 0).any(1)
    run_of = jnp.where(moving, jnp.cumsum(starts_run(w, a)), 0)

    def advance(k: Int[Array, ""], x: Array) -> Array:
        # Shapes are fixed, so the other neurons join the run with w = 0, at its last knot.
        inside = run_of == k + 1
        order = jnp.argsort(jnp.where(inside, -b, jnp.inf), stable=True)
        knots = jnp.where(inside, -b, jnp.where(inside, -b, -jnp.inf).max())
        weights = jnp.where(inside[:, None], w, 0)
        return displace(ridge(Run(a[order[0]], knots[order], weights[order], times[order])), x)  # type: ignore[arg-type]

    return jax.lax.fori_loop(0, run_of.max(), advance, x)


def _locate(ridge: Ridge, x: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Each point's height, its piece, and its height above that piece's knot."""
    xp, x, a, knots = backend(x, ridge.a, ridge.knots)
    h = x @ a if xp is np else xp.matmul(x, a, precision="highest")
    if xp is np and len(knots) > 4096:  # Sorted queries keep a long search in the cache.
        order = np.argsort(h)
        piece = np.empty(len(h), int)
        piece[order] = np.searchsorted(knots[1:], h[order])
    else:
        piece = xp.searchsorted(knots[1:], h)
    return h, piece, (h - knots[piece])[:, None]


def _moved(ridge: Ridge, x: Numbers, piece: Numbers, rise: Numbers) -> Numbers:
    xp, x, values, slopes = backend(x, ridge.values, ridge.slopes)
    return x + (xp.take(values, piece, 0) + xp.take(slopes, piece, 0) * rise)


def displace(ridge: Ridge, x: Numbers) -> Numbers:
    """The ridge map on points [Q, d], which may be traced."""
    return _moved(ridge, x, *_locate(ridge, x)[1:])


@np.errstate(over="ignore", invalid="ignore")
def replay(params: Params, durations: Durations, x: Points) -> Points:
    """The closed-form flow on the host, with nothing to compile."""
    for run in runs(params, durations):
        x = displace(ridge(run), x)
    return x


@np.errstate(over="ignore", invalid="ignore")
def enclose(
    params: Params, durations: Durations, x: Points, replayable: bool = True
) -> tuple[Points, Points]:
    """`replay`, and for each coordinate a running bound on its distance from the true flow.

    A `replayable` bound also allows for what a replay of the layers one by one in float64 loses:
    their intermediate states are large, and under an oblique shear the rounding of those
    states leaks into the heights.
    """
    radius = np.zeros_like(x)
    for run in runs(params, durations):
        r = ridge(run)
        h, piece, rise = _locate(r, x)
        steepest = np.abs(r.slopes).max(0)
        size = np.abs(r.a)
        doubt = radius @ size + (np.count_nonzero(size) + 1) * EPS * (np.abs(x) @ size)
        before = radius
        if replayable and len(run.knots) > 1:
            rounding = EPS * np.maximum(h - r.knots[0], 0)
            leak = 2 * np.sqrt(piece) * (steepest @ size)
            radius = radius + (rounding * (1 + leak))[:, None] * steepest
        values, slopes, value_errors, slope_errors = (np.abs(t.take(piece, 0)) for t in r[2:])
        radius = radius + value_errors + 2 * EPS * (np.abs(x) + values)
        radius += (slope_errors + 2 * EPS * slopes) * np.abs(rise)
        # A height within its doubt of a knot may lie on a neighbouring piece, or farther.
        above = np.append(r.knots[1:], np.inf)[piece] - h
        near = np.flatnonzero(np.minimum(np.abs(rise[:, 0]), above) <= doubt)
        low, high = (np.searchsorted(r.knots[1:], h[near] + s * doubt[near]) for s in (-1, 1))
        adjacent = np.maximum(np.abs(r.slopes[low]), np.abs(r.slopes[high]))
        slopes[near] = np.where((high - low <= 1)[:, None], adjacent, steepest)
        radius += slopes * doubt[:, None]
        if len(run.knots) == 1:
            # A coordinate's own error has been counted at 1 + |gain|, and a contraction makes it
            # |1 + gain|. A little of the difference stays, to cover the rounding of the gain.
            gain = np.clip(-r.slopes[1] * r.a, 0, 1) * (1 - 1e-12)
            radius -= 2 * gain * before * (rise > doubt[:, None]) * piece[:, None]
        x = _moved(r, x, piece, rise)
    return x, radius


def on_balls(run: Run) -> balls.BallMap:
    """x ↦ x + Σ_{β_j < h} g_j (h − β_j), by prefix sums of the gains g_j and of g_j β_j."""
    from flint import arb

    moved = np.flatnonzero(run.w.any(0))
    read = np.flatnonzero(run.a)
    a = balls.exactly(run.a[read])
    knots = balls.exactly(run.knots)
    gains = balls.exactly(run.w[:, moved]) * balls.exactly(run.times)[:, None]
    if len(knots) == 1:  # Longer runs are exact shears, with exprel(0) = 1.
        z = (a * balls.exactly(run.w[0, read])).sum(initial=arb(0)) * float(run.times[0])
        # |exprel(z) − 1| ≤ |z| e^|z| serves where z cannot be told from 0.
        gains *= 1 + arb(0, (abs(z) * abs(z).exp()).upper()) if z.contains(0) else z.expm1() / z
    zero = balls.exactly(np.zeros((1, len(moved))))
    slopes = np.cumsum(np.vstack([zero, gains]), 0)
    offsets = np.cumsum(np.vstack([zero, gains * knots[:, None]]), 0)
    lipschitz = balls.each(abs, gains).sum(0)
    sorted_knots = knots.tolist()

    def step(x: balls.Balls) -> balls.Balls:
        h = (x[:, read] * a).sum(1, initial=arb(0))
        # The exact midpoint lies on one piece, and the radius counts at the steepest slope.
        middle = balls.each(arb.mid, h)
        spread = balls.each(lambda v: arb(0, v.rad()), h)
        rounded = middle.astype(float)
        first = np.searchsorted(run.knots, np.nextafter(rounded, -np.inf))
        last = np.searchsorted(run.knots, np.nextafter(rounded, np.inf), side="right")
        for i in np.flatnonzero(first < last):
            first[i] = bisect.bisect_left(sorted_knots, middle[i], first[i], last[i])
        x[:, moved] += (
            slopes[first] * middle[:, None] - offsets[first] + lipschitz * spread[:, None]
        )
        return x

    return step
