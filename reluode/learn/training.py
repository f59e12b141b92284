"""The results of training: one member's model, and the arrays of a whole group."""

import contextlib
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base.columns import Names
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import Numbers
from reluode._base.results import Module, Result
from reluode.control import Control
from reluode.flows import Integrator, flow
from reluode.learn.data import Arrays, Layout, calibration_rows
from reluode.learn.diagnosis import Classes, FlowCheck, check_flow, measure_flow
from reluode.learn.engine import ROUND, STATUSES, Outcome, Score
from reluode.learn.execution import Records
from reluode.learn.members import Group
from reluode.learn.objective import Batch
from reluode.models.classifier import Classifier

SCORES = ("loss", "train_accuracy", "validation_loss", "validation_accuracy")
FLOW_CHECK_ENTRIES = 2**22  # The members are checked in batches with about this many numbers.


class History(NamedTuple):
    """`objective` before each step, on that step's points, and the validation figures at `steps`.
    All are in the units of training."""

    objective: Float[np.ndarray, " step"]
    steps: Int[np.ndarray, " round"]
    validation_loss: Float[np.ndarray, " round"]
    validation_accuracy: Float[np.ndarray, " round"]


class Training(Classifier, Result):
    """A trained control. Its losses, without penalties, and its accuracies are those of the map
    that `transform` computes. Without labels, the accuracies are NaN.

    `status` is "finished", "stopped early", "reached target" or "diverged". `step` is the one
    whose control this is. The first `unit_layers` layers only change units. `points` are the
    initial states that it was trained on, and `integrator` is what it was trained through.
    """

    status: str = eqx.field(static=True, kw_only=True)
    step: int = eqx.field(static=True, kw_only=True)
    loss: float = eqx.field(kw_only=True)
    train_accuracy: float = eqx.field(kw_only=True)
    validation_loss: float = eqx.field(kw_only=True)
    validation_accuracy: float = eqx.field(kw_only=True)
    history: History = eqx.field(kw_only=True)
    unit_layers: int = eqx.field(static=True, kw_only=True)
    target_columns: Names | None = eqx.field(static=True, kw_only=True)
    integrator: Integrator = eqx.field(static=True, kw_only=True)
    points: Float[np.ndarray, "N d"] = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        return self.status != "diverged"

    def require_sound(self) -> None:
        if not self.ok:
            raise ReluodeError(
                f"this training diverged by step {self.step}, and a file would not say so. Lower "
                "the learning rate, or save result.control to keep the control all the same"
            )
        super().require_sound()

    @functools.cached_property
    def flow_check(self) -> FlowCheck:
        """Whether the trained layers are a flow, on the training points."""
        with jax.enable_x64(self.points.dtype == np.float64):
            layers = _trained_layers(self.control, self.points, self.unit_layers)
            return check_flow(*layers, self.regions or len(self.labels), self.integrator)

    def __repr__(self) -> str:
        figures = [f"{n}={getattr(self, n):.4g}" for n in SCORES if not np.isnan(getattr(self, n))]
        return f"Training({self.status}, step={self.step}, {', '.join(figures)})"


def _trained_layers(control: Control, x: Numbers, unit_layers: int) -> tuple[Control, Array]:
    """The control without the layers that change units, and the states that reach the rest."""
    return control[unit_layers:], flow(control[:unit_layers], x) if unit_layers else x


class Trained(Module):
    """The results of a group, as arrays on the host with a row for each member.

    The members' controls are padded to one shape: first come `unit_layers` layers that change
    units, and then the trained ones. Padding has the duration 0. `held` counts the validation
    points, and `data` and `layouts` have an entry for each data set.
    """

    outcomes: Outcome
    records: Records
    places: Int[np.ndarray, " members"]
    dataset: Int[np.ndarray, " members"]
    kept: Int[np.ndarray, "members 2"]
    data: Arrays
    layouts: tuple[Layout, ...] = eqx.field(static=True)
    unit_layers: int = eqx.field(static=True)
    held: int = eqx.field(static=True)
    integrator: Integrator = eqx.field(static=True)

    @classmethod
    def of(cls, group: Group, outcomes: Outcome, records: Records) -> "Trained":
        data, opening = group.shared.data, group.shared.unit_layers
        unit_layers = 0 if opening is None else opening.durations.shape[1]
        # An integrator with several steps in a layer has given each step a layer of its own.
        pieces = (outcomes.control.durations.shape[1] - unit_layers) // len(
            group.variants[0].start.durations
        )
        kept = [
            (len(getattr(v.unit_layers, "durations", ())), pieces * len(v.start.durations))
            for v in group.variants
        ]
        return cls(
            outcomes,
            records,
            np.concatenate([variant.places for variant in group.variants]),
            group.members.dataset,
            np.array(kept)[group.members.variant],
            jax.device_get(data),
            tuple(d.layout for d in dict.fromkeys(v.dataset for v in group.variants)),
            unit_layers,
            0 if data.validation is None else data.validation.x.shape[1],
            group.plan.integrator,
        )

    @property
    def points(self) -> Float[np.ndarray, "datasets N d"]:
        return np.asarray(self.data.training.x)

    @functools.cached_property
    def _calibration_rows(self) -> dict[int, Batch]:
        """Those of each data set for which a member has been asked."""
        return {}

    def _calibrated(self, model: Training, dataset: int) -> Training:
        """This waits until a member is asked for, so that it costs a sweep nothing."""
        if dataset not in self._calibration_rows:
            data = jax.tree.map(lambda v: v[dataset], self.data)
            self._calibration_rows[dataset] = calibration_rows(data)
        x, classes, _ = self._calibration_rows[dataset]
        # A map that blows up on these rows is still a result, but one without probabilities.
        with contextlib.suppress(RowError):
            return model.calibrate(x[:, : model.features], np.array(model.labels)[classes])
        return model

    def figures(self, rows: slice | int = slice(None)) -> dict[str, np.ndarray]:
        """The status, the step and the `SCORES` of these members."""
        outcomes = self.outcomes
        training, validation = (
            self._scores(Score(score.loss[rows], score.right[rows]), count)
            for score, count in (
                (outcomes.training, self.points.shape[1]),
                (outcomes.validation, self.held),
            )
        )
        status = np.array(STATUSES)[outcomes.status[rows]]
        scores = dict(zip(SCORES, (*training, *validation), strict=True))
        return {"status": status, "step": outcomes.step[rows], **scores}

    def _scores(self, score: Score, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The loss and the accuracy, which are NaN without points or without labels."""
        loss, right = (np.asarray(v, float) for v in score)
        unknown = np.full(loss.shape, np.nan)
        accuracy = right / count if count and self.layouts[0].labels else unknown
        return loss if count else unknown, accuracy

    def member(self, row: int) -> Training:
        (opening, trained), steps = self.kept[row].tolist(), self.outcomes.steps[row]
        layers = np.r_[:opening, self.unit_layers : self.unit_layers + trained]
        control = jax.tree.map(lambda v: v[row, layers], self.outcomes.control)
        # Without x64, JAX would round a float64 control, so that one stays in NumPy arrays.
        if jax.dtypes.canonicalize_dtype(self.points.dtype) == self.points.dtype:
            control = jax.device_put(control)
        records = self.records[row, : -(-steps // ROUND) + 1]
        history = History(
            records[1:, :ROUND].ravel()[:steps],
            np.minimum(ROUND * np.arange(len(records)), steps),
            *self._scores(Score(*records[:, ROUND:].T), self.held),
        )
        model = Training(
            control,
            **self.layouts[self.dataset[row]]._asdict(),
            **{name: figure.item() for name, figure in self.figures(row).items()},
            history=history,
            unit_layers=opening,
            integrator=self.integrator,
            points=self.points[self.dataset[row]],
        )
        return self._calibrated(model, self.dataset[row]) if model.ok and model.labels else model

    def flow_checks(self) -> FlowCheck:
        """The `flow_check` of every member, stacked."""
        classes = self.layouts[0].regions or len(self.layouts[0].labels)
        with jax.enable_x64(self.points.dtype == np.float64):
            arrays = self.outcomes.control, self.dataset, self.points
            return jax.device_get(_flow_checks(self.unit_layers, classes, self.integrator, *arrays))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _flow_checks(
    unit_layers: int,
    classes: Classes,
    integrator: Integrator,
    controls: Control,
    dataset: Array,
    points: Array,
) -> FlowCheck:
    def check(member: tuple[Control, Array]) -> FlowCheck:
        layers = _trained_layers(member[0], points[member[1]], unit_layers)
        return measure_flow(*layers, classes, integrator=integrator)

    entries = points[0].size * (points.shape[2] + controls.width)
    size = np.clip(FLOW_CHECK_ENTRIES // entries, 1, len(dataset))
    return jax.lax.map(check, (controls, dataset), batch_size=int(size))
