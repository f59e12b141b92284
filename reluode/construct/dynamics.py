"""Exact classification under other dynamics: momentum, and powers of the ReLU."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from reluode._base import checks
from reluode._base.floats import round_bits, snap
from reluode._base.keys import Key
from reluode._base.labels import strip_bounds
from reluode.construct.frames import Frame
from reluode.construct.job import Classification, Job
from reluode.construct.problem import Candidate, Construction, Problem
from reluode.construct.runs import Runs
from reluode.construct.shear import Shear
from reluode.control import Control
from reluode.control.packing import pack
from reluode.fields import Momentum, Neurons
from reluode.fields.neural.commutation import scale_parallel

MAX_POINTS = 5000
MARGIN = 0.3  # A profile of powers aims this far inside each strip.
HARMLESS = 1e10  # Terms up to this size cancel to about six decimal places.


def classify_momentum(
    x: Any, y: Any, *, width: int = 1, horizon: float = 1.0, key: Key = 0
) -> Classification:
    """A control of x″ = Σ w σ(a·x + b) that classifies points released from rest.

    The state is (x, x′). Shears keep every height fixed, so a layer on [t, t + τ] acts like a
    first-order one whose time is τ(T − t − τ/2). It takes at most N neurons.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        width: The number of neurons in a layer. A greater width needs fewer layers.
        horizon: The total time of the control. A shorter one needs greater speeds.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A classifier that is verified on these rows.
    """
    return _solved(Problem.of(x, y, key, width, horizon), _FromRest())


def classify_power(
    x: Any,
    y: Any,
    power: int,
    *,
    width: int = 1,
    horizon: float = 1.0,
    key: Key = 0,
) -> Classification:
    """A control of x′ = Σ w σ(a·x + b)ᵏ that classifies the points.

    The profile is a sum of smooth steps, each the integral of a B-spline inside one gap and made
    of k + 1 shears. Rounding grows like (range/gap)ᵏ, which limits N more tightly than for ReLU.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        power: The exponent k of the ReLU, from 1 to 9.
        width: The number of neurons in a layer. A greater width needs fewer layers.
        horizon: The total time of the control. A shorter one needs greater speeds.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A classifier that is verified on these rows.
    """
    checks.require_count(power, "the power")
    return _solved(Problem.of(x, y, key, width, horizon), _Steps(power))


def _solved(problem: Problem, construction: Construction) -> Classification:
    checks.require_size(len(problem.x), "this construction", MAX_POINTS, "points")
    return Job(problem).attempt(construction).result()


class _FromRest:
    name = "momentum"

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        # Only pure shears serve, since any other layer leaves the heights drifting.
        waves = Runs().propose(problem, lifted=False) if len(problem.labels) <= 2 else ()
        for control, direction in itertools.chain(waves, Shear().propose(problem, lifted=False)):
            w, a, times = map(np.asarray, (control.w, control.a, control.durations))
            levers = times.sum() - np.cumsum(times) + times / 2
            w = jax.device_put(scale_parallel(w, a, 1 / levers[:, None]))
            control = control.replace(params={**control.params, "w": w}, field=Momentum())
            yield Candidate(control, direction)


@dataclass(frozen=True)
class _Steps:
    power: int

    @property
    def name(self) -> str:
        return f"power {self.power}"

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        # The powers cancel only after huge excursions. A solver's rounding of an oblique excursion
        # would reach the heights, where steep slopes magnify it, so all motion is along x¹.
        frames = (f for by_class in (True, False) for f in problem.frames(by_class, oblique=False))
        found = [(*steps, v) for axes, v in frames if (steps := _steps(problem, axes, self.power))]
        # A narrow gap makes the excursions larger, so a direction with more changes may be better.
        for _, control, direction in sorted(found, key=lambda f: max(f[0], HARMLESS)):
            yield Candidate(control.replace(field=Neurons(f"relu^{self.power}")), direction)


def _steps(problem: Problem, axes: Frame, k: int) -> tuple[float, Control] | None:
    """The size of the largest terms that must cancel, and the layers."""
    x = problem.x
    lifted = axes.lift is not None
    if axes.lift is not None:
        # Far from its pivot a power is nearly linear, so one neuron still lifts the frame.
        far = 1e3 * (np.ptp(x[:, 0]) or max(abs(x[0, 0]), 1))
        gain = axes.lift * far / k
        offset = 1 - x[:, 0].min() / far
        x = x + gain * (x[:, :1] / far + offset) ** k
    order = np.argsort(x @ axes.a)
    h = (x @ axes.a)[order]
    x1 = x[order, 0]
    lower, upper = strip_bounds(problem.classes[order], len(problem.labels))
    lower = lower + MARGIN - x1
    upper = upper - MARGIN - x1

    # Hold each level of displacement for as many points as it serves.
    starts = [0]
    levels = []
    low = -np.inf
    high = np.inf
    for i in range(len(h)):
        if max(low, lower[i]) > min(high, upper[i]):
            starts.append(i)
            levels.append(np.clip(0, low, high))
            low = -np.inf
            high = np.inf
        low = max(low, lower[i])
        high = min(high, upper[i])
    rises = np.diff([0, *levels, np.clip(0, low, high)])
    below = np.append(h[0] - (np.ptp(h) or max(abs(h[0]), 1)), h[:-1])[starts]
    gaps = h[starts] - below
    size = 4 * max(np.abs(below).max(), np.abs(h).max())
    # With knots on a grid and a common short factor, the k + 1 powers cancel exactly past the step.
    first = snap(below + 0.02 * gaps, size)
    spacing = snap(0.96 * gaps / k, size)
    duration = problem.horizon / (math.ceil(len(gaps) * (k + 1) / problem.width) + lifted)
    with np.errstate(all="ignore"):
        v = rises / (math.factorial(k) * spacing**k * duration)
    if not np.isfinite(v).all():
        return None
    v = np.outer(round_bits(v, 53 - k), [(-1) ** j * math.comb(k, j) for j in range(k + 1)])
    knots = (first[:, None] + spacing[:, None] * np.arange(k + 1)).ravel()
    steps = pack(np.outer(v, axes.u), axes.a, -knots, problem.width, duration)
    if lifted:
        steps = pack(gain[None] / duration, axes.u / far, [offset], 1, duration).concatenate(steps)
    return duration * np.abs(v).ravel() @ (h[-1] - knots) ** k, steps
