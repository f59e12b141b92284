"""The command `demo`: the main job on two spirals, which no line separates."""

from pathlib import Path
from typing import Annotated

import typer

import reluode
from reluode.cli.terminal import Report


def demo(
    out: Annotated[Path, typer.Option(help="Where to save the figure.")] = Path("reluode-demo.png"),
) -> Report:
    """Classify two spirals, prove the result and draw it."""
    plot = reluode.plot
    datasets = reluode.datasets
    x, y = datasets.spirals(0, 400, turns=1.5, noise=0.02)
    fresh = datasets.spirals(1, 4000, turns=1.5, noise=0.02)
    result = reluode.classify(x, y)
    proof = reluode.certify(result, x, y)
    midpoint = reluode.classify(x, y, "shear", knots="midpoint", angle=60)
    errors = [1 - model.accuracy(*fresh) for model in (result, midpoint)]

    seven = datasets.seven_points()
    shear = reluode.classify(*seven, "shear", knots="midpoint", angle=0)

    figure, axes = plot.panels(3, 2)
    plot.snapshots(result, x, y, ax=axes[:3])
    plot.robustness(result, x, y, ax=axes[3])
    plot.regions(midpoint, x, y, ax=axes[4])
    for name, error, ax in zip(
        ("The flow above", "One shear for each point"), errors, axes[3:5], strict=True
    ):
        ax.set_title(
            f"{name}:\nwrong on {error * len(fresh[0]):.0f} of {len(fresh[0])} fresh points"
        )
    plot.trajectories(shear, *seven, ax=axes[5]).set_title(
        "The idea:\nseven shears land seven points"
    )
    figure.suptitle("A ReLU flow carries two spirals to the two sides of a line")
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
