"""The goal of a fit: to do better than a baseline that needs no training.

The baseline is the commonest label, the targets' mean, or else the points left where they are. The
validation rows judge, if there are enough of them, and the gain must then be more than luck would
explain. Otherwise the training rows judge, which says nothing about new rows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from reluode.gradients.losses import Loss, Squared, losses_of
from reluode.gradients.objective import Batch
from reluode.stats import wilson

LEAST_HELD = 2  # One row has no variance, and so cannot judge.
STANDARD_ERRORS = 2  # A gain of this many is no luck, at about the 95% level of `wilson`.
ROUNDING = 1e-5  # A loss that is summed in float32 can be off by this share.
SINGLE_EPS = float(np.finfo(np.float32).eps)  # A target accuracy may be stored in float32.


class Criterion(NamedTuple):
    """A `figure` of the result must be at least the `bound`, or at most that if it is a loss.
    `failure` says in words what it means to miss it."""

    figure: str
    bound: float
    failure: str

    def is_met(self, figures: Mapping[str, float]) -> bool:
        value = figures[self.figure]
        return bool(value <= self.bound if self.figure.endswith("loss") else value >= self.bound)


class Judges(NamedTuple):
    """The rows that judge a fit. If they were held out, `held` counts those that are no copies,
    and otherwise it is 0."""

    rows: Batch
    held: int

    @classmethod
    def of(cls, training: Batch, validation: Batch | None, held: int) -> "Judges":
        if validation is None or held < LEAST_HELD:
            return cls(training, 0)
        return cls(validation, held)

    def failure(self, baseline: str) -> str:
        if self.held:
            return f"on the validation rows, the model is not clearly better than {baseline}"
        return f"on the training rows, the model is no better than {baseline}"

    @property
    def unexplained(self) -> float:
        """The greatest share of the targets' variance that a model may leave.

        Predictions that are unrelated to n new targets, and have v times their variance, get an R²
        of −v with a standard error of 2√(v/n). At z standard errors, that is at most z²/n. The
        t-test's form of this limit, z²/(n + z²), lets an exact fit pass on any number of rows.
        """
        if self.held:
            return self.held / (self.held + STANDARD_ERRORS**2)
        return 1 - ROUNDING


def of_regression(judges: Judges) -> Criterion:
    figure = "r2" if judges.held else "train_r2"
    return Criterion(figure, 1 - judges.unexplained, judges.failure("the targets' mean"))


def of_labels(judges: Judges) -> Criterion:
    count = len(judges.rows.y)
    commonest = int(np.bincount(np.asarray(judges.rows.y, int)).max())
    failure = judges.failure("always giving the commonest label")
    if judges.held:
        _, high = wilson(round(commonest / count * judges.held), judges.held)
        return Criterion("validation_accuracy", high, failure)
    # Where there is only one label, it is enough to give that to every row.
    return Criterion("train_accuracy", min(commonest + 1, count) / count, failure)


@np.errstate(over="ignore", invalid="ignore")
def of_targets(judges: Judges, loss: Loss) -> Criterion:
    figure = "validation_loss" if judges.held else "loss"
    x, y, _ = judges.rows
    if isinstance(loss, Squared) and np.ptp(y, axis=0).any():
        variance = float(np.var(y, axis=0, dtype=float).sum())
        return Criterion(figure, judges.unexplained * variance, judges.failure("the targets' mean"))
    # The mean of equal targets cannot be beaten, and only the user's own loss can read its targets.
    losses = losses_of(loss, jnp.asarray(x).T, jnp.moveaxis(jnp.asarray(y), 0, -1))
    unmoved = float(np.mean(np.asarray(losses), dtype=float))
    bound = unmoved - ROUNDING * abs(unmoved) if np.isfinite(unmoved) else np.inf
    return Criterion(figure, bound, judges.failure("leaving the points where they are"))


def of_accuracy(target: float) -> Criterion:
    return Criterion(
        "train_accuracy", target - SINGLE_EPS, "the accuracy is short of target_accuracy"
    )
