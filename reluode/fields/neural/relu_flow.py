"""The closed-form flow of ReLU neurons: x ↦ x + Σ_p w_p σ(s_p) t exprel(t a_p·w_p)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from reluode._backend.products import contract
from reluode._base.balls import BallMap
from reluode._base.floats import Numbers, accurate_dot, backend
from reluode._base.special import exprel
from reluode.fields.base import ClosedForm, Durations, Params, State
from reluode.fields.neural import runs
from reluode.fields.neural.commutation import first_coupled_layer


def heights(layer: Params, x: State) -> Float[Array, "P N"]:
    """s = a·x + b, for each neuron and point."""
    return contract(layer["a"], x) + layer["b"][:, None]


def orientation(a: Float[Numbers, "... d"]) -> Float[Numbers, "..."]:
    """The sign of each normal's first nonzero entry, which tells a from −a."""
    xp, a = backend(a)
    leading = xp.take_along_axis(a, (a != 0).argmax(-1)[..., None], -1)[..., 0]
    return xp.where(leading < 0, -1, 1).astype(a.dtype)


@jax.custom_jvp
def rate(a: Float[Array, "... d"], w: Float[Array, "... d"]) -> Float[Array, "..."]:
    """c = a·w. In a large oblique neuron, a plain dot product would be all rounding."""
    return accurate_dot(a, w)[0]


@rate.defjvp
def _rate_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    a, w = primals
    da, dw = tangents
    return rate(a, w), (da * w + a * dw).sum(-1)


class CommutingNeurons(ClosedForm):
    """A formula that adds up the neurons' own displacements, which is right if they commute."""

    condition: ClassVar[str] = "its neurons do not commute (a_i·w_j ≠ 0)"

    def constrained(self, params: Params) -> tuple[str, ...]:
        return ("w", "a") if params["b"].shape[-1] > 1 else ()

    def first_failure(self, params: Params, durations: Durations) -> Int[Array, ""] | int:
        return first_coupled_layer(params["w"], params["a"], durations)

    def prepare(self, params: Params, durations: Durations) -> Params:
        exponent = rate(params["a"], params["w"]) * durations[:, None]
        return {**params, "duration": durations, "exponent": exponent}


@dataclass(frozen=True)
class ReluFlow(CommutingNeurons):
    ridge_maps: ClassVar[bool] = True

    def prepare(self, params: Params, durations: Durations) -> Params:
        z = super().prepare(params, durations)["exponent"]
        # A gain that overflows must not reach frozen points, or their gradients, as 0·∞.
        overflow = z > math.log(jnp.finfo(z.dtype).max) - 1
        gain = durations[:, None] * exprel(jnp.where(overflow, 0, z))
        return {**params, "exponent": z, "gain": gain, "overflow": overflow}

    def step(self, layer: Params, x: State) -> State:
        s = heights(layer, x)
        reach = layer["gain"][:, None] * jax.nn.relu(s)
        reach = jnp.where(layer["overflow"][:, None] & (s > 0), jnp.inf, reach)
        return x + contract(layer["w"].T, reach)

    def on_balls(self, params: Params, durations: Durations) -> list[BallMap]:
        return [runs.on_balls(run) for run in runs.runs_of(params, durations)]
