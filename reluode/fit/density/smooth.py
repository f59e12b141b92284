"""Slices whose slope is continuous, which can be trained by plain automatic differentiation.

The log-determinant of a true slice jumps at every knot, and differentiating it point by point
misses the mass that a moving knot passes over. A smooth slice has no jumps. It is replaced by a
true one, with enough knots to lose next to nothing, only after training.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.checks import Points
from reluode._base.floats import Numbers, backend
from reluode.fit.density.slices import Slice, Vector

NODES = np.linspace(-3, 3, 25)
SPACING = float(NODES[1] - NODES[0])
# Beyond the nodes the slope is 1. Few rows lie there, so any other slope would be a guess, and the
# guesses of many slices would multiply and cut off the tails.
INNER = np.abs(NODES) < NODES[-1]
MOST_PIECES = 16  # A true slice has at most this many pieces between two nodes.


class Smooth(NamedTuple):
    """A slice whose slope and shear are linear between the `NODES`, and constant outside them.
    `middle` is the image of the height 0."""

    a: Float[Numbers, " d"]
    u: Float[Numbers, " d"]
    log_slopes: Float[Numbers, " nodes"]
    shear: Float[Numbers, " nodes"]
    middle: Float[Numbers, ""]

    @classmethod
    def still(cls, a: Vector) -> "Smooth":
        return cls(a, 0 * a, 0 * NODES, 0 * NODES, 0.0)

    def on_heights(self, h: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The new heights, the slopes and the shears. Sums of ramps need no search for the piece,
        so that their gradients need no scatter."""
        xp, h, log_slopes, shear = backend(h, self.log_slopes, self.shear)
        slopes = xp.exp(log_slopes * INNER.astype(h.dtype))
        inside = xp.clip(h, float(NODES[0]), float(NODES[-1]))
        past = xp.maximum(inside - NODES[:-1, None].astype(h.dtype), 0) / SPACING
        ramps = xp.minimum(past, 1)
        rises = xp.diff(slopes)[:, None]
        slope = slopes[0] + (rises * ramps).sum(0)
        integral = slopes[0] * (inside - float(NODES[0])) + slope * (h - inside)
        integral += SPACING * (rises * ramps * (past - ramps / 2)).sum(0)
        at_zero = SPACING * (slopes[1:] + slopes[:-1])[: len(NODES) // 2].sum() / 2
        moved = shear[0] + (xp.diff(shear)[:, None] * ramps).sum(0)
        return self.middle + integral - at_zero, slope, moved

    def step(self, z: Float[Array, "d B"]) -> tuple[Array, Float[Array, " B"]]:
        """The points' images, and the log-determinant at each."""
        h = (self.a[:, None] * z).sum(0)
        new, slope, moved = self.on_heights(h)
        z += self.a[:, None] * (new - h) + self.u[:, None] * moved
        return z, jnp.log(jnp.maximum(slope, 1e-6))

    def piecewise(self, z: Points) -> Slice:
        """The true slice for these rows.

        Where a share m of them lies between two nodes, across which the logarithm of the slope
        changes by Δ, n pieces lose m Δ²/(24 n²) of the mean log-likelihood. The counts below make
        the total loss least for their sum, and keep it under the noise of so many rows.
        """
        counts = np.histogram(z @ self.a, NODES)[0]
        pieces = np.ceil(np.cbrt(2 * counts * np.diff(self.log_slopes * INNER) ** 2)).clip(
            1, MOST_PIECES
        )
        places = np.r_[0, np.cumsum(pieces)]
        knots = np.r_[
            NODES[0] - 1, np.interp(np.arange(places[-1] + 1), places, NODES), NODES[-1] + 1
        ]
        images, _, shear = self.on_heights(knots)
        return Slice(self.a, knots, images, self.u, shear)
