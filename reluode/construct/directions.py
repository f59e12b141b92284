"""The search for a direction along which the label changes seldom. It runs on the host."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode._base.labels import Classes
from reluode._base.scales import spreads
from reluode.construct.frames import Vector

RESOLVED = 64 * EPS  # A gap below this share of the heights' size counts as a tie.
TILT = 1e-3  # The other coordinates have at least this weight beside x¹.
SHRINKAGE = 8  # With fewer points than this for each coordinate, the covariance is a sphere.
SEARCH_BUDGET = 2_000_000  # A search sorts about this many heights in all.
FIT_BUDGET = 1e9  # This bounds N·d², the work of one step of a linear fit.


class Projection(NamedTuple):
    """A direction, its label changes, and the narrowest gap that a construction must resolve.

    `condition` is the size of the heights over that gap, and infinite at a tie. `closest` are the
    rows on either side of it. `cuts` lie between the runs, and `keys` holds the key of each run.
    """

    direction: Vector
    changes: int
    condition: float
    closest: tuple[int, int]
    cuts: Float[np.ndarray, " changes"]
    keys: Classes


def project(x: Points, keys: Classes, direction: Vector) -> Projection:
    """Sort along a direction. Neighbours with different keys are a change, and need a gap."""
    h = x @ direction
    order = np.argsort(h)
    h = h[order]
    keys = keys[order]
    changes = np.flatnonzero(keys[1:] != keys[:-1])
    gaps = h[changes + 1] - h[changes]
    runs = (h[changes] + gaps / 2, np.append(keys[changes], keys[-1]))
    if not len(changes):
        return Projection(direction, 0, 1.0, (0, 0), *runs)
    i = changes[gaps.argmin()]
    size = (np.abs(x) @ np.abs(direction)).max()
    condition = size / gaps.min() if gaps.min() > RESOLVED * size else np.inf
    return Projection(direction, len(changes), condition, tuple(sorted(order[i : i + 2])), *runs)


class _Gaussians:
    """The classes of standardised points as Gaussians with one covariance."""

    def __init__(self, z: Points, classes: Classes, count: int) -> None:
        self.z = z
        self.classes = classes
        self.counts = np.bincount(classes, minlength=count)
        sums = np.stack([np.bincount(classes, column, count) for column in z.T], 1)
        self.means = sums / np.maximum(self.counts, 1)[:, None]
        self.within = z - self.means[classes]
        # To steady small samples, this share of the covariance is replaced by a sphere.
        self.share = min(1.0, SHRINKAGE * z.shape[1] / len(z))
        self.sphere = self.share * np.mean(self.within**2) + 1e-9

    def accuracy(self, v: Vector, cuts: Float[np.ndarray, " changes"], classes: Classes) -> float:
        """The chance that a fresh point falls, along the unit v, in a run of its own class."""
        deviation = np.sqrt((1 - self.share) * np.mean((self.within @ v) ** 2) + self.sphere)
        centres = (self.means @ v)[classes]
        edges = np.concatenate([[-np.inf], cuts, [np.inf]])
        mass = ndtr((edges[1:] - centres) / deviation) - ndtr((edges[:-1] - centres) / deviation)
        return self.counts[classes] @ mass / self.counts.sum()


def fewest_changes(x: Points, classes: Classes, rng: np.random.Generator) -> list[Projection]:
    """Promising directions, best first: fewest changes, then the likeliest to generalise.

    Many directions usually tie on changes. The tie-break matters, because a Gaussian model of
    the classes uses every point and the count only a few.
    """
    n, d = x.shape
    scale = spreads(x)
    centre = x.mean(0)
    affordable = max(int(FIT_BUDGET / d**2), 500)
    rows = rng.permutation(n)[:affordable] if n > affordable else slice(None)
    model = _Gaussians((x[rows] - centre) / scale, classes[rows], classes.max() + 1)
    fisher, *harder = _linear_fits(model, rng)
    found: list[tuple[tuple[bool, int, float], Vector, Projection]] = []

    def consider(candidates: Iterable[Vector]) -> None:
        for v in candidates:
            v = _tilted(v / np.linalg.norm(v))
            p = project(x, classes, v / scale)
            rank = (p.condition == np.inf, p.changes)
            leads = not found or rank <= found[0][0][:2]
            accuracy = model.accuracy(v, p.cuts - centre @ p.direction, p.keys) if leads else 0
            bisect.insort(found, ((*rank, -accuracy), v, p), key=lambda entry: entry[0])
            del found[8:]

    budget = min(max(SEARCH_BUDGET // (n * (1 + d // 16)), 2), 256)
    consider([fisher, *harder[-budget + 1 :]])
    consider(np.eye(min(d - 1, budget // 8), d, 1))
    if found[0][0][0]:  # Every direction so far has a tie, and a random one has none.
        consider(rng.normal(size=(2, d)))
    for _ in range(budget // 32):
        (tied, changes, _), best, _ = found[0]
        steps = np.exp(rng.uniform(np.log(0.01), np.log(2), (32, 1)))
        consider(best + steps * rng.normal(size=(32, d)) / np.sqrt(d))
        # With one run for each class, only the tie-break can still improve.
        if not tied and changes <= classes.max():
            consider(np.linspace(best, np.copysign(1, best @ fisher) * fisher, 9)[1:-1])
            break
    return [projection for _, _, projection in found]


def discriminant(x: Points, classes: Classes, rng: np.random.Generator) -> Vector:
    """Fisher's direction, which a few wrong labels hardly turn."""
    model = _Gaussians((x - x.mean(0)) / spreads(x), classes, classes.max() + 1)
    return _tilted(next(_linear_fits(model, rng))) / spreads(x)


def widest_gaps(x: Points, keys: Classes, rng: np.random.Generator) -> list[Projection]:
    """Directions that leave x¹ out, and so need no lift, if any will do; best resolved first."""
    n, d = x.shape
    scale = spreads(x)
    count = min(max(SEARCH_BUDGET // (8 * n), 1), 8)
    across = np.eye(1, d, d - 1) if d <= 2 else rng.normal(size=(count, d)) * (np.arange(d) > 0)
    found = [project(x, keys, v / scale) for v in across]
    # Random heights have a condition near N².
    if d > 1 and min(p.condition for p in found) > 1e3 * n**2:
        found += [project(x, keys, _tilted(v) / scale) for v in rng.normal(size=(count, d))]
    return sorted(found, key=lambda p: p.condition)


def nearby(
    x: Points, keys: Classes, direction: Vector, rng: np.random.Generator
) -> Iterator[Projection]:
    """The direction itself, then ever larger random turns of it, to part tied heights."""
    yield project(x, keys, direction)
    scale = spreads(x)
    v = direction * scale / np.abs(direction * scale).max()
    for turn in np.geomspace(1e-3, 10, 13):
        yield project(x, keys, _tilted(v + turn * rng.normal(size=len(v))) / scale)


def _tilted(v: Vector) -> Vector:
    """A direction that is not x¹ alone, along which no shear could move x¹."""
    if np.abs(v[1:]).max() >= TILT * abs(v[0]):
        return v
    return np.concatenate([v[:1], [TILT * v[0]], v[2:]])


def _linear_fits(model: _Gaussians, rng: np.random.Generator) -> Iterator[Vector]:
    """Fisher's unit discriminant, then ordinal support vector fits with ever harder margins."""
    n, d = model.z.shape
    basis = np.linalg.svd(model.z, full_matrices=False)[2] if d > n else np.eye(d)
    z, means, within = (rows @ basis.T for rows in (model.z, model.means, model.within))
    covariance = (1 - model.share) * within.T @ within / n + model.sphere * np.eye(len(basis))
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    between = (means - z.mean(0)) @ whiten.T * np.sqrt(model.counts)[:, None]
    v = whiten.T @ np.linalg.svd(between, full_matrices=False)[2][0]
    if np.ptp(z @ v) <= 1e-9 * np.linalg.norm(v):
        v = rng.normal(size=len(v))
    yield basis.T @ v / np.linalg.norm(v)

    centres = np.sort(means @ v)
    rank = np.argsort(np.argsort(means @ v))[model.classes]
    cuts = (centres[1:] + centres[:-1]) / 2
    # Harder margins pay only where hyperplanes come close to sorting the classes.
    if 1 < len(means) <= 32 and np.mean(np.searchsorted(cuts, z @ v) != rank) < 0.35:
        yield from (basis.T @ w for w in _ordinal_path(z, rank, len(means)) if w.any())


def _ordinal_path(z: Points, rank: Classes, count: int) -> Iterator[Vector]:
    """Newton's method on Σ (1 − margin)₊² + λ|w|², for parallel cuts between ranks, as λ falls."""
    above = rank > 0
    below = rank < count - 1
    cut = np.eye(count - 1)
    rows = np.block([[z[above], -cut[rank[above] - 1]], [-z[below], cut[rank[below]]]])
    theta = np.zeros(rows.shape[1])

    def loss(theta: Vector) -> float:
        return np.square(np.maximum(1 - rows @ theta, 0)).sum() + penalty @ theta**2

    for ridge in 10.0 ** np.arange(1, -10, -1):
        penalty = ridge * np.where(np.arange(len(theta)) < z.shape[1], 1, 1e-3)
        before = theta
        for _ in range(30):
            active = rows[rows @ theta < 1]
            value = loss(theta)
            step = np.linalg.solve(active.T @ active + np.diag(penalty), active.sum(0)) - theta
            length = next((t for t in 0.5 ** np.arange(20) if loss(theta + t * step) < value), 0)
            theta = theta + length * step
            if loss(theta) > (1 - 1e-6) * value:
                break
        yield theta[: z.shape[1]]
        if (rows @ theta > 0).all() or np.allclose(theta, before, rtol=1e-2):
            return
