"""`interpolate`: take N points to N points with one or two phases of commuting shears."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy.linalg

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.scales import half_ranges
from reluode.construct import directions, profiles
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
    allowed = 1e-6 * half_ranges(y) if tolerance is None else np.full(d, tolerance)
    checks.require_positive(allowed.min(), "the tolerance")

    found: list[Any] = []
    for plan in _plans(x, y, rng):
        control = _build(x, plan, int(width), horizon)
        if control is None:
            continue
        ends, true = enclose(control, x, replayable=False)
        errors = [
            np.nan_to_num(np.abs(ends - y) + r, nan=np.inf).max(0)
            for r in (true, enclose(control, x)[1])
        ]
        true_excess, replay_excess = ((error / allowed).max() for error in errors)
        found.append((max(true_excess, 1), len(plan), replay_excess, errors[0].max(), control))
        # One that also survives a plain layer-by-layer replay cannot be bettered.
        if true_excess <= 1 and (replay_excess <= 1 or len(plan) == 1 or n > 10**4):
            break
    nothing: Any = (np.inf,) * 5
    excess, _, _, error, shortest = min(found or [nothing], key=lambda entry: entry[:3])
    if excess > 1:
        raise ReluodeError(
            f"float64 cannot interpolate these {n} points to within {allowed.min():.2g}: the error "
            f"reached is {error:.2g}. Some lie too close together; allow a larger tolerance"
        )
    return Interpolation(shortest, columns=checks.column_names(sources), error=float(error))


def _widest(x: np.ndarray, span: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The direction, among the combinations of these rows, whose least gap is widest."""
    count = 1 if len(span) == 1 else int(np.clip(directions.SEARCH_BUDGET // x.size, 2, TRIES))
    candidates = rng.normal(size=(count, len(span))) @ span if len(span) > 1 else span
    h = np.sort(x @ candidates.T, 0)
    return candidates[
        (np.diff(h, axis=0).min(0, initial=np.inf) / (np.ptp(h, axis=0) + 1e-300)).argmax()
    ]


Phase = tuple[np.ndarray, np.ndarray]  # the normal, and the states to reach


def _plans(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Iterator[list[Phase]]:
    n, d = x.shape
    axes = np.diag(1 / half_ranges(np.vstack([x, y])))
    still = (x == y).all(0)
    if still.any():
        yield [(_widest(x, axes[still], rng), y)]
    if d > n:
        yield [(_widest(x, scipy.linalg.null_space((y - x) @ axes).T @ axes, rng), y)]
    # Heights from one half of the coordinates move the other half: orthogonal for free.
    halves = rng.permutation(d) < d // 2
    for held in (halves, ~halves):
        yield [
            (_widest(x, axes[held], rng), np.where(held, x, y)),
            (_widest(y, axes[~held], rng), y),
        ]
    # Tied coordinates need oblique heights. Phase two moves along u; phase one does the rest.
    for _ in range(3):
        first, second = (Lattice.near(_widest(p, axes, rng)).a for p in (x, y))
        u = np.linalg.pinv(np.stack([first, second]) / axes.diagonal())[:, 0] / axes.diagonal()
        yield [(first, y + np.outer((x - y) @ first, u)), (second, y)]


def _build(x: np.ndarray, plan: list[Phase], width: int, horizon: float) -> Control | None:
    duration, parts = horizon / (len(plan) * math.ceil(len(x) / width)), []
    planned = x
    for normal, goal in plan:
        # A normal is dense if it meets a coordinate that has to move.
        moving, planned = (goal != planned).any(0), goal
        lattice = Lattice.near(normal) if (moving & (normal != 0)).any() else None
        a = normal / np.abs(normal).max() if lattice is None else lattice.a
        order = np.argsort(x @ a)
        h, moves = (x @ a)[order], (goal - x)[order]
        if not (np.diff(h) > 0).all():
            return None
        if lattice is None:
            moves[:, a != 0] = 0
        else:  # what the rounded normal cannot deliver is charged to its heaviest coordinate
            moves[:, lattice.support[0]] -= moves @ a / a[lattice.support[0]]
        knots = np.append(h[0] - max(np.ptp(h), np.abs(h[0]), 1e-300 if np.ptp(h) else 1), h[:-1])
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
