"""The commands `train` and `gradcheck`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Data, Label, Out, Reading
from reluode.cli.terminal import Report, attributes

if TYPE_CHECKING:
    from reluode.training.results import Fitted

Activation = Literal["relu", "tanh", "sigmoid", "softplus"]
IntegratorName = Annotated[
    Literal["euler", "exact", "diffrax"] | None, Option(help="Default: euler.")
]
Weight = Annotated[float, Option(min=0, help="The weight of this cost.")]
RandomSize = Annotated[int, Option(min=1, max=1000, help="Of the random control.")]


def _integrator(name: str | None) -> "reluode.Integrator | None":
    return getattr(reluode, name.title())() if name else None


@dataclass(frozen=True)
class Training:
    """The options that `train` passes on to the library."""

    layers: Annotated[int | None, Option(help="Default: 8, or 64 if exact.")] = None
    width: Annotated[int | None, Option(help="Default: the dimension, but from 32 to 256.")] = None
    horizon: Annotated[float | None, Option(help="Default: 2, or 16 if exact.")] = None
    activation: Annotated[Activation | None, Option(help="Default: relu.")] = None
    integrator: IntegratorName = None
    added_dimensions: options.Added = 0
    optimiser: Annotated[Literal["adam", "lbfgs"], Option(help="lbfgs searches a line.")] = "adam"
    learning_rate: Annotated[float | None, Option(help="Of adam. Default: 0.02.")] = None
    steps: Annotated[int | None, Option(help="Default: 3000.")] = None
    batch_size: Annotated[int | None, Option(help="Default: all, or 256 of over 1024.")] = None
    noise: Annotated[float | None, Option(help="Added to the points. Default: by the data.")] = None
    running: Weight = 0.0
    l2: Weight = 0.0
    l1: Weight = 0.0
    validation: Annotated[float | None, Option(help="The share of rows to hold out.")] = None
    patience: Annotated[int | None, Option(help="Steps without a better validation loss.")] = None
    checkpoint: Annotated[Path | None, Option(help="A file to save to and resume from.")] = None
    seed: options.Seed = 0


def keywords(settings: object) -> dict[str, Any]:
    """The options of a training command that were given, as the library takes them."""
    import optax

    given = dict(vars(settings))
    given["integrator"] = _integrator(given["integrator"])
    given["optimiser"] = optax.lbfgs() if given.get("optimiser") == "lbfgs" else None
    given["key"] = given.pop("seed")
    return {name: value for name, value in given.items() if value is not None}


def save_fit(result: "Fitted", out: Path, *inputs: Path | None) -> str | None:
    """Save a trained model, and give the cause if it missed its goal."""
    if result.diverged:
        raise ReluodeError(f"training diverged by step {result.step}; lower --learning-rate")
    if result.ok:
        reluode.save(out, result)
        return None
    beside = files.best_effort_output(out, *inputs)
    reluode.save(beside, result)
    return f"{result.failure}; it is in {beside}"


def train(
    data: Data,
    out: Out,
    settings: Training,
    reading: Reading,
    label: Label = None,
    start: Annotated[Path | None, Option(help="A saved control to start from.")] = None,
) -> Report:
    """Train a control that classifies a table."""
    files.require_control_output(out, data, settings.checkpoint)
    model = reluode.load(start) if start else None
    with reading.open(data, label) as given:
        x, y, names = given.labelled(None if isinstance(model, reluode.Control) else model)
        result = reluode.train(x, y, start=model, progress=True, **keywords(settings))
    failure = save_fit(result.replace(**names), out, data, settings.checkpoint)
    figures = attributes(result, "status step loss") | {"accuracy": result.train_accuracy}
    if settings.validation is not None:
        figures |= attributes(result, "validation_loss validation_accuracy")
    check = "is_flow checked folds flips failures drift relative_drift"
    figures |= {"layers": result.layers} | attributes(result.flow_check, check)
    return Report(figures, failure)


def gradcheck(
    reading: Reading,
    control: Annotated[Path | None, Argument(help="A saved classifier. Default: random.")] = None,
    data: Annotated[Path | None, Argument(help="Its table. Default: random points.")] = None,
    label: Label = None,
    activation: Annotated[Activation, Option(help="Of the random control.")] = "relu",
    layers: RandomSize = 5,
    width: RandomSize = 4,
    integrator: Annotated[
        Literal["euler", "exact"] | None, Option(help="exact has width 1.")
    ] = None,
    running: Weight = 0.3,
    l2: Weight = 0.01,
    seed: options.Seed = 0,
) -> Report:
    """Check the hand adjoint against autodiff, central differences and Taylor's theorem."""
    import numpy as np

    from reluode._base.labels import classes_of

    rng = np.random.default_rng(seed)
    if control is None:
        width = 1 if integrator == "exact" else width
        w, a = rng.normal(size=(2, layers, width, 2))
        b = rng.normal(size=(layers, width))
        neurons = reluode.Control.neurons(
            w / width**0.5, a, b, activation=activation, scheme="euler"
        )
        model = reluode.Classifier(neurons, (0, 1))
    else:
        model = files.load_classifier(control)
    x = rng.normal(size=(40, model.features))
    y = rng.integers(len(model.labels), size=40)
    lines = np.arange(1, 41)
    if data is not None:
        with reading.open(data, label) as given:
            x, labels, _ = given.labelled(model)
            y = classes_of(labels, len(x), model.labels)
            lines = given.table.lines
    objective = reluode.Objective(reluode.Logistic(len(model.labels)), running or None, l2 or None)
    check = reluode.check_gradient(
        model.control, model.states(x), y, objective, _integrator(integrator)
    )
    figures = attributes(check, "passed reason max_relative_error")
    for block in dict.fromkeys(cell.block for cell in check.cells):
        for reference in ("autodiff", "differences"):
            errors = [getattr(cell, reference) for cell in check.cells if cell.block == block]
            figures[f"{block}_against_{reference}"] = np.fmax.reduce(errors)  # This skips NaN.
    figures["taylor_slope"] = check.slope
    figures["rows_at_kinks"] = lines[list(check.kinks)].tolist()
    figures["faults"] = [f"{block}[{layer}]" for block, layer in check.faults]
    return Report(figures, None if check.ok else f"the gradient check failed: {check.reason}")
