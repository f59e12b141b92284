"""The command `demo`: the main job on the bundled cloud."""

from pathlib import Path
from typing import Annotated

import typer

import reluode
from reluode.cli.terminal import Report


def demo(
    out: Annotated[Path, typer.Option(help="Where to save the figure.")] = Path("reluode-demo.png"),
) -> Report:
    """Classify a bundled data set, prove the result and draw it."""
    plot = reluode.plot
    x, y = reluode.datasets.cloud("train")
    fresh = reluode.datasets.cloud("joint")
    result = reluode.classify(x, y)
    proof = reluode.certify(result, x, y)
    midpoint = reluode.classify(x, y, "shear", knots="midpoint", angle=60)
    errors = [1 - model.accuracy(*fresh) for model in (result, midpoint)]

    seven = reluode.datasets.seven_points()
    shear = reluode.classify(*seven, "shear", knots="midpoint", angle=0)

    figure, axes = plot.panels(2, 2)
    plot.trajectories(shear, *seven, ax=axes[0]).set_title("Seven shears land seven points")
    plot.trajectories(result, x, y, ax=axes[1]).set_title("The default control on 72 points")
    for model, error, name, ax in zip(
        (result, midpoint), errors, ("Default", "Midpoint shear"), axes[2:], strict=True
    ):
        count = f"{model.layers} layer" + "s" * (model.layers > 1)
        title = f"{name}, {count}:\n{error:.1%} error on fresh points"
        plot.regions(model, x, y, ax=ax).set_title(title)
    plot.save(figure, out)
    figures = {
        "points": len(x),
        "method": result.method,
        "layers": result.layers,
        "switches": result.switches,
        "proved": proof.proved,
        "margin": proof.margin,
        "fresh_error": errors[0],
        "midpoint_shear_layers": midpoint.layers,
        "midpoint_shear_fresh_error": errors[1],
        "figure": str(out),
    }
    return Report(figures)
