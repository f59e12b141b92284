"""The command `certify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files
from reluode.cli.options import Data, Label, Reading, Saved
from reluode.cli.terminal import Report, attributes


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
