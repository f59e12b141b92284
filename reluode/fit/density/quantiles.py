"""The explicit construction: quantile maps along one direction after another.

A quantile map takes the height below which a share p of the rows lie to the height below which
that share of the normal law lies. It needs no gradient.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtri

from reluode._base.checks import Points
from reluode.fit.density.slices import NODES, log_likelihoods, piecewise, standardising, still
from reluode.fit.ridges.smooth import SmoothChain
from reluode.ridges.chain import RidgeChain, Vector

SHRINKAGES = (0.0, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0)
# Directions are judged on so many rows. The best of the random ones is improved for some steps.
JUDGES = 2048
DIRECTIONS = 24
ASCENTS = 8
# A smooth slice goes this share of the way, since later ones correct it along other directions.
DAMPING = 0.5
PATIENCE = 4  # The construction stops after so many slices that the held-out rows reject.


class Rows(NamedTuple):
    """Where the slices so far take the rows of the fit and the held-out rows, and the latter's
    log-determinants. The rows of the fit hold so many `observations`, and the rest are copies."""

    fitted: Points
    held: Points
    log_det: Vector
    observations: int

    def through(self, *slices: RidgeChain) -> "Rows":
        if not slices:
            return self
        chain = RidgeChain.joined(*slices)
        held, log_det = chain(self.held.T)
        fitted = chain(self.fitted.T)[0]
        return Rows(fitted.T, held.T, self.log_det + log_det, self.observations)

    @property
    def likelihood(self) -> float:
        return float(log_likelihoods(self.held, self.log_det).mean())


def whitening(rows: Rows) -> list[RidgeChain]:
    """Affine slices along the principal axes. With few rows the least variances come out too small,
    so they are drawn towards 1 as far as the held-out rows ask."""
    centre = rows.fitted.mean(0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(rows.fitted.T, bias=True)))
    squares = (((rows.held - centre) @ axes) ** 2).mean(0)
    options = [share + (1 - share) * np.maximum(variances, 1e-14) for share in SHRINKAGES]
    best = min(options, key=lambda v: (squares / v + np.log(v)).sum())
    return [
        standardising(a, a @ centre, v**0.5) for a, v in zip(axes.T, best, strict=True) if v != 1
    ]


def _least_normal(z: Points, rng: np.random.Generator) -> Vector:
    """A direction along which the heights are far from normal, in the Wasserstein distance."""
    z = z[rng.choice(len(z), min(len(z), JUDGES), replace=False)]
    normal = ndtri((np.arange(len(z)) + 0.5) / len(z))

    def best_of(directions: Points) -> Vector:
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return directions[((np.sort(directions @ z.T) - normal) ** 2).sum(1).argmax()]

    a = best_of(rng.normal(size=(DIRECTIONS, z.shape[1])))
    for _ in range(ASCENTS if z.shape[1] > 2 else 0):
        order = np.argsort(z @ a)
        slope = (z[order] @ a - normal) @ z[order]
        slope -= (slope @ a) * a
        a = best_of(a + np.array([[0], [0.1], [0.3], [1]]) * slope / (np.linalg.norm(slope) or 1))
    return a


def _smooth_map(rows: Rows, a: Vector) -> SmoothChain:
    """The damped quantile map of a kernel estimate of the heights' density."""
    z = rows.fitted
    edges = np.linspace(NODES[0] - 2, NODES[-1] + 2, 641)
    width = edges[1] - edges[0]
    spacing = NODES[1] - NODES[0]
    counts = np.histogram(np.clip(z @ a, edges[0], edges[-1]), edges)[0] / len(z)
    # A little of the normal law keeps every slope positive, and tames the tails of a small sample.
    normal = np.exp(-((edges[1:] - width / 2) ** 2) / 2)
    masses = gaussian_filter1d(counts, 0.66 * rows.observations**-0.2 / width)
    masses += (0.01 + 20 / rows.observations) * normal / normal.sum()
    images = ndtri(np.r_[0, np.cumsum(masses / masses.sum())].clip(1e-9, 1 - 1e-9))
    above, below = (np.interp(NODES + side * spacing / 2, edges, images) for side in (1, -1))
    log_slopes = np.log(DAMPING * (above - below) / spacing + 1 - DAMPING)
    return still(a).replace(log_slopes=log_slopes, middle=DAMPING * np.interp(0, edges, images))


def smooth_maps(rows: Rows, count: int, rng: np.random.Generator) -> list[SmoothChain]:
    """Up to so many quantile maps, each of which raises the held-out likelihood."""
    found: list[SmoothChain] = []
    failures = 0
    while len(found) < count and failures < PATIENCE:
        smooth = _smooth_map(rows, _least_normal(rows.fitted, rng))
        after = rows.through(piecewise(smooth, rows.fitted))
        failures = 0 if after.likelihood > rows.likelihood else failures + 1
        if not failures:
            rows = after
            found.append(smooth)
    return found
