"""Slices, which are the steps of a density's flow, and the neurons that realise them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.special import logrel
from reluode.control import Control
from reluode.control.packing import pack

Vector = Float[np.ndarray, " n"]

# One neuron changes a column's scale by at most 2 to this power, which keeps twelve digits of it.
SCALE_BITS = 12


class Slice(NamedTuple):
    """An increasing, piecewise-linear change of the height h = a·z along a unit vector.

    The `knots` go to the `images`, and the end pieces continue outwards. A slice may also shear:
    it moves a point by u ⊥ a times the `shear` at its height, which is constant outside the knots.
    """

    a: Vector
    knots: Vector
    images: Vector
    u: Vector | None = None
    shear: Vector | None = None

    @classmethod
    def affine(cls, a: Vector, centre: float, scale: float) -> "Slice":
        return cls(a, np.array([centre, centre + scale]), np.array([0.0, 1.0]))

    def on_heights(self, h: Vector) -> tuple[Vector, Vector]:
        """The new heights, and the logarithm of the slope there."""
        slopes = np.diff(self.images) / np.diff(self.knots)
        piece = np.searchsorted(self.knots[1:-1], h)
        return self.images[piece] + slopes[piece] * (h - self.knots[piece]), np.log(slopes)[piece]

    def __call__(self, z: Points) -> tuple[Points, Vector]:
        """The points' images, and the log-determinant at each."""
        h = z @ self.a
        new, log_det = self.on_heights(h)
        z = z + (new - h)[:, None] * self.a
        if self.u is not None and self.shear is not None:
            z += np.interp(h, self.knots, self.shear)[:, None] * self.u
        return z, log_det


def log_likelihoods(z: Points, log_det: Vector) -> Vector:
    """The log-density at points that a flow has taken to z."""
    return log_det - (z * z).sum(1) / 2 - z.shape[1] * np.log(2 * np.pi) / 2


def powers_of_two(scale: Vector) -> Vector:
    """The factors by which `control_of` first divides columns of these scales. They are 1 where a
    slice can do the work without losing digits."""
    exponents = np.round(np.log2(scale))
    return np.exp2(np.where(np.abs(exponents) > SCALE_BITS / 2, exponents, 0))


def control_of(centre: Vector, factors: Vector, slices: Sequence[Slice], horizon: float) -> Control:
    """The ReLU control that maps x to (x − centre)/factors, and then through the slices."""
    # Each row is the neuron x ↦ x + move·σ(a·x + b), written as (move, a, b).
    axes, rows = np.eye(d := len(centre)), [np.r_[-centre, 0 * centre, 1][None]]
    exponents = -np.log2(factors)
    while exponents.any():
        step = np.clip(exponents, -SCALE_BITS, SCALE_BITS)
        for a in (axes[step != 0], -axes[step != 0]):
            rows.append(np.column_stack([a * (np.exp2(step) - 1), a, np.zeros(len(a))]))
        exponents -= step
    # A slice's neurons leave its middle knot in place, so the true state is z + offset until the
    # last layer.
    offset = np.zeros(d)
    for a, knots, images, u, shear in slices:
        u, shear = (0 * a, 0 * knots) if u is None or shear is None else (u, shear)
        slopes = np.pad(np.diff(images) / np.diff(knots), 1, "edge")
        tilts = np.pad(np.diff(shear) / np.diff(knots), 1)
        middle = np.abs(images).argmin()
        offset += (knots[middle] - images[middle]) * a - shear[middle] * u
        for side, met in ((1, np.arange(middle, len(knots))), (-1, np.arange(middle, -1, -1))):
            # Going outwards, each neuron changes the slopes that the inner ones have left, and
            # reads the height that they have made.
            slope, tilt = np.r_[1, slopes[met + (side > 0)]], np.r_[0, tilts[met + (side > 0)]]
            moves = (np.outer(np.diff(slope), a) + np.outer(np.diff(tilt), u)) / slope[:-1, None]
            run = np.column_stack(
                [moves, np.broadcast_to(a, moves.shape), -images[met] - a @ offset]
            )
            rows.append(side * run[moves.any(1)])
    table = np.vstack([*rows, np.r_[-offset, 0 * offset, 1]])
    moves, a, b = table[:, :d], table[:, d:-1], table[:, -1]
    duration = np.float64(horizon / len(table))
    # In the time t a neuron moves a point by w σ t (eᶜᵗ − 1)/(ct), where c = a·w.
    return pack(moves * logrel(-(moves * a).sum(1))[:, None] / duration, a, b, 1, duration)
