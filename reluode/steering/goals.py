"""The goals of one call to `steer`: reading one or a batch of them, and verifying a batch."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields.systems import VectorField, VectorFields
from reluode.flows import flow
from reluode.flows.solver import precise_solver
from reluode.models.transport import allowed_misses, distinct_pairs
from reluode.steering.search import Misses

TOGETHER = 16  # This many controls are verified at once, so one program serves any batch.


class Goal(NamedTuple):
    """Distinct sources and their targets, the miss `allowed` in each coordinate, and the `rows`
    of the caller's tables that they came from."""

    x: Points
    y: Points
    allowed: Misses
    rows: Int[np.ndarray, " N"]


def read_goals(
    fields: VectorFields | Sequence[VectorField],
    sources: ArrayLike,
    targets: ArrayLike,
    direct: bool,
    tolerance: float | None,
) -> tuple[list[Goal], bool]:
    """The validated goals, and whether they were given as a batch."""

    def goal(*ends: ArrayLike) -> Goal:
        # A vector is points on the line, unless the fields are known to need it as one point.
        if (m := getattr(fields, "m", 1)) > 1:
            ends = tuple(np.asanyarray(p)[None] if _shape(p) == (m,) else p for p in ends)
        x, y, rows = distinct_pairs(*ends, merging=not direct)
        return Goal(x, y, allowed_misses(y, tolerance, x if direct else None), rows)

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((sources, targets))):
        raise ReluodeError(
            "steer cannot run under jit, vmap or grad; for many goals, give the targets a "
            "leading axis"
        )
    counts = {shape[0] for shape in map(_shape, (sources, targets)) if len(shape) == 3}
    if not counts:
        return [goal(sources, targets)], False
    if len(counts) > 1 or not (count := min(counts)):
        raise ReluodeError(
            f"a batch needs equally many sets of sources and targets, and at least one; their "
            f"shapes are {_shape(sources)} and {_shape(targets)}"
        )
    each = (np.asanyarray(p) if len(_shape(p)) == 3 else [p] * count for p in (sources, targets))
    goals = []
    for index, ends in enumerate(zip(*each, strict=True)):
        try:
            goals.append(goal(*ends))
        except ReluodeError as error:
            raise ReluodeError(f"in goal {index} of the batch, {error}") from None
    return goals, True


def _shape(points: ArrayLike) -> tuple[int, ...]:
    try:
        return np.shape(points)
    except ValueError:  # The table is ragged, which reading it will say.
        return ()


@jax.jit
@jax.vmap
def _misses(control: Control, x: Array, y: Array) -> Float[Array, "2 m"]:
    ends = jnp.stack([flow(control, x, precise_solver()), flow(control, x)])
    return jnp.nan_to_num(jnp.abs(ends - y[None]), nan=jnp.inf, posinf=jnp.inf).max(1)


def batch_misses(
    controls: list[Control], goals: list[Goal], pool: Executor
) -> list[tuple[Misses, float]]:
    """Each control's miss in every coordinate by the verifier's solver, and that of `predict`."""
    alike: dict[tuple[int, ...], list[int]] = {}  # Dropping repeated rows can change a shape.
    for index, goal in enumerate(goals):
        alike.setdefault(goal.x.shape, []).append(index)

    def verify(indices: list[int]) -> dict[int, tuple[Misses, float]]:
        cases = [(controls[i], goals[i].x, goals[i].y) for i in np.resize(indices, TOGETHER)]
        misses = np.asarray(_misses(*jax.tree.map(lambda *v: np.stack(v), *cases)))
        return {i: (true, own.max()) for i, (true, own) in zip(indices, misses, strict=False)}

    parts = [g[i : i + TOGETHER] for g in alike.values() for i in range(0, len(g), TOGETHER)]
    found = verify(parts[0])
    for part in pool.map(verify, parts[1:]):
        found |= part
    return [found[index] for index in range(len(goals))]
