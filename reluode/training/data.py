"""From a user's table to the arrays, the units, the loss and the goal that training works with."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from reluode._base import checks
from reluode._base.columns import Names, column_names, select
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, as_array
from reluode._base.labels import Label, classes_of, encode
from reluode._base.scales import Units
from reluode.gradients.losses import Logistic, Loss, RegionLoss, Squared, as_loss
from reluode.gradients.objective import Batch
from reluode.models.base import lift
from reluode.models.regions import Region
from reluode.tabular.copies import originals
from reluode.tabular.rounding import precision_of, without_rounding
from reluode.tabular.survey import Survey, WildPoints
from reluode.training import goals
from reluode.training.embedding import Embedding
from reluode.training.goals import Criterion, Judges
from reluode.training.neighbours import class_distance, roughness
from reluode.training.rows import Part, Preparation, Table, bands, beside, hold_out
from reluode.training.settings import Settings
from reluode.training.units import STRIPS, bridged

NOISE = 0.125  # The default noise is this share of the distance between the classes.
MANY_CLASSES = 20  # Numbers with more distinct values than this are more often measurements.
FEW_ROWS = 30  # Fewer rows than this do not show whether their targets are rough.
# Fitting every row is unsafe if the nearest other row misses more than this share of the variance.
ROUGH = 0.1
LARGEST_SINGLE = 1e30  # A neuron could take a greater coordinate past the range of float32.


class Layout(NamedTuple):
    """What the coordinates of a model mean. A warm start hands this on to the trained model."""

    labels: tuple[Label, ...] = ()
    regions: tuple[Region, ...] | None = None
    columns: Names | None = None
    target_columns: Names | None = None
    target_shape: tuple[int, ...] | None = None
    label_column: str | None = None
    added_dimensions: int = 0

    @classmethod
    def of(cls, settings: Settings) -> "Layout":
        known = {n: getattr(settings.start, n) for n in cls._fields if hasattr(settings.start, n)}
        return cls(added_dimensions=settings.added_dimensions)._replace(**known)


class Arrays(NamedTuple):
    """The data in the user's units. A network is trained from `source` to `target` units.

    `observed` is 0 in the added dimensions, and else 1. `spread` is the size of the points, and
    `tolerance` the distance that matters in each coordinate that the loss reads. A regression
    also says how many `copies` of each validation row there are, on average.
    """

    training: Batch
    validation: Batch | None
    source: Units
    target: Units
    observed: Float[Numbers, " d"]
    spread: Float[Numbers, " d"]
    tolerance: Float[Numbers, " m"]
    copies: Float[Numbers, " 1"] | None = None


class Original(NamedTuple):
    """The rows on which a regression is scored, in the user's units.

    `embedding` takes rows to the units of training, and `like` has the type of the model's numbers.
    """

    training: Batch
    validation: Batch | None
    embedding: Embedding
    like: Float[np.ndarray, " 0"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """One data set, ready for all the members of a sweep that use it."""

    arrays: Arrays
    layout: Layout
    loss: Loss
    goal: Criterion
    noise: float
    preparation: Preparation
    original: Original | None = None


def prepare(x: Any, y: Any, settings: Settings) -> Dataset:
    """Read the table, split it, and find the units and the precision to train in."""
    known = Layout.of(settings)
    layout = known._replace(columns=known.columns or column_names(x))
    if settings.regression:  # Each target gets a coordinate of its own.
        m = checks.as_points(y, "the targets").shape[1]
        layout = layout._replace(added_dimensions=layout.added_dimensions + m)
    loss, layout = _loss(y, len(_points(x, layout)), settings, layout)
    squared = isinstance(loss, Squared)
    table = _read(x, y, loss, layout)
    target_shape = table.rows.y.shape[1:] if np.ndim(y) > 1 else ()
    layout = layout._replace(target_shape=target_shape if squared else None)

    survey = table.survey(_wild_points(table, layout, settings))
    kept, held = _split(table, survey, loss, layout, settings)
    squashes = survey.squashes if settings.squashes else ()
    training = kept.near(squashes)
    validation = held and held.near(squashes)
    judges = Judges.of(training, validation, int(held.is_original.sum()) if held else 0)

    inputs = Units.of(np.asarray(training.x))
    outputs = _output_units(training, inputs, layout)
    fits = inputs.fit_float32 and outputs.fit_float32 and np.abs(survey.x).max() < LARGEST_SINGLE
    dtype = np.float32 if fits and _asks_for_single(x) else np.float64
    points = np.asarray(kept.read.x, dtype) if squashes else None
    preparation = Preparation(squashes, points, kept.is_original, np.flatnonzero(survey.filled))
    if settings.regression:
        embedding = Embedding.of(
            np.asarray(training.x),
            np.asarray(training.y),
            layout.added_dimensions,
            int(kept.is_original.sum()),
        )
        original = Original(kept.scored, held and held.scored, embedding, np.zeros(0, dtype))
        copies = 1 / held.is_original.mean() if held else 1.0
        arrays = _embedded(embedding, training, validation, copies, settings.added_dimensions)
        goal = goals.of_regression(judges)
        return Dataset(arrays, layout, loss, goal, 0.0, preparation, original)

    d = training.x.shape[1]
    features = d - layout.added_dimensions
    from_scratch = settings.start is None
    if squared and from_scratch and validation is None:
        _warn_of_memorising(training, kept.is_original, features, inputs)
    source = target = Units.identity(d)
    if settings.standardise and from_scratch and (squared or layout.labels):
        source, target = bridged(inputs, outputs)
    noise = NOISE * class_distance(training, source) if layout.labels and from_scratch else 0.0
    observed = 1.0 * (np.arange(d) < features)
    arrays = Arrays(training, validation, source, target, observed, inputs.scale, outputs.scale)
    arrays = jax.tree.map(lambda v: v.astype(dtype if v.dtype.kind == "f" else np.int32), arrays)
    # The baseline is measured on the very numbers that the model will be.
    judges = Judges.of(arrays.training, arrays.validation, judges.held)
    with jax.enable_x64(dtype == np.float64 or jax.enable_x64.value):
        goal = goals.of_labels(judges) if layout.labels else goals.of_targets(judges, loss)
    return Dataset(arrays, layout, loss, goal, noise, preparation)


def _split(
    table: Table, survey: Survey, loss: Loss, layout: Layout, settings: Settings
) -> tuple[Part, Part | None]:
    """The training rows, and the validation rows if there are any."""
    given = table.rows
    if settings.validation is None:
        return Part.of(given, survey), None
    if isinstance(settings.validation, tuple | list):
        other = _read(settings.validation[0], settings.validation[1], loss, layout).rows
        if other.x.shape[1] != given.x.shape[1] or other.y.shape[1:] != given.y.shape[1:]:
            raise ReluodeError("the validation data have another dimension than the training data")
        return Part.of(given, survey), beside(table, other, _wild_points(table, layout, settings))
    strata: Numbers = given.y if layout.labels else None
    if settings.regression:
        strata = bands(np.asarray(given.y), settings.validation)
    return hold_out(given, survey, settings.validation, strata)


def _output_units(training: Batch, inputs: Units, layout: Layout) -> Units:
    """Where the final states belong, and the distance that matters there."""
    if layout.regions:
        cores = [region.core() for region in layout.regions]
        centre = np.abs(np.array([core.centre for core in cores])).max(0)
        diameter = 2 * min(core.radius for core in cores)
        return Units(centre, np.full(training.x.shape[1], diameter))
    if layout.target_shape is not None:
        return Units.of(np.asarray(training.y))
    return STRIPS if layout.labels else inputs


def _asks_for_single(x: Any) -> bool:
    """Whether the points are in float32, or JAX has nothing finer."""
    given_type = np.asarray(x).dtype if hasattr(x, "__array__") else float
    return given_type == np.float32 or not jax.enable_x64.value


def _read(x: Any, y: Any, loss: Loss, layout: Layout) -> Table:
    """The validated rows of a table."""
    x = select(x, layout.columns)
    points: Numbers = _points(x, layout)
    d = points.shape[1]
    precision = np.broadcast_to(precision_of(x), d - layout.added_dimensions)
    precision = np.pad(precision, (0, layout.added_dimensions), "edge")
    if layout.labels:
        classes: Numbers = classes_of(y, len(points), layout.labels)
        return Table(Batch(points, loss.checked(classes, d), None), "classes", precision)
    y = select(y, layout.target_columns)
    targets: Numbers = checks.as_points(y, "the targets")
    if len(targets) != len(points):
        raise ReluodeError(
            f"targets of shape {targets.shape} do not fit points of shape {points.shape}"
        )
    if not isinstance(loss, Squared):
        return Table(Batch(points, loss.checked(as_array(y), d), None), "opaque", precision)
    rows = Batch(points, loss.checked(targets, d), None)
    return Table(rows, "numbers", precision, precision_of(y))


def _wild_points(table: Table, layout: Layout, settings: Settings) -> WildPoints:
    """What is to become of far values."""
    x, y, _ = table.rows
    if settings.start is not None:  # It has its own way with them, and may be exact on them.
        return "kept"
    # Points that are to be taken to points are a specification, and no measurements.
    to_points = table.kind == "numbers" and y.shape[1] >= x.shape[1] - layout.added_dimensions
    if to_points and not settings.regression:
        return "kept"
    return "squashed" if layout.labels and settings.squashes else "filled"


def observations(x: Any, y: Any) -> int:
    """The number of rows of a regression, not counting copies."""
    points = without_rounding(checks.as_points(x), precision_of(x))
    targets = without_rounding(checks.as_points(y, "the targets"), precision_of(y))
    if len(targets) != len(points):
        return len(points)  # Reading the table will refuse it.
    return int((originals(points, targets) == np.arange(len(points))).sum())


def _embedded(
    embedding: Embedding,
    training: Batch,
    validation: Batch | None,
    copies: float,
    added_dimensions: int,
) -> Arrays:
    """A regression's data as they are trained. Standard units need no more than float32, which is
    faster, and whose rounding hides that of the user's units."""

    def embed(rows: Batch) -> Batch:
        pair: tuple[Numbers, Numbers] = embedding.standard(np.asarray(rows.x), np.asarray(rows.y))
        return Batch(*pair, None)

    training = embed(training)
    validation = validation and embed(validation)
    d = training.x.shape[1]
    m = training.y.shape[1]
    same = Units.identity(d)
    observed = np.isin(np.arange(d), range(m, d - added_dimensions))
    arrays = Arrays(training, validation, same, same, observed, same.scale, np.ones(m))
    arrays = arrays._replace(copies=np.array([copies]))
    return jax.tree.map(lambda v: np.asarray(v, np.float32), arrays)


def _warn_of_memorising(data: Batch, is_original: np.ndarray, features: int, units: Units) -> None:
    """Warn if the targets are measurements, and too noisy or sparse to be fitted one by one."""
    data = Batch(data.x[is_original], data.y[is_original], None)
    y = np.asarray(data.y)
    to_points = y.shape[1] >= max(features, 2)
    if to_points or len(y) < FEW_ROWS:
        return
    if roughness(data, units) > ROUGH:
        warnings.warn(
            'loss="squared" fits each given row, and these targets differ much between nearby '
            "rows, so new rows may be predicted badly. To predict them, use reluode.regress",
            stacklevel=7,
        )


def _points(x: Any, layout: Layout) -> Float[np.ndarray, "N d"]:
    return lift(checks.as_points(select(x, layout.columns)), layout.added_dimensions)


def _loss(y: Any, count: int, settings: Settings, layout: Layout) -> tuple[Loss, Layout]:
    """The loss, and the layout with either the labels or the names of the targets."""
    loss = settings.loss
    if isinstance(loss, str):
        checks.require_choice(loss, "a named loss", ("logistic", "squared", "regression"))
        loss = Logistic() if loss == "logistic" else Squared()
    loss = as_loss(loss)
    if loss.classes is not None:
        labels = layout.labels or encode(y, count)[1]
        if not layout.labels and loss.classes != len(labels):
            _require_discrete(labels, count)
        layout = layout._replace(labels=labels, target_columns=None)
        if not isinstance(loss, Logistic):
            return loss, layout._replace(regions=None)  # Such a loss reads the strips.
        if layout.regions:
            return RegionLoss(layout.regions, loss.sharpness), layout
        return dataclasses.replace(loss, classes=len(labels)), layout
    if settings.target_accuracy is not None:
        raise ReluodeError("target_accuracy needs labels, and so the logistic loss")
    names = layout.target_columns or column_names(y)
    if settings.regression:
        name = getattr(y, "name", None)  # A series has one name, where a data frame has columns.
        names = names or ((name,) if isinstance(name, str) else None)
    elif names and layout.columns and set(names) <= set(layout.columns):
        names = tuple(name for name in layout.columns if name in names)
    return loss, layout._replace(labels=(), regions=None, target_columns=names)


def _require_discrete(labels: Sequence[Label], count: int) -> None:
    """Refuse labels that show two of the three signs of measurements."""
    try:
        fractional = bool((np.array(labels, float) % 1).any())
    except ValueError:
        return
    many = len(labels) > MANY_CLASSES
    seldom_repeated = len(labels) > max(count / 2, 2)
    if fractional + many + seldom_repeated >= 2:
        raise ReluodeError(
            f"y takes {len(labels)} values in {count} rows, so it looks continuous. To predict "
            f"numbers, use regress; if these are classes, pass loss=Logistic({len(labels)})"
        )
