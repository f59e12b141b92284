"""Rules for derivatives that must take another route than the value does."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from reluode._base.errors import ReluodeError
from reluode._base.floats import is_traced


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
