"""Ridge maps in the form in which they are trained: with a slope that has no jumps."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.floats import Numbers, backend
from reluode.ridges.chain import Moved, RidgeChain, Vector

# In float32 a sum of ramps can round a tiny slope to 0 or less, which has no logarithm.
LEAST_SLOPE = 1e-6


class SmoothChain(eqx.Module):
    """Maps that change the height h = a·z along a unit vector, and shear by u ⊥ a.

    The slope of the new height and the shear are linear between even nodes from −`reach` to
    `reach`, and constant outside them. `middle` is the image of the height 0. Without `log_slopes`
    the maps only shear. A single map has no first axis.
    """

    a: Float[Numbers, "*K d"]
    u: Float[Numbers, "*K d"]
    shear: Float[Numbers, "*K nodes"]
    log_slopes: Float[Numbers, "*K nodes"] | None
    middle: Float[Numbers, "*K"] | None
    reach: float = eqx.field(static=True)

    @property
    def nodes(self) -> Vector:
        return np.linspace(-self.reach, self.reach, self.shear.shape[-1])

    @property
    def inner_log_slopes(self) -> Numbers:
        """Beyond the nodes the slope is 1. Few rows lie there, so any other slope would be a guess,
        and the guesses of many maps would multiply and cut off the tails."""
        assert self.log_slopes is not None
        return self.log_slopes * (np.abs(self.nodes) < self.reach).astype(self.log_slopes.dtype)

    def replace(self, **changes: Any) -> "SmoothChain":
        return dataclasses.replace(self, **changes)

    def maps(self) -> Iterator["SmoothChain"]:
        for k in range(len(self.a)):
            yield jax.tree.map(lambda table, k=k: table[k], self)

    def on_heights(self, h: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """One map's new heights, slopes and shears. Sums of ramps need no search for the piece,
        so that their gradients need no scatter."""
        xp, h, shear = backend(h, self.shear)
        nodes = self.nodes.astype(h.dtype)
        spacing = 2 * self.reach / (len(nodes) - 1)
        inside = xp.clip(h, -self.reach, self.reach)
        if self.log_slopes is None:
            # Without the ramps that an integral needs, hats are the quicker way to interpolate.
            hats = xp.maximum(1 - xp.abs(inside - nodes[:, None]) / spacing, 0)
            return h, xp.ones_like(h), (shear[:, None] * hats).sum(0)

        past = xp.maximum(inside - nodes[:-1, None], 0) / spacing
        ramps = xp.minimum(past, 1)
        moved = shear[0] + (xp.diff(shear)[:, None] * ramps).sum(0)
        slopes = xp.exp(self.inner_log_slopes)
        rises = xp.diff(slopes)[:, None]
        slope = slopes[0] + (rises * ramps).sum(0)
        integral = slopes[0] * (inside + self.reach) + slope * (h - inside)
        integral += spacing * (rises * ramps * (past - ramps / 2)).sum(0)
        at_zero = spacing * (slopes[1:] + slopes[:-1])[: len(nodes) // 2].sum() / 2
        return self.middle + integral - at_zero, slope, moved

    def __call__(self, z: Float[Array, "d B"]) -> Moved:
        def step(z: Array, one: SmoothChain) -> tuple[Array, Array | None]:
            h = (one.a[:, None] * z).sum(0)
            new, slope, moved = one.on_heights(h)
            z += one.u[:, None] * moved
            if one.log_slopes is None:
                return z, None
            return z + one.a[:, None] * (new - h), jnp.log(jnp.maximum(slope, LEAST_SLOPE))

        z, log_dets = jax.lax.scan(step, z, self)
        return z, jnp.zeros_like(z[0]) if log_dets is None else log_dets.sum(0)

    def through(self, knots: Vector) -> RidgeChain:
        """The true ridge map that agrees with one smooth map at these knots."""
        images, _, shear = self.on_heights(knots)
        return RidgeChain.of_knots(self.a, knots, images, np.outer(shear, self.u))
