"""The commands `train` and `gradcheck`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import options
from reluode.cli.terminal import report

Activation = Literal["relu", "tanh", "sigmoid", "softplus"]
Weight = Annotated[float, Option(min=0, help="The weight of this cost.")]


def _integrator(name: str | None) -> Any:
    return name and getattr(reluode, name.title())()


def train(
    data: options.Data,
    out: options.Out,
    label: options.Label = None,
    columns: options.Columns = None,
    start: Annotated[Path | None, Option(help="A saved control to start from.")] = None,
    layers: Annotated[int | None, Option(help="Default: 8, or 64 if exact.")] = None,
    width: Annotated[int | None, Option(help="Default: the dimension, but from 32 to 256.")] = None,
    horizon: Annotated[float | None, Option(help="Default: 2, or 16 if exact.")] = None,
    activation: Annotated[Activation | None, Option(help="Default: relu.")] = None,
    integrator: Annotated[
        Literal["euler", "exact", "diffrax"] | None, Option(help="Default: euler.")
    ] = None,
    added_dimensions: options.Added = 0,
    optimiser: Annotated[
        Literal["adam", "lbfgs"], Option(help="lbfgs takes a line search.")
    ] = "adam",
    learning_rate: Annotated[float | None, Option(help="Of adam. Default: 0.02.")] = None,
    steps: Annotated[int | None, Option(help="Default: 3000.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Default: all, or 256 of more than 1024.")
    ] = None,
    noise: Annotated[
        float | None, Option(help="Added to the points. Default: by the data.")
    ] = None,
    running: Weight = 0.0,
    l2: Weight = 0.0,
    l1: Weight = 0.0,
    validation: Annotated[float | None, Option(help="The share of rows to hold out.")] = None,
    patience: Annotated[int | None, Option(help="Steps without a better validation loss.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="A file to save progress to and resume from.")
    ] = None,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Train a control that classifies a table."""
    import optax

    from reluode.cli import inputs

    inputs.require_control_output(out, data, checkpoint)
    table = inputs.open_table(data, header, decimal, encoding)
    model = start and reluode.load(start)
    if isinstance(model, reluode.Classifier):
        (x, y), names = inputs.matched_labelled(model, table, label, columns), model.columns
    else:
        x, y, names = inputs.labelled(table, label, columns)
    settings: dict[str, Any] = {
        "start": model,
        "layers": layers,
        "width": width,
        "horizon": horizon,
        "activation": activation,
        "integrator": _integrator(integrator),
        "added_dimensions": added_dimensions,
        "optimiser": optax.lbfgs() if optimiser == "lbfgs" else None,
        "learning_rate": learning_rate,
        "steps": steps,
        "batch_size": batch_size,
        "noise": noise,
        "running": running,
        "l2": l2,
        "l1": l1,
        "validation": validation,
        "patience": patience,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    with inputs.rows_of(table):
        result = reluode.train(x, y, key=seed, progress=True, checkpoint=checkpoint, **given)
    if result.status == "diverged":
        raise ReluodeError(f"training diverged by step {result.step}; lower --learning-rate")
    reluode.save(out, dataclasses.replace(result, columns=names))
    figures = {
        "status": result.status,
        "step": result.step,
        "loss": result.loss,
        "accuracy": result.train_accuracy,
    }
    if validation is not None:
        figures |= {
            "validation_loss": result.validation_loss,
            "validation_accuracy": result.validation_accuracy,
        }
    check = result.flow_check
    figures |= {
        "layers": result.control.layers,
    }
    checked = ("is_flow", "checked", "folds", "flips", "failures", "drift", "relative_drift")
    figures |= {name: getattr(check, name) for name in checked}
    report(figures, as_json)


def gradcheck(
    control: Annotated[
        Path | None, Argument(help="A saved classifier. Default: a random one.")
    ] = None,
    data: Annotated[Path | None, Argument(help="Its table. Default: random points.")] = None,
    label: options.Label = None,
    columns: options.Columns = None,
    activation: Annotated[Activation, Option(help="Of the random control.")] = "relu",
    layers: Annotated[int, Option(min=1, max=1000, help="Of the random control.")] = 5,
    width: Annotated[int, Option(min=1, max=1000, help="Of the random control.")] = 4,
    integrator: Annotated[
        Literal["euler", "exact"] | None, Option(help="exact has width 1.")
    ] = None,
    running: Weight = 0.3,
    l2: Weight = 0.01,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Check the hand adjoint against autodiff, central differences and Taylor's theorem."""
    import numpy as np

    from reluode._base.labels import classes_of
    from reluode.cli import inputs

    rng = np.random.default_rng(seed)
    if control is None:
        if integrator == "exact":
            width = 1
        w, a = rng.normal(size=(2, layers, width, 2))
        network = reluode.Control.neurons(
            w / width**0.5,
            a,
            rng.normal(size=(layers, width)),
            activation=activation,
            scheme="euler",
        )
        model = reluode.Classifier(network, (0, 1))
    else:
        model = inputs.load_classifier(control)
    x, y = rng.normal(size=(40, model.features)), rng.integers(len(model.labels), size=40)
    lines = np.arange(1, 41)
    if data is not None:
        table = inputs.open_table(data, header, decimal, encoding)
        x, labels = inputs.matched_labelled(model, table, label, columns)
        with inputs.rows_of(table):
            y, lines = classes_of(labels, len(x), model.labels), table.lines
    objective = reluode.Objective(reluode.Logistic(len(model.labels)), running or None, l2 or None)
    check = reluode.check_gradient(
        model.control, model.states(x), y, objective, _integrator(integrator)
    )
    figures: dict[str, Any] = {
        "passed": check.passed,
        "max_relative_error": check.max_relative_error,
    }
    for block in dict.fromkeys(cell.block for cell in check.cells):
        cells = [cell for cell in check.cells if cell.block == block]
        figures[f"{block}_against_autodiff"] = max(cell.autodiff for cell in cells)
        figures[f"{block}_against_differences"] = max(cell.differences for cell in cells)
    figures |= {"taylor_slope": check.slope, "rows_at_kinks": lines[list(check.kinks)].tolist()}
    report(figures | {"faults": [f"{block}[{layer}]" for block, layer in check.faults]}, as_json)
    if not check.passed:
        raise ReluodeError("the gradient check failed")
