"""From a grid of settings to groups of members, each of which one compiled program trains.

The `Hyperparameters` only fill arrays, so their axes cost no Python for each member. Every
combination of the other axes is a variant, which is prepared once for all its members.
"""

import itertools
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, UInt32

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers
from reluode._base.keys import as_key
from reluode.control import Control
from reluode.fields import Neurons
from reluode.flows import Integrator, trainable
from reluode.training.data import Arrays, Dataset, Layout, observations, prepare
from reluode.training.engine import Hyperparameters, Plan
from reluode.training.settings import BATCH, LEARNING_RATE, Settings, check_setting
from reluode.training.units import unit_layers

PADDING = 4  # A member is padded to at most this many times its depth, to share a deeper program.
FULL_BATCH = 1024  # Up to so many rows, each step of the default optimiser takes them all.
# The default width is the dimension, so that a layer can move every coordinate. A narrower one than
# the least is hardly faster, and a wider one than the most is slow.
LEAST_WIDTH = 32
MOST_WIDTH = 256


class Architecture(NamedTuple):
    layers: int
    width: int
    horizon: float


RESNET = Architecture(layers=8, width=LEAST_WIDTH, horizon=2)
REGRESSION = RESNET._replace(layers=4)  # It has to learn only what the linear model misses.
CLOSED_FORM = Architecture(layers=64, width=1, horizon=16)  # One neuron a layer needs many layers.


class Variant(NamedTuple):
    """Members that differ only in their hyperparameters. `places` locates them in the grid."""

    plan: Plan
    dataset: Dataset
    start: Control
    unit_layers: Control | None
    hyper: Hyperparameters
    places: Int[np.ndarray, " members"]


class Shared(NamedTuple):
    """The stacks that members point into: the data sets, and the layers of the variants."""

    data: Arrays
    start: Control
    unit_layers: Control | None


class Members(NamedTuple):
    """For each member, its data set and its variant in `Shared`, and its hyperparameters."""

    dataset: Int[np.ndarray, " members"]
    variant: Int[np.ndarray, " members"]
    hyper: Hyperparameters


@dataclass(frozen=True, eq=False)
class Group:
    """Variants of one plan and one shape. The deepest comes first, and the others are padded."""

    plan: Plan
    variants: list[Variant]
    shared: Shared
    members: Members


def groups_of(settings: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> list[Group]:
    """The members of the grid with these axes. The setting or the axis "data" holds (x, y)."""
    variants = sorted(_variants(settings, axes), key=lambda v: -len(v.start.durations))
    alike: dict[Hashable, list[list[Variant]]] = {}
    for variant in variants:
        similar = alike.setdefault(_signature(variant), [])
        depth = len(variant.start.durations)
        if not similar or PADDING * depth < len(similar[-1][0].start.durations):
            similar.append([])
        similar[-1].append(variant)
    return [_group(variants) for similar in alike.values() for variants in similar]


def _variants(settings: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> list[Variant]:
    numeric = {name: values for name, values in axes.items() if _is_numeric(name, values)}
    others = {name: values for name, values in axes.items() if name not in numeric}
    # The grid is numbered in the user's order. Each row of `rows` then holds one variant's members.
    shape = [len(values) for values in axes.values()]
    order = [list(axes).index(name) for name in others | numeric]
    places = np.arange(math.prod(shape)).reshape(shape).transpose(order)
    rows = places.reshape(math.prod(map(len, others.values())), -1)

    columns = {}
    settings = dict(settings)
    choices = np.indices([len(values) for values in numeric.values()])
    for (name, values), choice in zip(numeric.items(), choices, strict=True):
        if name == "key":
            columns[name] = _key_words(values)[choice.ravel()]
            continue
        for value in values:
            check_setting(name, value)
        columns[name] = np.array(values)[choice.ravel()]
        # The largest value stands for the axis, so a term that any member uses is switched on.
        settings[name] = max(values)

    variants = []
    datasets = {}
    counts: dict[int, int] = {}
    for values, row in zip(itertools.product(*others.values()), rows, strict=True):
        options = settings | dict(zip(others, values, strict=True))
        data = options.pop("data")
        if options.get("loss") == "regression" and id(data) not in counts:
            counts[id(data)] = observations(*data)
        chosen = Settings.of(options, counts.get(id(data), 0))
        same = _preparation_key(data, chosen)
        if same not in datasets:
            datasets[same] = prepare(data[0], data[1], chosen)
        variants.append(_variant(datasets[same], chosen, columns, row))
    return variants


def _preparation_key(data: Sequence[Any], settings: Settings) -> Hashable:
    """All that `prepare` depends on. Variants that agree in this share one data set."""
    validation = settings.validation
    return (
        *map(id, data),
        id(settings.loss),
        validation if isinstance(validation, float) else id(validation),
        settings.standardise,
        settings.squashes,
        Layout.of(settings),
        settings.start is None,
        settings.target_accuracy is None,
    )


def _is_numeric(name: str, values: Sequence[Any]) -> bool:
    if name == "key":
        return True
    return name in Hyperparameters._fields and all(isinstance(v, numbers.Real) for v in values)


def _key_words(keys: Sequence[Any]) -> UInt32[np.ndarray, "keys 2"]:
    """The two words of each key. Seeds and arrays of keys need no device call for each."""
    if isinstance(keys, jax.Array):
        return np.asarray(jax.vmap(lambda key: jax.random.key_data(as_key(key)))(keys))[:, -2:]

    def words(key: Any) -> Sequence[int]:
        if isinstance(key, numbers.Integral) and 0 <= int(key) < 2**63:
            return divmod(int(key), 2**32)
        return np.asarray(jax.random.key_data(as_key(key)))[-2:].tolist()

    return np.array([words(key) for key in keys], np.uint32)


def _variant(
    dataset: Dataset, settings: Settings, columns: dict[str, np.ndarray], places: np.ndarray
) -> Variant:
    x = dataset.arrays.training.x
    start = settings.start or _blank(settings, x.shape[1])
    start = start if isinstance(start, Control) else start.control
    if start.dimension != x.shape[1]:
        raise ReluodeError(
            f"the warm start has dimension {start.dimension}, and the points {x.shape[1]}"
        )
    integrator = trainable(start, settings.integrator)
    params, durations = jax.tree.map(
        lambda v: np.asarray(v, x.dtype), (start.params, start.durations)
    )
    start = Control(params, durations, start.field, integrator.scheme)
    plan = _plan(dataset, settings, integrator)
    hyper = _hyperparameters(dataset, settings, columns, len(places))
    opening = unit_layers(dataset.arrays.source, dataset.arrays.target, start)
    return Variant(plan, dataset, start, opening, hyper, places)


def _plan(dataset: Dataset, settings: Settings, integrator: Integrator) -> Plan:
    rows = len(dataset.arrays.training.x)
    warm = settings.start is not None
    draws = not settings.optimiser and rows > FULL_BATCH
    batch_size = settings.batch_size or (BATCH if draws else rows)
    schedule = settings.learning_rate if callable(settings.learning_rate) else None
    keeps_best = warm or settings.patience is not None
    return Plan(
        integrator=integrator,
        loss=dataset.loss,
        classes=len(dataset.layout.labels),
        regions=dataset.layout.regions,
        optimiser=settings.optimiser,
        schedule=schedule,
        batch_size=batch_size if batch_size < rows else None,
        keeps_best=keeps_best if settings.keep_best is None else settings.keep_best,
        warm=warm,
        scales_steps=warm and settings.standardise,
        cautious=settings.regression,
    )


def _hyperparameters(
    dataset: Dataset, settings: Settings, columns: dict[str, np.ndarray], members: int
) -> Hyperparameters:
    """Each member's values: those in the grid's `columns`, and otherwise the shared settings."""
    optional = ("running", "l2", "l1", "noise", "patience", "target_accuracy")
    values: dict[str, Any] = {name: getattr(settings, name) or None for name in optional}
    if settings.noise is None and not settings.optimiser:
        values["noise"] = dataset.noise or None
    rate = settings.learning_rate
    values["learning_rate"] = LEARNING_RATE if rate is None or callable(rate) else rate
    values["steps"] = settings.steps
    for name, value in values.items():
        if value is not None:
            dtype = np.int32 if name in ("steps", "patience") else dataset.arrays.training.x.dtype
            values[name] = np.full(members, columns.get(name, value), dtype)
    key = columns["key"] if "key" in columns else _key_words([settings.key])
    return Hyperparameters(np.broadcast_to(key, (members, 2)), **values)


def _blank(settings: Settings, d: int) -> Control:
    """A control of zeros, with the architecture that the settings ask for."""

    def zeros(layers: int, width: int, horizon: float) -> Control:
        checks.require_size(layers * width * d, "the control")
        w: Numbers = np.zeros((layers, width, d))
        durations: Numbers = np.full(layers, horizon / layers)
        return Control({"w": w, "a": w, "b": w[..., 0]}, durations, field, "euler")

    field = Neurons(settings.activation)
    usual = REGRESSION if settings.regression else RESNET
    usual = usual._replace(width=min(max(d, LEAST_WIDTH), MOST_WIDTH))
    try:
        trainable(zeros(1, usual.width, 1), settings.integrator)
    except ReluodeError:
        usual = CLOSED_FORM
    return zeros(
        settings.layers or usual.layers,
        settings.width or usual.width,
        settings.horizon or usual.horizon,
    )


def _signature(variant: Variant) -> Hashable:
    """What variants must have in common to be stacked. Their numbers of layers may differ."""
    layers = jax.tree.leaves(variant.start)
    data = jax.tree.leaves(variant.dataset.arrays)
    return (
        variant.plan,
        jax.tree.structure((variant.start, variant.dataset.arrays, variant.hyper)),
        max(variant.start.width, getattr(variant.unit_layers, "width", 0)),
        *(v.shape[1:] for v in layers),
        *((v.shape, v.dtype) for v in data),
    )


def _group(variants: list[Variant]) -> Group:
    datasets = {d: i for i, d in enumerate(dict.fromkeys(v.dataset for v in variants))}
    opening = None
    if any(v.unit_layers is not None for v in variants):
        # An empty slice of the start stands in where a variant needs no change of units.
        empty = jax.tree.map(lambda array: array[:0], variants[0].start)
        opening = _stack([v.unit_layers or empty for v in variants])
    shared = Shared(
        _stack([d.arrays for d in datasets]), _stack([v.start for v in variants]), opening
    )
    variant = np.repeat(np.arange(len(variants), dtype=np.int32), len(variants[0].places))
    dataset = np.array([datasets[v.dataset] for v in variants], np.int32)[variant]
    own = jax.tree.map(lambda *v: np.concatenate(v), *(v.hyper for v in variants))
    return Group(variants[0].plan, variants, shared, Members(dataset, variant, own))


def _stack(trees: list[PyTree]) -> PyTree:
    """The trees along a new first axis, with zeros after the arrays that are shorter."""

    def stack(*arrays: np.ndarray) -> np.ndarray:
        shape = (len(arrays), max(map(len, arrays)), *arrays[0].shape[1:])
        stacked = np.zeros(shape, arrays[0].dtype)
        for row, array in zip(stacked, arrays, strict=True):
            row[: len(array)] = array
        return stacked

    return jax.tree.map(stack, *trees)
