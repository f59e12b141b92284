"""One colour-blind-safe style, applied to axes and never to matplotlib's global settings."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from reluode._base.checks import require_choice
from reluode._base.errors import ReluodeError
from reluode.io.atomic import replacing

# Okabe and Ito's palette, and three of Tol's colours. Markers repeat with another period.
COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#332288",
    "#999933",
    "#882255",
    "#555555",
)
MARKERS = "o^sDvPX"
INK = "#333333"
PANEL = (4.4, 4.2)
DASHED: dict[str, Any] = {"color": INK, "linewidth": 0.8, "linestyle": "--"}
# A legend has room for about this many characters in a row.
LEGEND_WIDTH = 60

# The entries of a legend, as a text and the artist that it explains.
Entries = dict[str, Any]


def colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def marker(k: int) -> str:
    return MARKERS[k % len(MARKERS)]


def next_look(ax: Axes) -> dict[str, Any]:
    """The colour and marker of one more marked curve on these axes."""
    k = sum(line.get_marker() != "None" for line in ax.lines)
    return {"color": colour(k), "marker": marker(k)}


def literal(text: Any) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def panels(columns: int = 1, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure that needs no screen, and its axes in reading order.

    Args:
        columns: The number of panels in a row.
        rows: The number of rows.

    Returns:
        The figure, and the list of its axes.
    """
    figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).ravel())


def shown_panels(columns: int) -> list[Axes]:
    """A row of axes in a new figure that `pyplot.show` can display."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(PANEL[0] * columns, PANEL[1]), layout="constrained")
    return list(figure.subplots(1, columns, squeeze=False).ravel())


def axes(ax: Axes | None, *labels: str, title: str = "") -> Axes:
    """The given axes, or new ones that `pyplot.show` can display, in the house style.

    Three labels ask for 3-D axes, which take the place of flat ones that are still empty.
    """
    if ax is None:
        (ax,) = shown_panels(1)
    if len(labels) == 3 and ax.name != "3d" and not ax.has_data():
        flat = ax
        ax = ax.figure.add_subplot(ax.get_subplotspec(), projection="3d")
        ax.set_title(flat.get_title())
        flat.remove()
        # The layout does not reserve room for the labels of 3-D axes.
        ax.set_box_aspect(None, zoom=0.85)  # type: ignore[call-arg]
        ax.locator_params(nbins=4)
        ax.tick_params(labelsize="small", pad=1)
    if (ax.name == "3d") != (len(labels) == 3):
        raise ReluodeError(f"a picture in {len(labels)} dimensions cannot be drawn on these axes")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), labels, strict=False)))
    ax.set_title(ax.get_title() or title)
    if not ax.has_data():
        ax.set_prop_cycle(color=COLOURS)
    return ax


def dots(ax: Axes, points: Float[np.ndarray, "N axes"], **look: Any) -> PathCollection:
    """Markers at points in the plane or in space."""
    return ax.scatter(*points.T, **look)


def symbol(marker: str, size: float = 5, **look: Any) -> Line2D:
    """A marker that stands only in a legend."""
    return Line2D([], [], marker=marker, linestyle="", color=INK, markersize=size, **look)


def _fits(texts: list[str], rows: int) -> bool:
    """Whether a legend of so many rows is no wider than a panel. A symbol takes six characters."""
    columns = np.array_split([len(text) for text in texts], -(-len(texts) // rows))
    return sum(column.max() + 6 for column in columns) <= LEGEND_WIDTH


def legend(ax: Axes, entries: Entries | None = None, notes: Sequence[str] = ()) -> None:
    """A legend under the axes, where it hides no curve, headed by a line for each note.

    By default it lists the labelled curves.
    """
    if entries is None:
        # Matplotlib's own list would hide a user's name that begins with an underscore.
        curves: list[Any] = [*ax.lines, *ax.containers]
        entries = {str(curve.get_label()): curve for curve in curves}
        entries = {k: v for k, v in entries.items() if not k.startswith(("_child", "_nolegend"))}
    if not entries and not notes:
        return
    rows = next(r for r in itertools.count(1) if r >= len(entries) or _fits(list(entries), r))
    ax.legend(
        list(entries.values()),
        list(entries),
        title="\n".join(notes),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=1.5 if ax.name == "3d" else 4.4,
        ncols=-(-len(entries) // rows) or 1,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        handlelength=1.6,
        handletextpad=0.4,
        columnspacing=1.2,
    ).get_title().set_multialignment("center")


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure atomically, in the format that the file's ending names.

    Args:
        figure: The matplotlib figure.
        path: The file to write. It ends in .png, .pdf, .svg, .jpg, .jpeg or .eps.
    """
    ending = Path(path).suffix[1:].lower()
    require_choice(ending, "the figure's file ending", ("png", "pdf", "svg", "jpg", "jpeg", "eps"))
    with replacing(path) as stream:
        figure.savefig(stream, format=ending, dpi=130)


def save_animation(figure: Any, frames: Iterable[None], path: str | os.PathLike[str]) -> None:
    """Write a GIF atomically, with a picture of the figure each time that `frames` yields."""
    canvas = FigureCanvasAgg(figure)
    images = []
    for _ in frames:
        canvas.draw()
        figure.set_layout_engine("none")  # It is laid out once, so that the axes hold still.
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    pauses = [700, *[70] * (len(images) - 2), 1500]
    with replacing(path) as stream:
        images[0].save(
            stream, "GIF", save_all=True, append_images=images[1:], duration=pauses, loop=0
        )
