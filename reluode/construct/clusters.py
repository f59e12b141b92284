"""Clusters: three shears move up to d points of one class, and no other point."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool
from scipy.linalg.blas import dger
from threadpoolctl import threadpool_limits

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.floats import round_bits, snap
from reluode._base.keys import generator
from reluode._base.scales import spreads
from reluode.construct.frames import Vector, frame, require_plane
from reluode.construct.problem import Candidate, Problem
from reluode.control import Control
from reluode.control.packing import pack

QUICK_WORK = 1.5e9
MAX_WORK = 2e11
ON_PLANE = 1e-11  # A point of a group's class joins it for free when this near, in standard units.
CANDIDATES = 32  # A group's last point, which sets how near others lie, is the best of this many.
# The points fill this share of an inner strip. Squeezed harder, they would need steeper shears, and
# the rounding of a moved point grows with the cube of the steepness.
FILL = 0.75

Mask = Bool[np.ndarray, " N"]


@dataclass(frozen=True)
class Clusters:
    """Put all points in the largest class's strip, and then move the others out in groups.

    Args:
        optional: Whether to propose nothing where it would be slow, or cannot follow a given
            direction. By default it runs even if it is slow, and refuses a direction or too great a
            size.
    """

    optional: bool = False
    name = "clusters"

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        require_plane(problem.x)
        n, d = problem.x.shape
        rng = generator(problem.key)
        groups = np.ceil(np.sort(np.bincount(problem.classes))[:-1] / d).sum()
        work = groups * n * d * (min(d, n) + 30)
        directed = problem.direction is not None
        too_long = 1 + groups * math.ceil(3 / problem.width) >= problem.fewest
        if too_long or (self.optional and (directed or work > QUICK_WORK)):
            return
        if directed:
            raise ReluodeError("the method clusters takes no angle or direction")
        if work > MAX_WORK:
            raise ReluodeError(
                f"clusters would take {work:.2g} operations, past the limit of {MAX_WORK:.2g}; "
                "use runs"
            )
        for clearance in np.geomspace(0.01, 0.1, 3):
            # The work is thousands of thin products, which threads only slow down.
            with threadpool_limits(1, "blas"):
                control = _build(problem, rng, clearance)
            if control is not None:
                yield Candidate(control.regroup(problem.width) if problem.width > 1 else control)


def _build(problem: Problem, rng: np.random.Generator, clearance: float) -> Control | None:
    x = problem.x.copy()
    classes = problem.classes
    binary = len(problem.labels) <= 2
    base = int(np.bincount(classes).argmax())
    e1 = np.eye(1, x.shape[1])[0]
    neurons = []  # Each is (v, bits, u, a, b), where w·duration is v·u, and v may have `bits` bits.
    if not binary:  # An inner strip is narrow, so x¹ is first squeezed to fit.
        low = x[:, 0].min()
        gain = FILL / max(np.ptp(x[:, 0]), 2 * FILL)
        neurons.append((np.log(gain), 53, e1, e1, -low))
        x[:, 0] = low + gain * (x[:, 0] - low)
        shift = base + 0.5 - (low + x[:, 0].max()) / 2
    else:
        shift = base + 0.5 - (x[:, 0].min() if base else x[:, 0].max())
    neurons.append((shift, 53, e1, 0 * e1, 1.0))
    x[:, 0] += shift
    centre = x.mean(0)
    scale = spreads(x)
    waiting = classes != base
    while waiting.any():
        k = classes[waiting.argmax()]
        members, normal = _group(
            (x - centre) / scale, waiting & (classes == k), clearance / len(x), rng
        )
        a, u, bits, _ = frame(normal / scale, scale)
        h = x @ a
        middle = h[members].mean()
        reach = np.abs(h[~members] - middle).min()
        # On a grid the knots are exactly equidistant, so the three shears cancel outside the hat.
        middle, reach = snap(np.array([middle, 0.9 * reach]), 2 * (abs(middle) + reach))
        if not reach > 900 * np.ptp(h[members]):
            return None
        ends = x[members, 0]
        across = max(1.5 - ends.min(), 0) if k else min(0.5 - ends.max(), 0)
        shift = across if binary else k - base
        for weight, knot in ((1, middle - reach), (-2, middle), (1, middle + reach)):
            neurons.append((weight * shift / (reach * u[0]), bits, u, a, -knot))
        x[members] += np.outer(1 - np.abs(h[members] - middle) / reach, shift * u / u[0])
        waiting &= ~members
    v, lengths, u, a, b = map(np.array, zip(*neurons, strict=True))
    duration = problem.horizon / len(neurons)
    return pack(round_bits(v / duration, lengths)[:, None] * u, a, b, 1, duration)


def _group(
    z: Points, free: Mask, clearance: float, rng: np.random.Generator
) -> tuple[Mask, Vector]:
    """Free points on one hyperplane that every other point clears, and its normal.

    The group's affine hull grows a point at a time, passing over any point that would bring
    another too close. In general position it reaches d points.
    """
    n, d = z.shape
    order = rng.permutation(np.flatnonzero(free))
    rest = z - z[order[0]]  # This is each point's offset from the hull.
    squares = (rest**2).sum(1)
    members = squares == 0
    along = 0.0  # `along` is the squared part of e₁ within the hull.
    for room in range(d - 1, 0, -1):
        # The last point is the best of several; before that the first that serves will do.
        trials = order[~members[order]][: CANDIDATES if room == 1 else 4]
        order = np.roll(order, -1)
        if not len(trials):
            break
        axes = rest[trials] / np.sqrt(squares[trials, None])
        left = np.maximum(squares[:, None] - (rest @ axes.T) ** 2, 0)
        # That difference cancels, so it only says which points need a closer look.
        i, j = np.nonzero((left < 1e-10) & ~members[:, None])
        left[i, j] = ((rest[i] - (rest[i] * axes[j]).sum(1, keepdims=True) * axes[j]) ** 2).sum(1)
        joining = members[:, None] | (free[:, None] & (left < ON_PLANE**2))
        gaps = np.sqrt(np.where(joining, np.inf, left).min(0))
        if room == 1:
            # Motion within a plane that barely changes x¹ must be fast, as across a narrow gap.
            gaps *= np.sqrt(along + axes[:, 0] ** 2)
        best = gaps.argmax()
        # A last group that fits is worth a narrower gap, as it saves three layers.
        if gaps[best] > clearance * (1e-3 if (free & ~members).sum() <= 4 else 1):
            # This rank-one update is most of the work, so it is done in place.
            rest = dger(-1.0, axes[best], rest @ axes[best], a=rest.T, overwrite_a=True).T
            squares = np.einsum("ij,ij->i", rest, rest)
            members = joining[:, best]
            along += axes[best, 0] ** 2
    hull = z[members] - z[members][0]
    _, sizes, directions = np.linalg.svd(hull, full_matrices=len(hull) < d)
    across = directions[np.count_nonzero(sizes > 1e-9) :]
    normals = rng.normal(size=(CANDIDATES, len(across))) @ across
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    # Motion along the plane must change x¹, which is easy when the normal is far from e₁.
    ease = np.abs(normals[:, 1:]).max(1)
    gaps = np.abs((z[~members] - z[members][0]) @ normals.T).min(0) * np.minimum(
        ease / (np.abs(normals[:, 0]) + 1e-9), 1
    )
    if ease[gaps.argmax()] >= 1e-4:
        return members, normals[gaps.argmax()]
    if members.sum() > 1:
        return _group(z, np.arange(n) == order[0], clearance, rng)
    return members, np.ones(d)
