"""What the scripts of the classical systems share: solving one problem, and drawing it."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import reluode
from reluode import plot


def solve(
    args: argparse.Namespace,
    system: reluode.VectorFields,
    sources: Any,
    targets: Any,
    layers: int = 64,
    **options: Any,
) -> reluode.Steering:
    """The control of least energy that `steer` finds. The script fails if it misses a target."""
    layers = 16 if args.quick else layers
    result = reluode.steer(system, sources, targets, key=0, layers=layers, **options)
    print(result)
    if not result.ok:
        raise SystemExit(f"the best control misses a target by {result.error:.2g}")
    return result


def draw(
    title: str,
    result: reluode.Steering,
    sources: Any,
    targets: Any,
    *views: Sequence[str],
    bounds: tuple[Any, Any] | None = None,
    spare: int = 0,
) -> tuple[Figure, list[Axes]]:
    """A panel of paths for each view, one of the control, and any `spare` empty ones."""
    figure, panels = plot.panels(len(views) + 1 + spare)
    figure.set_figwidth(5.2 * len(panels))
    figure.suptitle(f"{title}: energy {result.energy:.5g}")
    drawn = [
        plot.trajectories(result, sources, targets=targets, axes=view, ax=ax)
        for view, ax in zip(views, panels, strict=False)
    ]
    plot.control_over_time(result, bounds=bounds, ax=panels[len(views)])
    return figure, drawn + panels[len(views) :]


def poses(result: reluode.Steering, source: Any, count: int) -> list[tuple[np.ndarray, float]]:
    """The state at evenly spaced switching times, each with an opacity that grows with time."""
    states = np.asarray(reluode.flow(result.control, source, trajectory=True))
    rows = np.linspace(0, len(states) - 1, count).round().astype(int)
    return list(zip(states[rows], np.linspace(0.25, 1, count), strict=True))


def outline(
    ax: Axes, axle: np.ndarray, heading: float, length: float, width: float, **look: Any
) -> None:
    """A vehicle seen from above, whose nose lies `length` ahead of its axle."""
    along = length * np.array([-0.2, 0.75, 1, 0.75, -0.2])
    across = width * np.array([0.5, 0.5, 0, -0.5, -0.5])
    corners = complex(*axle) + (along + 1j * across) * np.exp(1j * heading)
    ax.fill(corners.real, corners.imag, fill=False, linewidth=0.8, **{"color": "#333333"} | look)
    ax.set_aspect("equal", adjustable="datalim")
    ax.get_legend().set_title("The outlines of the vehicle darken with time.", {"size": "small"})
