"""Linear bounds on one step of a control, which hold while its heights stay within given ranges.

A step is a ridge map or a layer of a ResNet. It displaces a state by functions of a few heights
a·x + b. Arrays hold n boxes along their last axis, and every bound allows for its own rounding.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS
from reluode.control import Control
from reluode.fields import Activation, Neurons
from reluode.fields.neural.runs import Run, runs_of
from reluode.verify.profiles import profile

# A range of heights that holds more knots than this is not bounded, and must be split.
MOST_KNOTS = 4096
# A smooth activation is sampled at this many heights of a range.
SAMPLES = 9
# The search for a good line above a polyline tries at most this many chords.
CHORDS = 5
# NumPy's elementary functions are taken to be right to this relative error.
ELEMENTARY = 32 * EPS

Heights = Float[np.ndarray, "P n"]
Vertices = Float[np.ndarray, "K P n"]
Sizes = Float[np.ndarray, "d n"]
Forms = Float[np.ndarray, "d q n"]


class Bends(NamedTuple):
    """A range would hold no knot if it lost `excess` at the end that `side` names by its sign.
    `cut` is where to split it."""

    excess: Heights
    side: Heights
    cut: Heights


class Step(ABC):
    """It reads the coordinates `read`, and displaces the coordinates `moved`.

    `rounding` bounds the relative error of any sum that is formed from the step's numbers.
    """

    vertices: int

    def __init__(
        self, a: Float[np.ndarray, "P d"], b: Float[np.ndarray, " P"], w: np.ndarray, depth: int
    ) -> None:
        self.read = np.flatnonzero(a.any(0))
        self.moved = np.flatnonzero(w.any(0))
        self.a = a[:, self.read]
        self.b = b[:, None]
        self.rounding = (len(self.read) + len(self.moved) + len(a) + depth + 8) * EPS

    def reach(self, size: Sizes) -> Heights:
        """A bound on the terms of each height, for states of at most this size."""
        return np.abs(self.a) @ size[self.read] + np.abs(self.b)

    def heights(self, lower: Sizes, upper: Sizes) -> tuple[Heights, Heights]:
        """The ranges of the heights over boxes, by interval arithmetic."""
        low, high = _interval_product(self.a, lower[self.read], upper[self.read])
        slack = self.rounding * self.reach(np.maximum(-lower, upper))
        return low + self.b - slack, high + self.b + slack

    @abstractmethod
    def bends(self, low: Heights, high: Heights) -> Bends: ...

    @abstractmethod
    def relax(self, low: Heights, high: Heights, size: Sizes) -> "Relaxation": ...


@dataclass
class Relaxation(ABC):
    """A step on given ranges. It displaces by between `least` and `most`. Its linear bounds are
    those of a displacement that may be off by `error`, and hold for states of at most `size`.

    A step whose displacement may rise and fall again has a `graph`: the heights of its vertices,
    and the displacements at them.
    """

    step: Step
    least: Float[np.ndarray, "moved n"]
    most: Float[np.ndarray, "moved n"]
    error: Float[np.ndarray, "moved n"]
    size: Float[np.ndarray, "read n"]
    graph: tuple[Float[np.ndarray, "K n"], Float[np.ndarray, "K n moved"]] | None = field(
        default=None, kw_only=True
    )

    @abstractmethod
    def _lines(self, forms: Forms) -> tuple[np.ndarray, np.ndarray]:
        """Slopes [P, q, n] in the heights, and constants, that bound forms·displacement above."""

    def gaps(self, forms: Forms) -> Float[np.ndarray, "P q n"]:
        """About how much of that bound a split of each height could remove."""
        return np.zeros((1, *forms.shape[1:]))

    def peak(self, form: Float[np.ndarray, "d n"]) -> Float[np.ndarray, "2 n"]:
        """The height at which form·displacement is greatest, and its gain over the range's ends."""
        if self.graph is None:
            return np.zeros((2, form.shape[1]))
        values = np.einsum("knm,mn->kn", self.graph[1], form[self.step.moved])
        height = self.graph[0][values.argmax(0), np.arange(form.shape[1])]
        return np.array([height, values.max(0) - np.maximum(values[0], values[-1])])

    def pull_back(self, forms: Forms) -> Float[np.ndarray, "q n"]:
        """Rewrite linear forms of the state after the step as forms of the state before it. The
        old values are at most the new ones plus the constants that are returned."""
        step, moved = self.step, forms[self.step.moved]
        slopes, constants = self._lines(moved)
        read = forms[step.read]
        read += _times(step.a.T, slopes)
        forms[step.read] = read
        constants += np.einsum("mqn,mn->qn", np.abs(moved), self.error)
        return constants + EPS * np.einsum("rqn,rn->qn", np.abs(read, out=read), self.size)

    def advance(self, lower: Sizes, upper: Sizes) -> None:
        """Move boxes through the step by interval arithmetic, in place."""
        moved = self.step.moved
        lower[moved] = np.nextafter(lower[moved] + (self.least - self.error), -np.inf)
        upper[moved] = np.nextafter(upper[moved] + (self.most + self.error), np.inf)


@dataclass
class _Scalars(Relaxation):
    """Each height displaces along one direction, by an amount that lies between two lines."""

    directions: Float[np.ndarray, "P moved"]
    below: tuple[Heights, Heights]
    above: tuple[Heights, Heights]
    gap: Heights

    def _lines(self, forms: Forms) -> tuple[np.ndarray, np.ndarray]:
        weights = _times(self.directions, forms)
        rising = np.maximum(weights, 0)
        falling = np.minimum(weights, 0)
        slopes = rising * self.above[0][:, None] + falling * self.below[0][:, None]
        constants = np.einsum("pqn,pn->qn", rising, self.above[1])
        return slopes, constants + np.einsum("pqn,pn->qn", falling, self.below[1])

    def gaps(self, forms: Forms) -> Float[np.ndarray, "P q n"]:
        return np.abs(_times(self.directions, forms[self.step.moved])) * self.gap[:, None]


@dataclass
class _Vectors(Relaxation):
    """One height displaces by `slope` times itself, plus a mixture of the `residuals`."""

    slope: Float[np.ndarray, "moved n"]
    residuals: Float[np.ndarray, "n K moved"]

    def _lines(self, forms: Forms) -> tuple[np.ndarray, np.ndarray]:
        constants = (self.residuals @ np.ascontiguousarray(forms.transpose(2, 0, 1))).max(1).T
        return np.einsum("mqn,mn->qn", forms, self.slope)[None], constants


def _times(matrix: Float[np.ndarray, "i j"], forms: Float[np.ndarray, "j q n"]) -> np.ndarray:
    if matrix.shape[1] == 1:  # BLAS is slow at outer products.
        return matrix[..., None] * forms
    return np.tensordot(matrix, forms, 1)


def _interval_product(matrix: np.ndarray, low: Heights, high: Heights) -> tuple[Heights, Heights]:
    plus = np.maximum(matrix, 0)
    minus = np.minimum(matrix, 0)
    return plus @ low + minus @ high, plus @ high + minus @ low


def _line_above(h: Vertices, f: Vertices) -> tuple[Heights, Heights]:
    """The slope and constant of a line above the vertices, which is low at their middle height.

    A chord moves one of its ends to the vertex farthest above it. Any slope would be sound.
    """
    shape = h.shape[1:]
    h = h.reshape(len(h), -1)
    f = f.reshape(len(f), -1)
    slopes, constants = np.empty((2, h.shape[1]))
    todo = np.arange(h.shape[1])
    ends = np.array([[h[0], f[0]], [h[-1], f[-1]]])
    for _ in range(CHORDS):
        run, rise = ends[1] - ends[0]
        slope = np.where(run > 0, rise / run, 0)
        rest = f - slope * h
        slopes[todo] = slope
        constants[todo] = (top := rest.max(0))
        # Most ranges hold no knot, and then the first chord is exact.
        if not len(loose := np.flatnonzero(top > (ends[:, 1] - slope * ends[:, 0]).max(0))):
            break
        todo = todo[loose]
        h = h[:, loose]
        f = f[:, loose]
        ends = ends[..., loose]
        highest = rest[:, loose].argmax(0), np.arange(len(loose))
        end = (h[highest] >= (h[0] + h[-1]) / 2).astype(int)
        ends[end, 0, highest[1]] = h[highest]
        ends[end, 1, highest[1]] = f[highest]
    return slopes.reshape(shape), constants.reshape(shape)


def _between_lines(
    step: Step,
    directions: Float[np.ndarray, "P moved"],
    graph: tuple[Vertices, Vertices, Vertices | float],
    error: np.ndarray | float,
    size: Sizes,
) -> Relaxation:
    """The relaxation of functions that lie within a `doubt` of polylines."""
    h, f, doubt = graph
    up, top = _line_above(h, f + doubt)
    down, bottom = _line_above(h, doubt - f)
    down = -down
    bottom = -bottom
    low = (f - doubt).min(0)
    high = (f + doubt).max(0)
    terms = np.maximum(-low, high) + np.maximum(np.abs(up), np.abs(down)) * step.reach(size)
    error = error + 3 * step.rounding * (np.abs(directions.T) @ terms)
    gap = (up - down) * (h[0] + h[-1]) / 2 + top - bottom
    lines = (down, bottom + down * step.b), (up, top + up * step.b)
    ends = _interval_product(directions.T, low, high)
    return _Scalars(step, *ends, error, size[step.read], directions, *lines, gap)


class RidgeStep(Step):
    """A whole run, as one piecewise-linear function of its height.

    Its neurons may be steep and cancel each other, so that they cannot be bounded one by one.
    """

    def __init__(self, run: Run, depth: int) -> None:
        super().__init__(run.a[None], np.zeros(1), run.w, depth)
        ridge = profile(run)
        self.knots = ridge.knots
        self.vertices = min(len(run.knots), MOST_KNOTS) + 2
        values, slopes, value_errors, slope_errors = (table[:, self.moved] for table in ridge[2:])
        w = run.w[:, self.moved]
        pivot = np.abs(w[0]).argmax()
        direction = w[:1] / w[0, pivot]
        self.direction = None
        if np.allclose(w[:, [pivot]] * direction, w, rtol=8 * EPS, atol=0):
            self.direction = direction
            value_errors = value_errors + np.abs(values - values[:, [pivot]] * direction)
            slope_errors = slope_errors + np.abs(slopes - slopes[:, [pivot]] * direction)
        value_errors = value_errors + 4 * EPS * np.abs(values)
        self.slope_errors = slope_errors + 4 * EPS * np.abs(slopes)
        # The error on a piece is made to cover all the pieces below it too.
        value_errors[1:] += self.slope_errors[:-1] * np.diff(self.knots)[:, None]
        self.value_errors = np.maximum.accumulate(value_errors)
        kept = slice(None) if self.direction is None else [pivot]
        self.values = values[:, kept]
        self.slopes = slopes[:, kept]

    def _pieces(self, low: Heights, high: Heights) -> tuple[Int[np.ndarray, "1 n"], ...]:
        """The first and the last piece of each range. A knot at its end does not count."""
        last = np.searchsorted(self.knots[1:], high)
        return np.minimum(np.searchsorted(self.knots[1:], low, "right"), last), last

    def bends(self, low: Heights, high: Heights) -> Bends:
        first, last = self._pieces(low, high)
        over = high - self.knots[np.minimum(first + 1, last)]
        under = self.knots[last] - low
        excess = np.where(first < last, np.minimum(over, under), 0)
        return Bends(excess, np.where(over < under, 1, -1), self.knots[(first + last + 1) // 2])

    def _graph(self, low: Heights, high: Heights, vertices: int) -> tuple[np.ndarray, ...]:
        """The heights [K, n] and displacements [K, n, moved] at the vertices, and their error."""
        first, last = self._pieces(low, high)
        count = np.arange(min((last - first).max() + 2, vertices))[:, None]
        piece = np.minimum(first + count, last)
        h = np.where(count == 0, low, np.where(first + count > last, high, self.knots[piece]))
        f = self.values[piece] + self.slopes[piece] * (h - self.knots[piece])[..., None]
        rise = np.maximum(high - self.knots[last], 0)
        error = self.value_errors[last[0]].T + self.slope_errors[last[0]].T * rise
        error[:, (last - first)[0] + 2 > vertices] = np.inf
        return h, f, error

    def image(self, box: Float[np.ndarray, "2 d"]) -> Float[np.ndarray, "2 d"]:
        """The lower and upper corner of a box that holds the image of the given one."""
        _, f, error = self._graph(*self.heights(*box[..., None]), len(self.knots) + 1)
        f = f[:, 0] if self.direction is None else f[:, 0] * self.direction
        image = box.copy()
        slack = error[:, 0] + 4 * EPS * (np.abs(f).max(0) + np.abs(box[:, self.moved]).max(0))
        image[:, self.moved] += [f.min(0) - slack, f.max(0) + slack]
        return image

    def relax(self, low: Heights, high: Heights, size: Sizes) -> Relaxation:
        h, f, error = self._graph(low, high, self.vertices)
        if self.direction is not None:
            graph = h[:, None], f[:, None, :, 0], 0.0
            relaxation = _between_lines(self, self.direction, graph, error, size)
            relaxation.graph = (h, f * self.direction) if len(h) > 3 else None
            return relaxation

        # The chord suits a trend, and no slope at all suits bumps.
        slope = np.nan_to_num((f[-1] - f[0]) / (high - low).T, posinf=0, neginf=0)
        slope *= np.ptp(f - slope * h[..., None], axis=0) < np.ptp(f, axis=0)
        residuals = np.ascontiguousarray((f - slope * h[..., None]).swapaxes(0, 1))
        error += 3 * self.rounding * (np.abs(f).max(0).T + np.abs(slope.T) * self.reach(size))
        ends = f.min(0).T, f.max(0).T
        return _Vectors(self, *ends, error, size[self.read], slope.T, residuals, graph=(h, f))


class LayerStep(Step):
    """One Euler step x ↦ x + Σ w σ(a·x + b), with its duration included in w."""

    def __init__(
        self, w: np.ndarray, a: np.ndarray, b: np.ndarray, sigma: Activation, depth: int
    ) -> None:
        # Two opposite ReLU neurons make a linear map, as in the layers that change units.
        neurons = np.column_stack([w, a, b])
        linear = np.zeros(len(b), bool)
        if sigma.power == 1:
            linear[:-1:2] = (neurons[:-1:2] == -neurons[1::2]).all(1)
        kept = w.any(1) & ~np.roll(linear, 1)
        super().__init__(a[kept], b[kept], w[kept], depth)
        self.w = w[kept][:, self.moved]
        self.linear = linear[kept, None]
        self.sigma = sigma
        self.vertices = 3 if sigma.power == 1 else SAMPLES

    def bends(self, low: Heights, high: Heights) -> Bends:
        if self.sigma.power != 1:
            return Bends((high - low) / 2, np.ones(low.shape), (low + high) / 2)
        excess = np.where(self.linear, 0, np.maximum(np.minimum(-low, high), 0))
        return Bends(excess, np.where(high < -low, 1, -1), np.zeros(low.shape))

    def relax(self, low: Heights, high: Heights, size: Sizes) -> Relaxation:
        if (k := self.sigma.power) == 1:
            h = np.stack([low, np.clip(0, low, high), high])
            graph = h, np.where(self.linear, h, np.maximum(h, 0)), 0.0
            return _between_lines(self, self.w, graph, 0.0, size)
        h = low + np.linspace(0, 1, SAMPLES)[:, None, None] * (high - low)
        h[-1] = high
        if k is None:
            assert self.sigma.smooth is not None
            f = self.sigma.smooth.function(h)
            curvature = self.sigma.smooth.curvature
        else:
            f = np.maximum(h, 0) ** k
            curvature = k * (k - 1) * np.maximum(h[1:], 0) ** (k - 2)
        # An increasing function leaves a chord by no more than its rise or its curvature allows.
        sag = np.minimum(np.abs(np.diff(f, axis=0)), 0.126 * curvature * np.diff(h, axis=0) ** 2)
        sag = np.pad(sag, [(1, 1), (0, 0), (0, 0)])
        doubt = np.maximum(sag[1:], sag[:-1]) + 3 * ELEMENTARY * np.abs(f).max(0) + 1e-300
        return _between_lines(self, self.w, (h, f, doubt), 0.0, size)


def require_relaxable(control: Control) -> None:
    sigma = control.field.sigma
    if sigma is None or control.field != Neurons(sigma):
        cause = f"the field {control.field} is no plain layer of neurons"
    elif control.scheme == "euler":
        if sigma.power or sigma.smooth:
            return
        cause = f"the activation {sigma} is Python code, of which no bounds are known"
    elif control.is_ridge_flow:
        return
    else:
        cause = control.closed_form_failure() or f"the flow of {sigma} is not piecewise linear"
    raise ReluodeError(
        f"a radius can be proved only for closed-form ReLU flows and ResNets, and {cause}"
    )


def steps_of(control: Control) -> list[Step]:
    """The steps of a control that `require_relaxable` accepts."""
    if control.scheme == "ode":
        runs = list(runs_of(control.params, control.durations))
        return [RidgeStep(run, len(runs)) for run in runs]
    w, a, b, times = (
        np.asarray(v, np.float64) for v in (control.w, control.a, control.b, control.durations)
    )
    sigma = control.field.sigma
    assert sigma is not None
    layers = zip(w * times[:, None, None], a, b, strict=True)
    return [LayerStep(*layer, sigma, len(times)) for layer in layers if layer[0].any()]
