"""Letting a function of a sample see all the points that a `vmap` hands it one at a time.

`vmap` hides its axis from the function and from its rule for derivatives. Only a primitive is told
about that axis, so the call is one.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from reluode._backend.embedding import jvp_of_primitive
from reluode._base.floats import is_traced
from reluode.flows.integrator import Points

Flat = Callable[..., Sequence[Array]]

_POOLED = Primitive("pooled_points")
_POOLED.multiple_results = True


def pooled(
    function: Callable[[PyTree, Points], Sequence[Array]], model: PyTree, x: Points, enough: int
) -> Sequence[Array]:
    """`function(model, x)`, whose values at each point must not depend on the other points.
    While there are fewer than `enough` points, a `vmap` over them alone adds its axis to x."""
    if not is_traced(x) or x.size >= enough * x.shape[-1]:
        return function(model, x)
    leaves, structure = jax.tree.flatten(model)
    # Known arrays stay out of the primitive, so that the function can still read their values.
    known = [None if is_traced(leaf) else leaf for leaf in leaves]

    def rebuilt(traced: Sequence[Array]) -> PyTree:
        rest = iter(traced)
        return jax.tree.unflatten(structure, [next(rest) if v is None else v for v in known])

    return _POOLED.bind(
        x,
        *filter(is_traced, leaves),
        function=lambda x, *traced: function(rebuilt(traced), x),
        again=lambda x, *traced: pooled(function, rebuilt(traced), x, enough),
    )


def _plain(*inputs: Array, function: Flat, again: Flat) -> Sequence[Array]:
    return function(*inputs)


def _types(*inputs: jax.core.ShapedArray, function: Flat, again: Flat) -> PyTree:
    return jax.make_jaxpr(function)(*inputs).out_avals


def _mapped(inputs: Sequence[Array], axes: Sequence[int], function: Flat, again: Flat) -> PyTree:
    if all(axis is None for axis in axes[1:]):
        results = again(jnp.moveaxis(inputs[0], axes[0], 0), *inputs[1:])
    else:
        results = jax.vmap(function, tuple(axes))(*inputs)
    return results, [0] * len(results)


_POOLED.def_impl(_plain)
_POOLED.def_abstract_eval(_types)
mlir.register_lowering(_POOLED, mlir.lower_fun(_plain))
batching.primitive_batchers[_POOLED] = _mapped
ad.primitive_jvps[_POOLED] = lambda primals, tangents, function, again: jvp_of_primitive(
    primals, tangents, function
)
