"""What the pictures of states share: the paths, and a plane in which to see them."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator

from reluode._base.columns import places_of
from reluode._base.errors import ReluodeError
from reluode._base.labels import classes_of, encode
from reluode._base.scales import spreads
from reluode.control import Control
from reluode.flows import flow
from reluode.models.base import Map, Model
from reluode.models.classifier import Labeller
from reluode.models.transport import Transport
from reluode.plot import style

MAX_PATHS, MAX_TIMES = 400, 1200
# Layers are cut until no chord strays from its arc by more than this share of the picture,
CHORD = 5e-4
# unless the paths would then have more than this many times, or hold this many numbers.
FINEST, MAX_NUMBERS = 20_000, 2_000_000

# The coordinates along the axes of a picture, each as an index, a name or "time".
View = Sequence[int | str]


def switching_times(control: Control) -> np.ndarray:
    """The times at which the layers begin, and the horizon."""
    return np.append(0, np.cumsum(np.abs(control.durations)))


@dataclass(frozen=True)
class Scene:
    """A model with initial states and their classes. Without labels, each point is a class."""

    model: Map
    states: np.ndarray
    classes: np.ndarray
    labels: tuple[Any, ...]

    @classmethod
    def of(cls, model: Map | Control, x: Any, y: Any, most: int) -> "Scene":
        """At most `most` of the points, drawn at random but always the same."""
        model = Transport(model) if isinstance(model, Control) else model
        states, labels = np.atleast_2d(model.states(x)), getattr(model, "labels", ())
        if y is not None and labels:
            classes = classes_of(y, len(states), labels)
        elif y is not None:
            classes, labels = encode(y, len(states))
        else:
            classes = (
                np.ravel(model.classes(x))
                if isinstance(model, Labeller) and labels
                else np.arange(len(states))
            )
        rows = np.sort(np.random.default_rng(0).permutation(len(states))[:most])
        return cls(model, states[rows], classes[rows], labels)

    @property
    def control(self) -> Control:
        if not isinstance(self.model, Model):
            raise ReluodeError("this picture needs a control, and a narrow network has none")
        return self.model.control

    def path(self, pieces: int = 200) -> tuple[np.ndarray, np.ndarray]:
        """Times, and the states [T, N, d] at them. The layers of an ODE are cut into at least so
        many pieces in all, and into more where the paths bend."""
        control, layers = self.control, len(self.control.durations)
        if control.scheme == "euler" or layers > MAX_TIMES:
            return self.at_switches()
        cuts = max(pieces // layers, 2)
        most = min(FINEST, MAX_NUMBERS // self.states.size) // layers
        while True:
            fine = control.refine(cuts)
            path = np.asarray(flow(fine, self.states, trajectory=True))
            if cuts >= most or (gap := _chord_gap(path, cuts)) <= CHORD:
                return switching_times(fine), path
            # The gap falls with the square of a piece's length.
            cuts = min(cuts * int(np.ceil(1.2 * np.sqrt(gap / CHORD))), most)

    def at_switches(self) -> tuple[np.ndarray, np.ndarray]:
        """The switching times and the states at them, or a sample of them if there are many."""
        control = self.control
        stride = -(-len(control.durations) // MAX_TIMES)
        times = switching_times(control)
        if stride == 1:
            return times, np.asarray(flow(control, self.states, trajectory=True))
        # The layers go in parts, so that memory follows the picture and not the control.
        states, part = [self.states[None]], 64 * stride
        padded = control.pad(-(-len(control.durations) // part) * part)
        for start in range(0, len(padded.durations), part):
            states.append(
                np.asarray(flow(padded[start : start + part], states[-1][-1], trajectory=True))[
                    stride::stride
                ]
            )
        path = np.concatenate(states)
        return times[np.minimum(np.arange(len(path)) * stride, len(times) - 1)], path

    @property
    def names(self) -> tuple[str, ...]:
        """The coordinates' names, from the data or else from the system."""
        named = self.control.field.coordinate_names() if isinstance(self.model, Model) else ()
        return self.model.columns or named

    def name(self, j: int) -> str:
        """The label of a coordinate. Time counts as the one after the last."""
        if j == self.states.shape[1]:
            return "time"
        return style.literal(self.names[j]) if j < len(self.names) else f"$x^{{{j + 1}}}$"

    def indices(self, view: View | None) -> list[int]:
        """The coordinates along the axes. Time counts as the one after the last."""
        if view is None:
            return [0, self.partner()]
        d = self.states.shape[1]

        def index(axis: int | str) -> int:
            if isinstance(axis, numbers.Integral) and 0 <= int(axis) < d:
                return int(axis)
            if isinstance(axis, str) and (places := places_of(axis, self.names)):
                return places[0]
            if axis == "time":
                return d
            known = ", ".join([*self.names, "time"])
            raise ReluodeError(
                f"an axis must be an index from 0 to {d - 1} or one of {known}, not {axis!r}"
            )

        listed = np.iterable(view) and not isinstance(view, str)
        chosen = list(map(index, view)) if listed else []
        if len(chosen) not in (2, 3) or len(set(chosen)) < len(chosen):
            raise ReluodeError(f"the axes must be two or three different coordinates, not {view!r}")
        return chosen

    def partner(self) -> int:
        """The coordinate to draw against x¹: the one that best tells the classes apart."""
        x = self.states[:, 1 : self.model.features]
        if x.shape[1] < 2 or not self.labels:
            return 1
        z = (x - x.mean(0)) / spreads(x)
        between = sum(
            z[self.classes == k].sum(0) ** 2 / np.sum(self.classes == k)
            for k in np.unique(self.classes)
        )
        return 1 + int(np.argmax(between))

    def colours(self) -> list[str]:
        return [style.colour(k) for k in self.classes]

    def scatter(self, ax: Axes, points: np.ndarray) -> None:
        present, size = np.unique(self.classes), float(np.clip(5000 / len(points), 7, 30))
        look: dict[str, Any] = {
            "s": size,
            "edgecolors": "white",
            "linewidths": 0.4 * (size > 15),
            "zorder": 3,
        }
        if not self.labels:
            style.dots(ax, points, c=self.colours(), **look)
            return
        handles = [
            ax.scatter(
                *points[self.classes == k].T, color=style.colour(k), marker=style.marker(k), **look
            )
            for k in present
        ]
        style.legend(ax, handles, [self.labels[k] for k in present], "label", outside=True)

    def edges(self) -> range:
        """The boundaries between strips."""
        strips = isinstance(self.model, Labeller) and not self.model.regions
        return range(1, min(len(self.labels), 40)) if strips else range(0)


def _chord_gap(path: np.ndarray, cuts: int) -> float:
    """How far the chords stray from the arcs, as a share of each coordinate's range. That is an
    eighth of the second difference, which is taken only within layers, as switches are corners."""
    path = np.ma.masked_invalid(path)
    bends = np.abs(np.diff(path, 2, axis=0))[np.arange(1, len(path) - 1) % cuts != 0]
    # A coordinate that varies only by rounding has no shape to resolve.
    ranges = path.ptp((0, 1)) + 1e-6 * np.abs(path).max((0, 1))
    return float((bends.max((0, 1)) / ranges).filled(0).max() / 8)


def fit_scale(axis: Any, start: np.ndarray, values: np.ndarray) -> None:
    """Constructions throw points far out, where a linear axis would shrink the data to a dot."""
    near = 10 ** np.ceil(np.log10(max(np.abs(start).max(), 1)) - 0.5)
    if (far := np.nanmax(np.abs(values))) > 30 * near:
        decades = np.log10(far / near)
        set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
        set_scale("symlog", linthresh=near, linscale=max(decades, 2) / 1.5)
        top = near * 10 ** np.floor(decades)  # Labels at every decade would overlap.
        axis.set_major_locator(FixedLocator([-top, -near, 0, near, top]))
