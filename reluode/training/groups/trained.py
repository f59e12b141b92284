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
        layers = trained_layers(member[0], points[member[1]], unit_layers)
        return measure_flow(*layers, classes, integrator=integrator)

    entries = points[0].size * (points.shape[2] + controls.width)
    size = np.clip(FLOW_CHECK_ENTRIES // entries, 1, len(dataset))
    return jax.lax.map(check, (controls, dataset), batch_size=int(size))
