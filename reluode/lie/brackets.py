"""Lie brackets of JAX functions, straight from the definition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.lie.words import Bracket


def lie_bracket(u: VectorField, v: VectorField) -> VectorField:
    """[U, V] = DV·U − DU·V, as a function that composes, jits and vmaps."""

    def along(f: VectorField, g: VectorField, x: Array) -> Array:
        return (jax.jacfwd(lambda z: jnp.asarray(f(z), z.dtype))(x) * jnp.asarray(g(x))).sum(-1)

    def bracket(x: ArrayLike) -> Array:
        x = jnp.asarray(x) * 1.0
        return along(v, u, x) - along(u, v, x)

    return bracket


def bracket_field(fields: VectorFields | Sequence[VectorField], bracket: Bracket) -> VectorField:
    """An iterated bracket such as (0, (0, 1)), by nesting. Each level costs several times the
    last; `bracket_values` evaluates many long brackets at once."""
    if not isinstance(bracket, tuple):
        return lambda x: jnp.asarray(fields[bracket](x))
    return lie_bracket(bracket_field(fields, bracket[0]), bracket_field(fields, bracket[1]))


def stacked(fields: VectorFields, n: int) -> VectorFields:
    """The system on (Rᵐ)ⁿ in which n copies of each field move n points at once."""

    def copies(v: VectorField) -> VectorField:
        return lambda x: jax.vmap(lambda z: jnp.asarray(v(z)))(x.reshape(n, fields.m)).ravel()

    return as_fields([copies(v) for v in fields], n * fields.m)
