"""What is fitted: a score for each class, of which the greatest names a point's class."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# A fitted profile is linear between these heights, in standard units, and constant outside them.
KNOTS = np.linspace(-2.5, 2.5, 16)


def summary_size(dimension: int, classes: int) -> int:
    """How many coordinates hold the scores.

    M − 1 would hold any M scores. Finding the greatest takes two more coordinates, or only one
    if the scores lie along a line.
    """
    return max(min(classes - 1, dimension - 2), 1)


class Shears(NamedTuple):
    """The maps z ↦ z + u D(a·z), one after another. Each profile D is given at the `KNOTS`."""

    a: Float[np.ndarray, "K d"]
    u: Float[np.ndarray, "K d"]
    profiles: Float[np.ndarray, "K knots"]


class Scores(NamedTuple):
    """Shears of the standard coordinates, then an affine summary t, and then scores affine in t.

    A matrix's last column is its constant term. Without `prototypes`, class 0 scores 0 and the
    others score the entries of t. With them, the class whose prototype is nearest to t wins.
    """

    shears: Shears | None
    summary: Float[np.ndarray, "r d+1"]
    prototypes: Float[np.ndarray, "M r"] | None = None

    @property
    def readout(self) -> Float[np.ndarray, "M r+1"]:
        if self.prototypes is None:
            return np.eye(len(self.summary) + 1, k=-1)
        return np.column_stack([self.prototypes, -(self.prototypes**2).sum(1) / 2])

    def __call__(self, z: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N M"]:
        for a, u, profile in zip(*self.shears or (), strict=True):
            z = z + np.interp(z @ a, KNOTS, profile)[:, None] * u
        return affine(self.readout, affine(self.summary, z))


def affine(matrix: Float[np.ndarray, "*m n+1"], z: Float[np.ndarray, "N n"]) -> np.ndarray:
    """The points' images under a matrix, or their values under a row, with a constant term."""
    return z @ matrix[..., :-1].T + matrix[..., -1]
