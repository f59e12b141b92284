"""`classify_into`: classification into open sets, by interpolation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError
from reluode._base.keys import Key, generator
from reluode._base.labels import Label
from reluode.construct.interpolation import interpolate
from reluode.construct.job import Classification
from reluode.construct.problem import Problem
from reluode.models.classifier import Classifier
from reluode.models.regions import Region
from reluode.verify.replay import least_margins


def classify_into(
    x: Any,
    y: Any,
    regions: Mapping[Label, Region],
    *,
    width: int = 1,
    horizon: float = 1.0,
    key: Key = 0,
) -> Classification:
    """A control that takes each point into the region of its label.

    It interpolates to distinct points spread through the inner half of a ball in each region.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        regions: A dictionary from each label to a `Ball`, a `Box` or a `HalfSpace`. Their
            coordinates are in the order of the columns of x.
        width: The number of neurons in a layer. A greater width needs fewer layers.
        horizon: The total time of the control. A shorter one needs greater speeds.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A classifier that labels a point by the region in which its final state lies deepest.
    """
    problem = Problem.of(x, y, key, width, horizon)
    if missing := [label for label in problem.labels if label not in regions]:
        raise ReluodeError(f"there is no region for the labels {missing}")
    owned = tuple(regions[label] for label in problem.labels)
    cores = [region.core() for region in owned]
    d = problem.x.shape[1]
    rng = generator(problem.key)
    if any(len(core.centre) != d for core in cores):
        raise ReluodeError(f"every region must have the points' dimension, {d}")
    goals = np.empty_like(problem.x)
    tolerance = np.inf
    for k, core in enumerate(cores):
        # Evenly spaced along a diagonal, the targets have the widest gaps in every coordinate.
        rows = np.flatnonzero(problem.classes == k)
        steps = (np.arange(len(rows))[:, None] + rng.random((16, 1, d))) / len(rows) - 0.5
        tries = steps * core.radius / np.sqrt(d) + core.centre
        depths = np.array([region.depth(tries) for region in owned])
        # A point gets the label of the region in which it lies deepest.
        leads = (depths[k] - np.delete(depths, k, 0).max(0, initial=-np.inf)).min(1)
        if not leads.max() > 0:
            raise ReluodeError(
                f"the region of label {problem.labels[k]!r} overlaps another "
                "at its centre, so points there would have no one label"
            )
        goals[rows] = tries[leads.argmax()]
        tolerance = min(tolerance, min(core.radius, leads.max()) / (8 * np.sqrt(d)))
    control = interpolate(
        problem.x, goals, width=width, horizon=horizon, tolerance=tolerance, key=problem.key
    ).control
    model = Classifier(control, problem.labels, regions=owned, columns=problem.columns)
    margin = least_margins(model, *problem.to_verify[:2], replayable=False).min()
    return Classification(**vars(model), method="regions", margin=float(margin))
