"""Classification into regions, with layers in proportion to the label changes along the heights."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from reluode._base.checks import require_float64
from reluode._base.floats import snap, with_derivative
from reluode.construct import profiles
from reluode.construct.frames import Frame
from reluode.construct.problem import Candidate, Problem
from reluode.construct.profiles import REACH, Draft, Scalar, Table
from reluode.control.packing import pack

SETTLED = 0.05  # A run that lies this deep in its strip need not move.
STEEPNESS = 4  # With this multiple of the least slope, x¹ hardly shifts the boundary in a gap.
SQUEEZED = 0.05  # Under a staircase x¹ has this range, which is small beside a strip.
TREAD = 0.45  # Each step of a staircase covers this share of the gap beside it.


class Runs:
    """A triangle wave for two classes, or a staircase for more, along a well-chosen direction."""

    name = "runs"

    def propose(self, problem: Problem, lifted: bool = True) -> Iterator[Candidate]:
        """One control for each direction that parts the classes, best first.

        Args:
            problem: The points, their classes, and what the caller asked for.
            lifted: Whether to propose controls that open with one more layer, after which all
                motion is along x¹.
        """
        binary = len(problem.labels) <= 2
        kernel = triangle_kernel if binary else staircase_kernel
        x, classes = profiles.padded(problem.x, problem.classes)
        for axes, direction in problem.frames(by_class=True, oblique=binary, lifted=lifted):
            control, built = kernel(x, classes, axes, problem.horizon, width=problem.width)
            if built:
                yield Candidate(control[: control.layers], direction)


@functools.partial(jax.jit, static_argnames="width")
def triangle_kernel(
    x: Table, classes: Int[Array, " N"], frame: Frame, horizon: Scalar = 1.0, *, width: int = 1
) -> Draft:
    """Two classes: a triangle wave that crosses zero in every gap where the label changes.

    It takes one shear a change, and one more unless the run at either end is already in place.

    The function is pure, so it works under jit and vmap. It does not verify its control.

    Args:
        x: The points, of shape [N, d], in float64.
        classes: The class of each point, which is 0 or 1.
        frame: The directions of the heights and of the motion, from `construct.frame`.
        horizon: The total time of the control. A shorter one needs greater speeds.
        width: The number of neurons in a layer. It fixes shapes, so it cannot be traced.

    Returns:
        The control, padded with layers of zero duration, and a flag that is false if points of
        different classes have the same height.
    """
    require_float64("A construction")
    opening, h, x1 = profiles.open_with(x, frame)
    side = 2.0 * classes - 1
    h, side, depth = jax.lax.sort((h, side, side * (x1 - 1)), num_keys=1)

    # The lowest run is the frozen one, so turn the heights over if only the highest is in place.
    run = jnp.cumsum(jnp.diff(side, prepend=side[:1]) != 0)
    low, high = (jnp.where(run == end, depth, jnp.inf).min() >= SETTLED for end in (0, run[-1]))
    turn = high & ~low
    settled = high | low
    h = jnp.where(turn, -h[::-1], h)
    side = jnp.where(turn, side[::-1], side)

    # An unsettled run gets a crossing of its own, far below the data.
    length = profiles.extent(h)
    wanted = jnp.append(~settled, jnp.diff(side) != 0)
    crossings = jnp.append(h[0] - REACH * length, (h[:-1] + h[1:]) / 2)
    # On a grid the peaks between crossings are exact, so no error builds up along the wave.
    crossings = with_derivative(snap(crossings, 2 * jnp.abs(crossings).max()), crossings)
    room = jnp.minimum(h - crossings, crossings - jnp.append(-jnp.inf, h[:-1]))
    room = jnp.where(wanted, room, jnp.inf).min()
    count, (crossings, above) = profiles.compact(wanted, crossings, side)

    duration = profiles.layer_duration(count, width, horizon, opening)
    slope = (0.5 + STEEPNESS * jnp.abs(depth).max()) / room
    speed = profiles.shorten(slope / (duration * frame.u[0]), frame.bits)
    v = (2 * speed * above).at[0].set(speed * above[0])
    knots = jnp.append(crossings[0], (crossings[:-1] + crossings[1:]) / 2)
    a = jnp.where(turn, -frame.a, frame.a)
    shears = pack(v[:, None] * frame.u[None], a, -knots, width, duration, count)
    return profiles.draft(opening, shears, room > 0)


@functools.partial(jax.jit, static_argnames="width")
def staircase_kernel(
    x: Table, classes: Int[Array, " N"], frame: Frame, horizon: Scalar = 1.0, *, width: int = 1
) -> Draft:
    """Any number of classes: squeeze x¹, then lift each run of equal labels to its strip.

    It takes one layer to squeeze, two shears a run, and only one for a run of a single height.
    The frame must move along x¹ alone: lift it if its direction involves x¹.

    The function is pure, so it works under jit and vmap. It does not verify its control.

    Args:
        x: The points, of shape [N, d], in float64.
        classes: The class of each point, counted from 0.
        frame: The directions of the heights and of the motion, from `construct.frame`.
        horizon: The total time of the control. A shorter one needs greater speeds.
        width: The number of neurons in a layer. It fixes shapes, so it cannot be traced.

    Returns:
        The control, padded with layers of zero duration, and a flag that is false if points of
        different classes have the same height, or if the frame is oblique.
    """
    require_float64("A construction")
    opening, h, x1 = profiles.open_with(x, frame, SQUEEZED)
    centre = (x1.min() + x1.max()) / 2
    h, level = jax.lax.sort((h, classes + 0.5), num_keys=1)
    gap = jnp.diff(h)
    change = jnp.diff(level) != 0
    begins = jnp.append(True, change)
    ends = jnp.append(change, True)
    bottom = jax.lax.cummax(jnp.where(begins, h, -jnp.inf))
    single = bottom == jax.lax.cummin(jnp.where(ends, h, jnp.inf), reverse=True)
    length = profiles.extent(h)
    spare = jnp.pad(TREAD * gap, 1, constant_values=REACH * length)

    # Each point offers the profile two corners, one before it and one after it.
    corners = jnp.stack([h - spare[:-1], h + jnp.where(single, 0, spare[1:])], 1).ravel()
    wanted = jnp.stack([begins & ~single, ends], 1).ravel()
    count, packed = profiles.compact(wanted, corners, jnp.repeat(level - centre, 2))
    # A run has no more corners than points.
    corners, goals = (values[: len(h)] for values in packed)

    knots = jnp.append(corners[0] - length, corners[:-1])
    duration = profiles.layer_duration(count, width, horizon, opening)
    v, knots = profiles.solve_profile(corners, knots, goals / duration, count, frame.bits)
    shears = pack(v[:, None] * frame.u[None], frame.a, -knots, width, duration, count)
    return profiles.draft(opening, shears, ((gap > 0) | ~change).all() & (frame.a[0] == 0))
