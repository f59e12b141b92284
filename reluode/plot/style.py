"""One colour-blind-safe style, applied to axes and never to matplotlib's global settings."""

import os
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reluode._base.checks import require_choice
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
PANEL = (4.4, 3.8)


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
    """A figure that needs no screen, and its axes in reading order."""
    figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).ravel())


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """The given axes, or new ones that `pyplot.show` can display, in the house style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=PANEL, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if not ax.has_data():
        ax.set_prop_cycle(color=COLOURS)
    return ax


def legend(ax: Axes, handles: list[Any], names: Any, title: str, outside: bool = False) -> None:
    """Names are passed explicitly, since matplotlib hides labels that begin with an underscore."""
    if 0 < len(handles) <= 12:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        small: dict[str, Any] = {
            "fontsize": "small",
            "title_fontsize": "small",
            "handletextpad": 0.3,
        }
        ax.legend(
            handles, list(map(literal, names)), title=title, **small, **(place if outside else {})
        )


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure atomically, in the format that the file's ending names."""
    ending = Path(path).suffix[1:].lower()
    require_choice(ending, "the figure's file ending", ("png", "pdf", "svg", "jpg", "jpeg", "eps"))
    with replacing(path) as stream:
        figure.savefig(stream, format=ending, dpi=130)
