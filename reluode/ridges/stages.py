"""Stages, which are neurons that wait to be put in layers, and the stages that change units."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from reluode._base.floats import gentle_factors, round_bits
from reluode._base.special import logrel
from reluode.control import Control
from reluode.control.layers import Scheme
from reluode.fields import RELU
from reluode.ridges.chain import Vector

# The speeds of an oblique shear keep this many bits. With a short direction, the stored a·w is
# then exactly 0.
SPEED_BITS = 24

Vectors = Float[np.ndarray, "*n d"]


class Stage(NamedTuple):
    """Neurons with the normals `a` and the biases `b`. Each one's `push` is its w times the time
    for which it acts. They share layers if they `commute`. Oblique shears give the `direction` of
    all their pushes."""

    a: Vectors
    b: Vector
    push: Float[np.ndarray, "n d"]
    commute: bool = True
    direction: Vector | None = None

    @classmethod
    def moving(cls, a: Vector, b: Vector, moves: Float[np.ndarray, "n d"]) -> "Stage":
        """ReLU neurons whose flows are x ↦ x + move·σ(a·x + b), one after another."""
        # In the time t a neuron moves a point by w σ t (eᶜᵗ − 1)/(ct), where c = a·w.
        return cls(a, b, moves * logrel(-(moves @ a))[:, None], commute=False)

    def layers(self, width: int) -> int:
        return math.ceil(len(self.b) / width) if self.commute else len(self.b)


def translation(shift: Vector) -> Stage:
    """x ↦ x + shift, by a neuron that is on everywhere."""
    return Stage(0 * shift, np.ones(1), shift[None])


def scaling(axes: Vectors, knots: Vector, factors: Vector, scheme: Scheme = "ode") -> Stage:
    """Beyond each knot on a different signed axis, multiply the distance from it by a factor."""
    growth = factors - 1 if scheme == "euler" else np.log(factors)
    return Stage(axes, -axes.sum(1) * knots, growth[:, None] * axes)


def squashing(
    squashes: Iterable[tuple[int, int, float, float]], d: int, dtype: np.dtype, scheme: Scheme
) -> list[Stage]:
    """`scaling` by rows (axis, side, knot, factor), in gentle steps. Steps on the same side of
    different axes commute, so the k-th of each share a stage."""
    steps = collections.defaultdict(list)
    done: collections.Counter[tuple[int, int]] = collections.Counter()
    for axis, side, knot, factor in squashes:
        for gentle in gentle_factors(factor, dtype):
            steps[side, done[axis, side]].append((side * np.eye(1, d, axis)[0], knot, gentle))
            done[axis, side] += 1
    columns = (map(np.array, zip(*rows, strict=True)) for rows in steps.values())
    return [scaling(axes, knots, factors, scheme) for axes, knots, factors in columns]


def layer_count(stages: Sequence[Stage], width: int) -> int:
    return sum(stage.layers(width) for stage in stages)


def layers_of(stages: Sequence[Stage], width: int, duration: float) -> dict[str, np.ndarray]:
    """The parameters of layers that each last so long. Idle neurons fill up the layers."""
    d = stages[0].push.shape[1]
    rows = np.zeros((layer_count(stages, width) * width, 2 * d + 1))
    begin = 0
    for stage in stages:
        w = stage.push / duration
        if (direction := stage.direction) is not None:
            pivot = np.abs(direction).argmax()
            speeds = w[:, pivot] / direction[pivot]
            w = np.outer(round_bits(speeds, SPEED_BITS), direction)
        places = begin + np.arange(len(w)) * (1 if stage.commute else width)
        rows[places] = np.column_stack([w, np.broadcast_to(stage.a, w.shape), stage.b])
        begin += stage.layers(width) * width
    layers = rows.reshape(-1, width, 2 * d + 1)
    return {"w": layers[..., :d], "a": layers[..., d:-1], "b": layers[..., -1]}


def control_of(stages: Sequence[Stage], width: int, horizon: float) -> Control:
    """The ReLU control that does the stages in turn, in layers of equal duration."""
    count = layer_count(stages, width)
    durations = np.full(count, horizon / count)
    params = layers_of(stages, width, durations[0])
    return Control(jax.device_put(params), jax.device_put(durations), RELU)
