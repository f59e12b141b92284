"""What the pictures of states share: the paths, and a plane in which to see them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator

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
        """Times, and the states [T, N, d] at them. Few layers are cut up; many are sampled."""
        control = self.control
        if control.scheme == "ode":
            control = control.refine(max(pieces // len(control.durations), 1))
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

    def name(self, j: int) -> str:
        columns = self.model.columns or ()
        return style.literal(columns[j]) if j < len(columns) else f"$x^{{{j + 1}}}$"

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
            ax.scatter(points[:, 0], points[:, 1], c=self.colours(), **look)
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


def fit_scale(axis: Any, start: np.ndarray, values: np.ndarray) -> None:
    """Constructions throw points far out, where a linear axis would shrink the data to a dot."""
    near = 10 ** np.ceil(np.log10(max(np.abs(start).max(), 1)) - 0.5)
    if (far := np.nanmax(np.abs(values))) > 30 * near:
        decades = np.log10(far / near)
        set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
        set_scale("symlog", linthresh=near, linscale=max(decades, 2) / 1.5)
        top = near * 10 ** np.floor(decades)  # Labels at every decade would overlap.
        axis.set_major_locator(FixedLocator([-top, -near, 0, near, top]))
