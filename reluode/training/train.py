"""`train` and `regress`, each of which trains a grid of one member."""

import os
from collections.abc import Sequence
from typing import Any

import jax

from reluode._base.errors import ReluodeError
from reluode.training.groups.execution import Progress
from reluode.training.groups.run import train_grid
from reluode.training.results import Regression, Training


def train(
    x: Any,
    y: Any,
    *,
    progress: bool | Progress = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    **settings: Any,
) -> Training:
    """Train one control on all the points, by gradient descent.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point, or with `loss="squared"` one target point. To predict
            measurements, use `regress`.
        progress: True draws a progress bar on stderr. A function is called from time to time with
            the steps done, the steps in all and the objective. By default nothing is shown.
        checkpoint: A file in which the state of training is saved as it goes. If the file exists,
            the same call resumes from it. By default nothing is saved.
        devices: The JAX devices among which the points are shared. By default they are not shared
            out, unless x is sharded already.
        **settings: Any of the keywords that `Settings` lists, such as `layers` and `steps`.

    Returns:
        The trained model, with its losses, accuracies and history. It is `ok` if it beats a
        baseline that needs no training.
    """
    if settings.get("loss") == "regression":
        raise ReluodeError("to predict numbers, call regress(x, y) with the same other settings")
    (result,) = train_grid({**settings, "data": (x, y)}, {}, progress, checkpoint, devices)
    assert isinstance(result, Training)
    return result


def regress(
    x: Any,
    y: Any,
    *,
    progress: bool | Progress = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    **settings: Any,
) -> Regression:
    """Learn to predict numbers from points, in any units.

    Training starts from the linear model, and keeps the control that does best on held-out rows.
    To sweep regressions, pass `loss="regression"` to `sweep`.

    Args:
        x: The points, of shape [N, d] or [N], as an array or a data frame.
        y: Their targets, of shape [N] or [N, m], as an array, a series or a data frame.
        progress: As for `train`.
        checkpoint: As for `train`.
        devices: As for `train`.
        **settings: The keywords of `train`. `validation=None` trains on every row, with no early
            stopping. `loss`, `start` and `standardise` do not apply.

    Returns:
        A model whose `predict` has the shape and the units of y. Its `r2` is the held-out R².
    """
    if "loss" in settings:
        raise ReluodeError("regress minimises squared misses; for another loss, use train")
    options = {**settings, "loss": "regression", "data": (x, y)}
    (result,) = train_grid(options, {}, progress, checkpoint, devices)
    assert isinstance(result, Regression)
    return result
