"""What training gives: a model, with the figures of the run that found it."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base.columns import Names
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers
from reluode._base.results import Result
from reluode.control import Control
from reluode.flows import Integrator, flow
from reluode.models.base import Map, Model
from reluode.models.classifier import Classifier
from reluode.models.regressor import Regressor
from reluode.training.flow_check import FlowCheck, check_flow

SCORES = ("loss", "train_accuracy", "validation_loss", "validation_accuracy")


class History(NamedTuple):
    """The course of a training run, in the units of training.

    Attributes:
        objective: The objective before each step, on that step's points.
        steps: The steps at which the validation figures were taken.
        validation_loss: The mean loss on the validation rows at each of those steps.
        validation_accuracy: The share of those rows that got their label, at the same steps.
    """

    objective: Float[np.ndarray, " step"]
    steps: Int[np.ndarray, " round"]
    validation_loss: Float[np.ndarray, " round"]
    validation_accuracy: Float[np.ndarray, " round"]


class Fitted(Model, Result):
    """What every result of training records.

    Attributes:
        status: "finished", "stopped early", "reached target" or "diverged".
        step: The step whose control this is.
        loss: The mean loss on the training rows, without penalties.
        validation_loss: The same on the validation rows, or NaN if there are none.
        history: The objective and the validation figures as training went on.
        failure: Why the model is not `ok`, in words, or None if it is.
    """

    status: str = eqx.field(static=True, kw_only=True)
    step: int = eqx.field(static=True, kw_only=True)
    loss: float = eqx.field(kw_only=True)
    validation_loss: float = eqx.field(kw_only=True)
    history: History = eqx.field(kw_only=True)
    failure: str | None = eqx.field(static=True, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the stored model beats a baseline, and reaches any `target_accuracy`.

        The baseline is the commonest label, the targets' mean, or else the points left where they
        are. On validation rows the gain must be more than luck. Without them, the training rows
        judge. A model that is not `ok` can still be used and saved, unless it has `diverged`.
        """
        return self.failure is None

    @property
    def diverged(self) -> bool:
        """Whether the objective grew out of bounds, so that the control is of no use."""
        return self.status == "diverged"

    def _summary(self, figures: list[str]) -> str:
        verdict = [] if self.ok or self.diverged else ["NOT OK"]
        parts = [self.status, *verdict, f"step={self.step}", *figures]
        return f"{type(self).__name__}({', '.join(parts)})"

    def require_sound(self) -> None:
        if self.diverged:
            raise ReluodeError(
                f"this training diverged by step {self.step}, and a file would not say so. Lower "
                "the learning rate, or save result.control to keep the control all the same"
            )
        super().require_sound()


class Regression(Fitted, Regressor):
    """The result of `regress`. Its losses are sums of squared misses of the standardised targets.

    Attributes:
        r2: R² on the held-out rows, or NaN if there are fewer than two. They chose the step, so
            it is slightly optimistic.
        train_r2: R² on the training rows.
        linear_r2: The held-out R² of the linear model from which training started.
        outliers: The rows with a wild cell, for which training took the value of a similar row.
    """

    r2: float = eqx.field(kw_only=True)
    train_r2: float = eqx.field(kw_only=True)
    linear_r2: float = eqx.field(kw_only=True)
    outliers: Int[np.ndarray, " outliers"] = eqx.field(kw_only=True)

    def __repr__(self) -> str:
        figures = [f"{name}={getattr(self, name):.4g}" for name in ("r2", "train_r2", "linear_r2")]
        if len(self.outliers):
            figures.append(f"outliers={len(self.outliers)}")
        return self._summary(figures)


class Training(Fitted, Classifier):
    """The result of `train`.

    Its losses, without penalties, and its accuracies are those of the map that `transform`
    computes.

    Attributes:
        train_accuracy: The share of the training rows that get their label, or NaN without labels.
        validation_accuracy: The same for the validation rows, or NaN if there are none.
        target_shape: After the squared loss, the shape of one point's targets. Otherwise it is
            None.
        unit_layers: How many of the first layers only change units, and were not trained.
        target_columns: The names of the targets, if the data had them.
        integrator: The integrator through which it was trained.
        points: The initial states that it was trained on.
    """

    train_accuracy: float = eqx.field(kw_only=True)
    validation_accuracy: float = eqx.field(kw_only=True)
    target_shape: tuple[int, ...] | None = eqx.field(static=True, kw_only=True)
    unit_layers: int = eqx.field(static=True, kw_only=True)
    target_columns: Names | None = eqx.field(static=True, kw_only=True)
    integrator: Integrator = eqx.field(static=True, kw_only=True)
    points: Float[np.ndarray, "N d"] = eqx.field(kw_only=True)

    def predict(self, x: Any) -> Numbers:
        """The labels of new points, or after the squared loss their targets.

        Args:
            x: The points.

        Returns:
            What y held for each point in training, in the same shape.
        """
        return super().predict(x) if self.target_shape is None else self._regressor().predict(x)

    def _regressor(self) -> Regressor:
        """The model that reads the targets from the leading coordinates."""
        offset = np.zeros(self.target_shape or (), self.control.amplitudes.dtype)
        readout = np.eye(self.control.dimension, offset.size, dtype=offset.dtype)
        names = {n: getattr(self, n) for n in ("columns", "target_columns", "added_dimensions")}
        return Regressor(self.control, readout.reshape(-1, *offset.shape), offset, **names)

    def as_saved(self) -> Map:
        # A map of points to points needs no readout, and so stays readable by older versions.
        return self if self.target_shape in (None, (self.features,)) else self._regressor()

    @functools.cached_property
    def flow_check(self) -> FlowCheck:
        """Whether the trained layers are a flow, on the training points."""
        with jax.enable_x64(self.points.dtype == np.float64):
            layers = trained_layers(self.control, self.points, self.unit_layers)
            return check_flow(*layers, self.regions or len(self.labels), self.integrator)

    def __repr__(self) -> str:
        figures = [f"{n}={getattr(self, n):.4g}" for n in SCORES if not np.isnan(getattr(self, n))]
        return self._summary(figures)


def trained_layers(control: Control, x: Numbers, unit_layers: int) -> tuple[Control, Array]:
    """The control without the layers that change units, and the states that reach the rest."""
    return control[unit_layers:], flow(control[:unit_layers], x) if unit_layers else x
