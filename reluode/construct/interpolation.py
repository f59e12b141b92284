"""`interpolate`: take N points to N points with one or two phases of commuting shears."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Float

from reluode._base import checks
from reluode._base.checks import Points
from reluode._base.columns import column_names
from reluode._base.errors import ReluodeError
from reluode._base.keys import Key, generator
from reluode._base.scales import half_ranges
from reluode.construct import directions, profiles
from reluode.construct.frames import Vector, require_plane, unit
from reluode.construct.lattice import Lattice
from reluode.construct.profiles import Table, Values
from reluode.control import Control
from reluode.control.packing import pack
from reluode.models.landing import Landing, Tolerance, Way, allowed_misses
from reluode.models.transport import Approximation, Transport, distinct_pairs
from reluode.verify.misses import tolerance_of
from reluode.verify.replay import largest_misses

TRIES = 512  # A normal is the best of at most this many random ones.
SHARE = 1e-6  # The second phase magnifies rounding, so the tolerance is wider than in steering.


def interpolate(
    sources: Any,
    targets: Any,
    *,
    width: int = 1,
    horizon: float = 1.0,
    tolerance: Tolerance = None,
    key: Key = 0,
) -> Approximation:
    """A ReLU control that takes each source to its target.

    It has at most 2⌈N/width⌉ layers, and at most half that if d > N and the data allow it. Sources
    that are too large or too far away for that are first rescaled, in at most ⌈d/width⌉ + 1 more
    layers.

    Args:
        sources: The points to move, of shape [N, d] with d ≥ 2, as an array or a data frame.
        targets: Where each should go, in the same shape. Different sources need different targets.
        width: The number of neurons in a layer. A greater width needs fewer layers.
        horizon: The total time of the control. A shorter one needs greater speeds.
        tolerance: The miss that is allowed, in the targets' units, as one number or one for each
            coordinate. A coordinate's default is 1e-6 of its targets' half range, or else of its
            move, plus some roundings of its size. If float64 cannot meet it, the refusal gives the
            error that was reached.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A `Transport` whose `error` bounds the true flow's largest miss in any coordinate.
    """
    checks.require_float64("A construction")
    checks.require_count(width, "the width")
    checks.require_positive(horizon, "the horizon")
    x, y, _ = distinct_pairs(sources, targets)
    require_plane(x)
    n, d = x.shape
    rng = generator(key)
    checks.require_size(2 * (n + width) * d, f"a control of width {width}")
    # Until there is a control, the tolerance is that of one which goes nowhere.
    nowhere = Way(*np.zeros((3, d)))
    least = Landing(np.full(d, np.inf), allowed_misses(x, y, tolerance, lambda: nowhere, SHARE))
    # The second phase magnifies the rounding of long moves, so the sources may need rescaling.
    gains = np.where(np.ptp(x, axis=0) > 0, _lengths(y, x) / _lengths(x, y), 1)
    for rescaled in (False, True):
        time = horizon / (1 + rescaled)
        found = []
        opening = [profiles.rescaling(x, gains, y.mean(0), width, time)] if rescaled else []
        start = profiles.moved(x, *opening)
        for phases in filter(None, (_build(start, p, width, time) for p in _plans(start, y, rng))):
            control = Control.concatenate(*opening, *phases)
            model = Transport(control)
            allowed = tolerance_of(model, x, y, tolerance, SHARE)
            landing = Landing(largest_misses(model, x, y), allowed)
            least = min(least, landing, key=lambda entry: entry.excess)
            if landing.landed:
                # Among equally short controls, prefer what a plain float64 replay serves best.
                plain = Landing(largest_misses(model, x, y, replayable=True), allowed).excess
                found.append((plain, landing, control))
                if plain <= 1 or len(phases) == 1 or n > 10**4:
                    break
        if found:
            _, landing, control = min(found, key=lambda entry: entry[0])
            return Approximation(
                control,
                columns=column_names(sources),
                error=float(landing.misses.max()),
                tolerance=tuple(landing.allowed),
            )
    misses, allowed = least
    k = (misses / allowed).argmax()
    raise ReluodeError(
        f"float64 cannot interpolate these {n} points to within {allowed[k]:.2g} in column {k}: "
        f"the error reached is {misses[k]:.2g}. The gaps between the points are too small beside "
        "their size or their moves; allow a larger tolerance"
    )


class Phase(NamedTuple):
    """Shears with one normal, which take the points to `goal`.

    A normal that involves a moving coordinate comes with the lattice that keeps it orthogonal.
    """

    a: Vector
    goal: Points
    lattice: Lattice | None = None


def _scales(y: Points) -> Vector:
    """Each coordinate's half range, or a length that float64 resolves if it is constant."""
    return np.maximum(half_ranges(y), 1e-3 * np.abs(y[0]) * (y == y[0]).all(0))


def _lengths(x: Points, y: Points) -> Vector:
    """The range of each coordinate of x. Where it has none, that of y or the move stands in."""
    choices = [np.ptp(x, axis=0), np.ptp(y, axis=0), np.abs(y - x)[0]]
    return np.select([length > 0 for length in choices], choices, _scales(y))


def _widest(
    x: Points,
    span: Float[np.ndarray, "k d"],
    rng: np.random.Generator,
    avoid: Lattice | None = None,
) -> Vector:
    """The combination of the rows of `span` along which the least gap between points is widest.

    Two phases cannot share a normal, so one that is near the normal to `avoid` counts for less.
    """
    count = int(np.clip(directions.SEARCH_BUDGET // x.size, 2, TRIES))
    candidates = rng.normal(size=(count, len(span))) @ span if len(span) > 1 else span
    h = np.sort(x @ candidates.T, 0)
    score = (np.diff(h, axis=0) / (np.ptp(h, axis=0) + 1e-300)).min(0, initial=1)
    if avoid is not None:
        scaled = candidates * avoid.units
        score *= 1 - (scaled @ unit(avoid.a * avoid.units) / np.linalg.norm(scaled, axis=1)) ** 2
    return candidates[score.argmax()]


def _plans(x: Points, y: Points, rng: np.random.Generator) -> Iterator[list[Phase]]:
    n, d = x.shape
    before = _lengths(x, y)
    after = _lengths(y, x)
    source_axes = np.diag(1 / before)
    target_axes = np.diag(1 / after)
    still = (x == y).all(0)
    if still.any():
        yield [Phase(_widest(x, source_axes[still], rng), y)]
    if d > n:
        normals = scipy.linalg.null_space((y - x) / after).T / after
        only = Lattice.near(_widest(x, normals, rng), after)
        yield [Phase(only.a, y, only)]
    # Heights from one half of the coordinates move the other half, which is exactly orthogonal.
    halves = rng.permutation(d) < d // 2
    for held in (halves, ~halves):
        yield [
            Phase(_widest(x, source_axes[held], rng), np.where(held, x, y)),
            Phase(_widest(y, target_axes[~held], rng), y),
        ]
    # Tied coordinates need oblique heights. Phase one moves along u, to the heights of phase two.
    for _ in range(3):
        first = Lattice.near(_widest(x, source_axes, rng), before)
        second = Lattice.near(_widest(y, target_axes, rng, first), after)
        a, c = unit(first.a * before), unit(second.a * before)
        u = (c - (c @ a) * a) * before
        between = x + np.outer((y - x) @ second.a, u / (u @ second.a))
        yield [Phase(first.a, between, first), Phase(second.a, y, second)]


def _build(x: Points, plan: list[Phase], width: int, horizon: float) -> list[Control]:
    """The layers of each phase, or nothing if heights tie or speeds overflow."""
    duration = horizon / (len(plan) * math.ceil(len(x) / width))
    parts = []
    lengths = _lengths(plan[-1].goal, x)
    for a, goal, lattice in plan:
        order = np.argsort(x @ a)
        h = (x @ a)[order]
        moves = (goal - x)[order]
        if not (np.diff(h) > 0).all():
            return []
        if lattice is None:
            moves[:, a != 0] = 0
        else:  # What the rounded normal cannot deliver is charged to its heaviest coordinate.
            moves[:, lattice.support[0]] -= moves @ a / a[lattice.support[0]]
        # The first knot lies so far below the data that a long move needs no steep slope.
        reach = max(np.abs(moves[0] / lengths).max(), 1) * (np.ptp(h) or 1)
        knots = np.append(h[0] - max(reach, abs(h[0])), h[:-1])
        w = np.asarray(_speeds(*profiles.padded(h, knots, moves / duration), len(h)))[: len(h)]
        if not np.isfinite(w).all():
            return []
        parts.append(pack(w if lattice is None else lattice.snap(w), a, -knots, width, duration))
        x = profiles.moved(x, parts[-1])
    return parts


@jax.jit
def _speeds(h: Values, knots: Values, goals: Table, count: int) -> Table:
    return jax.vmap(lambda goal: profiles.solve_profile(h, knots, goal, count, 53)[0], 1, 1)(goals)
