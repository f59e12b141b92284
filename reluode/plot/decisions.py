"""Pictures of a classifier's decisions: its regions, its boundary, and the boxes that avoid it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.scales import spreads
from reluode.models.classifier import Classifier, Labeller
from reluode.plot import style
from reluode.plot.views import Scene
from reluode.verify import boundary
from reluode.verify.radius import as_scale, is_planar, robust_radius

CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def regions(model: Labeller, x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The label that each point of the plane gets, under the data.

    Beyond the plane it is the slice through the data's first two principal axes, onto which the
    data are projected: a point can then lie over another label's colour and still be right.

    Args:
        model: A classifier.
        x: The points, which set the range of the picture.
        y: Their labels, which colour them. By default they are the predicted ones.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    ax, entries, notes = _shade(model, x, y, ax)
    style.legend(ax, entries, notes)
    return ax


def _shade(
    model: Labeller, x: Any, y: Any, ax: Axes | None
) -> tuple[Axes, style.Entries, list[str]]:
    """Draw the regions and the points. Return the axes, and the entries and notes of a legend."""
    if not getattr(model, "labels", ()):
        raise ReluodeError("decision regions need a model with labels")
    scene = Scene.of(model, x, y, 3000)
    points = scene.states[:, : model.features]
    centre = np.zeros(model.features)
    basis = np.eye(2, model.features)
    names = (scene.name(0), scene.name(1) if model.features > 1 else "")
    shown = points @ basis.T
    if sliced := model.features > 2:
        centre = points.mean(0)
        scale = spreads(points)
        z = (points - centre) / scale
        axes = np.linalg.svd(z, full_matrices=len(z) < 2)[2][:2]
        shown = z @ axes.T
        basis = axes * scale
        names = ("principal axis 1", "principal axis 2")
    border = 0.08 * np.where(np.ptp(shown, axis=0) > 0, np.ptp(shown, axis=0), 10)
    low = shown.min(0) - border
    high = shown.max(0) + border
    side = 400 if model.features <= 2 else 150
    grid = np.stack(np.meshgrid(*np.linspace(low, high, side).T), -1).reshape(-1, 2)
    picture = model.classes(centre + grid @ basis).reshape(side, side)
    ax = style.axes(ax, *names, title="Decision regions" + " on a slice" * sliced)
    shades = to_rgba_array([style.colour(k) for k in range(len(model.labels))], alpha=0.22)
    ax.imshow(
        shades[picture], origin="lower", extent=(low[0], high[0], low[1], high[1]), aspect="auto"
    )
    notes = [*scene.notes(), "Markers show the label, and shading the prediction."]
    notes += [f"The points are projected from {model.features} dimensions."] * sliced
    return ax, scene.scatter(ax, shown, prefix=""), notes


def _apart(centres: np.ndarray, halves: np.ndarray, most: int) -> list[int]:
    """The indices of at most `most` boxes that do not overlap, chosen from the largest down."""
    kept: list[int] = []
    for k in np.argsort(-halves.sum(1), kind="stable"):
        clear = (np.abs(centres[kept] - centres[k]) >= halves[kept] + halves[k]).any(1)
        if clear.all() and halves[k].any() and len(kept) < most:
            kept.append(k)
    return sorted(kept)


def robustness(
    model: Classifier,
    x: Any,
    y: Any = None,
    *,
    scale: Any = None,
    boxes: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """The decision regions in the plane, and around points the boxes that keep their labels.

    The exact boundary of a closed-form flow is drawn as a line, which each box touches.

    Args:
        model: A classifier of two coordinates, of a kind that `robust_radius` takes.
        x: The points.
        y: Their labels, which colour them.
        scale: The lengths along the two coordinates in which the boxes are square.
        boxes: The most boxes to draw. They are the largest that do not overlap, among those of
            a fixed sample of ten times as many points.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    require_count(boxes, "the number of boxes")
    if not isinstance(model, Classifier) or model.features != 2:
        raise ReluodeError("a picture of the proved boxes needs a classifier of two coordinates")
    lengths = as_scale(model, x, scale)
    scene = Scene.of(model, x, None, 10 * boxes)
    centres = scene.states[:, :2]
    radii = robust_radius(model, centres, scale=lengths)
    ax, entries, notes = _shade(model, x, y, style.axes(ax, "", "", title="Proved boxes"))
    window = np.sort([ax.get_xlim(), ax.get_ylim()]).T
    if is_planar(model) and (segments := boundary.trace(model, window)) is not None:
        lines = np.stack([segments.start.T, segments.end.T], 1)
        edge = LineCollection(list(lines), colors=style.INK, linewidths=0.8)
        entries["exact boundary"] = ax.add_collection(edge, False)
    # A classifier with one label has infinite radii, and no box to draw.
    halves = np.nan_to_num(radii, posinf=0)[:, None] * lengths
    kept = _apart(centres, halves, boxes)
    corners = centres[kept, None] + halves[kept, None] * CORNERS
    look: dict[str, Any] = {"facecolors": (1, 1, 1, 0.55), "edgecolors": "black", "linewidths": 1}
    ax.add_collection(PolyCollection(list(corners), zorder=2.5, **look), False)
    ax.plot(
        *centres[kept].T, "+", color="black", markersize=5, zorder=4, scalex=False, scaley=False
    )
    if kept:
        entries["proved box"] = (
            style.symbol("s", 9, fillstyle="none"),
            style.symbol("+"),
        )
    style.legend(ax, entries, notes)
    return ax
