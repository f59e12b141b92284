"""The command `plot`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import reluode
from reluode.cli import options

Kind = Literal[
    "overview", "trajectories", "regions", "coordinate", "control", "profile", "collapse"
]


def plot(
    control: options.Saved,
    data: options.Data,
    out: Annotated[Path, Option(help="The figure: .png, .pdf or .svg, or .gif for an animation.")],
    kind: Annotated[
        Kind, Option(help="overview shows the panels that suit the control.")
    ] = "overview",
    label: options.Label = None,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Draw what a control does to a table of points."""
    from reluode.cli import inputs
    from reluode.cli.terminal import report

    inputs.require_output(out, control, data)
    model, table, draw = (
        inputs.load_map(control),
        inputs.open_table(data, header, decimal, encoding),
        reluode.plot,
    )
    labelled = bool(getattr(model, "labels", ()))
    if labelled and len(table.cells) > model.features:
        x, y = inputs.matched_labelled(model, table, label, columns)
    else:
        x, y = table.points(inputs.matched(model, table, columns)), None
    panels = {
        "trajectories": lambda ax: draw.trajectories(model, x, y, ax=ax),
        "regions": lambda ax: draw.regions(model, x, y, ax=ax),
        "coordinate": lambda ax: draw.coordinate(model, x, y, ax=ax),
        "control": lambda ax: draw.control_over_time(model, ax=ax),
        "profile": lambda ax: draw.profile(model, x, y, ax=ax),
        "collapse": lambda ax: draw.collapse(model, x, ax=ax),
    }
    names: list[str] = [kind]
    if kind == "overview":
        narrow = isinstance(model, reluode.NarrowNetwork)
        names = (
            ["regions"]
            if narrow
            else ["trajectories", "regions", "coordinate", "control"]
            if labelled
            else ["trajectories", "control"]
        )
    with inputs.rows_of(table):
        if out.suffix.lower() == ".gif":
            draw.animate(model, x, y, out=out)
        else:
            figure, axes = draw.panels(min(len(names), 2), -(-len(names) // 2))
            for name, ax in zip(names, axes, strict=True):
                panels[name](ax)
            draw.save(figure, out)
    report({"figure": str(out)}, as_json)
