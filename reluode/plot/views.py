"""What the pictures of states share: the paths, and a plane in which to see them."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from reluode._base.columns import places_of
from reluode._base.errors import ReluodeError
from reluode._base.labels import classes_of, encode
from reluode._base.scales import spreads
from reluode.control import Control
from reluode.fields.neural.commutation import starts_run
from reluode.flows import flow
from reluode.models.base import Map, Model
from reluode.models.classifier import Labeller
from reluode.models.transport import Transport
from reluode.plot import style

MAX_PATHS = 400
MAX_TIMES = 1200
# Layers are cut until no chord strays from its arc by more than this share of the picture,
CHORD = 5e-4
# unless the paths would then have more than this many times, or hold this many numbers.
FINEST = 20_000
MAX_NUMBERS = 2_000_000
# Curves that range over this many times the size of the data would shrink the data to a dot.
FAR = 10
# A legend lists at most this many labels.
MAX_NAMED = 12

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
    total: int  # This counts the points that were given, of which `states` may be a sample.

    @classmethod
    def of(cls, model: Map | Control, x: Any, y: Any, most: int) -> "Scene":
        """At most `most` of the points, drawn at random but always the same."""
        model = Transport(model) if isinstance(model, Control) else model
        states = np.atleast_2d(model.states(x))
        labels = getattr(model, "labels", ())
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
        return cls(model, states[rows], classes[rows], labels, len(states))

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
        states = [self.states[None]]
        part = 64 * stride
        padded = control.pad(-(-len(control.durations) // part) * part)
        for start in range(0, len(padded.durations), part):
            states.append(
                np.asarray(flow(padded[start : start + part], states[-1][-1], trajectory=True))[
                    stride::stride
                ]
            )
        path = np.concatenate(states)
        return times[np.minimum(np.arange(len(path)) * stride, len(times) - 1)], path

    def after(self, layers: int) -> np.ndarray:
        """The states after so many layers."""
        if layers == 0:
            return self.states
        return np.asarray(Transport(self.control[:layers]).transform(self.states))

    def run_ends(self) -> np.ndarray:
        """The numbers of layers, from 0 on, after which no run of shears is half done.

        The neurons of a run largely cancel each other, so the states inside it say little.
        """
        control, layers = self.control, len(self.control.durations)
        if not control.is_ridge_flow or control.width > 1:
            return np.arange(layers + 1)
        starts = starts_run(np.asarray(control.w)[:, 0], np.asarray(control.a)[:, 0])
        return np.unique([0, *np.flatnonzero(starts), layers])

    def goes_far(self) -> bool:
        """Whether some coordinate strays so far that a picture of its paths would be cut."""
        path = self.at_switches()[1]
        return any(close_up(ends_of(v), v) for v in np.moveaxis(path, -1, 0))

    def notes(self, paths: bool = False) -> list[str]:
        """What a picture of these points, or of their paths, leaves out."""
        notes = [f"{len(self.states)} of {self.total} points"] * (len(self.states) < self.total)
        if paths and (stride := -(-len(self.control.durations) // MAX_TIMES)) > 1:
            notes.append(f"Straight lines join the states {stride} layers apart.")
        return notes

    def title(self, text: str, shown: Sequence[int]) -> str:
        """A title that tells if coordinates are hidden."""
        d = self.states.shape[1]
        count = sum(j < d for j in shown)
        return f"{text}, in {count} of {d} coordinates" if count < d > 2 else text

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

    def moved_name(self, j: int) -> str:
        """The label of a coordinate after a flow, when it no longer holds the data's column."""
        column = j < len(self.model.columns or ()) and bool(self.labels)
        return f"$x^{{{j + 1}}}$ ({self.name(j)} at the start)" if column else self.name(j)

    def moved_names(self, shown: Sequence[int]) -> list[str]:
        """The labels of the axes after a flow. Axes in space have room only for plain names."""
        return list(map(self.moved_name if len(shown) == 2 else self.name, shown))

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

    def scatter(self, ax: Axes, points: np.ndarray, prefix: str = "label ") -> style.Entries:
        """Mark the points by class, and return the classes' entries for a legend."""
        present = np.unique(self.classes)
        size = float(np.clip(5000 / len(points), 7, 30))
        look: dict[str, Any] = {
            "s": size,
            "edgecolors": "white",
            "linewidths": 0.4 * (size > 15),
            "zorder": 3,
        }
        if not self.labels:
            style.dots(ax, points, c=self.colours(), **look)
            return {}
        entries = {
            prefix + style.literal(self.labels[k]): style.dots(
                ax, points[self.classes == k], color=style.colour(k), marker=style.marker(k), **look
            )
            for k in present
        }
        return entries if len(entries) <= MAX_NAMED else {}

    def strip_edges(self, ax: Axes, shown: Sequence[int | None]) -> style.Entries:
        """Dash the boundaries between the labels' strips, if x¹ is an axis of a flat picture."""
        strips = isinstance(self.model, Labeller) and not self.model.regions
        if not strips or len(shown) != 2 or 0 not in shown:
            return {}
        draw = ax.axvline if shown[0] == 0 else ax.axhline
        lines = [draw(edge, **style.DASHED) for edge in range(1, min(len(self.labels), 40))]
        return {"strip edge": lines[0]} if lines else {}


def _chord_gap(path: np.ndarray, cuts: int) -> float:
    """How far the chords stray from the arcs, as a share of each coordinate's range. That is an
    eighth of the second difference, which is taken only within layers, as switches are corners."""
    path = np.ma.masked_invalid(path)
    bends = np.abs(np.diff(path, 2, axis=0))[np.arange(1, len(path) - 1) % cuts != 0]
    # A coordinate that varies only by rounding has no shape to resolve.
    ranges = path.ptp((0, 1)) + 1e-6 * np.abs(path).max((0, 1))
    return float((bends.max((0, 1)) / ranges).filled(0).max() / 8)


def ends_of(paths: np.ndarray) -> np.ndarray:
    """The values that set the scale of paths [T, N] in one coordinate: their starts and ends.

    Points that start together, up to rounding, set no scale. Then all the values count.
    """
    return paths[[0, -1]] if np.ptp(paths[0]) > 1e-12 * np.ptp(paths[np.isfinite(paths)]) else paths


def close_up(data: np.ndarray, curves: np.ndarray) -> tuple[float, float] | None:
    """Limits about the data if the curves range far beyond them, and otherwise None."""
    data = data[np.isfinite(data)]
    curves = curves[np.isfinite(curves)]
    size = np.ptp(data)
    if size == 0 or np.ptp(curves) <= FAR * max(size, np.abs(data).max()):
        return None
    return data.min() - size / 4, data.max() + size / 4


def keep_scale(ax: Axes, axis: str, data: np.ndarray, curves: np.ndarray) -> list[str]:
    """Keep the axis "x" or "y" at the data's scale. Return a note if curves leave the frame."""
    if (limits := close_up(data, curves)) is None:
        return []
    ax.set(**{f"{axis}lim": limits})
    finite = curves[np.isfinite(curves)]
    # Rounding first writes 5760 as it is, where three digits would give 5.76e+03.
    low, high = (float(f"{end:.3g}") for end in (finite.min(), finite.max()))
    reach = f"{low:g} to {high:g}".replace("-", "−")
    side = "sideways" if axis == "x" else "vertically"
    return [f"Lines leave the frame {side}: {reach}."]
