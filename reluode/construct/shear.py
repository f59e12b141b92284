"""Exact landing: one commuting shear for each distinct height."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.checks import require_choice, require_float64
from reluode.construct import profiles
from reluode.construct.frames import Frame
from reluode.construct.profiles import Draft

Knots = Literal["previous", "midpoint"]


@functools.partial(jax.jit, static_argnames=("width", "knots"))
def shear_kernel(
    x: Float[Array, "N d"],
    targets: Float[Array, " N"],
    frame: Frame,
    horizon: Any = 1.0,
    *,
    width: int = 1,
    knots: Knots = "previous",
) -> Draft:
    """Land each x¹ on its target.

    With knots at the previous height the displacement is the linear interpolant of the required
    ones. With knots at midpoints it overshoots between the points.
    """
    require_float64("A construction")
    require_choice(knots, "knots", ("previous", "midpoint"))
    opening, x = profiles.open_with(x.astype(float), frame)
    h, goals = jax.lax.sort((profiles.heights(x, frame), targets - x[:, 0]), num_keys=1)
    fresh = jnp.diff(h, prepend=-jnp.inf) > 0
    consistent = (fresh[1:] | (jnp.diff(goals) == 0)).all()
    # The first knot is 1 below the data, or farther where the heights' rounding would count.
    share = jnp.clip(1e-9 * jnp.abs(goals[0]), 1e-6, 1)
    first = h[:1] - jnp.maximum(1, share * jnp.abs(h).max())
    count, (h, goals) = profiles.pack(fresh, h, goals)
    beta = jnp.concatenate([first, h[:-1] if knots == "previous" else (h[:-1] + h[1:]) / 2])
    duration = profiles.layer_duration(count, width, horizon, opening)
    v, beta = profiles.solve_profile(h, beta, goals / (duration * frame.u[0]), count, frame.bits)
    control = profiles.assemble(
        v[:, None] * frame.u, frame.a, beta, count, width, duration, opening
    )
    return profiles.draft(control, consistent)
