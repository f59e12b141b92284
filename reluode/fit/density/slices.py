"""Slices, which are the steps of a density's flow, and the neurons that realise them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.floats import gentle_factors
from reluode._base.special import logrel
from reluode.control import Control
from reluode.control.packing import pack

Vector = Float[np.ndarray, " n"]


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

    @property
    def steepest(self) -> int:
        """The knot at which the steepest piece begins. Measured from there, heights keep their
        digits where the map magnifies them most."""
        return int((np.diff(self.images) / np.diff(self.knots)).argmax())

    def on_heights(self, h: Vector) -> tuple[Vector, Vector]:
        """The new heights, and the logarithm of the slope there."""
        slopes = np.diff(self.images) / np.diff(self.knots)
        piece = np.searchsorted(self.knots[1:-1], h)
        return self.images[piece] + slopes[piece] * (h - self.knots[piece]), np.log(slopes)[piece]

    def __call__(self, z: Points) -> tuple[Points, Vector]:
        """The points' images, and the log-determinant at each."""
        h = z @ self.a
        new, log_det = self.on_heights(h)
        # Adding the difference of the heights would lose a strong contraction to cancellation.
        z = z - h[:, None] * self.a + new[:, None] * self.a
        if self.u is not None and self.shear is not None:
            z += np.interp(h, self.knots, self.shear)[:, None] * self.u
        return z, log_det


def log_likelihoods(z: Points, log_det: Vector) -> Vector:
    """The log-density at points that a flow has taken to z."""
    return log_det - (z * z).sum(1) / 2 - z.shape[1] * np.log(2 * np.pi) / 2


def control_of(slices: Sequence[Slice], centre: Vector, horizon: float) -> Control:
    """The ReLU control that subtracts the centre, and then maps through the slices."""
    # Each row is the neuron x ↦ x + move·σ(a·x + b), written as (move, a, b).
    d = len(centre)
    rows = [np.r_[-centre, 0 * centre, 1][None]]
    # A slice's neurons leave one knot in place, so the true state is z + offset until the last
    # layer.
    offset = np.zeros(d)
    for one in slices:
        fixed = one.steepest
        offset += (one.knots[fixed] - one.images[fixed]) * one.a
        if one.u is not None and one.shear is not None:
            offset -= one.shear[fixed] * one.u
        rows += [_neurons(one, side, one.a @ offset) for side in (1, -1)]
    table = np.vstack([*rows, np.r_[-offset, 0 * offset, 1]])
    moves = table[:, :d]
    a = table[:, d:-1]
    b = table[:, -1]
    duration = np.float64(horizon / len(table))
    # In the time t a neuron moves a point by w σ t (eᶜᵗ − 1)/(ct), where c = a·w.
    return pack(moves * logrel(-(moves * a).sum(1))[:, None] / duration, a, b, 1, duration)


def _neurons(one: Slice, side: int, shift: float) -> Float[np.ndarray, "n 2d+1"]:
    """The rows (move, a, b) on one side of the steepest knot, for images that are so far shifted.

    Going outwards, each neuron changes the slopes that the inner ones have left, and reads the
    height that they have made.
    """
    a, knots, images, u, shear = one
    u, shear = (0 * a, 0 * knots) if u is None or shear is None else (u, shear)
    met = np.arange(one.steepest, len(knots)) if side > 0 else np.arange(one.steepest, -1, -1)
    outer = met + (side > 0)
    slopes = np.r_[1, np.pad(np.diff(images) / np.diff(knots), 1, "edge")[outer]]
    tilts = np.r_[0, np.pad(np.diff(shear) / np.diff(knots), 1)[outer]]
    # A strong change of slope takes several neurons at one knot, of which the first also shears.
    factors = [gentle_factors(ratio) or [1.0] for ratio in slopes[1:] / slopes[:-1]]
    counts = np.array(list(map(len, factors)))
    moves = np.outer(np.concatenate(factors) - 1, a)
    moves[counts.cumsum() - counts] += np.outer(np.diff(tilts) / slopes[:-1], u)
    biases = (-images[met] - shift).repeat(counts)
    run = np.column_stack([moves, np.broadcast_to(a, moves.shape), biases])
    return side * run[moves.any(1)]
