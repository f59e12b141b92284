"""Neurons that accelerate the points, and their closed-form flow."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from reluode._backend.products import contract
from reluode._base import balls
from reluode._base.balls import Balls
from reluode.fields.activations import Activation
from reluode.fields.base import ClosedForm, Durations, Field, Params, State
from reluode.fields.neural.commutation import first_coupled_layer
from reluode.fields.neural.neurons import RELU, Neurons
from reluode.fields.neural.relu_flow import heights


@dataclass(frozen=True)
class Momentum(Field):
    """x″ = Σ_p w_p σ(a_p·x + b_p), on the state (x, x′) of twice the neurons' dimension."""

    force: Neurons = RELU
    amplitude: ClassVar[str] = "w"

    def __call__(self, params: Params, x: State) -> State:
        position, velocity = jnp.split(x, 2)
        return jnp.concatenate([velocity, self.force(params, position)])

    def dimension(self, params: Params) -> int:
        return 2 * self.force.dimension(params)

    @property
    def sigma(self) -> Activation:
        return self.force.activation

    @property
    def closed_form(self) -> ClosedForm | None:
        return MomentumFlow() if self.force == RELU else None

    def require_shapes(self, params: Params) -> None:
        self.force.require_shapes(params)

    def describe(self) -> dict[str, Any]:
        return self.force.describe() | {"field": "momentum"}

    def __str__(self) -> str:
        return f"{self.force} with momentum"


@dataclass(frozen=True)
class MomentumFlow(ClosedForm):
    """If every a_i·w_j is 0, heights move at constant speed, so the force is linear in time."""

    condition: ClassVar[str] = "with momentum every a_i·w_j must be 0"

    def constrained(self, params: Params) -> tuple[str, ...]:
        return "w", "a"

    def first_failure(self, params: Params, durations: Durations) -> Int[Array, ""] | int:
        return first_coupled_layer(params["w"], params["a"], durations, shears=True)

    def prepare(self, params: Params, durations: Durations) -> Params:
        return {**params, "duration": durations}

    def step(self, layer: Params, state: State) -> State:
        x, v = jnp.split(state, 2)
        t = layer["duration"]
        first = heights(layer, x)
        last = first + t * contract(layer["a"], v)
        crosses = (first > 0) != (last > 0)
        crossing = t * first / jnp.where(crosses, first - last, 1)
        begin = jnp.where(crosses & (last > 0), crossing, 0)
        end = jnp.where(crosses & (first > 0), crossing, t)
        low = jax.nn.relu(first)
        high = jax.nn.relu(last)
        span = end - begin
        impulse = span * (low + high) / 2
        travel = impulse * (t - end) + span**2 * (2 * low + high) / 6
        w = layer["w"].T
        return jnp.concatenate([x + t * v + contract(w, travel), v + contract(w, impulse)])

    def on_balls(self, params: Params, durations: Durations) -> list[balls.BallMap]:
        arrays = map(balls.exactly, (params["w"], params["a"], params["b"], durations))
        return [functools.partial(_ball_step, *layer) for layer in zip(*arrays, strict=True)]


def _ball_step(w: Balls, a: Balls, b: Balls, t: Any, state: Balls) -> Balls:
    """The force is enclosed by its range over the layer, which is tight while heights stay put."""
    x, v = np.split(state, 2, 1)
    first = x @ a.T + b
    force = balls.each(lambda p, q: p.union(q).max(0), first, first + (v @ a.T) * t) @ w
    return np.hstack([x + v * t + force * (t * t / 2), v + force * t])
