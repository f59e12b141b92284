"""A closed-form ReLU flow as a chain of ridge maps x ↦ x + D(a·x), D piecewise linear.

A run of K shears with one normal is a single ridge map, which moves Q points in
O((K + Q) log K) and never forms the huge intermediate states of a layer-by-layer replay.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reluode._base.floats import EPS, accurate_cumsum, accurate_dot, backend, exact_products
from reluode.control import Control
from reluode.fields.commutation import shear_run_starts
from reluode.flows.special import exprel


class Run(NamedTuple):
    """Commuting shears with one normal, sorted by knot; or one neuron of any kind."""

    a: np.ndarray
    knots: np.ndarray
    w: np.ndarray
    times: np.ndarray


class Ridge(NamedTuple):
    """D(h) = values[i] + slopes[i]·(h − knots[i]) on piece i. Piece 0 is the frozen side."""

    a: np.ndarray
    knots: np.ndarray
    values: np.ndarray
    slopes: np.ndarray
    value_errors: np.ndarray
    slope_errors: np.ndarray


def runs(control: Control) -> Iterator[Run]:
    """The runs of a ReLU control whose layers have a closed form."""
    w, a, b, times = (array.astype(np.float64, copy=False) for array in control.moving_neurons())
    starts = shear_run_starts(w, a)
    for begin, end in zip(starts, [*starts[1:], len(w)], strict=False):
        order = begin + np.argsort(-b[begin:end], kind="stable")
        yield Run(a[begin], -b[order], w[order], times[order])


def ridge(run: Run) -> Ridge:
    moved = np.flatnonzero(run.w.any(0))
    w, times = run.w[:, moved], run.times[:, None]
    if len(w) > 1:
        slopes, slope_errors = accurate_cumsum(*exact_products(w, times))
    else:
        z = accurate_dot(run.a, run.w[0])[0] * times
        slopes = w * times * exprel(z)
        slope_errors = 8 * EPS * (1 + np.maximum(z, 0)) * np.abs(slopes)
    lengths = np.diff(run.knots, prepend=run.knots[0])[:, None]
    rises = np.roll(slopes, 1, 0) * lengths
    values, value_errors = accurate_cumsum(rises)
    value_errors += np.cumsum(EPS * np.abs(rises) + np.roll(slope_errors, 1, 0) * lengths, 0)
    tables = np.zeros((4, len(w) + 1, len(run.a)))
    for table, columns in zip(tables, (values, slopes, value_errors, slope_errors), strict=True):
        table[1:, moved] = columns
    return Ridge(run.a, np.append(run.knots[0], run.knots), *tables)


def _locate(ridge: Ridge, x: Any) -> tuple[Any, Any, Any]:
    """Each point's height, its piece, and its height above that piece's knot."""
    xp, x, a, knots = backend(x, ridge.a, ridge.knots)
    h = x @ a if xp is np else xp.matmul(x, a, precision="highest")
    if xp is np and len(knots) > 4096:  # sorted queries keep a long search in the cache
        order, piece = np.argsort(h), np.empty(len(h), int)
        piece[order] = np.searchsorted(knots[1:], h[order])
    else:
        piece = xp.searchsorted(knots[1:], h)
    return h, piece, (h - knots[piece])[:, None]


def _moved(ridge: Ridge, x: Any, piece: Any, rise: Any) -> Any:
    xp, x, values, slopes = backend(x, ridge.values, ridge.slopes)
    return x + (xp.take(values, piece, 0) + xp.take(slopes, piece, 0) * rise)


def displace(ridge: Ridge, x: Any) -> Any:
    """The ridge map on points [Q, d], which may be traced."""
    return _moved(ridge, x, *_locate(ridge, x)[1:])


@np.errstate(over="ignore", invalid="ignore")
def replay(control: Control, x: np.ndarray) -> np.ndarray:
    """The closed-form flow on the host, with nothing to compile."""
    for run in runs(control):
        x = displace(ridge(run), x)
    return x


@np.errstate(over="ignore", invalid="ignore")
def enclose(
    control: Control, x: np.ndarray, replayable: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """`replay`, and for each coordinate a running bound on its distance from the true flow.

    A `replayable` bound also allows for what a replay of the layers one by one in float64 loses:
    their intermediate states are large, and under an oblique shear the rounding of those
    states leaks into the heights.
    """
    radius = np.zeros_like(x)
    for run in runs(control):
        r = ridge(run)
        h, piece, rise = _locate(r, x)
        steepest, size = np.abs(r.slopes).max(0), np.abs(r.a)
        doubt = radius @ size + (np.count_nonzero(size) + 1) * EPS * (np.abs(x) @ size)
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
        x = _moved(r, x, piece, rise)
    return x, radius
