"""Exact landing: one commuting shear for each distinct height."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from reluode._base.checks import require_choice, require_float64
from reluode._base.errors import ReluodeError
from reluode._base.labels import margins
from reluode.construct import profiles
from reluode.construct.frames import Frame
from reluode.construct.problem import Candidate, Problem
from reluode.construct.profiles import Draft, Scalar
from reluode.control.packing import pack

Knots = Literal["previous", "midpoint"]


@dataclass(frozen=True)
class Shear:
    """The construction that lands every point exactly on the target of its class.

    Args:
        knots: Where each neuron's hyperplane lies: at the "previous" point's height, or at the
            "midpoint" between the two heights.
        targets: The value of x¹ on which each class lands, which must lie in its strip. The default
            for class k is k + ½.
    """

    knots: Knots = "previous"
    targets: ArrayLike | None = None
    name = "shear"

    def propose(self, problem: Problem, lifted: bool = True) -> Iterator[Candidate]:
        """One control for each direction that parts all the points, best first.

        Args:
            problem: The points, their classes, and what the caller asked for.
            lifted: Whether to propose controls that open with one more layer, after which all
                motion is along x¹.
        """
        if math.ceil(len(problem.x) / problem.width) >= problem.fewest:
            return
        classes = np.arange(len(problem.labels))
        targets = classes + 0.5 if self.targets is None else np.asarray(self.targets, np.float64)
        if targets.shape != classes.shape or not np.isfinite(targets).all():
            raise ReluodeError(f"targets must be {len(classes)} finite numbers, one for each class")
        if (outside := np.flatnonzero(margins(targets, classes, len(classes)) <= 0)).size:
            target = targets[outside[0]]
            label = problem.labels[outside[0]]
            raise ReluodeError(f"the target {target} lies outside the strip of label {label!r}")
        x, goals = profiles.padded(problem.x, targets[problem.classes])
        for axes, direction in problem.frames(by_class=False, lifted=lifted):
            control, built = shear_kernel(
                x, goals, axes, problem.horizon, width=problem.width, knots=self.knots
            )
            if built:
                yield Candidate(control[: control.layers], direction)


@functools.partial(jax.jit, static_argnames=("width", "knots"))
def shear_kernel(
    x: Float[Array, "N d"],
    targets: Float[Array, " N"],
    frame: Frame,
    horizon: Scalar = 1.0,
    *,
    width: int = 1,
    knots: Knots = "previous",
) -> Draft:
    """Land the first coordinate x¹ of each point on its target, with one shear for each height.

    The function is pure, so it works under jit and vmap. It does not verify its control.

    Args:
        x: The points, of shape [N, d], in float64.
        targets: The value of x¹ that each point should reach, of shape [N].
        frame: The directions of the heights and of the motion, from `construct.frame`.
        horizon: The total time of the control. A shorter one needs greater speeds.
        width: The number of neurons in a layer. It fixes shapes, so it cannot be traced.
        knots: Where each neuron's hyperplane lies. At the "previous" height, the displacement is
            the linear interpolant of the required ones. At the "midpoint", it overshoots between
            the points.

    Returns:
        The control, padded with layers of zero duration, and a flag that is false if points of the
        same height need different moves.
    """
    require_float64("A construction")
    require_choice(knots, "knots", get_args(Knots))
    opening, h, x1 = profiles.open_with(x, frame)
    h, goals = jax.lax.sort((h, targets - x1), num_keys=1)
    fresh = jnp.diff(h, prepend=-jnp.inf) > 0
    consistent = (fresh[1:] | (jnp.diff(goals) == 0)).all()
    # The first knot is 1 below the data, or farther where the heights' rounding would count.
    share = jnp.clip(1e-9 * jnp.abs(goals[0]), 1e-6, 1)
    first = h[:1] - jnp.maximum(1, share * jnp.abs(h).max())
    count, (h, goals) = profiles.compact(fresh, h, goals)
    beta = jnp.concatenate([first, h[:-1] if knots == "previous" else (h[:-1] + h[1:]) / 2])
    duration = profiles.layer_duration(count, width, horizon, opening)
    v, beta = profiles.solve_profile(h, beta, goals / (duration * frame.u[0]), count, frame.bits)
    shears = pack(v[:, None] * frame.u[None], frame.a, -beta, width, duration, count)
    return profiles.draft(opening, shears, consistent)
