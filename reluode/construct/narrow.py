"""Classifying with a network of width 2 and depth at most N + 1."""

from typing import Any

import equinox as eqx
import numpy as np

from reluode._base import checks
from reluode._base.keys import Key, generator
from reluode._base.labels import margins
from reluode._base.results import Result
from reluode.construct import directions
from reluode.construct.frames import Vector
from reluode.construct.problem import Problem
from reluode.models.narrow import NarrowNetwork, relu_layer
from reluode.verify.replay import least_margins

MAX_POINTS = 30_000


class NarrowClassification(NarrowNetwork, Result):
    """The result of `classify_narrow`, which is verified on the rows that it was built from.

    Attributes:
        margin: A lower bound on the depth of those rows' outputs in their strips.
    """

    margin: float = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the margin is positive, so that every row gets its label."""
        return self.margin > 0


def classify_narrow(x: Any, y: Any, *, exact: bool = False, key: Key = 0) -> NarrowClassification:
    """A network of width 2 and depth at most N + 1 that classifies points of any dimension.

    Its layers are x ↦ ReLU(Ax + b), without the residual term. One channel carries the points'
    heights t > 0. The other holds a function g of t, which each layer replaces by its maximum or
    minimum with a line through the next point.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        exact: Whether every point of class k must land on k + ½. By default, a point that is
            already well inside its strip takes no layer.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A verified `NarrowNetwork`, whose `margin` is a lower bound on its outputs' depth in their
        strips.
    """
    problem = Problem.of(x, y, key)
    n, d = problem.x.shape
    classes = problem.classes
    rng = generator(problem.key)
    checks.require_size(n, "this network", MAX_POINTS, "points")
    search = directions.widest_gaps if exact or d == 1 else directions.fewest_changes
    for p in search(problem.x, np.arange(n) if exact else classes, rng):
        if p.condition < np.inf:
            layers = problem.labels, *_layers(problem, p.direction, exact)
            margin = float(least_margins(NarrowNetwork(*layers), *problem.to_verify[:2]).min())
            if margin > 0:
                return NarrowClassification(*layers, columns=problem.columns, margin=margin)
    raise problem.unresolved()


def _layers(
    problem: Problem, direction: Vector, exact: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first matrix, the later ones, and all the offsets."""
    h = problem.x @ direction
    length = np.ptp(h) or max(abs(h[0]), 1)
    first = np.outer([1, 0], direction / length)
    offsets = [np.array([2 - h.min() / length, 0])]
    state = relu_layer(first, offsets[0], problem.x)
    order = np.argsort(state[:, 0])
    state = state[order]
    classes = problem.classes[order]
    matrices = []
    goals = classes + 0.5
    t = state[:, 0].copy()
    g = np.array([0, 0, goals[0]])  # These make g an affine function of the two channels.
    latest = np.full(len(problem.labels), -np.inf)  # Each class was last seen at this height.
    for i, (k, goal) in enumerate(zip(classes, goals, strict=True)):
        value = state[0] @ g[:2] + g[2]
        if abs(value - goal) > 1e-12 if exact else margins(value, k, len(latest)) < 0.25:
            # Take the gentlest line through this point that stays beyond all earlier goals.
            sign = np.sign(goal - value)
            behind = latest < t[i]
            slope = sign * np.max(
                sign * (k - np.flatnonzero(behind)) / (t[i] - latest[behind]), initial=0
            )
            line = np.array([slope, 0, goal - slope * t[i]])
            # The maximum of g and ℓ is ℓ + σ(g − ℓ), and their minimum is ℓ − σ(ℓ − g).
            row = sign * (g - line)
            matrices.append(np.array([[1, 0], row[:2]]))
            offsets.append(np.array([0, row[2]]))
            state = relu_layer(matrices[-1], offsets[-1], state)
            g = line + [0, sign, 0]
        state = state[1:]
        latest[k] = t[i]
    matrices.append(np.array([g[:2], [0, 0]]))
    offsets.append(np.array([g[2], 0]))
    return first, np.array(matrices), np.array(offsets)
