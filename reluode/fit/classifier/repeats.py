"""What a classifier does on new rows from a source whose rows repeat.

A cross-validation holds out distinct points, so it only shows what happens at unseen ones. But a
new row that repeats a given one gets its label. Leaving out one observation at a time weighs the
two cases as the source does, which is Good and Turing's estimate of how often a row is unseen.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from reluode._base.labels import Classes
from reluode.construct.problem import Problem
from reluode.tabular.copies import originals


class NewRows(NamedTuple):
    """Observations that were each left out in turn: their `point`, their own `classes`, the
    `predicted` ones, and whether the point `repeats` in another observation."""

    point: Int[np.ndarray, " n"]
    classes: Classes
    predicted: Classes
    repeats: Bool[np.ndarray, " n"]


def new_rows(
    problem: Problem, sampled: Int[np.ndarray, " S"], predicted: Classes, rng: np.random.Generator
) -> NewRows:
    """From the classes that some `sampled` points were given while they were held out."""
    given = problem.given
    if given is None or len(given.point) == len(problem.x):
        return NewRows(sampled, problem.classes[sampled], predicted, np.zeros(len(sampled), bool))

    first = originals(problem.x[given.point], given.classes[:, None], labelled=True)
    rows = np.flatnonzero(first == np.arange(len(first)))
    point = given.point[rows]
    classes = given.classes[rows]
    repeats = np.bincount(point)[point] > 1
    unseen = np.full(len(problem.x), -1)
    unseen[sampled] = predicted
    guesses = np.where(repeats, _vote_of_others(point, classes), unseen[point])
    # Repeats need no cross-validation, but must be sampled as thinly as the other rows were.
    drawn = rng.random(len(rows)) < len(sampled) / len(problem.x)
    kept = np.where(repeats, drawn, guesses >= 0)
    return NewRows(point[kept], classes[kept], guesses[kept], repeats[kept])


def _vote_of_others(point: Int[np.ndarray, " n"], classes: Classes) -> Classes:
    """The commonest class among the other observations of each one's point. A tie goes to the
    class that is commoner in all."""
    sizes = np.bincount(classes)
    pairs, pair, counts = np.unique(
        point * len(sizes) + classes, return_inverse=True, return_counts=True
    )
    pair_point, pair_class = np.divmod(pairs, len(sizes))
    votes = counts + sizes[pair_class] / (len(classes) + 1)
    order = np.lexsort((-votes, pair_point))
    place = np.searchsorted(pair_point, point)
    winner = order[place]
    second = order[np.minimum(place + 1, len(order) - 1)]
    overtakes = (
        (pair == winner) & (pair_point[second] == point) & (votes[second] > votes[winner] - 1)
    )
    return pair_class[np.where(overtakes & (second != winner), second, winner)]
