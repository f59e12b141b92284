"""The command `plot`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import reluode
from reluode.cli import files
from reluode.cli.options import Data, Label, Reading, Saved
from reluode.cli.terminal import Report

Kind = Literal[
    "overview", "trajectories", "regions", "coordinate", "control", "profile", "collapse"
]


def plot(
    control: Saved,
    data: Data,
    out: Annotated[Path, Option(help="The figure: .png, .pdf or .svg, or .gif for an animation.")],
    reading: Reading,
    kind: Annotated[Kind, Option(help="overview shows all the panels that suit.")] = "overview",
    label: Label = None,
) -> Report:
    """Draw what a control does to a table of points."""
    files.require_output(out, control, data)
    model, draw = files.load_map(control), reluode.plot
    labelled, moves = bool(getattr(model, "labels", ())), hasattr(model, "control")
    suits = {
        "trajectories": moves,
        "regions": labelled,
        "coordinate": moves and labelled,
        "control": moves,
    }
    names = [name for name in suits if suits[name]] if kind == "overview" else [kind]
    with reading.open(data, label) as given:
        x, y = (
            given.labelled(model)[:2]
            if given.has_labels(model)
            else (given.points_for(model), None)
        )
        if out.suffix.lower() == ".gif":
            draw.animate(model, x, y, out=out)
            return Report({"figure": str(out)})
        figure, axes = draw.panels(min(len(names), 2), -(-len(names) // 2))
        for name, ax in zip(names, axes, strict=True):
            if name == "control":
                draw.control_over_time(model, ax=ax)
            else:
                getattr(draw, name)(model, *([x] if name == "collapse" else [x, y]), ax=ax)
    draw.save(figure, out)
    return Report({"figure": str(out)})
