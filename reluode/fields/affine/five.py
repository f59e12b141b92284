"""The flows of the five fields, in floats and in ball arithmetic."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from reluode._base.balls import BallMap, Balls
from reluode._base.floats import Numbers
from reluode.fields.base import State

Ball = Any  # FLINT's `arb` and `arb_mat` have no type stubs.

# The fields Ax, Bx, e_m, (xᵐ)² e₁ and xᵐ·x, by their indices.
V1, V2, V3, V4, V5 = range(5)
AFFINE = (V1, V2, V3)


@dataclass(frozen=True)
class FiveFlow:
    """The flow of one of the five fields, counted from 0."""

    index: int

    def __call__(self, t: Array, x: State) -> State:
        if self.index == V5:  # No flow passes the pole at t·xᵐ = 1.
            return x / jnp.where(t * x[-1] < 1, 1 - t * x[-1], jnp.nan)[None]
        return jnp.stack(self.on(t, list(x)))

    def on(self, t: Numbers, x: list[Numbers]) -> list[Numbers]:
        """The formula on a list of coordinates, in any arithmetic. It ignores the pole."""
        if self.index == V3:
            return [*x[:-1], x[-1] + t]
        if self.index == V4:
            return [x[0] + t * (x[-1] * x[-1]), *x[1:]]
        if self.index == V5:
            weight = 1 - x[-1] * t
            return [v / weight for v in x]
        # A and B have one diagonal each, so the series of their exponentials end.
        shift = -1 if self.index == V1 else 1
        rows = list(x)
        term = dict(enumerate(x))
        for k in range(1, len(x)):
            term = {
                j + shift: v * (t * (1 if self.index == V1 else j + 1) / k)
                for j, v in term.items()
                if 0 <= j + shift < len(x)
            }
            for i, v in term.items():
                rows[i] = rows[i] + v
        return rows


@functools.cache
def _generator(index: int, m: int) -> Ball:
    """V₁, V₂ or V₃ as a matrix that acts on (x, 1)."""
    from flint import arb_mat

    matrix = np.zeros((m + 1, m + 1), int)
    if index == V1:
        matrix[:m, :m] = np.eye(m, k=1)
    elif index == V2:
        matrix[:m, :m] = np.diag(np.arange(1, m), -1)
    else:
        matrix[m - 1, m] = 1
    return arb_mat(matrix.tolist())


@dataclass(eq=False)
class _Frame:
    """An affine map that has not yet been applied to the points: the frame `before`, and then a
    flow of V₁, V₂ or V₃. The matrix `map` acts on (x, 1), and `back` is its inverse."""

    map: Ball
    back: Ball
    before: "_Frame | None" = None
    index: int = -1
    time: Ball = None
    # Controls take the same turns again and again, so each frame remembers those that follow it.
    after: dict[tuple[int, Any], "_Frame"] = field(default_factory=dict)

    @classmethod
    def identity(cls, m: int) -> "_Frame":
        one = _generator(V1, m) ** 0
        return cls(one, one)

    @functools.cached_property
    def rows(self) -> Balls:
        return np.array(self.map.tolist()[:-1])

    @functools.cached_property
    def direction(self) -> Balls:
        """The direction that the map turns into e₁."""
        return np.array([self.back[i, 0] for i in range(len(self.rows))])

    def then(self, index: int, time: Ball) -> "_Frame":
        # A flow that undoes the last one cancels exactly, so the balls of the frame do not grow.
        if self.before is not None and index == self.index:
            total = self.time + time
            return self.before if total.is_zero() else self.before.then(index, total)
        key = index, (time.mid().man_exp(), time.rad().man_exp())
        if key not in self.after:
            step = _generator(index, self.map.nrows() - 1) * time
            moved = step.exp() * self.map
            back = self.back * (-step).exp()
            self.after[key] = _Frame(moved, back, self, index, time)
        return self.after[key]


def on_balls(indices: list[int], times: Balls, m: int) -> Iterator[BallMap]:
    """Layers of the five fields as maps of balls. A point that may meet a pole becomes NaN.

    Taken one by one, the layers would widen the balls by a bit or two each. So affine layers are
    multiplied together and held back, and layers of V₄ and V₅ whose V₅ times add up to 0 act as
    one shear, in the frame of what has been held back.
    """
    from flint import arb

    frame = _Frame.identity(m)
    k = 0
    while k < len(indices):
        if indices[k] in AFFINE:
            frame = frame.then(indices[k], times[k])
            k += 1
            continue
        total = arb(0)
        reached = []
        terms = []
        while k < len(indices) and indices[k] not in AFFINE:
            if indices[k] == V5:
                total = total + times[k]
                reached.append(total)
            else:
                terms.append((times[k], total))
            k += 1
        yield functools.partial(_shear, frame.rows[-1], frame.direction, terms, reached)
        if not total.is_zero():
            yield functools.partial(_project, frame.rows, total)
            frame = _Frame.identity(m)
    yield functools.partial(_project, frame.rows, arb(0))


def _affine(row: Balls, x: Balls) -> Balls:
    """row·(x, 1). Most entries are exactly 0 or 1, and cost nothing."""
    parts = [v if c == 1 else v * c for c, v in zip(row, x.T, strict=False) if not c.is_zero()]
    if not row[-1].is_zero():
        parts.append(row[-1])
    return sum(parts[1:], parts[0])


def _shear(
    height: Balls, direction: Balls, terms: list[tuple[Ball, Ball]], reached: list[Ball], x: Balls
) -> Balls:
    """x + direction·h²·Σ s/(1 − th) over the terms (s, t), where no time reached has th ≥ 1."""
    from flint import arb

    h = _affine(height, x)
    lost = np.zeros(len(x), bool)
    # The nearest pole on each side decides, as V₅ takes its time through every value between.
    latest = max((t.upper() for t in reached), default=0)
    earliest = min((t.lower() for t in reached), default=0)
    if latest > 0:
        lost |= ~(h < 1 / latest).astype(bool)
    if earliest < 0:
        lost |= ~(h > 1 / earliest).astype(bool)
    if terms:
        first, *rest = (s / t / (1 / t - h) if t != 0 else s / (1 - h * t) for s, t in terms)
        shift = h * h * sum(rest, first)
        for i, c in enumerate(direction):
            if not c.is_zero():
                x[:, i] += shift if c == 1 else shift * c
    x[lost] = arb("nan")
    return x


def _project(affine: Balls, time: Ball, x: Balls) -> Balls:
    """The affine map, and then V₅, whose pole `_shear` has already ruled out."""
    coordinates = [_affine(row, x) for row in affine]
    return np.stack(coordinates if time.is_zero() else FiveFlow(V5).on(time, coordinates), 1)
