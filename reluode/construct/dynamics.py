"""Exact classification under other dynamics: momentum, and powers of the ReLU."""

import math
from typing import Any

import jax
import numpy as np

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.floats import round_bits, snap
from reluode._base.labels import margins, strip_bounds
from reluode.construct import profiles
from reluode.construct.frames import Frame
from reluode.construct.job import Classification, Job
from reluode.construct.problem import Problem, padded
from reluode.construct.runs import triangle_kernel
from reluode.construct.shear import shear_kernel
from reluode.control import Control
from reluode.fields import Momentum, Neurons
from reluode.fields.commutation import scale_parallel
from reluode.models.classifier import Classifier
from reluode.verify.certificate import certify

MAX_POINTS = 5000


def _job(x: Any, y: Any, width: int, horizon: float, seed: int) -> Job:
    job = Job(Problem.of(x, y), width, horizon, seed)
    checks.require_size(len(job.problem.x), "this construction", MAX_POINTS)
    if job.problem.x.shape[1] < 2:
        raise ReluodeError("shears need dimension 2 or more; append a coordinate of zeros")
    return job


def _offer(job: Job, method: str, control: Control, direction: np.ndarray) -> bool:
    """Accept what is right both as `flow` computes it and in ball arithmetic."""
    x, classes, count = job.problem.x, job.problem.classes, len(job.problem.labels)
    model = Classifier(
        control, tuple(range(count)), added_dimensions=control.dimension - x.shape[1]
    )
    if not (margins(model.transform(x)[:, 0], classes, count) > 0.1).all():
        return False
    return job.offer(method, control, direction, certify(model, x, classes).margin)


def classify_momentum(
    x: Any, y: Any, *, width: int = 1, horizon: float = 1.0, seed: int = 0
) -> Classification:
    """A control of x″ = Σ w σ(a·x + b) that classifies points released from rest.

    The state is (x, x′). Shears keep every height fixed, so a layer on [t, t + τ] acts like a
    first-order one whose time is τ(T − t − τ/2). It takes at most N neurons.
    """
    job = _job(x, y, width, horizon, seed)
    points, classes = padded(job.problem.x, job.problem.classes)
    attempts: list[Any] = [(True, triangle_kernel, classes)] * (len(job.problem.labels) <= 2) + [
        (False, shear_kernel, classes + 0.5)
    ]
    for by_class, kernel, goals in attempts:
        # A lift would leave the points drifting through the heights.
        for axes, direction in job.frames(job.projections(by_class), lifted=False):
            first_order, ok = kernel(points, goals, axes, job.horizon, width=job.width)
            first_order = first_order[: first_order.layers]
            w, a, times = (
                np.asarray(v) for v in (first_order.w, first_order.a, first_order.durations)
            )
            levers = times.sum() - np.cumsum(times) + times / 2
            params = {
                **first_order.params,
                "w": jax.device_put(scale_parallel(w, a, 1 / levers[:, None])),
            }
            if ok and _offer(
                job, "momentum", first_order.replace(params=params, field=Momentum()), direction
            ):
                return job.result(points.shape[1])
    return job.result()


def classify_power(
    x: Any, y: Any, power: int, *, width: int = 1, horizon: float = 1.0, seed: int = 0
) -> Classification:
    """A control of x′ = Σ w σ(a·x + b)ᵏ that classifies the points.

    The profile is a sum of smooth steps, each the integral of a B-spline inside one gap and made
    of k + 1 shears. Rounding grows like (range/gap)ᵏ, which limits N more tightly than for ReLU.
    """
    checks.require_count(power, "the power")
    field, job = Neurons(f"relu^{power}"), _job(x, y, width, horizon, seed)
    for by_class in (True, False):
        for axes, direction in job.frames(job.projections(by_class), oblique=False):
            control = _steps(job, axes, power)
            if control is not None and _offer(
                job, f"power {power}", control.replace(field=field), direction
            ):
                return job.result()
    return job.result()


def _steps(job: Job, axes: Frame, k: int) -> Control | None:
    problem, x = job.problem, job.problem.x
    if axes.lift is not None:
        # Far from its pivot a power is nearly linear, so one neuron still lifts the frame.
        far = 1e3 * (np.ptp(x[:, 0]) or max(abs(x[0, 0]), 1))
        gain, offset = axes.lift * far / k, 1 - x[:, 0].min() / far
        x = x + gain * (x[:, :1] / far + offset) ** k
    order = np.argsort(x @ axes.a)
    h, x1 = (x @ axes.a)[order], x[order, 0]
    lower, upper = strip_bounds(problem.classes[order], len(problem.labels))
    lower, upper = lower + 0.3 - x1, upper - 0.3 - x1

    # Hold each level of displacement for as many points as it serves.
    starts, levels, low, high = [0], [], -np.inf, np.inf
    for i in range(len(h) + 1):
        if i == len(h) or max(low, lower[i]) > min(high, upper[i]):
            levels.append(np.clip(0, low, high))
            starts, low, high = [*starts, i], -np.inf, np.inf
        if i < len(h):
            low, high = max(low, lower[i]), min(high, upper[i])
    below = np.append(h[0] - (np.ptp(h) or 1), h[:-1])[starts[:-1]]
    gaps, size = h[starts[:-1]] - below, 4 * max(np.abs(below).max(), np.abs(h).max())
    # With knots on a grid and a common short factor, the k + 1 powers cancel exactly past the step.
    first, spacing = snap(below + 0.02 * gaps, size), snap(0.96 * gaps / k, size)
    if not (spacing > 0).all():
        return None
    weights = np.array([(-1) ** j * math.comb(k, j) for j in range(k + 1)])
    duration = job.horizon / (math.ceil(len(gaps) * (k + 1) / job.width) + (axes.lift is not None))
    with np.errstate(all="ignore"):
        v = np.diff(levels, prepend=0) / (math.factorial(k) * spacing**k * duration * axes.u[0])
    if not np.isfinite(v).all():
        return None
    v = np.outer(round_bits(v, axes.bits - k), weights).ravel()
    knots = (first[:, None] + spacing[:, None] * np.arange(k + 1)).ravel()
    steps = profiles.layered(np.outer(v, axes.u), axes.a, knots, job.width, duration)
    if axes.lift is None:
        return steps
    return Control.neurons([gain / duration], [axes.u / far], [offset], duration).concatenate(steps)
