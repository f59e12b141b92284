"""The arrays of a trained group, from which a member's model is made when it is asked for."""

import contextlib
import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base.errors import RowError
from reluode._base.results import Module
from reluode.control import Control
from reluode.flows import Integrator, flow
from reluode.gradients.objective import Batch
from reluode.models.regressor import r_squared
from reluode.tabular.outliers import squashed
from reluode.training.data import Arrays, Layout, Original
from reluode.training.engine import ROUND, STATUSES, Outcome, Score
from reluode.training.flow_check import Classes, FlowCheck, measure_flow
from reluode.training.goals import Criterion, of_accuracy
from reluode.training.groups.execution import Records
from reluode.training.groups.members import Group
from reluode.training.neighbours import calibration_rows
from reluode.training.results import SCORES, History, Regression, Training, trained_layers
from reluode.training.rows import Preparation
from reluode.training.units import squashing_layers

FLOW_CHECK_ENTRIES = 2**22  # The members are checked in batches with about this many numbers.


class Trained(Module):
    """The results of a group, as arrays on the host with a row for each member.

    The members' controls are padded to one shape: first come `unit_layers` layers that change
    units, and then the trained ones. Padding has the duration 0. `held` counts the validation
    points, and `data`, `preparations`, `originals`, `layouts` and `goals` have an entry for each
    data set. `kept` counts each member's real layers of both kinds.
    """

    outcomes: Outcome
    records: Records
    places: Int[np.ndarray, " members"]
    dataset: Int[np.ndarray, " members"]
    kept: Int[np.ndarray, "members 2"]
    target_accuracy: Float[np.ndarray, " members"] | None
    data: Arrays
    preparations: tuple[Preparation, ...]
    originals: tuple[Original | None, ...]
    layouts: tuple[Layout, ...] = eqx.field(static=True)
    goals: tuple[Criterion, ...] = eqx.field(static=True)
    unit_layers: int = eqx.field(static=True)
    held: int = eqx.field(static=True)
    integrator: Integrator = eqx.field(static=True)

    @classmethod
    def of(cls, group: Group, outcomes: Outcome, records: Records) -> "Trained":
        data = group.shared.data
        opening = group.shared.unit_layers
        unit_layers = 0 if opening is None else opening.durations.shape[1]
        # An integrator with several steps in a layer has given each step a layer of its own.
        depth = outcomes.control.durations.shape[1] - unit_layers
        pieces = depth // len(group.variants[0].start.durations)
        kept = [
            (len(getattr(v.unit_layers, "durations", ())), pieces * len(v.start.durations))
            for v in group.variants
        ]
        datasets = dict.fromkeys(v.dataset for v in group.variants)
        targets = group.members.hyper.target_accuracy
        return cls(
            outcomes=outcomes,
            records=records,
            places=np.concatenate([variant.places for variant in group.variants]),
            dataset=group.members.dataset,
            kept=np.array(kept)[group.members.variant],
            target_accuracy=None if targets is None else np.asarray(targets),
            data=jax.device_get(data),
            preparations=tuple(d.preparation for d in datasets),
            originals=tuple(d.original for d in datasets),
            layouts=tuple(d.layout for d in datasets),
            goals=tuple(d.goal for d in datasets),
            unit_layers=unit_layers,
            held=0 if data.validation is None else data.validation.x.shape[1],
            integrator=group.plan.integrator,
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
            self._calibration_rows[dataset] = calibration_rows(
                data.training, data.validation, is_original, data.spread
            )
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

    def is_ok(self, row: int) -> bool:
        """The member's `ok`. Only a regression needs its model for that."""
        if self.originals[self.dataset[row]] is not None:
            return self.member(row).ok
        return self._failure(row, self._figures_of(row)) is None

    def _figures_of(self, row: int) -> dict[str, Any]:
        return {name: figure.item() for name, figure in self.figures(row).items()}

    def _failure(self, row: int, figures: dict[str, Any]) -> str | None:
        """The first goal that these figures of the member miss, in words."""
        if figures["status"] == "diverged":
            return "training diverged"
        goals = [self.goals[self.dataset[row]]]
        if self.target_accuracy is not None:
            goals.append(of_accuracy(float(self.target_accuracy[row])))
        return next((goal.failure for goal in goals if not goal.is_met(figures)), None)

    def _history(self, row: int) -> History:
        steps = self.outcomes.steps[row]
        rounds = -(-steps // ROUND)
        records = self.records[row, : rounds + 1]  # Round 0 takes no step, and scores the start.
        return History(
            records[1:, :ROUND].ravel()[:steps],
            np.minimum(ROUND * np.arange(len(records)), steps),
            *self._scores(Score(*records[:, ROUND:].T), self.held),
        )

    def _control(self, row: int) -> Control:
        """The member's control without padding."""
        opening, trained = self.kept[row].tolist()
        layers = np.r_[:opening, self.unit_layers : self.unit_layers + trained]
        return jax.tree.map(lambda v: v[row, layers], self.outcomes.control)

    def member(self, row: int) -> Training | Regression:
        original = self.originals[self.dataset[row]]
        return self._training(row) if original is None else self._regression(row, original)

    def _regression(self, row: int, original: Original) -> Regression:
        """The trained control on the user's coordinates, with its readout, scored as stored."""
        layout = self.layouts[self.dataset[row]]
        preparation = self.preparations[self.dataset[row]]
        dtype = original.like.dtype
        control = original.embedding.control(self._control(row), dtype)
        control = _placed(_after_squashes(control, preparation))
        readout, offset = (v.astype(dtype) for v in original.embedding.readout())
        scores = _r_squares(control, readout, offset, original, preparation)
        figures = self._figures_of(row)
        shape = layout.target_shape or ()
        return Regression(
            control,
            readout.reshape(-1, *shape),
            offset.reshape(shape),
            columns=layout.columns,
            target_columns=layout.target_columns,
            added_dimensions=layout.added_dimensions,
            **{name: figures[name] for name in ("status", "step", "loss", "validation_loss")},
            **scores,
            history=self._history(row),
            failure=self._failure(row, figures | scores),
            outliers=preparation.filled,
        )

    def _training(self, row: int) -> Training:
        dataset = self.dataset[row]
        preparation = self.preparations[dataset]
        control = self._control(row)
        opening = int(self.kept[row, 0])
        figures = self._figures_of(row)
        model = Training(
            _placed(control),
            **self.layouts[dataset]._asdict(),
            **figures,
            history=self._history(row),
            failure=self._failure(row, figures),
            unit_layers=opening,
            integrator=self.integrator,
            points=self.points[dataset],
        )
        if model.labels and not model.diverged:
            model = self._calibrated(model, dataset)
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


@np.errstate(over="ignore", invalid="ignore")
def _r_squares(
    control: Control,
    readout: np.ndarray,
    offset: np.ndarray,
    original: Original,
    preparation: Preparation,
) -> dict[str, Any]:
    """The `r2`, `train_r2` and `linear_r2` of a regression."""

    def score(states: np.ndarray, rows: Batch | None) -> float:
        return r_squared(states @ readout + offset, np.asarray(rows.y)) if rows else np.nan

    parts = [rows for rows in (original.training, original.validation) if rows is not None]
    # One call serves both parts, so that only one shape is compiled.
    points = np.vstack([rows.x for rows in parts]).astype(readout.dtype)
    ends = np.asarray(flow(control, points))
    count = len(original.training.x)
    unmoved = squashed(np.asarray(parts[-1].x), preparation.squashes)
    return {
        "r2": score(ends[count:], original.validation),
        "train_r2": score(ends[:count], original.training),
        "linear_r2": score(unmoved, original.validation),
    }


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
        layers = trained_layers(member[0], points[member[1]], unit_layers)
        return measure_flow(*layers, classes, integrator=integrator)

    entries = points[0].size * (points.shape[2] + controls.width)
    size = np.clip(FLOW_CHECK_ENTRIES // entries, 1, len(dataset))
    return jax.lax.map(check, (controls, dataset), batch_size=int(size))
