"""A picture of a classifier's decision boundary, with the boxes that are proved to avoid it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode.models.classifier import Classifier
from reluode.plot import style
from reluode.plot.states import regions
from reluode.plot.views import Scene
from reluode.verify import boundary
from reluode.verify.radius import as_scale, is_planar, robust_radius

CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def robustness(
    model: Classifier,
    x: Any,
    y: Any = None,
    *,
    scale: Any = None,
    boxes: int = 60,
    ax: Axes | None = None,
) -> Axes:
    """The decision regions in the plane, and around points the boxes that keep their labels.

    The exact boundary of a closed-form flow is drawn as a line, which each box touches.

    Args:
        model: A classifier of two coordinates, of a kind that `robust_radius` takes.
        x: The points.
        y: Their labels, which colour them.
        scale: The lengths along the two coordinates in which the boxes are square.
        boxes: The most boxes to draw. Their points are drawn at random, but always the same.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    require_count(boxes, "the number of boxes")
    if not isinstance(model, Classifier) or model.features != 2:
        raise ReluodeError("a picture of the proved boxes needs a classifier of two coordinates")
    lengths, scene = as_scale(model, x, scale), Scene.of(model, x, None, boxes)
    centres = scene.states[:, :2]
    radii = robust_radius(model, centres, scale=lengths)
    ax = regions(model, x, y, ax=style.axes(ax, "", "", title="Proved boxes"))
    window = np.sort([ax.get_xlim(), ax.get_ylim()]).T
    if is_planar(model) and (segments := boundary.trace(model, window)) is not None:
        lines = np.stack([segments.start.T, segments.end.T], 1)
        ax.add_collection(LineCollection(list(lines), colors=style.INK, linewidths=0.8), False)
    # A classifier with one label has infinite radii, and no box to draw.
    corners = centres[:, None] + np.nan_to_num(radii, posinf=0)[:, None, None] * lengths * CORNERS
    look: dict[str, Any] = {"facecolors": "none", "edgecolors": scene.colours(), "linewidths": 0.6}
    ax.add_collection(PolyCollection(list(corners), **look), False)
    return ax
