"""Pictures of state space: trajectories and decision regions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array

from reluode.classifier import Classifier
from reluode.flows import flow
from reluode.plot import style
from reluode.targets import classes_of


def trajectories(model: Classifier, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Each point's path, from a ring at the start to a marker at the end."""
    states = model.states(x)
    classes = classes_of(y, len(states), model.labels)
    path = np.asarray(
        flow(
            model.control.refine(max(1, 200 // len(model.control.durations))),
            states,
            trajectory=True,
        )
    )[..., :2]
    ax = style.axes(ax, "$x^1$", "$x^2$")
    for values, set_scale in zip(path.T, (ax.set_xscale, ax.set_yscale), strict=True):
        # Constructions throw points far out; a linear axis would shrink the data to a dot.
        near = 10 ** np.ceil(np.log10(np.abs(values[:, 0]).max() + 1e-300) - 0.5)
        if np.abs(values).max() > 30 * near:
            set_scale("symlog", linthresh=near, linscale=2)
    colours = to_rgba_array([style.colour(k) for k in classes])
    ax.add_collection(
        LineCollection(list(path.swapaxes(0, 1)), colors=colours, linewidths=0.6, alpha=0.4)
    )
    ax.scatter(
        path[0, :, 0], path[0, :, 1], s=12, facecolors="none", edgecolors=colours, linewidths=0.6
    )
    _scatter(ax, path[-1], classes, model.labels)
    for edge in range(1, len(model.labels)):
        ax.axvline(edge, color=style.INK, linewidth=0.8, linestyle="--")
    return ax


def regions(model: Classifier, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """The label that each point of the plane gets, under the data."""
    states = model.states(x)
    low, high = states.min(0) - 0.3, states.max(0) + 0.3
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 400).T), -1)
    picture = model.classes(grid.reshape(-1, 2)).reshape(400, 400)
    ax = style.axes(ax, "$x^1$", "$x^2$")
    shades = to_rgba_array([style.colour(k) for k in range(len(model.labels))], alpha=0.22)
    ax.imshow(
        shades[picture], origin="lower", extent=(low[0], high[0], low[1], high[1]), aspect="auto"
    )
    _scatter(ax, states, classes_of(y, len(states), model.labels), model.labels)
    return ax


def _scatter(ax: Axes, points: np.ndarray, classes: np.ndarray, labels: tuple[Any, ...]) -> None:
    present = np.unique(classes)
    handles = [
        ax.scatter(
            points[classes == k, 0],
            points[classes == k, 1],
            s=20,
            color=style.colour(k),
            marker=style.marker(k),
            edgecolors="white",
            linewidths=0.4,
            zorder=3,
        )
        for k in present
    ]
    style.legend(ax, handles, [labels[k] for k in present], "label")
