"""The commands `classify`, `predict` and `certify`."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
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


def certify(
    control: Saved,
    data: Data,
    reading: Reading,
    targets: Annotated[Path | None, Argument(help="The targets, for a map of points.")] = None,
    label: Label = None,
    tolerance: Annotated[float | None, Option(help="Of a map. Default: as it was built.")] = None,
) -> Report:
    """Prove in ball arithmetic that a control classifies a table, or takes it to its targets."""
    model: Any = files.load_map(control)
    if bool(getattr(model, "labels", ())) == (targets is not None):
        raise ReluodeError(
            f"{control} holds a classifier, which takes one table with labels"
            if targets
            else f"{control} holds a map of points, so give the sources and then the targets"
        )
    with reading.open(data, label) as given:
        x, y, _ = given.paired(reading.read(targets), model) if targets else given.labelled(model)
        proof = reluode.certify(model, x, y, tolerance=tolerance)
    rows = {"rows_wrong": given.lines(proof.wrong), "rows_in_doubt": given.lines(proof.in_doubt)}
    cause = f"not proved: {len(proof.wrong)} rows are wrong and {len(proof.in_doubt)} in doubt"
    cause += ", whose paths may meet a pole" * (proof.error == float("inf"))
    figures = attributes(proof, "proved error bits" if targets else "proved margin bits")
    return Report(figures | rows, None if proof.ok else cause)
