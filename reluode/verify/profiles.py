"""The profile of each run of stored neurons, with a bound on every rounding in it.

Proofs build these tables afresh, and trust no chain of ridge maps that a model carries.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.floats import EPS, accurate_cumsum, accurate_dot, exact_products
from reluode._base.special import exprel
from reluode.fields.base import Durations, Params
from reluode.fields.neural.runs import Run, runs_of
from reluode.ridges.chain import pieces_of


class Profile(NamedTuple):
    """D(h) = values[i] + slopes[i]·(h − knots[i]) on piece i. Piece 0 is the frozen side."""

    a: Float[np.ndarray, " d"]
    knots: Float[np.ndarray, " pieces"]
    values: Float[np.ndarray, "pieces d"]
    slopes: Float[np.ndarray, "pieces d"]
    value_errors: Float[np.ndarray, "pieces d"]
    slope_errors: Float[np.ndarray, "pieces d"]


def profile(run: Run) -> Profile:
    a, knots, w, times = run
    moved = np.flatnonzero(w.any(0))
    z = accurate_dot(a, w[0])[0] * times[0]  # It is exactly 0 in a run of shears.
    slopes, slope_errors = accurate_cumsum(*exact_products(w[:, moved], times[:, None] * exprel(z)))
    slope_errors += (z != 0) * 8 * EPS * (1 + np.maximum(z, 0)) * np.abs(slopes)
    lengths = np.diff(knots, prepend=knots[:1])[:, None]
    rises = np.roll(slopes, 1, 0) * lengths
    values, value_errors = accurate_cumsum(rises)
    value_errors += np.cumsum(EPS * np.abs(rises) + np.roll(slope_errors, 1, 0) * lengths, 0)
    tables = np.zeros((4, len(w) + 1, len(a)))
    for table, columns in zip(tables, (values, slopes, value_errors, slope_errors), strict=True):
        table[1:, moved] = columns
    return Profile(a, np.append(knots[0], knots), *tables)


@np.errstate(over="ignore", invalid="ignore")
def enclose(
    params: Params, durations: Durations, x: Points, replayable: bool = True
) -> tuple[Points, Points]:
    """The final states, and for each coordinate a running bound on its distance from the true flow.

    A `replayable` bound also allows for what a replay of the layers one by one in float64 loses:
    their intermediate states are large, and under an oblique shear the rounding of those
    states leaks into the heights.
    """
    radius = np.zeros_like(x)
    for run in runs_of(params, durations):
        r = profile(run)
        h = x @ r.a
        piece = pieces_of(r.knots[1:], h)
        rise = (h - r.knots[piece])[:, None]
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
        low, high = (pieces_of(r.knots[1:], h[near] + s * doubt[near]) for s in (-1, 1))
        adjacent = np.maximum(np.abs(r.slopes.take(low, 0)), np.abs(r.slopes.take(high, 0)))
        slopes[near] = np.where((high - low <= 1)[:, None], adjacent, steepest)
        radius += slopes * doubt[:, None]
        if len(run.knots) == 1:
            # A coordinate's own error has been counted at 1 + |gain|, and a contraction makes it
            # |1 + gain|. A little of the difference stays, to cover the rounding of the gain.
            gain = np.clip(-r.slopes[1] * r.a, 0, 1) * (1 - 1e-12)
            radius -= 2 * gain * before * (rise > doubt[:, None]) * piece[:, None]
        x = x + (r.values.take(piece, 0) + r.slopes.take(piece, 0) * rise)
    return x, radius
