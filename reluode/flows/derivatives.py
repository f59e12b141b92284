"""Rules for derivatives that must take another route than the value does."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS, is_traced
from reluode.fields import State
from reluode.fields.affine.systems import VectorField, VectorFields

# This step off 0 is far below any unit, and yet the powers in a second derivative do not overflow.
OFF_ZERO = 1e-60


def moves(tangents: PyTree) -> bool:
    """Whether any of these inputs is being differentiated."""
    return not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents))


def partial_jvp(
    function: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[PyTree, PyTree]:
    """`jax.jvp` in only those inputs that are being differentiated."""
    leaves, structure = jax.tree.flatten(tuple(primals))
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tuple(tangents))) if moves(t)}

    def of_moving(values: dict[int, PyTree]) -> PyTree:
        return function(
            *jax.tree.unflatten(structure, [values.get(i, v) for i, v in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def sided_velocity(fields: VectorFields, u: Array, x: State, extended: bool = False) -> State:
    """The velocity under the inputs u. Where autodiff finds no finite derivative, as for ‖v‖v or
    √x at 0, the derivative is taken one rounding further on. The value stays as it is, except that
    `extended` fields are 0 where they have none, so that a trial path can come back from there."""
    return fields({"u": u}, x) if fields.smooth else _sided(fields, extended, u, x)


def _velocity(fields: VectorFields, extended: bool, u: Array, x: State) -> State:
    if not extended:
        return fields({"u": u}, x)

    def defined(field: VectorField) -> VectorField:
        def extension(point: Array) -> Array:
            fixed = jax.lax.stop_gradient(point)
            outside = jnp.isnan(jnp.asarray(field(fixed), point.dtype)).any()
            # A derivative in either mode must meet a selection after the NaN, to be rid of it.
            value = jnp.asarray(field(jnp.where(outside, fixed, point)), point.dtype)
            return jnp.where(outside, jnp.nan_to_num(jax.lax.stop_gradient(value)), value)

        return extension

    inputs = u.reshape(len(fields), 1, -1)
    velocity = (inputs * jax.vmap(defined(fields.values), 1, 2)(x)).sum(0)
    return velocity if fields.drift is None else velocity + jax.vmap(defined(fields.drift), 1, 1)(x)


_sided = jax.custom_jvp(_velocity, nondiff_argnums=(0, 1))


@_sided.defjvp
def _sided_jvp(
    fields: VectorFields, extended: bool, primals: tuple, tangents: tuple
) -> tuple[State, State]:
    velocity = functools.partial(_velocity, fields, extended)
    u, x = primals
    inputs, states = jax.lax.stop_gradient(primals)
    slope = jax.jvp(functools.partial(velocity, inputs), (states,), (jnp.ones_like(x),))[1]
    singular = ~jnp.isfinite(slope).all(0, keepdims=True)
    beside = x + jnp.where(singular, EPS * jnp.abs(states) + OFF_ZERO, 0)
    # A path leaves an infinite slope at once, but a step of fixed length would feel it throughout.
    steep = jnp.isinf(slope).any(0, keepdims=True) & extended
    changes = tangents[0], jnp.where(steep, 0, tangents[1])
    return _sided(fields, extended, u, x), jax.jvp(velocity, (u, beside), changes)[1]


def refusing(reason: str, tree: PyTree) -> PyTree:
    """The same tree, which refuses to be differentiated. Arrays that are known stay known."""
    return jax.tree.map(lambda leaf: _fixed(reason, leaf) if is_traced(leaf) else leaf, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed(reason: str, value: jax.Array) -> jax.Array:
    return value


@functools.partial(_fixed.defjvp, symbolic_zeros=True)
def _refuse(reason: str, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    if moves(tangents):
        raise ReluodeError(reason)
    return primals[0], tangents[0]
