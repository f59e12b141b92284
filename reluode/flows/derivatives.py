"""Rules for derivatives that must take another route than the value does."""

from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree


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
