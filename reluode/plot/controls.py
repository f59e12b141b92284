"""Pictures of what a control does: its actions, its course in time, and its profile."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reluode._base.checks import require_choice, require_count
from reluode._base.errors import ReluodeError
from reluode.control import Control, require_control
from reluode.control.bounds import BoundsLike, as_bounds
from reluode.fields.neural.runs import moving_neurons, runs_of
from reluode.flows import flow
from reluode.models.base import Map
from reluode.models.narrow import NarrowNetwork, collapse_regions, relu_layer
from reluode.plot import style
from reluode.plot.states import HYPERPLANE, hyperplanes
from reluode.plot.views import MAX_PATHS, Scene, ends_of, keep_scale, switching_times
from reluode.ridges.reading import GroupedNeurons

ACTIONS = {"shear": (0.7, 0.0), "contraction": (0.0, -0.8), "expansion": (0.0, 0.45)}


def basic_actions(action: str, *, ax: Axes | None = None) -> Axes:
    """A grid before and after one neuron's "shear", "contraction" or "expansion".

    Args:
        action: "shear", "contraction" or "expansion".
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    require_choice(action, "the action", ACTIONS)
    control = Control.neurons([ACTIONS[action]], [[0, 1]], [0])
    ticks = np.linspace(-1, 1, 9)
    grid = np.stack(np.meshgrid(ticks, ticks), -1)
    ax = style.axes(ax, "$x^1$", "$x^2$")
    entries = {
        name: ax.add_collection(
            LineCollection([*points, *points.swapaxes(0, 1)], colors=colour, linewidths=width)
        )
        for name, points, colour, width in (
            ("before", grid, "#BBBBBB", 0.6),
            ("after", np.asarray(flow(control, grid)), style.colour(0), 1.1),
        )
    }
    sign = {"shear": "=", "contraction": "<", "expansion": ">"}[action]
    ax.set(xlim=(-1.3, 1.9), ylim=(-1.2, 1.7), title=f"{action.title()}: a·w {sign} 0")
    hyperplanes(ax, control, 0)
    style.legend(ax, entries | HYPERPLANE)
    return ax


def coordinate(
    model: Map | Control, x: Any, y: Any = None, *, index: int = 0, ax: Axes | None = None
) -> Axes:
    """One coordinate of every point, layer by layer; by default x¹, with the strips' edges.

    Args:
        model: A control, or a result that has one.
        x: The starting points.
        y: Their labels, which colour them.
        index: The coordinate, counted from 0.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    scene = Scene.of(model, x, y, MAX_PATHS)
    require_count(index, "the coordinate's index", 0)
    if index >= scene.control.dimension:
        raise ReluodeError(f"the control has no coordinate of index {index}")
    times, path = scene.at_switches()
    layers = np.searchsorted(switching_times(scene.control), times * (1 - 1e-12))
    curves = np.stack(np.broadcast_arrays(layers[:, None], path[..., index]), -1)
    ax = style.axes(ax, "layer", scene.moved_name(index), title="Layer by layer")
    notes = scene.notes(paths=True) + keep_scale(ax, "y", ends_of(curves[..., 1]), curves[..., 1])
    ax.add_collection(
        LineCollection(
            list(curves.swapaxes(0, 1)), colors=scene.colours(), linewidths=0.8, alpha=0.6
        )
    )
    style.legend(ax, scene.scatter(ax, curves[-1]) | scene.strip_edges(ax, (None, index)), notes)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def control_over_time(
    model: Map | Control,
    *,
    bounds: BoundsLike = None,
    ax: Axes | None = None,
) -> Axes:
    """The control against time, as one step curve for each input.

    Neurons show the entries of w that move. Where the curves would be too many to tell apart,
    their norm is drawn instead.

    Args:
        model: A control, or a result that has one.
        bounds: The limits (low, high) to draw as dashed lines. Each is one number, one for each
            input, or None.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes.
    """
    control = getattr(model, "control", model)
    if not isinstance(control, Control):
        raise ReluodeError("this picture needs a control, and a narrow network has none")
    require_control(control)
    field = control.field
    durations = np.asarray(control.durations)
    values = np.asarray(control.amplitudes).reshape(len(durations), -1)
    limits = as_bounds(bounds, values.shape[1])
    levels = np.unique(limits[np.isfinite(limits)])
    if field.driftless:  # A layer of negative duration then acts as the opposite amplitude does.
        values = values * np.where(durations < 0, -1, 1)[:, None]
    acting = np.flatnonzero(durations) if durations.any() else np.zeros(1, int)
    values = values[acting]
    edges = switching_times(control)[np.append(acting, -1)]

    name = field.amplitude
    neurons = field.sigma is not None
    shown = np.flatnonzero(values.any(0)) if neurons else np.arange(values.shape[1])
    names = [*map(style.literal, field.input_names())]
    curves = [(names[j] if names else f"${name}^{{{j + 1}}}$", values[:, j]) for j in shown]
    crowded = neurons and (control.width > 1 or len(values) > 500)
    if crowded or not 0 < len(shown) <= len(style.COLOURS):
        if levels.size:
            raise ReluodeError("this control is drawn as its norm, to which bounds do not apply")
        curves = [(f"$|{name}|$", np.linalg.norm(values, axis=1))]
    ax = style.axes(ax, "time", "amplitude" if neurons else "input", title="Control")
    width = 1.2 if len(values) <= 500 else 0.5
    colours = {}
    lines = []
    for j, (label, curve) in zip([*shown, 0], curves, strict=False):
        steps = np.append(curve, curve[-1])
        (line,) = ax.plot(edges, steps, drawstyle="steps-post", label=label, linewidth=width)
        colours[j] = line.get_color()
        lines.append(line)
    for level in levels:
        # A bound on one input of several takes that input's colour.
        owners = np.flatnonzero((limits == level).any(0))
        colour = colours.get(owners[0], style.INK) if len(owners) == 1 < len(curves) else style.INK
        ax.axhline(level, color=colour, linewidth=0.8, linestyle="--")
    entries = {label: line for (label, _), line in zip(curves, lines, strict=True)}
    style.legend(ax, entries | ({"bounds": Line2D([], [], **style.DASHED)} if levels.size else {}))
    return ax


def profile(model: Map | Control, x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The displacement D of x¹ against height, for the last run of commuting shears.

    Args:
        model: A control, or a result that has one.
        x: The starting points.
        y: Their labels, which colour them.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    scene = Scene.of(model, x, y, MAX_PATHS)
    control = scene.control
    states = scene.states
    runs = list(runs_of(control.params, control.durations)) if control.is_ridge_flow else []
    if not runs or not runs[-1].a.any():
        raise ReluodeError(
            "a profile needs a closed-form ReLU control whose last layer has heights"
        )
    last = runs[-1]
    neurons = [v.astype(float) for v in moving_neurons(control.params, control.durations)]
    earlier = len(neurons[0]) - len(last.knots)
    if earlier:
        states = GroupedNeurons.of(*(v[:earlier] for v in neurons)).chain()(states.T)[0].T
    ridge = GroupedNeurons.of(*(v[earlier:] for v in neurons)).chain()
    h = states @ last.a
    ends = np.array([h.min(), h.max()]) + 0.05 * (np.ptp(h) or 1) * np.array([-1, 1])
    heights = np.sort(np.append(ends, last.knots[(ends[0] < last.knots) & (last.knots < ends[1])]))

    def displacement(h: np.ndarray) -> np.ndarray:
        points = np.outer(h, last.a / (last.a @ last.a))
        return (ridge(points.T)[0].T - points)[:, 0]

    ax = style.axes(ax, "height a·x", "displacement of $x^1$", title="Displacement profile")
    ax.locator_params("x", nbins=5)
    notes = scene.notes() + keep_scale(ax, "y", displacement(h), displacement(heights))
    (line,) = ax.plot(heights, displacement(heights), color=style.INK, linewidth=0.7)
    style.legend(ax, scene.scatter(ax, np.c_[h, displacement(h)]) | {"profile": line}, notes)
    return ax


def collapse(
    network: NarrowNetwork | tuple[Any, Any],
    x: Any = None,
    *,
    layer: int = 1,
    after: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The four regions of one layer σ(Ax + b) of width 2, or with `after` their images.

    Args:
        network: A pair (A, b), or a narrow network.
        x: The points. A narrow network needs them, and for a pair the default is a grid.
        layer: The layer of a narrow network, counted from 1.
        after: Whether to draw the points after the layer, and not before it.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    if isinstance(network, Map) and not isinstance(network, NarrowNetwork):
        raise ReluodeError("only a narrow network collapses points; a flow never does")
    if isinstance(network, NarrowNetwork):
        if not 1 <= layer < network.depth or x is None:
            raise ReluodeError(
                f"give the network's points, and a layer from 1 to {network.depth - 1}"
            )
        matrix = network.matrices[layer - 1]
        offset = network.offsets[layer]
        points = network.transform(x, layer)
    else:
        matrix, offset = (np.asarray(v, float) for v in network)
        points = (
            np.stack(np.meshgrid(*[np.linspace(-1, 1, 21)] * 2), -1).reshape(-1, 2)
            if x is None
            else np.asarray(x, float)
        )
    region = collapse_regions(matrix, offset, points)
    shown = relu_layer(matrix, offset, points) if after else points
    ax = style.axes(ax, "channel 1", "channel 2")
    names = ("to the origin", "to axis 1", "to axis 2", "kept apart")
    entries = {}
    for k in np.unique(region)[::-1]:
        look: dict[str, Any] = {
            "color": to_rgba_array(style.colour(k)),
            "marker": style.marker(k),
            "s": 70 if after and k == 0 else 12,
        }
        entries[names[k]] = style.dots(ax, shown[region == k], **look)
    style.legend(ax, entries)
    ax.set_title("After the layer" if after else "Before the layer")
    return ax
