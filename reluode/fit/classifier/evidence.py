"""Cheap measures of what a table can teach. Each takes standardised rows."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from reluode._base.checks import Points
from reluode._base.labels import Classes

FOLDS = 5
VOTERS = (1, 3, 6, 12, 24, 48)  # These numbers of nearest neighbours are tried.

Table = Float[np.ndarray, "N M"]


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows in standard units, and their classes, of which there are `count`."""

    z: Points
    classes: Classes
    count: int

    def __len__(self) -> int:
        return len(self.z)

    def __getitem__(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(self.z[rows], self.classes[rows], self.count)

    @functools.cached_property
    def one_hot(self) -> Table:
        return np.eye(self.count)[self.classes]

    @functools.cached_property
    def held_out(self) -> Bool[np.ndarray, "folds N"]:
        """The rows that each fold of a cross-validation holds out. It deals each class evenly, so
        the rows must already be in a random order."""
        fold = np.argsort(np.argsort(self.classes, kind="stable")) % FOLDS
        return fold == np.arange(min(FOLDS, len(self)))[:, None]

    @functools.cached_property
    def neighbours(self) -> Int[np.ndarray, "N voters"]:
        """Each row's nearest other rows, nearest first."""
        z = self.z.astype(np.float32)
        distances = (z * z).sum(1) - 2 * z @ z.T  # A row's own square does not change its order.
        np.fill_diagonal(distances, np.inf)
        size = min(VOTERS[-1] + 1, len(z) - 1)
        nearest = np.argpartition(distances, size - 1, 1)[:, :size]
        order = np.take_along_axis(distances, nearest, 1).argsort(1)
        return np.take_along_axis(nearest, order, 1)

    @functools.cached_property
    def _distances(self) -> Float[np.ndarray, "N voters"]:
        return np.stack([np.linalg.norm(self.z[k] - self.z, axis=1) for k in self.neighbours.T], 1)

    def votes(self, voters: int) -> Table:
        """Each row's `vote` by its nearest other rows."""
        return self.vote(self._distances[:, : voters + 1], self.neighbours[:, : voters + 1])

    def vote(self, distances: Float[np.ndarray, "Q k"], rows: Int[np.ndarray, "Q k"]) -> Table:
        """Each class's share among a point's nearest rows. A row's weight falls with its distance,
        and is 0 at the last one's."""
        weights = (distances[:, -1:] - distances) ** 2 + 1e-30
        weights /= weights.sum(1, keepdims=True)
        cells = np.arange(len(rows))[:, None] * self.count + self.classes[rows]
        shares = np.bincount(cells.ravel(), weights.ravel(), len(rows) * self.count)
        return shares.reshape(-1, self.count)

    @functools.cached_property
    def best_voters(self) -> int:
        """The number of neighbours whose vote best predicts a row that is left out."""
        return min(VOTERS, key=lambda k: ((self.votes(k) - self.one_hot) ** 2).sum())


def significance(gains: Float[np.ndarray, " N"]) -> float:
    """The mean of the rows' gains, in standard errors."""
    return float(gains.sum() / max(np.linalg.norm(gains - gains.mean()), 1e-12))


def pattern_in(residuals: Table, sample: Sample) -> float:
    """By how many standard errors the residuals of similar rows agree.

    If a fit has missed nothing, its residuals r are independent, and Σ k_ij r_i·r_j over the pairs
    i ≠ j has the mean 0 for any similarity k. Being neighbours finds fine patterns in few
    dimensions, and k = (z_i·z_j)² finds curvature and interactions among many.
    """
    centred = sample.z.astype(np.float32) - sample.z.mean(0, dtype=np.float32)
    residuals = residuals.astype(np.float32)
    agreement = residuals @ residuals.T
    np.fill_diagonal(agreement, 0)
    near = np.take_along_axis(agreement, sample.neighbours, 1)
    agreement *= np.square(centred @ centred.T)
    # A pair can be counted from both of its ends, which doubles the variance.
    return max(
        float(terms.sum() / max(np.sqrt(2) * np.linalg.norm(terms), 1e-30))
        for terms in (near[:, :1], near[:, :4], near[:, :16], agreement)
    )
