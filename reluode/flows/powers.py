"""The closed-form flow of σᵏ, k > 1, in which s′ = c sᵏ blows up in finite time if c > 0."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from reluode.fields import Params, State, contract
from reluode.flows.special import exprel, logrel


def exhaustion(k: int, layer: Params, x: State) -> tuple[Array, Array]:
    """σ(s), and the layer's duration as a share of the time to blow-up, for each neuron."""
    s = jax.nn.relu(contract(layer["a"], x) + layer["b"][:, None])
    return s, (k - 1) * layer["z"][:, None] * s ** (k - 1)


def step(k: int, layer: Params, x: State) -> State:
    """s(t) = s (1 − z)^{−1/(k−1)}, written so that it stays accurate for a shear. NaN if z ≥ 1."""
    s, z = exhaustion(k, layer, x)
    stretch = logrel(jnp.where(z < 1, z, 0))
    reach = layer["time"][:, None] * s**k * stretch * exprel(z * stretch / (k - 1))
    return x + contract(layer["w"].T, jnp.where(z < 1, reach, jnp.nan))


def blow_up(k: int, layers: Params, x: State) -> Array:
    def advance(carry: tuple[State, Array, Array], layer: Params) -> tuple[Any, None]:
        x, now, first = carry
        z, duration = exhaustion(k, layer, x)[1].max(0), layer["time"].max()
        first = jnp.minimum(first, jnp.where(z >= 1, now + duration / z, jnp.inf))
        return (step(k, layer, x), now + duration, first), None

    return jax.lax.scan(advance, (x, jnp.zeros((), x.dtype), jnp.full_like(x[0], jnp.inf)), layers)[
        0
    ][2]
