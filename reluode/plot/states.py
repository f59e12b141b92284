"""Pictures of state space: trajectories, decision regions and animations."""

import os
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from PIL import Image

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.scales import spreads
from reluode.control import Control
from reluode.io.atomic import replacing
from reluode.models.base import Map
from reluode.models.classifier import Labeller
from reluode.plot import style
from reluode.plot.views import MAX_PATHS, Scene, fit_scale, switching_times


def _stage(scene: Scene, ax: Axes | None, pieces: int = 200) -> tuple[Axes, np.ndarray, np.ndarray]:
    """Axes for the paths, their times, and the paths in x¹ and one more coordinate, or time."""
    (times, path), j = scene.path(pieces), scene.partner()
    line = path.shape[-1] == 1
    path = np.stack([path[..., 0], times[:, None] + 0 * path[..., 0] if line else path[..., j]], -1)
    ax = style.axes(ax, scene.name(0), "time" if line else scene.name(j))
    for axis, values in zip((ax.xaxis, ax.yaxis), np.moveaxis(path, -1, 0), strict=True):
        fit_scale(axis, values[0], values)
    for edge in scene.edges():
        ax.axvline(edge, color=style.INK, linewidth=0.8, linestyle="--")
    return ax, times, path


def trajectories(
    model: Map | Control, x: Any, y: Any = None, *, layer: int | None = None, ax: Axes | None = None
) -> Axes:
    """Each point's path, from a ring at the start to a marker at the end.

    With `layer`, counted from 0, the paths stop at that layer's end, and in the plane its
    hyperplanes are drawn with their active sides shaded. Beyond the plane, the view is x¹ against
    the coordinate that best tells the classes apart.
    """
    scene = Scene.of(model, x, y, MAX_PATHS)
    ax, times, path = _stage(scene, ax)
    if layer is not None:
        if not 0 <= layer < len(scene.control.durations):
            raise ReluodeError(
                f"the control has layers 0 to {len(scene.control.durations) - 1}, not {layer}"
            )
        path = path[times <= switching_times(scene.control)[layer + 1] * (1 + 1e-9)]
    ax.add_collection(
        LineCollection(
            list(path.swapaxes(0, 1)), colors=scene.colours(), linewidths=0.7, alpha=0.45
        )
    )
    ax.scatter(
        path[0, :, 0],
        path[0, :, 1],
        s=14,
        facecolors="none",
        edgecolors=scene.colours(),
        linewidths=0.7,
    )
    scene.scatter(ax, path[-1])
    if layer is not None:
        hyperplanes(ax, scene.control, layer)
    return ax


def hyperplanes(ax: Axes, control: Control, layer: int) -> list[Any]:
    """Shade the active side of each neuron of a layer in the plane; return what was drawn."""
    if control.field.sigma is None or not control.dimension == control.a.shape[-1] == 2:
        return []
    limits = ax.get_xlim(), ax.get_ylim()
    ax.set(xlim=limits[0], ylim=limits[1])
    # A grid that is even on the page follows a hyperplane through any scale.
    page = np.stack(np.meshgrid(*[np.linspace(0, 1, 150)] * 2), -1).reshape(-1, 2)
    grid = (ax.transAxes + ax.transData.inverted()).transform(page).reshape(150, 150, 2)
    drawn = []
    for w, a, b in list(
        zip(*(np.asarray(v)[layer] for v in (control.w, control.a, control.b)), strict=True)
    )[:16]:
        s = grid @ a + b
        if w.any() and s.max() > 0:
            drawn.append(
                ax.contourf(
                    grid[..., 0], grid[..., 1], s, [0, s.max()], colors=style.INK, alpha=0.08
                )
            )
            drawn.append(
                ax.contour(grid[..., 0], grid[..., 1], s, [0], colors=style.INK, linewidths=0.8)
            )
    return drawn


def regions(model: Labeller, x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The label that each point of the plane gets, under the data.

    Beyond the plane it is the slice through the data's first two principal axes, onto which the
    data are projected: a point can then lie over another label's colour and still be right.
    """
    if not getattr(model, "labels", ()):
        raise ReluodeError("decision regions need a model with labels")
    scene = Scene.of(model, x, y, 3000)
    points = scene.states[:, : model.features]
    centre, basis, names = (
        np.zeros(model.features),
        np.eye(2, model.features),
        (scene.name(0), scene.name(1) if model.features > 1 else ""),
    )
    shown = points @ basis.T
    if model.features > 2:
        centre, scale = points.mean(0), spreads(points)
        z = (points - centre) / scale
        axes = np.linalg.svd(z, full_matrices=len(z) < 2)[2][:2]
        shown, basis, names = z @ axes.T, axes * scale, ("principal axis 1", "principal axis 2")
    border = 0.08 * np.where(np.ptp(shown, axis=0) > 0, np.ptp(shown, axis=0), 10)
    low, high = shown.min(0) - border, shown.max(0) + border
    side = 400 if model.features <= 2 else 150
    grid = np.stack(np.meshgrid(*np.linspace(low, high, side).T), -1).reshape(-1, 2)
    picture = model.classes(centre + grid @ basis).reshape(side, side)
    ax = style.axes(ax, *names)
    shades = to_rgba_array([style.colour(k) for k in range(len(model.labels))], alpha=0.22)
    ax.imshow(
        shades[picture], origin="lower", extent=(low[0], high[0], low[1], high[1]), aspect="auto"
    )
    scene.scatter(ax, shown)
    return ax


def animate(
    model: Map | Control,
    x: Any,
    y: Any = None,
    *,
    out: str | os.PathLike[str],
    targets: Any = None,
    times: Any = None,
    frames: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Write a GIF of the points in motion, at `frames` even times or at the given `times`.

    Crosses mark any `targets`, and neurons in the plane show their active hyperplanes.
    """
    require_count(frames, "the number of frames", 2)
    scene = Scene.of(model, x, y, MAX_PATHS)
    ax, known, path = _stage(scene, ax or style.panels()[1][0], pieces=4 * frames)
    times = np.linspace(0, known[-1], frames) if times is None else np.asarray(times)
    shown = np.abs(known - times[:, None]).argmin(1)
    ax.update_datalim(path[shown].reshape(-1, 2))
    if targets is not None:
        goals = Scene.of(scene.model, targets, None, MAX_PATHS).states[
            :, [0, min(scene.partner(), scene.states.shape[1] - 1)]
        ]
        ax.scatter(goals[:, 0], goals[:, 1], c=scene.colours(), marker="x", s=50)
    dots = ax.scatter(
        path[0, :, 0], path[0, :, 1], c=scene.colours(), s=30, edgecolors="white", zorder=3
    )
    ax.autoscale_view()
    figure: Any = ax.figure
    canvas, ends = FigureCanvasAgg(figure), switching_times(scene.control)[1:]
    images, drawn = [], []  # type: ignore[var-annotated]
    for k in shown:
        for artist in drawn:
            artist.remove()
        layer = min(int(np.searchsorted(ends, known[k] * (1 - 1e-9))), len(ends) - 1)
        drawn = hyperplanes(ax, scene.control, layer)
        dots.set_offsets(path[k])
        ax.set_title(f"t = {known[k]:.2f}, layer {layer + 1} of {len(ends)}")
        canvas.draw()
        figure.set_layout_engine("none")  # It is laid out once, so that the axes hold still.
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    with replacing(out) as stream:
        images[0].save(
            stream,
            "GIF",
            save_all=True,
            append_images=images[1:],
            duration=[700, *[70] * (len(images) - 2), 1500],
            loop=0,
        )
    return ax
