"""The closed-form flow of σᵏ for k > 1, in which s′ = c sᵏ blows up in finite time if c > 0."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._backend.products import contract
from reluode._base import balls
from reluode._base.balls import Balls
from reluode._base.special import exprel, logrel
from reluode.fields.base import Durations, Params, State
from reluode.fields.neural.relu_flow import CommutingNeurons, heights


@dataclass(frozen=True)
class PowerFlow(CommutingNeurons):
    k: int

    def _exhaustion(self, layer: Params, x: State) -> tuple[Array, Array]:
        """σ(s), and the layer's duration as a share z of the time to blow-up, for each neuron."""
        s = jax.nn.relu(heights(layer, x))
        return s, (self.k - 1) * layer["exponent"][:, None] * s ** (self.k - 1)

    def step(self, layer: Params, x: State) -> State:
        """s(t) = s (1 − z)^{−1/(k−1)}, in a form that is accurate for a shear. NaN if z ≥ 1."""
        s, z = self._exhaustion(layer, x)
        speedup = logrel(jnp.where(z < 1, z, 0))
        reach = layer["duration"] * s**self.k * speedup * exprel(z * speedup / (self.k - 1))
        return x + contract(layer["w"].T, jnp.where(z < 1, reach, jnp.nan))

    def blow_up_time(self, layers: Params, x: State) -> Float[Array, " N"]:
        def advance(x: State, layer: Params) -> tuple[State, Array]:
            return self.step(layer, x), self._exhaustion(layer, x)[1].max(0)

        z = jax.lax.scan(advance, x, layers)[1]
        lengths = jnp.abs(layers["duration"])[:, None]
        starts = jnp.cumsum(lengths, 0) - lengths
        return jnp.where(z >= 1, starts + lengths / z, jnp.inf).min(0)

    def on_balls(self, params: Params, durations: Durations) -> list[balls.BallMap]:
        arrays = map(balls.exactly, (params["w"], params["a"], params["b"], durations))
        return [functools.partial(self._ball_step, *layer) for layer in zip(*arrays, strict=True)]

    def _ball_step(self, w: Balls, a: Balls, b: Balls, t: Any, x: Balls) -> Balls:
        from flint import arb

        def reach(s: Any, c: Any) -> Any:
            """∫ s(τ)ᵏ dτ, which is (s(t) − s)/c, and lies between t·sᵏ and t·s(t)ᵏ."""
            s = s.max(0)
            k = self.k
            left = 1 - (k - 1) * c * t * math.prod([s] * (k - 1))
            # Past the blow-up the formula comes back from infinity, but the flow does not.
            last = s * left ** (arb(-1) / (k - 1)) if left > 0 else arb("nan")
            return t * math.prod([s.union(last)] * k) if c.contains(0) else (last - s) / c

        return x + balls.each(reach, x @ a.T + b, (a * w).sum(1)) @ w
