"""The command `regress`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import reluode
from reluode.cli import files, options
from reluode.cli.learning import Activation, IntegratorName, keywords, save_fit
from reluode.cli.options import Data, Out, Reading
from reluode.cli.terminal import Report, attributes, note

Weight = Annotated[float | None, Option(min=0, help="The weight of this cost.")]


@dataclass(frozen=True)
class Regression:
    """The options that `regress` passes on to the library."""

    layers: Annotated[int | None, Option(help="Default: 4, or 64 if exact.")] = None
    width: Annotated[int | None, Option(help="Default: from 32 to 256, by the columns.")] = None
    activation: Annotated[Activation | None, Option(help="Default: relu.")] = None
    integrator: IntegratorName = None
    learning_rate: Annotated[float | None, Option(help="Of Adam. Default: 0.02.")] = None
    steps: Annotated[int | None, Option(help="Default: 1000, or more for many rows.")] = None
    l1: Weight = None
    l2: Weight = None
    validation: Annotated[
        float | None, Option(help="The share of rows to hold out, or 0 for none. Default: 0.15.")
    ] = None
    patience: Annotated[int | None, Option(help="Steps without a better validation loss.")] = None
    checkpoint: Annotated[Path | None, Option(help="A file to save to and resume from.")] = None
    seed: options.Seed = 0


def regress(
    data: Data,
    out: Out,
    settings: Regression,
    reading: Reading,
    target: Annotated[
        str | None,
        Option(
            "--target",
            "--label",
            help="The columns to predict, comma-separated names or numbers. Default: the last.",
        ),
    ] = None,
) -> Report:
    """Train a control that predicts numbers from the other columns of a table."""
    files.require_control_output(out, data, settings.checkpoint)
    chosen = keywords(settings) | ({"validation": None} if settings.validation == 0 else {})
    with reading.open(data, target) as given:
        x, y, names = given.measured()
        if target is None:
            last = given.table.describe(len(given.table.cells) - 1)
            note(f"note: the target is {last}; name others with --target")
        result = reluode.regress(x, y, progress=True, **chosen)
    failure = save_fit(result.replace(**names), out, data, settings.checkpoint)
    sizes = {"points": len(x), "dimension": x.shape[1], "targets": result.offset.size}
    figures = attributes(result, "r2 linear_r2 train_r2 status step layers")
    return Report(sizes | figures | {"outliers": given.lines(result.outliers)}, failure)
