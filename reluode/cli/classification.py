"""The commands `classify` and `predict`."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

import reluode
from reluode.cli import files, options
from reluode.cli.options import Data, Label, Out, Reading, Saved
from reluode.cli.terminal import Report, attributes

# A spreadsheet runs text that begins with one of = @ + -, unless the text is a signed number.
FORMULA = re.compile(r"\s*([=@]|[+-](?![\d.,]*([eE][+-]?\d+)?$)).+", re.DOTALL)


@dataclass(frozen=True)
class Construction:
    """The options that `classify` passes on to the library."""

    method: Annotated[
        Literal["auto", "shear", "runs", "clusters", "search"],
        Option(help="auto takes the fewest layers."),
    ] = "auto"
    width: options.Width = 1
    horizon: options.Horizon = 1.0
    angle: Annotated[float | None, Option(help="Heights along (sin φ, cos φ), in degrees.")] = None
    knots: Annotated[Literal["previous", "midpoint"], Option(help="Of shear.")] = "previous"
    added_dimensions: options.Added = 0
    budget: options.Budget = 30.0
    seed: options.Seed = 0


def classify(
    data: Data, out: Out, settings: Construction, reading: Reading, label: Label = None
) -> Report:
    """Construct and verify a control that classifies a table."""
    files.require_control_output(out, data)
    with reading.open(data, label) as given:
        x, y, names = given.labelled()
        result = reluode.classify(x, y, **vars(settings))
    reluode.save(out, result.replace(**names))
    sizes = {"points": len(x), "dimension": x.shape[1], "classes": len(result.labels)}
    return Report(sizes | attributes(result, "method layers switches margin sup_cost l1_cost"))


def predict(control: Saved, data: Data, reading: Reading) -> Report:
    """Print each row's label, or its image if the control has no labels. Columns match by name."""
    model = files.load_map(control)
    with reading.open(data) as given:
        predicted = model.predict(given.points_for(model))
    lines, results = given.table.lines.tolist(), predicted.reshape(len(predicted), -1).tolist()
    rows = {line: list(map(_inert, row)) for line, row in zip(lines, results, strict=True)}
    # A row of empty cells keeps its place, so that the output can be pasted beside the input.
    rows |= {line: [""] * len(results[0]) for line in given.table.empty_lines if line < lines[-1]}
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows[line] for line in sorted(rows))
    key = "labels" if predicted.ndim == 1 else "points"
    return Report({key: predicted.tolist(), "rows": lines}, text=text.getvalue())


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.fullmatch(cell) else cell
