"""Pictures of state space: trajectories, snapshots and animations."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from mpl_toolkits.mplot3d.art3d import Line3DCollection  # type: ignore[import-untyped]

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.models.base import Map
from reluode.plot import style
from reluode.plot.views import (
    MAX_PATHS,
    Scene,
    View,
    close_up,
    ends_of,
    keep_scale,
    switching_times,
)

ACTIVE: dict[str, Any] = {"color": style.INK, "alpha": 0.08}
HYPERPLANE = {
    "hyperplane": Line2D([], [], color=style.INK, linewidth=0.8),
    "active side": Patch(**ACTIVE),
}
TARGET = {"target": style.symbol("x")}
# An animation of a control with at least this many runs has frames only between them.
MANY_RUNS = 12


def _stage(
    scene: Scene, shown: list[int], ax: Axes | None, pieces: int = 200
) -> tuple[Axes, np.ndarray, np.ndarray]:
    """Axes for the paths, the times, and the paths in the coordinates that are shown."""
    times, path = scene.path(pieces)
    path = _with_time(path, times[:, None])[..., shown]
    ax = style.axes(ax, *scene.moved_names(shown), title=scene.title("Paths", shown))
    if len(shown) == 3:
        finite = path[np.isfinite(path).all(-1)]
        ax.auto_scale_xyz(*finite.T, had_data=ax.has_data())  # type: ignore[attr-defined]
    return ax, times, path


def _with_time(states: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.concatenate([states, np.broadcast_to(times, states.shape[:-1])[..., None]], -1)


def _mark_targets(scene: Scene, shown: list[int], ax: Axes, targets: Any) -> np.ndarray:
    """Draw a cross at each target, if there are any, and return where the crosses are."""
    if targets is None:
        return np.empty((0, len(shown)))
    goals = Scene.of(scene.model, targets, None, MAX_PATHS).states
    if len(goals) != len(scene.states):
        raise ReluodeError(f"{len(scene.states)} points need as many targets, not {len(goals)}")
    goals = _with_time(goals, switching_times(scene.control)[-1])[:, shown]
    style.dots(ax, goals, c=scene.colours(), marker="x", s=70, linewidths=1.2)
    return goals


def trajectories(
    model: Map | Control,
    x: Any,
    y: Any = None,
    *,
    axes: View | None = None,
    targets: Any = None,
    layer: int | None = None,
    whole: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each point's path, from a ring at the start to a marker at the end.

    The axes are linear. If the paths go far beyond their starts and ends, a flat picture keeps
    the scale of those, and says how far the paths reach.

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
        whole: Whether to show the whole of the paths, however far they go.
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
    notes = scene.notes(paths=True)
    if len(shown) == 2 and not whole:
        for axis, values in zip("xy", np.moveaxis(path, -1, 0), strict=True):
            notes += keep_scale(ax, axis, ends_of(values), values)
    colours = scene.colours()
    few = len(scene.states) <= 5
    lines = (LineCollection if len(shown) == 2 else Line3DCollection)(
        list(path.swapaxes(0, 1)),
        colors=colours,
        linewidths=1.5 if few else 0.7,
        alpha=0.9 if few else float(np.clip(20 / len(colours), 0.12, 0.6)),
    )
    ax.add_collection(lines, autolim=len(shown) == 2)
    style.dots(
        ax, path[0], s=40 if few else 14, facecolors="none", edgecolors=colours, linewidths=0.7
    )
    entries = scene.scatter(ax, path[-1])
    entries["start"] = style.symbol("o", fillstyle="none")
    entries["end" if layer is None else "now"] = style.symbol("o")
    entries |= TARGET if len(_mark_targets(scene, shown, ax, targets)) else {}
    entries |= scene.strip_edges(ax, shown)
    if layer is not None and shown == [0, 1] and hyperplanes(ax, scene.control, layer):
        entries |= HYPERPLANE
    style.legend(ax, entries, notes)
    return ax


def snapshots(
    model: Map | Control,
    x: Any,
    y: Any = None,
    *,
    layers: Sequence[int] | None = None,
    axes: View | None = None,
    ax: Sequence[Axes] | None = None,
) -> list[Axes]:
    """The points after several numbers of layers, each in a panel whose axes fit them.

    This is the way to see a deep flow, whose paths are a tangle or go far from the data.

    Args:
        model: A control, or a result that has one.
        x: The starting points.
        y: Their labels, which colour them.
        layers: For each panel, the number of layers that have acted, so 0 is the start. By default
            they are spread from the start to the end, and fall between runs of shears.
        axes: The two or three coordinates to show, as for `trajectories`.
        ax: A list of matplotlib axes, one for each panel. By default a new row is made, of up to
            four panels if `layers` is not given.

    Returns:
        The list of the axes that hold the pictures.
    """
    scene = Scene.of(model, x, y, 3000)
    shown = scene.indices(axes)
    times = switching_times(scene.control)
    depth = len(times) - 1
    if isinstance(ax, Axes):
        raise ReluodeError("snapshots need a list of axes, one for each panel")
    if layers is None:
        count = min(4, depth + 1) if ax is None else len(ax)
        stops = scene.run_ends()
        stops = stops if len(stops) >= count else np.arange(depth + 1)
        layers = stops[np.linspace(len(stops) - 1, 0, count).round().astype(int)[::-1]].tolist()
    if np.ndim(layers) != 1 or not len(layers):
        raise ReluodeError(f"layers must list a number of layers for each panel, not {layers!r}")
    for k in layers:
        require_count(k, "a number of layers", 0)
        if k > depth:
            raise ReluodeError(f"the control has {depth} layers, not {k}")
    panels = style.shown_panels(len(layers)) if ax is None else list(ax)
    if len(panels) != len(layers):
        raise ReluodeError(f"{len(layers)} snapshots need as many axes, not {len(panels)}")
    notes = scene.notes() + ["Each panel has its own scale."] * (len(panels) > 1)
    for j, k in enumerate(layers):
        title = f"After {k} of {depth} layers" if k else scene.title("Start", shown)
        names = scene.moved_names(shown) if k else map(scene.name, shown)
        panel = panels[j] = style.axes(panels[j], *names, title=title)
        entries = scene.scatter(panel, _with_time(scene.after(k), times[k])[:, shown])
        if k == depth:
            entries |= scene.strip_edges(panel, shown)
        if k == depth or j == 0:
            style.legend(panel, entries, notes * (j == 0))
    return panels


def _has_hyperplanes(control: Control) -> bool:
    return control.field.sigma is not None and control.dimension == control.a.shape[-1] == 2


def hyperplanes(ax: Axes, control: Control, layer: int) -> list[Any]:
    """Shade the active side of each neuron of a layer in the plane; return what was drawn."""
    if not _has_hyperplanes(control):
        return []
    limits = ax.get_xlim(), ax.get_ylim()
    ax.set(xlim=limits[0], ylim=limits[1])
    grid = np.stack(np.meshgrid(*(np.linspace(*ends, 150) for ends in limits)), -1)
    drawn = []
    for w, a, b in list(
        zip(*(np.asarray(v)[layer] for v in (control.w, control.a, control.b)), strict=True)
    )[:16]:
        s = grid @ a + b
        if w.any() and s.max() > 0:
            drawn.append(
                ax.contourf(
                    grid[..., 0],
                    grid[..., 1],
                    s,
                    [0, s.max()],
                    colors=style.INK,
                    alpha=ACTIVE["alpha"],
                )
            )
            drawn.append(
                ax.contour(grid[..., 0], grid[..., 1], s, [0], colors=style.INK, linewidths=0.8)
            )
    return drawn


def _frame(ax: Axes, points: np.ndarray) -> None:
    """Fit the limits of the axes to these points alone."""
    ax.ignore_existing_data_limits = True
    ax.update_datalim(points)
    ax.set_autoscale_on(True)
    ax.autoscale_view()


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
    follow: bool | None = None,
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
        follow: Whether flat axes follow the points, so that their ticks change. By default they do
            if the points go far. Frames then fall between runs of shears, if there are many runs.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes, which hold the last frame.
    """
    require_count(frames, "the number of frames", 2)
    scene = Scene.of(model, x, y, MAX_PATHS)
    view = scene.indices(axes)
    ax, known, path = _stage(scene, view, ax or style.panels()[1][0], pieces=4 * frames)
    if follow is None:
        follow = any(close_up(ends_of(v), v) for v in np.moveaxis(path, -1, 0))
    follow = follow and len(view) == 2
    switches = switching_times(scene.control)
    stops = scene.run_ends()
    # Inside a run the cloud swings to and fro, which frames that follow it would only blur.
    by_runs = follow and times is None and MANY_RUNS < len(stops) < len(switches)
    if by_runs:
        stops = stops[np.linspace(0, len(stops) - 1, frames).round().astype(int)]
        times = switches[stops]
        states = {k: scene.after(k) for k in set(stops)}
        clouds = _with_time(np.stack([states[k] for k in stops]), times[:, None])[..., view]
    else:
        wanted = np.linspace(0, known[-1], frames) if times is None else np.asarray(times)
        nearest = np.abs(known - wanted[:, None]).argmin(1)
        times = known[nearest]
        clouds = path[nearest]
    if len(view) == 2:
        ax.update_datalim(clouds.reshape(-1, 2))
    goals = _mark_targets(scene, view, ax, targets)
    marks = (TARGET if len(goals) else {}) | scene.strip_edges(ax, view)
    ax.autoscale_view()
    ax.set_autoscale_on(False)
    if follow:
        # The layout is fixed at the first frame, so it needs room for the widest ticks.
        ax.yaxis.set_label_coords(-0.2, 0.5)
        ax.locator_params(nbins=4)
    notes = scene.notes() + ["The axes follow the points: watch the ticks."] * follow
    planes = view == [0, 1] and not by_runs and _has_hyperplanes(scene.control)

    def draw() -> Iterator[None]:
        kept = set(ax.collections)
        for time, cloud in zip(times, clouds, strict=True):
            for artist in set(ax.collections) - kept:
                artist.remove()
            if follow:
                _frame(ax, np.vstack([cloud, goals]))
            layer = int(np.searchsorted(switches[1:-1], time * (1 - 1e-9)))
            if planes:
                hyperplanes(ax, scene.control, layer)
            entries = scene.scatter(ax, cloud) | marks | (HYPERPLANE if planes else {})
            style.legend(ax, entries, notes)
            ax.set_title(f"t = {time:.2f}, layer {layer + 1} of {len(switches) - 1}")
            yield

    style.save_animation(ax.figure, draw(), out)
    return ax
