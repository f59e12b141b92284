"""`train`: learn the control instead of constructing it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from reluode._base.labels import strip_of
from reluode._base.progress import reporting
from reluode.flows import Euler, flow
from reluode.learn import engine
from reluode.learn.diagnosis import FlowCheck, check_flow
from reluode.learn.members import Member, prepare
from reluode.learn.objective import single_steps
from reluode.learn.schedule import Outcome, Progress, execute
from reluode.learn.settings import Settings
from reluode.models.classifier import Classifier


class History(NamedTuple):
    """`objective` before each step, on that step's points; and validation figures at `steps`."""

    objective: np.ndarray
    steps: np.ndarray
    validation_loss: np.ndarray
    validation_accuracy: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Training(Classifier):
    """A trained control. Its losses, without penalties, and its accuracies come from replaying
    the returned numbers. Without labels, use `transform`; the accuracies are then NaN.

    `status` is "finished", "stopped early", "reached target" or "diverged". `step` is the one
    whose control this is. The first `unit_layers` layers only change the units of x¹.
    """

    status: str
    step: int
    loss: float
    train_accuracy: float
    validation_loss: float
    validation_accuracy: float
    history: History
    unit_layers: int
    _member: Member

    @functools.cached_property
    def flow_check(self) -> FlowCheck:
        """Folds and label flips of the trained layers on the training points."""
        x, k = self._member.data[0], self.unit_layers
        start = flow(self.control[:k], x) if k else x
        return check_flow(self.control[k:], start, max(len(self.labels), 1))

    def __repr__(self) -> str:
        names = ("loss", "train_accuracy", "validation_loss", "validation_accuracy")
        figures = [f"{n}={getattr(self, n):.4g}" for n in names if not np.isnan(getattr(self, n))]
        return f"Training({self.status}, step={self.step}, {', '.join(figures)})"


def train(
    x: Any,
    y: Any,
    *,
    progress: bool | Progress = False,
    checkpoint: Any = None,
    devices: Sequence[Any] | None = None,
    **settings: Any,
) -> Training:
    """Train one control on all the points x [N, d], with labels or target points y.

    The keywords are those of `Settings`; a run from scratch needs `key`. `progress` draws a bar
    on stderr, or is called with (steps done, steps in all, objective). A run given a `checkpoint`
    file resumes from it. `devices` share the points. Training follows the dtype of x.
    """
    member = prepare(x, y, Settings.of(settings))
    with reporting(progress, "training") as report:
        (outcome,) = execute([member], devices, checkpoint, report)
    return conclude(member, outcome)


def conclude(member: Member, outcome: Outcome, depth: int = 0) -> Training:
    """Fold the units back in and replay. Padding to a common `depth` spares compilations."""
    run, record = outcome
    params, step = (run.best, run.best_step) if member.plan.keeps_best else (run.params, run.step)
    params = {name: v[: len(member.task.start.durations)] for name, v in params.items()}
    trained = jax.device_put(engine.control_of(member.task, params))
    trained, integrator = single_steps(trained, member.plan.integrator)
    control = member.units.fold(trained)
    sets = [member.data] if member.validation is None else [member.data, member.validation]
    padded = (
        control.pad(max(depth, len(control.durations)))
        if isinstance(integrator, Euler)
        else control
    )
    ends = np.asarray(flow(padded, np.vstack([x for x, _ in sets]), integrator))

    loss: Any = member.task.objective.loss
    figures = np.full((2, 2), np.nan)
    for row, (_, y), end in zip(figures, sets, np.split(ends, [len(member.data[0])]), strict=False):
        with np.errstate(all="ignore"):  # a diverged run may overflow
            row[0] = np.mean(loss.values(end.T, np.moveaxis(y, 0, -1)))
        if member.labels:
            classes = strip_of(np.nan_to_num(end[:, 0]), len(member.labels))
            row[1] = np.mean((classes == y) & np.isfinite(end[:, 0]))

    objective = record.objective[1:].ravel()[: run.step]
    # A run that ends far above where it began has diverged, even if it stayed finite.
    blown = (
        len(objective) and not member.plan.keeps_best and objective[-1] > 10 * max(objective[0], 1)
    )
    steps, first = np.unique(record.step, return_index=True)
    return Training(
        control,
        member.labels,
        columns=member.columns,
        added_dimensions=member.added_dimensions,
        status=engine.STATUSES[
            engine.DIVERGED if blown or not np.isfinite(figures[0, 0]) else run.status
        ],
        step=int(step),
        loss=float(figures[0, 0]),
        train_accuracy=float(figures[0, 1]),
        validation_loss=float(figures[1, 0]),
        validation_accuracy=float(figures[1, 1]),
        history=History(
            objective, steps, record.validation_loss[first], record.validation_accuracy[first]
        ),
        unit_layers=len(control.durations) - len(trained.durations),
        _member=member,
    )
