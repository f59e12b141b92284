"""The flow of a control's stored numbers, enclosed in ball arithmetic."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields import RELU, Momentum, Neurons
from reluode.flows.exact import obstacle
from reluode.flows.ridges import Run, runs

MAX_OPERATIONS = 2e9  # of ball arithmetic: about ten minutes
CHUNK = 4096  # points whose balls are held at once
Step = Callable[[np.ndarray], np.ndarray]


def enclose_flow(
    control: Control, x: np.ndarray, max_bits: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Float64 boxes that contain the final states, and the precision that it took."""
    from flint import ctx

    lower, upper = np.empty_like(x), np.empty_like(x)
    todo, bits = np.arange(len(x)), min(192, max_bits)
    while True:
        with ctx.workprec(bits):
            steps = list(_steps(control, len(todo)))
            for rows in np.array_split(todo, -(-len(todo) // CHUNK)):
                balls = _balls(x[rows])
                for step in steps:
                    balls = step(balls)
                lower[rows], upper[rows] = _bounds(balls)
        with np.errstate(invalid="ignore"):
            tight = upper - lower < 1e-14 * np.maximum(np.abs(upper), 1e-9)
        todo = np.flatnonzero(~tight.all(1))
        if not len(todo) or bits == max_bits:
            return lower, upper, bits
        bits = min(4 * bits, max_bits)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # FLINT leaves floating-point flags set
        return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _balls(x: np.ndarray) -> np.ndarray:
    from flint import arb

    return _each(arb, np.asarray(x, np.float64))


def _bounds(balls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = (_each(lambda v: float(v.lower()), balls), _each(lambda v: float(v.upper()), balls))
    lower, upper = (end.astype(float) for end in ends)
    lower, upper = (
        np.where(np.isnan(lower), -np.inf, lower),
        np.where(np.isnan(upper), np.inf, upper),
    )
    return np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf)


def _steps(control: Control, points: int) -> Iterator[Step]:
    field = control.field
    if not isinstance(field, Neurons) and (field != Momentum() or control.scheme == "euler"):
        raise ReluodeError("only controls of neurons can be certified")
    if control.scheme == "euler" and isinstance(field, Neurons):
        _require_affordable(points * control.w.size / 4)  # matrix products run in C
        sigma = _activation(field)
        layers = (np.asarray(x) for x in (control.w, control.a, control.b, control.durations))
        return (_euler_step(sigma, *layer) for layer in zip(*layers, strict=True))
    if reason := obstacle(control):
        raise ReluodeError(f"only closed-form flows and ResNets can be certified, and {reason}")
    if field != RELU:
        _require_affordable(4.0 * points * control.w.size)
        layers = (
            _balls(np.asarray(x)) for x in (control.w, control.a, control.b, control.durations)
        )
        step = (
            _momentum_step
            if isinstance(field, Momentum)
            else functools.partial(_power_step, field.power)
        )
        return (functools.partial(step, *layer) for layer in zip(*layers, strict=True))
    chain = list(runs(control))
    _require_affordable(4.0 * points * len(chain) * control.dimension)
    return map(_ridge_step, chain)


def _require_affordable(operations: float) -> None:
    if operations > MAX_OPERATIONS:
        raise ReluodeError(
            f"this certificate would take {operations:.2g} operations on balls; the limit is "
            f"{MAX_OPERATIONS:.2g}. Certify the points in parts"
        )


def _activation(field: Neurons) -> Callable[[Any], Any]:
    known: dict[Any, Callable[[Any], Any]] = {
        "relu": lambda s: s.max(0),
        "tanh": lambda s: s.tanh(),
        "sigmoid": lambda s: 1 / (1 + (-s).exp()),
        "softplus": lambda s: s.exp().log1p(),
    }
    if field.activation not in known:
        raise ReluodeError(f"the activation {field} has no counterpart in ball arithmetic")
    return known[field.activation]


def _euler_step(
    sigma: Callable[[Any], Any], w: np.ndarray, a: np.ndarray, b: np.ndarray, h: float
) -> Step:
    from flint import arb_mat

    normals, offsets, moves = arb_mat(a.T.tolist()), _balls(b), arb_mat(w.tolist()) * float(h)

    def times(x: np.ndarray, matrix: Any) -> np.ndarray:
        return np.array((arb_mat(x.tolist()) * matrix).tolist(), dtype=object)

    return lambda x: x + times(_each(sigma, times(x, normals) + offsets), moves)


def _ridge_step(run: Run) -> Step:
    """x ↦ x + Σ_{β_j < h} g_j (h − β_j), by prefix sums of the gains g_j and of g_j β_j."""
    from flint import arb

    moved, read = np.flatnonzero(run.w.any(0)), np.flatnonzero(run.a)
    a, knots = _balls(run.a[read]), _balls(run.knots)
    gains = _balls(run.w[:, moved]) * _balls(run.times)[:, None]
    if len(knots) == 1:  # longer runs are exact shears, with exprel(0) = 1
        z = (a * _balls(run.w[0, read])).sum(initial=arb(0)) * float(run.times[0])
        # |exprel(z) − 1| ≤ |z| e^|z| serves where z cannot be told from 0.
        gains *= 1 + arb(0, (abs(z) * abs(z).exp()).upper()) if z.contains(0) else z.expm1() / z
    zero = _balls(np.zeros((1, len(moved))))
    slopes = np.cumsum(np.vstack([zero, gains]), 0)
    offsets = np.cumsum(np.vstack([zero, gains * knots[:, None]]), 0)
    lipschitz = _each(abs, gains).sum(0)
    sorted_knots = knots.tolist()

    def step(x: np.ndarray) -> np.ndarray:
        h = (x[:, read] * a).sum(1, initial=arb(0))
        # Evaluate at the exact midpoint, which lies on one piece; the radius costs a slope.
        middle, spread = _each(arb.mid, h), _each(lambda v: arb(0, v.rad()), h)
        rounded = middle.astype(float)
        first = np.searchsorted(run.knots, np.nextafter(rounded, -np.inf))
        last = np.searchsorted(run.knots, np.nextafter(rounded, np.inf), side="right")
        for i in np.flatnonzero(first < last):
            first[i] = bisect.bisect_left(sorted_knots, middle[i], first[i], last[i])
        x[:, moved] += (
            slopes[first] * middle[:, None] - offsets[first] + lipschitz * spread[:, None]
        )
        return x

    return step


def _relu(s: np.ndarray) -> np.ndarray:
    return _each(lambda v: v.max(0), s)


def _power_step(
    k: Any, w: np.ndarray, a: np.ndarray, b: np.ndarray, t: Any, x: np.ndarray
) -> np.ndarray:
    from flint import arb

    def reach(s: Any, c: Any) -> Any:
        """∫ s(τ)ᵏ dτ, which is (s(t) − s)/c, and lies between t·sᵏ and t·s(t)ᵏ."""
        last = s * (1 - (k - 1) * c * t * math.prod([s] * (k - 1))) ** (arb(-1) / (k - 1))
        return t * math.prod([s.union(last)] * k) if c.contains(0) else (last - s) / c

    return x + _each(reach, _relu(x @ a.T + b), (a * w).sum(1)) @ w


def _momentum_step(
    w: np.ndarray, a: np.ndarray, b: np.ndarray, t: Any, state: np.ndarray
) -> np.ndarray:
    """The force is enclosed by its range over the layer, which is tight while heights stay put."""
    x, v = np.split(state, 2, 1)
    first = x @ a.T + b
    force = _relu(_each(lambda p, q: p.union(q), first, first + (v @ a.T) * t)) @ w
    return np.hstack([x + v * t + force * (t * t / 2), v + force * t])
