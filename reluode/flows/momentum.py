"""The closed-form flow of x″ = Σ w σ(a·x + b), for layers in which every a_i·w_j is 0."""

import jax
import jax.numpy as jnp

from reluode.fields import Params, State, contract


def step(layer: Params, state: State) -> State:
    """Heights then move at constant speed, so the force is linear in time while it acts."""
    (x, v), t = jnp.split(state, 2), layer["time"][:, None]
    first = contract(layer["a"], x) + layer["b"][:, None]
    last = first + t * contract(layer["a"], v)
    crosses = (first > 0) != (last > 0)
    crossing = t * first / jnp.where(crosses, first - last, 1)
    begin, end = (
        jnp.where(crosses & (last > 0), crossing, 0),
        jnp.where(crosses & (first > 0), crossing, t),
    )
    low, high, span = jax.nn.relu(first), jax.nn.relu(last), end - begin
    impulse = span * (low + high) / 2
    travel = impulse * (t - end) + span**2 * (2 * low + high) / 6
    return jnp.concatenate(
        [x + t[0] * v + contract(layer["w"].T, travel), v + contract(layer["w"].T, impulse)]
    )
