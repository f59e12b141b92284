"""Pictures of a density: its values, its samples, and its mass in motion."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.keys import Key
from reluode.flows import flow
from reluode.models.density import Density
from reluode.plot import style
from reluode.plot.views import Scene, View, switching_times

MANY = 100_000  # So many samples show where the mass lies.
SHOWN = 3000  # A scatter plot has at most this many points.


def _scene(model: Density, x: Any, axes: View | None, key: Key = 0) -> tuple[Scene, list[int]]:
    """Some rows, or else samples, and the one or two coordinates to show."""
    if not isinstance(model, Density):
        raise ReluodeError("this picture needs a density, such as fit_density returns")
    scene = Scene.of(model, model.sample(key, SHOWN) if x is None else x, None, SHOWN)
    shown = [0] if model.features == 1 else scene.indices(axes)
    if len(shown) > 2 or max(shown) >= model.features:
        raise ReluodeError("a density is drawn against two of its own coordinates")
    return scene, shown


def _limits(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A box about nearly all of the points, which one far point does not blow up."""
    low, high = np.quantile(points, [0.002, 0.998], 0)
    return low - 0.12 * (high - low), high + 0.12 * (high - low)


def density(
    model: Density, x: Any = None, *, axes: View | None = None, ax: Axes | None = None
) -> Axes:
    """The density as a curve on the line, or as shades in the plane.

    Beyond the plane it shows the marginal density of two coordinates, counted from samples.

    Args:
        model: The density.
        x: Rows that set the range of the picture. On the line, their histogram is drawn too.
        axes: The two coordinates to show, each as an index from 0 or a name.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    scene, shown = _scene(model, x, axes)
    low, high = _limits(scene.states[:, shown])
    edges = np.linspace(low, high, 301 if model.features <= 2 else 61).T
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    if model.features == 1:
        ax = style.axes(ax, scene.name(0), "density", title="Density")
        handles: list[Any] = ax.plot(middles[0], np.exp(model.log_prob(middles.T)))
        if x is not None:
            handles.append(
                ax.hist(scene.states, edges[0, ::6].tolist(), density=True, color="0.8")[2]
            )
            style.legend(ax, {"fit": handles[0], "data": handles[1]})
        return ax
    if model.features == 2:
        grid = np.stack(np.meshgrid(*middles), -1)[..., np.argsort(shown)]
        values = np.exp(model.log_prob(grid))
        title = "Density"
    else:
        counts = np.histogramdd(np.asarray(model.sample(0, MANY))[:, shown], list(edges))[0]
        values = counts.T / MANY / np.diff(edges)[:, 0].prod()
        title = "Marginal density"
    ax = style.axes(ax, *map(scene.name, shown), title=title)
    extent = (low[0], high[0], low[1], high[1])
    image = ax.imshow(values, origin="lower", extent=extent, aspect="auto", cmap="Blues", vmin=0)
    ax.figure.colorbar(image, ax=ax, label="density")
    return ax


def samples(
    model: Density, x: Any = None, *, key: Key = 0, axes: View | None = None, ax: Axes | None = None
) -> Axes:
    """Samples of a density, over as many rows of data. On the line they are histograms.

    Args:
        model: The density.
        x: The data to compare with.
        key: A JAX key or an integer, for the samples.
        axes: The two coordinates to show, each as an index from 0 or a name.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    scene, shown = _scene(model, x, axes, key)
    clouds = {"data" if x is not None else "samples": scene.states[:, shown]}
    if x is not None:
        clouds["samples"] = np.asarray(model.sample(key, len(scene.states)))[:, shown]
    ax = style.axes(ax, *[*map(scene.name, shown), "count"][:2], title="Samples")
    low, high = _limits(np.vstack(list(clouds.values())))
    size = float(np.clip(6000 / len(scene.states), 2, 16))
    entries = {}
    for name, points in clouds.items():
        look: dict[str, Any] = {"color": style.colour(name == "data"), "alpha": 0.6}
        entries[name] = Patch(**look)
        if model.features == 1:
            ax.hist(points, np.linspace(low[0], high[0], 51).tolist(), **look)
        else:
            style.dots(ax, points, s=size, linewidths=0, **look)
            ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    style.legend(ax, entries)
    return ax


def animate_density(
    model: Density,
    x: Any = None,
    *,
    out: str | os.PathLike[str],
    axes: View | None = None,
    frames: int = 80,
) -> Axes:
    """Write a GIF of the mass in motion, from the data's law to the normal one.

    A point keeps the colour of its bearing at the start. The axes follow the mass, so their ticks
    change. On the line each frame is a histogram.

    Args:
        model: The density.
        x: The points to move. By default they are samples.
        out: The file to write.
        axes: The two coordinates to show, each as an index from 0 or a name.
        frames: The number of frames.

    Returns:
        The axes, which hold the last frame.
    """
    require_count(frames, "the number of frames", 2)
    scene, shown = _scene(model, x, axes)
    control, times = model.control, switching_times(model.control)
    stride = -(-len(control.durations) // (frames - 1))
    padded = control.pad(stride * (frames - 1))
    figure = Figure(figsize=(4.4, 4.2))
    ax = figure.add_axes((0.17, 0.19, 0.78, 0.73))
    note = "The axes follow the mass." + " Colour is the bearing at the start." * (len(shown) > 1)
    figure.text(0.5, 0.02, note, horizontalalignment="center", fontsize="small")
    start = (scene.states - scene.states.mean(0))[:, shown] / scene.states[:, shown].std(0)
    bearing = np.arctan2(start[:, -1], start[:, 0])

    def draw() -> Iterator[None]:
        states = scene.states
        for frame in range(frames):
            if frame:
                states = np.asarray(flow(padded[stride * (frame - 1) : stride * frame], states))
            ax.clear()
            title = f"t = {times[min(stride * frame, len(times) - 1)]:.2f}"
            style.axes(ax, *[*map(scene.name, shown), "count"][:2], title=title)
            points = states[:, shown]
            limits = points.mean(0) + np.outer([-3.5, 3.5], points.std(0))
            if model.features == 1:
                ax.hist(points, np.linspace(limits[0, 0], limits[1, 0], 51).tolist())
            else:
                style.dots(ax, points, s=4, c=bearing, cmap="twilight_shifted", linewidths=0)
                ax.set(xlim=limits[:, 0], ylim=limits[:, 1])
            yield

    style.save_animation(figure, draw(), out)
    return ax
