"""The commands `density` and `sample`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Data, Out, Reading, Saved
from reluode.cli.terminal import Report, as_csv, attributes, note


def density(
    data: Data,
    out: Out,
    reading: Reading,
    slices: Annotated[int, Option(help="The most quantile maps along chosen directions.")] = 32,
    refine: Annotated[bool, Option(help="Train the maps together afterwards.")] = True,
    seed: options.Seed = 0,
) -> Report:
    """Fit a density to all the columns of a table, as a flow to the normal law."""
    files.require_control_output(out, data)
    with reading.open(data) as given:
        x = given.frame(given.coordinates())
        result = reluode.fit_density(x, key=seed, slices=slices, refine=refine)
    failure = None
    if not result.ok:
        out = files.best_effort_output(out, data)
        failure = f"the density fits worse than independent normal columns do; it is in {out}"
    reluode.save(out, result)
    if rounded := sum(step > 0 for step in result.resolution):
        note(f"note: {rounded} of the columns repeat values, and are taken to be rounded")
    sizes = {"points": len(x), "dimension": result.features}
    return Report(sizes | attributes(result, "slices layers switches refined held_out"), failure)


def sample(
    control: Saved,
    n: Annotated[int, Option("-n", "--count", min=1, help="The number of points.")] = 1000,
    out: Annotated[Path | None, Option(help="A new .csv or .tsv file. Default: stdout.")] = None,
    seed: options.Seed = 0,
) -> Report:
    """Draw points from a saved density, and print them as CSV."""
    from reluode.io.atomic import replacing

    if not isinstance(model := reluode.load(control), reluode.Density):
        raise ReluodeError(f"{control} holds no density; the command density makes one")
    if out is not None:
        files.require_text_output(out)
    points = model.sample(seed, n).tolist()
    delimiter = "\t" if out is not None and out.suffix.lower() == ".tsv" else ","
    text = as_csv([model.columns, *points] if model.columns else points, delimiter)
    if out is None:
        return Report({"columns": model.columns, "points": points}, text=text)
    with replacing(out) as stream:
        stream.write(text.encode())
    return Report({"points": n, "file": str(out)})
