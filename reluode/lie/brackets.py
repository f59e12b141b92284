"""Lie brackets of JAX functions, straight from the definition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from reluode.fields.affine.systems import VectorField, VectorFields
from reluode.lie.words import Bracket


def lie_bracket(u: VectorField, v: VectorField) -> VectorField:
    """[U, V] = DV·U − DU·V, as a function that composes, jits and vmaps.

    Args:
        u: The field U, as a JAX function from Rᵐ to Rᵐ.
        v: The field V.

    Returns:
        The bracket, as a function of one point.
    """

    def along(f: VectorField, g: VectorField, x: Array) -> Array:
        return (jax.jacfwd(lambda z: jnp.asarray(f(z), z.dtype))(x) * jnp.asarray(g(x))).sum(-1)

    def bracket(x: ArrayLike) -> Array:
        x = jnp.asarray(x) * 1.0
        return along(v, u, x) - along(u, v, x)

    return bracket


def generators(fields: VectorFields) -> VectorFields:
    """The fields from which brackets are formed: the V_i and, last, the drift if there is one."""
    if fields.drift is None:
        return fields
    drift = fields.drift_polynomial
    polynomials = (*fields.polynomials, drift) if fields.polynomials and drift else None
    return VectorFields((*fields, fields.drift), fields.m, None, polynomials, fields.radius)


def bracket_field(fields: VectorFields | Sequence[VectorField], bracket: Bracket) -> VectorField:
    """An iterated bracket such as (0, (0, 1)), by nesting. Each level costs several times the
    last; `bracket_values` evaluates many long brackets at once.

    Args:
        fields: A system, or a list of JAX functions.
        bracket: A field's index, counted from 0, or a pair of brackets. A drift has the index −1.

    Returns:
        The bracket, as a function of one point.
    """
    if not isinstance(bracket, tuple):
        field = (generators(fields) if isinstance(fields, VectorFields) else fields)[bracket]
        return lambda x: jnp.asarray(field(x))
    return lie_bracket(bracket_field(fields, bracket[0]), bracket_field(fields, bracket[1]))


def stacked(fields: VectorFields, n: int) -> VectorFields:
    """The system on (Rᵐ)ⁿ in which n copies of each field move n points at once.

    Args:
        fields: The system that moves one point.
        n: The number of points.

    Returns:
        A system of dimension n·m, with a drift if `fields` has one.
    """

    def copies(v: VectorField) -> VectorField:
        return lambda x: jax.vmap(lambda z: jnp.asarray(v(z)))(x.reshape(n, fields.m)).ravel()

    drift = None if fields.drift is None else copies(fields.drift)
    return VectorFields(tuple(map(copies, fields)), n * fields.m, drift=drift)
