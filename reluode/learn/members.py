"""From a user's data and settings to the arrays that one training run optimises."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from reluode._base import checks, keys
from reluode._base.errors import ReluodeError
from reluode._base.labels import classes_of, encode
from reluode.control import Control
from reluode.fields import Neurons
from reluode.flows import Euler, Exact
from reluode.learn.adjoint import differentiable
from reluode.learn.engine import Plan, Task
from reluode.learn.losses import Logistic, Loss, Squared, as_loss
from reluode.learn.objective import Batch, Objective
from reluode.learn.settings import Settings
from reluode.learn.units import Units, step_scales
from reluode.models.classifier import Classifier, lift

NOISE = 0.125  # by default, as a share of the distance between classes
Data = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Member:
    """A run before it starts. `data` and `validation` hold lifted points in the user's units."""

    plan: Plan
    task: Task
    units: Units
    data: Data
    validation: Data | None
    labels: tuple[Any, ...]
    columns: tuple[str, ...] | None
    added_dimensions: int


def prepare(x: Any, y: Any, settings: Settings) -> Member:
    start = getattr(settings.start, "control", settings.start)
    if start is not None and not isinstance(start, Control):
        raise ReluodeError(f"a warm start must be a control or a result, not {type(start)}")
    known = settings.start if isinstance(settings.start, Classifier) else None
    single = np.asarray(x).dtype == np.float32 if hasattr(x, "__array__") else False
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if single else np.float64)
    added = known.added_dimensions if known else settings.added_dimensions
    columns = (known and known.columns) or checks.column_names(x)

    def states(points: Any) -> np.ndarray:
        return (
            known.states(points)
            if known
            else lift(checks.as_points(checks.select(points, columns)), added)
        )

    x = states(x)
    if start is not None and start.dimension != x.shape[1]:
        raise ReluodeError(
            f"the warm start has dimension {start.dimension}, and the points {x.shape[1]}"
        )
    labels: tuple[Any, ...] = ()
    if settings.loss == "logistic" or isinstance(settings.loss, Logistic):
        labels = known.labels if known and known.labels else encode(y, len(x))[1]
    loss = _loss(settings, len(labels))

    def data(points: np.ndarray, targets: Any) -> Data:
        if points.shape[1] != x.shape[1]:
            raise ReluodeError(
                "the validation points have another dimension than the training points"
            )
        if labels:
            return points, classes_of(targets, len(points), labels)
        return points, _targets(targets, points, loss)

    rng = _generator(settings, len(x))
    training, validation = data(x, y), None
    if isinstance(settings.validation, tuple | list):
        validation = data(states(settings.validation[0]), settings.validation[1])
    elif settings.validation is not None:
        training, validation = _hold_out(training, settings.validation, bool(labels), rng)

    units = Units.none(x.shape[1])
    if start is None:
        if settings.standardise and labels:
            units = Units.of(training[0], strips=True)
        elif settings.standardise and isinstance(loss, Squared):
            units = Units.of(
                np.vstack([training[0], lift(training[1], x.shape[1] - training[1].shape[1])]),
                False,
            )
        start = _initial(settings, units.standard(training[0]), rng)
    integrator = differentiable(start, settings.integrator)
    start = start.replace(scheme="euler" if isinstance(integrator, Euler) else "ode")
    start = jax.tree.map(lambda v: np.asarray(v, dtype), start)
    if units.strips:
        units.opening(start)  # refuse now what could not be folded back later
    scales = None
    if settings.start is not None and settings.standardise:
        read = 1 if labels else training[1].shape[1] if isinstance(loss, Squared) else x.shape[1]
        scales = step_scales(start, training[0], integrator, read)

    def batch(points: np.ndarray, targets: np.ndarray) -> Batch:
        targets = units.standard(targets) if isinstance(loss, Squared) else targets
        targets = targets.astype(dtype if targets.dtype.kind == "f" else np.int32)
        return Batch(
            *(units.standard(points).astype(dtype), targets),
            np.full(len(points), 1 / len(points), dtype),
        )

    def weight(value: float) -> Any:
        return dtype.type(value) if value else None

    noise = settings.noise
    if noise is None and labels and settings.start is None and settings.optimiser is None:
        noise = NOISE * _class_distance(units.standard(training[0]), training[1], rng)
    observed = np.arange(x.shape[1]) < x.shape[1] - added
    keeps_best = settings.patience is not None or settings.start is not None
    keeps_best = keeps_best if settings.keep_best is None else settings.keep_best
    task = Task(
        start=start,
        scales=scales,
        objective=Objective(
            loss, weight(settings.running), weight(settings.l2), weight(settings.l1)
        ),
        data=batch(*training),
        validation=validation and batch(*validation),
        noise=(noise * observed).astype(dtype) if noise else None,
        learning_rate=dtype.type(settings.learning_rate or 0.02),
        steps=np.int32(settings.steps),
        patience=None if settings.patience is None else np.int32(settings.patience),
        target_accuracy=None
        if settings.target_accuracy is None
        else dtype.type(settings.target_accuracy),
        key=rng.integers(2**32, size=2, dtype=np.uint32),
    )
    plan = Plan(integrator, settings.optimiser, _minibatch(settings, len(training[0])), keeps_best)
    return Member(plan, task, units, training, validation, labels, columns, added)


def _loss(settings: Settings, classes: int) -> Loss:
    if classes:
        return Logistic(classes, getattr(settings.loss, "sharpness", Logistic.sharpness))
    if settings.target_accuracy is not None:
        raise ReluodeError("target_accuracy needs labels, and so the logistic loss")
    if isinstance(settings.loss, str):
        checks.require_choice(settings.loss, "a named loss", ("logistic", "squared"))
        return Squared()
    return as_loss(settings.loss)


def _targets(y: Any, x: np.ndarray, loss: Loss) -> np.ndarray:
    targets = checks.as_points(y, "the targets")
    if len(targets) != len(x) or (isinstance(loss, Squared) and targets.shape[1] > x.shape[1]):
        raise ReluodeError(f"targets of shape {targets.shape} do not fit points of shape {x.shape}")
    return targets if isinstance(loss, Squared) else np.asarray(y)


def _minibatch(settings: Settings, n: int) -> int | None:
    size = settings.batch_size or (256 if settings.optimiser is None and n > 1024 else n)
    return size if size < n else None


def _class_distance(z: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> float:
    """The median distance from a point to the nearest of another class, on a sample."""
    others = rng.permutation(len(z))[:4096]
    some, centred = others[:128], z[others] - z[others].mean(0)
    lengths = (centred**2).sum(1)
    squares = lengths[:128, None] + lengths - 2 * centred[:128] @ centred.T
    nearest = np.where(classes[some, None] != classes[others], squares, np.inf).min(1)
    return float(np.sqrt(max(np.median(nearest), 0))) if np.isfinite(nearest).all() else 0.0


def _generator(settings: Settings, n: int) -> np.random.Generator:
    split = settings.validation is not None and not isinstance(settings.validation, tuple | list)
    random = settings.start is None or split or settings.noise or _minibatch(settings, n)
    return keys.generator(settings.key if random else 0)


def _hold_out(
    data: Data, share: float, stratified: bool, rng: np.random.Generator
) -> tuple[Data, Data]:
    """Split off a share of the points, taken evenly from every class."""
    x, y = data
    if not 0 < share < 1 or not share * len(x) >= 1:
        raise ReluodeError(
            f"validation must be (x, y), or a share that leaves points on both sides, not {share}"
        )
    order = rng.permutation(len(x))
    order = order[np.argsort(y[order], kind="stable")] if stratified else order
    held = np.zeros(len(x), bool)
    held[order] = np.diff(np.floor(share * np.arange(len(x) + 1))) > 0
    return (x[~held], y[~held]), (x[held], y[held])


def _initial(settings: Settings, z: np.ndarray, rng: np.random.Generator) -> Control:
    """The identity map, with random hyperplanes that each pass through a point of the data."""
    d, exact = z.shape[1], isinstance(settings.integrator, Exact)
    layers = settings.layers or (64 if exact else 8)
    shape = (layers, settings.width or (1 if exact else int(np.clip(d, 32, 256))), d)
    checks.require_size(np.prod(shape, dtype=float), "the control")
    a = rng.normal(size=shape) / np.sqrt(d)
    b = -(a * z[rng.integers(len(z), size=shape[:2])]).sum(-1) + 0.1 * rng.normal(size=shape[:2])
    params: Any = {"w": np.zeros(shape), "a": a, "b": b}
    durations: Any = np.full(layers, (settings.horizon or (16 if exact else 2)) / layers)
    scheme: Any = "euler" if settings.integrator is None else "ode"
    return Control(params, durations, Neurons(settings.activation), scheme)
