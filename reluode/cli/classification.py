"""The commands `classify`, `interpolate`, `predict` and `certify`."""

import csv
import dataclasses
import io
import re
from typing import Annotated, Literal

import typer

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import options
from reluode.cli.terminal import report


def classify(
    data: options.Data,
    out: options.Out,
    label: options.Label = None,
    columns: options.Columns = None,
    method: Annotated[
        Literal["auto", "shear", "runs", "clusters", "search"],
        typer.Option(help="auto takes the fewest layers."),
    ] = "auto",
    width: options.Width = 1,
    horizon: options.Horizon = 1.0,
    angle: Annotated[
        float | None, typer.Option(help="Heights along (sin φ, cos φ), in degrees.")
    ] = None,
    knots: Annotated[
        Literal["previous", "midpoint"], typer.Option(help="The knot rule of shear.")
    ] = "previous",
    added_dimensions: options.Added = 0,
    budget: Annotated[float, typer.Option(help="The seconds that search may take.")] = 30.0,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Construct and verify a control that classifies a table."""
    from reluode.cli import inputs

    inputs.require_control_output(out, data)
    table = inputs.open_table(data, header, decimal, encoding)
    x, y, names = inputs.labelled(table, label, columns)
    with inputs.rows_of(table):
        result = reluode.classify(
            x,
            y,
            method,
            width=width,
            horizon=horizon,
            angle=angle,
            knots=knots,
            added_dimensions=added_dimensions,
            budget=budget,
            seed=seed,
        )
    reluode.save(out, dataclasses.replace(result, columns=names))
    figures = ("method", "layers", "switches", "margin", "sup_cost", "l1_cost")
    sizes = {"points": len(x), "dimension": x.shape[1], "classes": len(result.labels)}
    report(sizes | {name: getattr(result, name) for name in figures}, as_json)


def interpolate(
    sources: options.Data,
    targets: options.Data,
    out: options.Out,
    width: options.Width = 1,
    horizon: options.Horizon = 1.0,
    tolerance: Annotated[
        float | None, typer.Option(help="Default: 1e-6 of the targets' size.")
    ] = None,
    columns: options.Columns = None,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Construct and verify a control that takes each source to its target."""
    from reluode.cli import inputs

    inputs.require_control_output(out, sources, targets)
    table, x, y, names = inputs.paired(sources, targets, columns, header, decimal, encoding)
    with inputs.rows_of(table):
        result = reluode.interpolate(
            x, y, width=width, horizon=horizon, tolerance=tolerance, seed=seed
        )
    reluode.save(out, dataclasses.replace(result, columns=names))
    report(
        {
            "points": len(x),
            "layers": result.layers,
            "switches": result.switches,
            "error": result.error,
        },
        as_json,
    )


def predict(
    control: options.Saved,
    data: options.Data,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Print each row's label, or its image if the control has no labels. Columns match by name."""
    from reluode.cli import inputs

    model = inputs.load_map(control)
    table = inputs.open_table(data, header, decimal, encoding)
    with inputs.rows_of(table):
        predicted = model.predict(table.points(inputs.matched(model, table, columns)))
    lines = table.lines.tolist()
    if as_json:
        key = "labels" if predicted.ndim == 1 else "points"
        report({key: predicted.tolist(), "rows": lines}, True)
    else:
        results = predicted.reshape(len(predicted), -1).tolist()
        rows = {line: list(map(_inert, row)) for line, row in zip(lines, results, strict=True)}
        # A row of empty cells keeps its place, so that the output can be pasted beside the input.
        rows |= {line: [""] * len(results[0]) for line in table.empty_lines if line < lines[-1]}
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows[line] for line in sorted(rows))
        typer.echo(text.getvalue().encode(), nl=False)  # Bytes are UTF-8 in any locale.


def _inert(cell: object) -> object:
    """The cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and re.fullmatch(
        r"(?s)\s*([=@].+|[+-](?![\d.,]*([eE][+-]?\d+)?$).+)", cell
    ):
        return f"'{cell}"
    return cell


def certify(
    control: options.Saved,
    data: options.Data,
    label: options.Label = None,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Prove in ball arithmetic that a control classifies a table."""
    from reluode.cli import inputs

    model = inputs.load_classifier(control)
    table = inputs.open_table(data, header, decimal, encoding)
    with inputs.rows_of(table):
        proof = reluode.certify(model, *inputs.matched_labelled(model, table, label, columns))
    rows = {
        f"rows_{kind}": table.lines[list(getattr(proof, kind))].tolist()
        for kind in ("wrong", "in_doubt")
    }
    report({"proved": proof.proved, "margin": proof.margin, "bits": proof.bits} | rows, as_json)
    if not proof.proved:
        raise ReluodeError(
            f"not proved: {len(proof.wrong)} rows are wrong and {len(proof.in_doubt)} in doubt"
        )
