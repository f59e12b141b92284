"""The goals of one call to `steer`, which are one or a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Int

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode.fields.affine.systems import VectorField, VectorFields
from reluode.models.landing import Lengths, Tolerance, Way, allowed_misses, own_lengths
from reluode.models.transport import distinct_pairs


class Goal(NamedTuple):
    """Distinct sources and their targets, the caller's `tolerance`, and the `rows` of the caller's
    tables that they came from. A method works towards the misses in `aim`, since the default
    tolerance is known only once there is a path. No verdict rests on them. With `own_units`, the
    five fields magnify a thin coordinate until it is as wide as the others."""

    x: Points
    y: Points
    tolerance: Tolerance
    aim: Lengths
    rows: Int[np.ndarray, " N"]
    own_units: bool = True


def read_goals(
    fields: VectorFields | Sequence[VectorField],
    sources: ArrayLike,
    targets: ArrayLike,
    direct: bool,
    tolerance: Tolerance,
) -> tuple[list[Goal], bool]:
    """The validated goals, and whether they were given as a batch."""

    def goal(*ends: ArrayLike) -> Goal:
        # A vector is points on the line, unless the fields are known to need it as one point.
        if (m := getattr(fields, "m", 1)) > 1:
            ends = tuple(np.asanyarray(p)[None] if _shape(p) == (m,) else p for p in ends)
        x, y, rows = distinct_pairs(*ends, merging=not direct)
        return Goal(x, y, tolerance, _aim(x if direct else 0 * x, y, tolerance), rows)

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


def _aim(x: Points, y: Points, tolerance: Tolerance) -> Lengths:
    """The tolerance, if a coordinate with no length of its own goes as far as the longest."""
    m = y.shape[1]
    guess = Way(np.full(m, own_lengths(x, y).max()), np.zeros(m), np.zeros(m))
    return allowed_misses(x, y, tolerance, lambda: guess)
