"""Derivatives from a function's values alone, each with an estimate of its own error."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from reluode._base.floats import EPS

Vector = Float[np.ndarray, " n"]
Groups = Sequence[Int[np.ndarray, " k"]]
Function = Callable[[Vector], float]

STEP = 1e-6  # This is the first step of a central difference, relative to its parameter.
RESOLUTION = 1e-4  # A difference measures a derivative if its relative error is below this.
TINY = float(np.finfo(float).tiny)

# A second difference shows the truncation error of the first. The ratio of their steps is no whole
# number, so that coarsely rounded values cannot agree by chance.
FAR_RATIO = 1.9319
TRUNCATION_SAFETY = 3  # Their gap only estimates that error, so it is taken so many times.
ROUNDINGS = 30  # A value of f is taken to be off by up to so many roundings.
SHRINKAGE = 16  # A step is divided by this while truncation dominates, which then falls 256-fold.
GROWTH = 4  # It grows more gently while rounding dominates, so as not to pass the best step.
LEAST_SHARE = 1e-30  # At a parameter of 0, rounding sets no limit to the shrinking, so this does.

TAYLOR_STEPS = 0.1 * 0.5 ** np.arange(20)  # Each halves the last, so log₂ of a ratio is the slope.
TAYLOR_ROUNDINGS = 1e3  # A remainder must exceed so many roundings to have a trustworthy ratio.
TAYLOR_RATIOS = 5  # The slope is the median of the last so many, where higher orders matter least.


class Difference(NamedTuple):
    """A central difference. Its `noise` adds rounding to the change when the step grows, and is
    `rounded` if rounding is the larger part."""

    value: float
    noise: float
    rounded: bool

    @property
    def resolved(self) -> bool:
        return self.noise < RESOLUTION * abs(self.value)


def _central(f: Function, theta: Vector, i: int, step: float) -> Difference:
    points = theta[i] + step * np.array([1, FAR_RATIO, -1, -FAR_RATIO])
    values = np.array([f(np.where(np.arange(len(theta)) == i, p, theta)) for p in points])
    near, far = (values[:2] - values[2:]) / (points[:2] - points[2:])
    truncation = TRUNCATION_SAFETY * abs(near - far)
    rounding = ROUNDINGS * EPS * np.abs(values).max() / step
    return Difference(near, truncation + rounding + TINY, truncation <= rounding)


def gradient(
    f: Function, theta: Vector, steps: Vector, groups: Groups, hint: Vector, growth: float
) -> tuple[Vector, Vector, Vector]:
    """The partial derivatives at the places in `groups` (NaN elsewhere), their noise, and `steps`
    as shortened where f varies faster. No effort is spent on one that comes out as its `hint`,
    and a step that has grown by the factor `growth` grows no further."""
    values, noise = np.full((2, len(theta)), np.nan)
    steps = steps.copy()
    found = {}
    for group in groups:
        for i in group:
            found[i], steps[i] = _shortened(f, theta, i, steps[i])
            values[i], noise[i], _ = found[i]
    # A large constant in f swamps short steps, so they grow until curvature takes over.
    goals = RESOLUTION * scales(np.abs(values) - noise, groups, steps, 0)
    for i, best in found.items():
        step = steps[i]
        longest = min(max(abs(theta[i]), 1), growth * steps[i])
        while best.rounded and best.noise > goals[i] and best.value != hint[i] and step < longest:
            step *= GROWTH
            trial = _central(f, theta, i, step)
            if not trial.noise < best.noise:
                break
            best = trial
        values[i], noise[i], _ = best
    return values, noise, steps


def _shortened(f: Function, theta: Vector, i: int, first_step: float) -> tuple[Difference, float]:
    """The difference at the first step short enough to resolve it, and the step that suits the
    parameter's unit. If no step resolves it, they are those of the first step."""
    first = trial = _central(f, theta, i, first_step)
    step = first_step
    shortest = max(EPS * abs(theta[i]), LEAST_SHARE * first_step)
    while not (trial.rounded or trial.resolved) and step > shortest:
        step /= SHRINKAGE
        trial = _central(f, theta, i, step)
    if not trial.resolved:
        return first, first_step
    if trial.rounded:
        return trial, first_step
    # Truncation grows with the square of the step, and so reveals the parameter's unit.
    unit = step * np.sqrt(abs(trial.value) / trial.noise)
    return trial, min(first_step, STEP * unit)


def scales(sizes: Vector, groups: Groups, steps: Vector, floor: float) -> Vector:
    """What each derivative's error is relative to: the largest size in its group, or `floor` times
    the largest of all. A parameter in tiny units has a huge derivative, which must not excuse
    errors in the others, so the sizes are also compared in the units that their `steps` show."""
    sizes = np.where(np.isfinite(sizes), np.maximum(sizes, 0), 0)
    largest = np.zeros_like(sizes)
    least = floor * sizes.max()
    for group in groups:
        largest[group] = sizes[group].max(initial=least)
    return np.maximum(np.minimum(largest, (sizes * steps).max() / steps), TINY)


def taylor(f: Function, theta: Vector, claimed: Vector, direction: Vector) -> tuple[float, Vector]:
    """The remainders |f(θ + εv) − f(θ) − ε g·v|, and their slope at the least ε above rounding."""
    v = direction / max(np.linalg.norm(direction), 1)
    value = f(theta)
    remainders = np.abs([f(theta + e * v) - value - e * (claimed @ v) for e in TAYLOR_STEPS])
    rounding = TAYLOR_ROUNDINGS * EPS * (abs(value) + np.abs(claimed) @ np.abs(theta))
    clear = remainders[np.logical_and.accumulate(remainders > rounding) & np.isfinite(remainders)]
    if len(clear) <= 2:
        return np.nan, remainders
    slopes = np.log2(clear[:-1] / clear[1:])
    return float(np.median(slopes[-TAYLOR_RATIOS:])), remainders
