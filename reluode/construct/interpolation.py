"""`interpolate`: take N points to N points with one or two phases of commuting shears."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.scales import half_ranges
from reluode.construct import directions, profiles
from reluode.construct.frames import unit
from reluode.construct.job import Classification
from reluode.construct.lattice import Lattice
from reluode.construct.problem import Problem, padded
from reluode.control import Control
from reluode.flows.ridges import enclose, replay
from reluode.models.regions import Region, depths
from reluode.models.transport import Transport, distinct_pairs

TRIES = 512  # random directions from which the one with the widest gaps is taken


@dataclass(frozen=True, eq=False, kw_only=True)
class Interpolation(Transport):
    """`error` bounds the true flow's largest miss in any coordinate."""

    error: float

    def __repr__(self) -> str:
        return (
            f"Interpolation(layers={self.layers}, switches={self.switches}, error={self.error:.2g})"
        )


def interpolate(
    sources: Any,
    targets: Any,
    *,
    width: int = 1,
    horizon: float = 1.0,
    tolerance: float | None = None,
    seed: int = 0,
) -> Interpolation:
    """A ReLU control that takes each source [N, d] to its target, in at most 2⌈N/width⌉ layers,
    and at most half that if d > N and the data allow it.

    `tolerance` defaults to 1e-6 of each coordinate's half range. If float64 cannot meet it, the
    refusal gives the error that was reached.
    """
    checks.require_float64("A construction")
    checks.require_count(width, "the width")
    checks.require_count(seed, "the seed", 0)
    checks.require_positive(horizon, "the horizon")
    x, y, _ = distinct_pairs(sources, targets)
    (n, d), rng = x.shape, np.random.default_rng(seed)
    if d < 2:
        raise ReluodeError("shears need dimension 2 or more; append a coordinate of zeros")
    checks.require_size(2 * (n + width) * d, f"a control of width {width}")
    allowed = 1e-6 * _scales(y) if tolerance is None else np.full(d, tolerance)
    checks.require_positive(allowed.min(), "the tolerance")

    found: list[Any] = []
    for phases, control in _controls(x, y, int(width), horizon, rng):
        if phases > 2 and any(entry[0] <= 1 for entry in found):
            break
        ends, true = enclose(control, x, replayable=False)
        errors = [
            np.nan_to_num(np.abs(ends - y) + r, nan=np.inf, posinf=np.inf).max(0)
            for r in (true, enclose(control, x)[1])
        ]
        true_excess, replay_excess = ((error / allowed).max() for error in errors)
        found.append((max(true_excess, 1), phases, replay_excess, errors[0], control))
        # One that also survives a plain layer-by-layer replay cannot be bettered.
        if true_excess <= 1 and (replay_excess <= 1 or phases == 1 or n > 10**4):
            break
    nothing: Any = (np.inf, 0, 0, np.full(d, np.inf), None)
    excess, _, _, error, shortest = min(found or [nothing], key=lambda entry: entry[:3])
    if excess > 1:
        k = (error / allowed).argmax()
        raise ReluodeError(
            f"float64 cannot interpolate these {n} points to within {allowed[k]:.2g} in column "
            f"{k}: the error reached is {error[k]:.2g}. The gaps between the points are too "
            "small beside their size or their moves; allow a larger tolerance"
        )
    return Interpolation(shortest, columns=checks.column_names(sources), error=float(error.max()))


class Phase(NamedTuple):
    """Shears with one normal, which take the points to `goal`.

    A normal that involves a moving coordinate comes with the lattice that keeps it orthogonal.
    """

    a: np.ndarray
    goal: np.ndarray
    lattice: Lattice | None = None


def _controls(
    x: np.ndarray, y: np.ndarray, width: int, horizon: float, rng: np.random.Generator
) -> Iterator[tuple[int, Control]]:
    """Controls to try, shortest first, each with its number of phases."""
    for plan in _plans(x, y, rng):
        if (control := _build(x, plan, width, horizon)) is not None:
            yield len(plan), control
    # The second phase magnifies the rounding of long moves, so first bring the sources near.
    gains = np.where(np.ptp(x, axis=0) > 0, _lengths(y, x) / _lengths(x, y), 1)
    opening = profiles.rescaling(x, gains, y.mean(0), width, horizon / 2)
    x = replay(opening, x)
    for plan in _plans(x, y, rng):
        if (control := _build(x, plan, width, horizon / 2)) is not None:
            yield 2 + len(plan), opening.concatenate(control)


def _scales(y: np.ndarray) -> np.ndarray:
    """Each coordinate's half range, or a length that float64 resolves if it is constant."""
    return np.maximum(half_ranges(y), 1e-3 * np.abs(y[0]) * (y == y[0]).all(0))


def _lengths(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The range of each coordinate of x. Where it has none, that of y or the move stands in."""
    choices = [np.ptp(x, axis=0), np.ptp(y, axis=0), np.abs(y - x)[0]]
    return np.select([length > 0 for length in choices], choices, _scales(y))


def _widest(
    x: np.ndarray, span: np.ndarray, rng: np.random.Generator, avoid: np.ndarray | None = None
) -> np.ndarray:
    """The combination of the rows of `span` along which the least gap between points is widest.

    `avoid` maps a direction to its part across another, and a large part counts as much.
    """
    count = int(np.clip(directions.SEARCH_BUDGET // x.size, 2, TRIES))
    candidates = rng.normal(size=(count, len(span))) @ span if len(span) > 1 else span
    h = np.sort(x @ candidates.T, 0)
    score = (np.diff(h, axis=0) / (np.ptp(h, axis=0) + 1e-300)).min(0, initial=1)
    if avoid is not None:
        scaled = candidates * avoid[1]
        cosine = scaled @ unit(avoid[0] * avoid[1]) / np.linalg.norm(scaled, axis=1)
        score *= 1 - cosine**2
    return candidates[score.argmax()]


def _plans(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Iterator[list[Phase]]:
    n, d = x.shape
    before, after = _lengths(x, y), _lengths(y, x)
    source_axes, target_axes = np.diag(1 / before), np.diag(1 / after)
    still = (x == y).all(0)
    if still.any():
        yield [Phase(_widest(x, source_axes[still], rng), y)]
    if d > n:
        normals = scipy.linalg.null_space((y - x) / after).T / after
        only = Lattice.near(_widest(x, normals, rng), after)
        yield [Phase(only.a, y, only)]
    # Heights from one half of the coordinates move the other half: orthogonal for free.
    halves = rng.permutation(d) < d // 2
    for held in (halves, ~halves):
        yield [
            Phase(_widest(x, source_axes[held], rng), np.where(held, x, y)),
            Phase(_widest(y, target_axes[~held], rng), y),
        ]
    # Tied coordinates need oblique heights. Phase one moves along u, to the heights of phase two.
    for _ in range(3):
        first = Lattice.near(_widest(x, source_axes, rng), before)
        second = Lattice.near(_widest(y, target_axes, rng, (first.a, before)), after)
        a, c = unit(first.a * before), unit(second.a * before)
        u = (c - (c @ a) * a) * before
        between = x + np.outer((y - x) @ second.a, u / (u @ second.a))
        yield [Phase(first.a, between, first), Phase(second.a, y, second)]


def _build(x: np.ndarray, plan: list[Phase], width: int, horizon: float) -> Control | None:
    duration, parts = horizon / (len(plan) * math.ceil(len(x) / width)), []
    lengths = _lengths(plan[-1].goal, x)
    for a, goal, lattice in plan:
        order = np.argsort(x @ a)
        h, moves = (x @ a)[order], (goal - x)[order]
        if not (np.diff(h) > 0).all():
            return None
        if lattice is None:
            moves[:, a != 0] = 0
        else:  # what the rounded normal cannot deliver is charged to its heaviest coordinate
            moves[:, lattice.support[0]] -= moves @ a / a[lattice.support[0]]
        # The first knot lies so far below the data that a long move needs no steep slope.
        reach = max(np.abs(moves[0] / lengths).max(), 1) * (np.ptp(h) or 1)
        knots = np.append(h[0] - max(reach, abs(h[0])), h[:-1])
        w = np.asarray(_speeds(*padded(h, knots, moves / duration), len(h)))[: len(h)]
        if not np.isfinite(w).all():
            return None
        parts.append(
            profiles.layered(w if lattice is None else lattice.snap(w), a, knots, width, duration)
        )
        x = replay(parts[-1], x)  # the next phase starts from where the stored numbers really lead
    return parts[0].concatenate(*parts[1:])


@jax.jit
def _speeds(h: Any, knots: Any, goals: Any, count: Any) -> Any:
    return jax.vmap(lambda goal: profiles.solve_profile(h, knots, goal, count, 53)[0], 1, 1)(goals)


def classify_into(
    x: Any,
    y: Any,
    regions: Mapping[Any, Region],
    *,
    width: int = 1,
    horizon: float = 1.0,
    seed: int = 0,
) -> Classification:
    """A control that takes each point into `regions[label]`: a `Ball`, a `Box` or a `HalfSpace`.

    It interpolates to distinct points spread through the inner half of a ball in each region.
    """
    problem = Problem.of(x, y)
    if missing := [label for label in problem.labels if label not in regions]:
        raise ReluodeError(f"there is no region for the labels {missing}")
    owned = tuple(regions[label] for label in problem.labels)
    cores, (n, d), rng = (
        [region.core() for region in owned],
        problem.x.shape,
        np.random.default_rng(seed),
    )
    if any(len(core.centre) != d for core in cores):
        raise ReluodeError(f"every region must have the points' dimension, {d}")
    goals = np.empty((n, d))
    for k, core in enumerate(cores):
        # Evenly spaced along a diagonal, the targets have the widest gaps in every coordinate.
        rows = np.flatnonzero(problem.classes == k)
        candidates = (
            (np.arange(len(rows))[:, None] + rng.random((16, 1, d))) / len(rows) - 0.5
        ) * core.radius / np.sqrt(d) + core.centre
        rivals = [region.depth(candidates).max(1) for j, region in enumerate(owned) if j != k]
        if (np.max(rivals, 0, initial=-np.inf) >= owned[k].depth(candidates).min(1)).all():
            raise ReluodeError(
                f"the region of label {problem.labels[k]!r} overlaps another "
                "at its centre, so points there would have no one label"
            )
        goals[rows] = candidates[np.max(rivals, 0, initial=-np.inf).argmin() if rivals else 0]
    tolerance = min(core.radius for core in cores) / (8 * np.sqrt(d))
    control = interpolate(
        problem.x, goals, width=width, horizon=horizon, tolerance=tolerance, seed=seed
    ).control
    ends, radius = enclose(control, problem.x, replayable=False)
    margin = (depths(owned, problem.classes, ends) - np.linalg.norm(radius, axis=1)).min()
    return Classification(
        control,
        problem.labels,
        regions=owned,
        columns=problem.columns,
        method="regions",
        margin=float(margin),
    )
