"""What is fitted: a score for each class, of which the greatest names a point's class."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode.fit.ridges.smooth import SmoothChain
from reluode.ridges import RidgeChain


def summary_size(dimension: int, classes: int) -> int:
    """How many coordinates hold the scores.

    M − 1 would hold any M scores. Finding the greatest takes two more coordinates, or only one
    if the scores lie along a line.
    """
    return max(min(classes - 1, dimension - 2), 1)


class Scores(NamedTuple):
    """Shears of the standard coordinates, then an affine summary t, and then scores affine in t.

    A matrix's last column is its constant term. Without `prototypes`, class 0 scores 0 and the
    others score the entries of t. With them, the class whose prototype is nearest to t wins.
    """

    shears: SmoothChain | None
    summary: Float[np.ndarray, "r d+1"]
    prototypes: Float[np.ndarray, "M r"] | None = None

    @property
    def readout(self) -> Float[np.ndarray, "M r+1"]:
        if self.prototypes is None:
            return np.eye(len(self.summary) + 1, k=-1)
        return np.column_stack([self.prototypes, -(self.prototypes**2).sum(1) / 2])

    def __call__(self, z: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N M"]:
        if self.shears is not None:
            chain = RidgeChain.joined(*(one.through(one.nodes) for one in self.shears.maps()))
            z = chain(z.T)[0].T
        return affine(self.readout, affine(self.summary, z))


def affine(matrix: Float[np.ndarray, "*m n+1"], z: Float[np.ndarray, "N n"]) -> np.ndarray:
    """The points' images under a matrix, or their values under a row, with a constant term."""
    return z @ matrix[..., :-1].T + matrix[..., -1]
