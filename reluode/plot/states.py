"""Pictures of state space: trajectories, decision regions and animations."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from mpl_toolkits.mplot3d.art3d import Line3DCollection  # type: ignore[import-untyped]

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.scales import spreads
from reluode.control import Control
from reluode.models.base import Map
from reluode.models.classifier import Labeller
from reluode.plot import style
from reluode.plot.views import MAX_PATHS, Scene, View, fit_scale, switching_times


def _stage(
    scene: Scene, shown: list[int], ax: Axes | None, pieces: int = 200
) -> tuple[Axes, np.ndarray, np.ndarray]:
    """Axes that fit the paths, the times, and the paths in the coordinates that are shown."""
    times, path = scene.path(pieces)
    path = _with_time(path, times[:, None])[..., shown]
    ax = style.axes(ax, *map(scene.name, shown), title="Paths")
    finite = path[np.isfinite(path).all(-1)]
    if len(shown) == 3:
        ax.auto_scale_xyz(*finite.T, had_data=ax.has_data())  # type: ignore[attr-defined]
        return ax, times, path
    for k, (axis, draw) in enumerate(((ax.xaxis, ax.axvline), (ax.yaxis, ax.axhline))):
        if shown[k] < scene.states.shape[1]:
            # The ends of a map of points are data too, so the axis stays linear out to them.
            data = path[[0] if scene.labels else [0, -1], :, k]
            fit_scale(axis, data[np.isfinite(data)], finite[:, k])
        for edge in scene.edges() if shown[k] == 0 else ():
            draw(edge, color=style.INK, linewidth=0.8, linestyle="--")
    return ax, times, path


def _with_time(states: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.concatenate([states, np.broadcast_to(times, states.shape[:-1])[..., None]], -1)


def _mark_targets(scene: Scene, shown: list[int], ax: Axes, targets: Any) -> None:
    goals = Scene.of(scene.model, targets, None, MAX_PATHS).states
    if len(goals) != len(scene.states):
        raise ReluodeError(f"{len(scene.states)} points need as many targets, not {len(goals)}")
    goals = _with_time(goals, switching_times(scene.control)[-1])[:, shown]
    style.dots(ax, goals, c=scene.colours(), marker="x", s=70, linewidths=1.2)


def trajectories(
    model: Map | Control,
    x: Any,
    y: Any = None,
    *,
    axes: View | None = None,
    targets: Any = None,
    layer: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each point's path, from a ring at the start to a marker at the end.

    Args:
        model: A control, or a result that has one.
        x: The starting points.
        y: Their labels, which colour the paths.
        axes: Two coordinates for a flat picture, or three for one in space. Each is an index from
            0, a name, or "time". The default is x¹ against the coordinate that best tells the
            classes apart, which without classes is the second.
        targets: One point for each path, marked with a cross.
        layer: The layer, counted from 0, at whose end the paths stop. In the plane its hyperplanes
            are drawn, with their active sides shaded.
        ax: The matplotlib axes to draw on. For a picture in space, empty flat axes are replaced.

    Returns:
        The axes that hold the picture.
    """
    scene = Scene.of(model, x, y, MAX_PATHS)
    shown = scene.indices(axes)
    ax, times, path = _stage(scene, shown, ax)
    if layer is not None:
        if not 0 <= layer < len(scene.control.durations):
            raise ReluodeError(
                f"the control has layers 0 to {len(scene.control.durations) - 1}, not {layer}"
            )
        path = path[times <= switching_times(scene.control)[layer + 1] * (1 + 1e-9)]
    colours, few = scene.colours(), len(scene.states) <= 5
    lines = (LineCollection if len(shown) == 2 else Line3DCollection)(
        list(path.swapaxes(0, 1)),
        colors=colours,
        linewidths=1.5 if few else 0.7,
        alpha=0.9 if few else 0.45,
    )
    ax.add_collection(lines, autolim=len(shown) == 2)
    style.dots(
        ax, path[0], s=40 if few else 14, facecolors="none", edgecolors=colours, linewidths=0.7
    )
    scene.scatter(ax, path[-1])
    marks: dict[str, dict[str, Any]] = {
        "start": {"marker": "o", "fillstyle": "none"},
        "end": {"marker": "o"},
    }
    if targets is not None:
        _mark_targets(scene, shown, ax, targets)
        marks["target"] = {"marker": "x"}
    if not scene.labels:
        handles = [Line2D([], [], color=style.INK, linestyle="", **mark) for mark in marks.values()]
        style.legend(ax, handles, marks, "", outside=True)
    if layer is not None and shown == [0, 1]:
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
    ax = style.axes(ax, *names, title="Decision regions")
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
    axes: View | None = None,
    targets: Any = None,
    times: Any = None,
    frames: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Write a GIF of the points in motion. Neurons in the plane show their active hyperplanes.

    Args:
        model: A control, or a result that has one.
        x: The starting points.
        y: Their labels, which colour them.
        out: The file to write.
        axes: The two or three coordinates to show, as for `trajectories`.
        targets: One point for each of x, marked with a cross.
        times: The time of each frame. By default the frames are evenly spaced.
        frames: The number of frames, if no `times` are given.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes, which hold the last frame.
    """
    require_count(frames, "the number of frames", 2)
    scene = Scene.of(model, x, y, MAX_PATHS)
    view = scene.indices(axes)
    ax, known, path = _stage(scene, view, ax or style.panels()[1][0], pieces=4 * frames)
    times = np.linspace(0, known[-1], frames) if times is None else np.asarray(times)
    shown = np.abs(known - times[:, None]).argmin(1)
    if len(view) == 2:
        ax.update_datalim(path[shown].reshape(-1, 2))
    if targets is not None:
        _mark_targets(scene, view, ax, targets)
    ax.autoscale_view()
    ax.set_autoscale_on(False)
    ends = switching_times(scene.control)[1:]

    def draw() -> Iterator[None]:
        drawn: list[Any] = []
        for k in shown:
            for artist in drawn:
                artist.remove()
            layer = min(int(np.searchsorted(ends, known[k] * (1 - 1e-9))), len(ends) - 1)
            drawn = hyperplanes(ax, scene.control, layer) if view == [0, 1] else []
            look: dict[str, Any] = {
                "c": scene.colours(),
                "s": 30,
                "edgecolors": "white",
                "zorder": 3,
            }
            drawn.append(style.dots(ax, path[k], **look))
            ax.set_title(f"t = {known[k]:.2f}, layer {layer + 1} of {len(ends)}")
            yield

    style.save_animation(ax.figure, draw(), out)
    return ax
