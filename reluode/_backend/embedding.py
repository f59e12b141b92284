"""One kernel inside the caller's own program, where no compiler option can be set.

Whether a function can be one kernel depends on its final shapes and devices, which `vmap` and
sharding change after it has been traced. So it is a primitive, which decides when it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from reluode._backend.kernels import as_one_kernel, compiles, fits_one_kernel, with_mark
from reluode._backend.processor import on_cpu

T = TypeVar("T")
Flat = Callable[..., Sequence[Array]]

_KERNEL = Primitive("one_kernel")
_KERNEL.multiple_results = True


def embedded(function: Callable[[], T]) -> T:
    """`function()`, as one kernel if the program around it ends up on one CPU device. Under `vmap`
    the kernel takes the members one after another, so that each stays in the cache."""
    if not on_cpu():
        return function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()

    def flat(*inputs: Array) -> Sequence[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, inputs)

    if fits_one_kernel(closed.jaxpr):
        results = _KERNEL.bind(*closed.consts, function=jax.jit(flat))
    else:
        results = flat(*closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _plain(*inputs: Array, function: Flat) -> Sequence[Array]:
    return function(*inputs)


def _types(*inputs: jax.core.ShapedArray, function: Flat) -> list[jax.core.AbstractValue]:
    return jax.make_jaxpr(function)(*inputs).out_avals


def _lower_for_cpu(context: mlir.LoweringRuleContext, *inputs: PyTree, function: Flat) -> PyTree:
    def kernel(*values: Array) -> PyTree:
        # XLA would copy a constant, such as the key 0, into the kernel, and then abort on the
        # argument that it left unused.
        return as_one_kernel(with_mark(function), *jax.lax.optimization_barrier(values))

    # An error in the caller's compilation could not be caught, so the kernel is tried alone first.
    shapes = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), list(context.avals_in))
    one_device = getattr(context.module_context.axis_context, "num_devices", None) == 1
    with jax.core.eval_context():
        possible = one_device and compiles(jax.jit(kernel), shapes)
    return mlir.lower_fun((lambda *v: kernel(*v)[0]) if possible else function)(context, *inputs)


def _over_members(inputs: Sequence[Array], axes: Sequence[int | None], function: Flat) -> PyTree:
    mapped = {i: jnp.moveaxis(inputs[i], k, 0) for i, k in enumerate(axes) if k is not None}

    @jax.jit
    def in_turn(*inputs: Array) -> Sequence[Array]:
        def one(member: dict[int, Array]) -> Sequence[Array]:
            return function(*(member.get(i, v) for i, v in enumerate(inputs)))

        return jax.lax.map(one, {i: inputs[i] for i in mapped})

    results = _KERNEL.bind(*(mapped.get(i, v) for i, v in enumerate(inputs)), function=in_turn)
    return results, [0] * len(results)


def jvp_of_primitive(primals: Sequence[Array], tangents: Sequence[Array], function: Flat) -> PyTree:
    """The rule for derivatives of a primitive that stands for `function`."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> Sequence[Array]:
        return function(*(values.get(i, v) for i, v in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


_KERNEL.def_impl(_plain)
_KERNEL.def_abstract_eval(_types)
mlir.register_lowering(_KERNEL, mlir.lower_fun(_plain))
mlir.register_lowering(_KERNEL, _lower_for_cpu, "cpu")
batching.primitive_batchers[_KERNEL] = _over_members
ad.primitive_jvps[_KERNEL] = jvp_of_primitive
