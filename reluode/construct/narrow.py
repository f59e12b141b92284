"""Classifying with a network of width 2 and depth at most N + 1."""

from typing import Any

import numpy as np

from reluode._base import checks
from reluode._base.floats import EPS
from reluode._base.labels import margins
from reluode._base.scales import spreads
from reluode.construct import directions
from reluode.construct.problem import Problem
from reluode.models.narrow import NarrowNetwork, relu_layer

MAX_POINTS = 30_000


def classify_narrow(x: Any, y: Any, *, exact: bool = False, seed: int = 0) -> NarrowNetwork:
    """A verified network for points of any dimension d ≥ 1, with any number of classes.

    One channel carries the points' heights t > 0. The other holds a function g of t, which each
    layer replaces by its maximum or minimum with a line through the next point. Points already
    well inside their strip take no layer, unless `exact` asks that all land on k + ½.
    """
    problem, rng = Problem.of(x, y), np.random.default_rng(seed)
    (n, d), classes = problem.x.shape, problem.classes
    checks.require_size(n, "this network", MAX_POINTS)
    if d == 1:
        found = [directions.project(problem.x, classes, 1 / spreads(problem.x))]
    elif exact:
        found = directions.widest_gaps(problem.x, np.arange(n), rng)
    else:
        found = directions.fewest_changes(problem.x, classes, rng)
    for projection in (p for p in found if p.condition < np.inf):
        network = _build(problem, projection.direction, 0.5 - 1e-12 if exact else 0.25, exact)
        if (_margins(network, problem) > 0).all():
            return network
    raise problem.unresolved(found[0])


def _build(problem: Problem, direction: np.ndarray, enough: float, exact: bool) -> NarrowNetwork:
    h = problem.x @ direction
    length = np.ptp(h) or 1.0
    first, offsets = (
        np.stack([direction / length, 0 * direction]),
        [np.array([2 - h.min() / length, 0])],
    )
    state = relu_layer(first, offsets[0], problem.x)
    order = np.argsort(state[:, 0])
    state, classes, matrices = state[order], problem.classes[order], []
    goals, t = classes + 0.5, state[:, 0].copy()
    g = np.array([0, 0, goals[0]])  # g as an affine function of the two channels
    latest = np.full(len(problem.labels), -np.inf)  # the height at which each class was last seen
    for i, (k, goal) in enumerate(zip(classes, goals, strict=True)):
        value = state[0] @ g[:2] + g[2]
        if (
            (abs(value - goal) > 0.5 - enough)
            if exact
            else (margins(value, k, len(latest)) < enough)
        ):
            # The gentlest line through this point that stays on the far side of all earlier goals.
            sign, behind = np.sign(goal - value), latest < t[i]
            slope = sign * np.max(
                sign * (k - np.flatnonzero(behind)) / (t[i] - latest[behind]), initial=0
            )
            line = np.array([slope, 0, goal - slope * t[i]])
            row = sign * (g - line)  # max(g, ℓ) = ℓ + σ(g − ℓ), and min(g, ℓ) = ℓ − σ(ℓ − g)
            matrices.append(np.array([[1, 0], row[:2]]))
            offsets.append(np.array([0, row[2]]))
            state, g = relu_layer(matrices[-1], offsets[-1], state), line + [0, sign, 0]
        state, latest[k] = state[1:], t[i]
    matrices.append(np.array([g[:2], [0, 0]]))
    offsets.append(np.array([g[2], 0]))
    return NarrowNetwork(
        problem.labels, first, np.array(matrices), np.array(offsets), columns=problem.columns
    )


def _margins(network: NarrowNetwork, problem: Problem) -> np.ndarray:
    """Lower bounds that hold in exact arithmetic and in any order of float64 summation.

    The height passes through unchanged, so its error counts once, at the steepest line's slope.
    The second channel enters each layer with weight ±1, so its errors only add up.
    """
    state = relu_layer(network.first, network.offsets[0], problem.x)
    slopes = np.abs(network.matrices[:, :, 0]).max(1)
    doubt = (
        (problem.x.shape[1] + 2)
        * EPS
        * (np.abs(problem.x) @ np.abs(network.first[0]) + abs(network.offsets[0, 0]))
    )
    radius = doubt * slopes.sum()
    for matrix, offset in zip(network.matrices, network.offsets[1:], strict=True):
        radius += 2 * EPS * (state @ np.abs(matrix).sum(0) + np.abs(offset).sum())
        state = relu_layer(matrix, offset, state)
    return margins(state[:, 0], problem.classes, len(problem.labels)) - 2 * radius
