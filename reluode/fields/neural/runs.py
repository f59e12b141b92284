"""The stored neurons of a closed-form ReLU control, in the runs by which proofs read them."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base import balls
from reluode._base.floats import (
    Numbers,
    backend,
)
from reluode.fields.base import Durations, Params
from reluode.fields.neural.commutation import starts_run


class Run(NamedTuple):
    """Commuting shears with one normal, sorted by knot; or one neuron of any kind."""

    a: Float[np.ndarray, " d"]
    knots: Float[np.ndarray, " n"]
    w: Float[np.ndarray, "n d"]
    times: Float[np.ndarray, " n"]


def moving_neurons(params: Params, durations: Durations) -> list[Numbers]:
    """(w, a, b, duration) of the neurons that move something, in order. A trace cannot drop the
    others, so there they come last, with w = 0."""
    xp, w, a, b, times = backend(params["w"], params["a"], params["b"], durations)
    moving = (w != 0).any(-1) & (times != 0)[:, None]
    if xp is not np:
        w = xp.where(moving[..., None], w, 0)
    order = np.flatnonzero(moving) if xp is np else xp.argsort(~moving.ravel(), stable=True)
    listed = [array.reshape(b.size, *array.shape[2:]).take(order, 0) for array in (w, a, b)]
    return [*listed, times[order // b.shape[1]]]


def runs_of(params: Params, durations: Durations) -> Iterator[Run]:
    """The runs of ReLU layers that have a closed form, on the host."""
    w, a, b, times = (v.astype(np.float64, copy=False) for v in moving_neurons(params, durations))
    starts = np.flatnonzero(starts_run(w, a))
    for begin, end in zip(starts, [*starts[1:], len(w)], strict=False):
        order = begin + np.argsort(-b[begin:end], kind="stable")
        yield Run(a[begin], -b[order], w[order], times[order])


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
