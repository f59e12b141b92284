"""The results of training: one member's model, and the arrays of a whole group."""

import contextlib
import functools
from typing import Any, NamedTuple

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
from reluode.gradients.objective import Batch
from reluode.models.base import Map, Model
from reluode.models.classifier import Classifier
from reluode.models.regressor import Regressor, r_squared
from reluode.sweeps.execution import Records
from reluode.sweeps.members import Group
from reluode.tabular.outliers import squashed
from reluode.training.data import Arrays, Layout, Original, calibration_rows
from reluode.training.diagnosis import Classes, FlowCheck, check_flow, measure_flow
from reluode.training.engine import ROUND, STATUSES, Outcome, Score
from reluode.training.rows import Preparation
from reluode.training.units import squashing_layers

SCORES = ("loss", "train_accuracy", "validation_loss", "validation_accuracy")
FLOW_CHECK_ENTRIES = 2**22  # The members are checked in batches with about this many numbers.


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
    """

    status: str = eqx.field(static=True, kw_only=True)
    step: int = eqx.field(static=True, kw_only=True)
    loss: float = eqx.field(kw_only=True)
    validation_loss: float = eqx.field(kw_only=True)
    history: History = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether training did not diverge."""
        return self.status != "diverged"

    def require_sound(self) -> None:
        if not self.ok:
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
        figures += [f"outliers={len(self.outliers)}"] * bool(len(self.outliers))
        return f"Regression({self.status}, step={self.step}, {', '.join(figures)})"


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
    points, and `data`, `preparations`, `originals` and `layouts` have an entry for each data set.
    """

    outcomes: Outcome
    records: Records
    places: Int[np.ndarray, " members"]
    dataset: Int[np.ndarray, " members"]
    kept: Int[np.ndarray, "members 2"]
    data: Arrays
    preparations: tuple[Preparation, ...]
    originals: tuple[Original | None, ...]
    layouts: tuple[Layout, ...] = eqx.field(static=True)
    unit_layers: int = eqx.field(static=True)
    held: int = eqx.field(static=True)
    integrator: Integrator = eqx.field(static=True)

    @classmethod
    def of(cls, group: Group, outcomes: Outcome, records: Records) -> "Trained":
        data = group.shared.data
        opening = group.shared.unit_layers
        unit_layers = 0 if opening is None else opening.durations.shape[1]
        # An integrator with several steps in a layer has given each step a layer of its own.
        pieces = (outcomes.control.durations.shape[1] - unit_layers) // len(
            group.variants[0].start.durations
        )
        kept = [
            (len(getattr(v.unit_layers, "durations", ())), pieces * len(v.start.durations))
            for v in group.variants
        ]
        datasets = dict.fromkeys(v.dataset for v in group.variants)
        return cls(
            outcomes,
            records,
            np.concatenate([variant.places for variant in group.variants]),
            group.members.dataset,
            np.array(kept)[group.members.variant],
            jax.device_get(data),
            tuple(d.preparation for d in datasets),
            tuple(d.original for d in datasets),
            tuple(d.layout for d in datasets),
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
            is_original = self.preparations[dataset].is_original
            self._calibration_rows[dataset] = calibration_rows(data, is_original)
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

    def member(self, row: int) -> Training | Regression:
        opening, trained = self.kept[row].tolist()
        steps = self.outcomes.steps[row]
        layers = np.r_[:opening, self.unit_layers : self.unit_layers + trained]
        control = jax.tree.map(lambda v: v[row, layers], self.outcomes.control)
        records = self.records[row, : -(-steps // ROUND) + 1]
        history = History(
            records[1:, :ROUND].ravel()[:steps],
            np.minimum(ROUND * np.arange(len(records)), steps),
            *self._scores(Score(*records[:, ROUND:].T), self.held),
        )
        layout = self.layouts[self.dataset[row]]
        original = self.originals[self.dataset[row]]
        figures = {name: figure.item() for name, figure in self.figures(row).items()}
        preparation = self.preparations[self.dataset[row]]
        if original is not None:
            return _regression(control, layout, original, preparation, figures, history)
        model = Training(
            _placed(control),
            **layout._asdict(),
            **figures,
            history=history,
            unit_layers=opening,
            integrator=self.integrator,
            points=self.points[self.dataset[row]],
        )
        if model.ok and model.labels:
            model = self._calibrated(model, self.dataset[row])
        if not preparation.squashes:
            return model
        whole = _after_squashes(control, preparation)
        return model.replace(
            control=_placed(whole),
            calibration=model.calibration,
            unit_layers=opening + len(whole.durations) - len(control.durations),
            points=preparation.points,
        )

    def flow_checks(self) -> FlowCheck:
        """The `flow_check` of every member, stacked."""
        classes = self.layouts[0].regions or len(self.layouts[0].labels)
        with jax.enable_x64(self.points.dtype == np.float64):
            arrays = self.outcomes.control, self.dataset, self.points
            return jax.device_get(_flow_checks(self.unit_layers, classes, self.integrator, *arrays))


def _placed(control: Control) -> Control:
    """Without x64, JAX would round a float64 control, so that one stays in NumPy arrays."""
    dtype = control.amplitudes.dtype
    return jax.device_put(control) if jax.dtypes.canonicalize_dtype(dtype) == dtype else control


def _after_squashes(control: Control, preparation: Preparation) -> Control:
    """The control behind the layers that bring far values near, as they were in training."""
    if not preparation.squashes:
        return control
    with jax.enable_x64(control.w.dtype == np.float64):
        return jax.device_get(squashing_layers(preparation.squashes, control).concatenate(control))


def _regression(
    trained: Control,
    layout: Layout,
    original: Original,
    preparation: Preparation,
    figures: dict[str, Any],
    history: History,
) -> Regression:
    """The trained control on the user's coordinates, with its readout, scored as it is stored."""
    dtype = original.like.dtype
    shape = layout.target_shape or ()
    control = _placed(_after_squashes(original.embedding.control(trained, dtype), preparation))
    readout, offset = (v.astype(dtype) for v in original.embedding.readout())
    parts = [rows for rows in (original.training, original.validation) if rows is not None]
    # One call serves both parts, so that only one shape is compiled.
    ends = np.asarray(flow(control, np.vstack([rows.x for rows in parts]).astype(dtype)))
    count = len(original.training.x)

    @np.errstate(over="ignore", invalid="ignore")
    def score(states: np.ndarray, rows: Batch | None) -> float:
        return r_squared(states @ readout + offset, np.asarray(rows.y)) if rows else np.nan

    return Regression(
        control,
        readout.reshape(-1, *shape),
        offset.reshape(shape),
        columns=layout.columns,
        target_columns=layout.target_columns,
        added_dimensions=layout.added_dimensions,
        **{name: figures[name] for name in ("status", "step", "loss", "validation_loss")},
        history=history,
        r2=score(ends[count:], original.validation),
        train_r2=score(ends[:count], original.training),
        linear_r2=score(
            squashed(np.asarray(parts[-1].x), preparation.squashes), original.validation
        ),
        outliers=preparation.filled,
    )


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
