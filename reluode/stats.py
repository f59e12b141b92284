"""Error rates with their uncertainty."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.labels import Classes, as_labels


def wilson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's score interval, a range of likely values for the chance of an event.

    Args:
        count: How often the event happened.
        n: The number of independent trials.
        confidence: The chance with which such an interval should cover the true rate, between 0 and
            1.

    Returns:
        The lower and the upper end, both between 0 and 1.
    """
    require_count(n, "the number of trials")
    if not (0 <= count <= n and 0 < confidence < 1):
        raise ReluodeError(
            f"need 0 ≤ count ≤ n and 0 < confidence < 1, not {count}, {n}, {confidence}"
        )
    z = NormalDist().inv_cdf((1 + confidence) / 2)

    def lower(k: int) -> float:  # the usual root, rationalised so that it is exactly 0 at k = 0
        return k * k / (n * (k + z * z / 2 + z * math.sqrt(k * (n - k) / n + z * z / 4)))

    return lower(count), 1 - lower(n - count)


class Evaluation(NamedTuple):
    """How often a classifier was wrong on some points.

    Attributes:
        errors: The number of points with a wrong label.
        points: The number of points in all.
        rate: The share of points with a wrong label.
        interval: Wilson's interval for the true error rate.
        per_class: For each true label, the error rate of its points.
    """

    errors: int
    points: int
    rate: float
    interval: tuple[float, float]
    per_class: dict[Any, float]


class Estimate(NamedTuple):
    """The accuracy to expect on new rows.

    Attributes:
        accuracy: The share of rows that were labelled rightly while they were held out.
        low: The lower end of Wilson's 95% interval for that share.
        high: Its upper end.
        majority_rate: The accuracy of always giving the commonest label.
        rows: How many rows were held out in turn.
    """

    accuracy: float
    low: float
    high: float
    majority_rate: float
    rows: int

    @classmethod
    def of(cls, predicted: Classes, classes: Classes) -> "Estimate":
        """The estimate from the predicted and the true classes of held-out rows.

        Args:
            predicted: The class that each row was given, as an array of numbers from 0.
            classes: The true class of each row, in the same form.
        """
        right = int((predicted == classes).sum())
        rows = len(classes)
        return cls(right / rows, *wilson(right, rows), int(np.bincount(classes).max()) / rows, rows)


class Discordance(NamedTuple):
    """Where two classifiers, a and b, differ on the same points.

    Attributes:
        a_right_b_wrong: The number of points that only a labels rightly.
        a_wrong_b_right: The number of points that only b labels rightly.
        p_value: McNemar's exact two-sided p-value. It is the chance of counts at least this uneven,
            if the two classifiers are equally good.
    """

    a_right_b_wrong: int
    a_wrong_b_right: int
    p_value: float


def _wrong(truth: Any, predicted: Any) -> tuple[np.ndarray, np.ndarray]:
    truth, predicted = as_labels(truth, len(truth)), as_labels(predicted, len(truth))
    if (truth.dtype.kind in "UT") != (predicted.dtype.kind in "UT"):
        raise ReluodeError("one list of labels is text and the other numbers, so none can match")
    return truth, truth != predicted


def evaluate(truth: Any, predicted: Any, confidence: float = 0.95) -> Evaluation:
    """The error rate of predictions, with its uncertainty.

    Args:
        truth: The true label of each point.
        predicted: The label that a classifier gave to each point.
        confidence: The chance with which such an interval should cover the true rate, between 0 and
            1.

    Returns:
        The counts, the rate and its interval.
    """
    truth, wrong = _wrong(truth, predicted)
    errors = int(wrong.sum())
    labels, classes = np.unique(truth, return_inverse=True)
    interval = wilson(errors, len(truth), confidence)
    rates = np.bincount(classes, wrong) / np.bincount(classes)
    return Evaluation(
        errors,
        len(truth),
        errors / len(truth),
        interval,
        dict(zip(labels.tolist(), rates.tolist(), strict=True)),
    )


def discordance(truth: Any, a: Any, b: Any) -> Discordance:
    """Test whether one of two classifiers is better, from their predictions at the same points.

    Args:
        truth: The true label of each point.
        a: The labels that the first classifier gave.
        b: The labels that the second one gave.

    Returns:
        The counts of points that only one of them got right, and a p-value.
    """
    from scipy.special import bdtr

    a_wrong = _wrong(truth, a)[1]
    b_wrong = _wrong(truth, b)[1]
    counts = int((~a_wrong & b_wrong).sum()), int((a_wrong & ~b_wrong).sum())
    return Discordance(*counts, min(1.0, 2 * float(bdtr(min(counts), sum(counts), 0.5))))
