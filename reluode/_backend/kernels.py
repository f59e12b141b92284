"""Compiling loops of small operations for a CPU.

XLA runs each operation of a loop as a kernel of its own, and on small arrays the launches cost more
than the arithmetic. It can emit a whole call as one kernel, but by itself does so only for tiny
loops. Here a caller asks for that.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state, jaxprs_in_params

WIDE: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
SELF_CONTAINED = WIDE | {
    "xla_cpu_experimental_ynn_fusion_type": "",  # one kernel cannot call this library
    "xla_backend_optimization_level": 2,  # level 3 compiles for longer, and runs no faster
}
NAIVE_PRODUCT = 2**12  # multiplications up to which a matrix product needs no library

# Sorts, scatters, factorisations, callbacks and collectives are what this leaves out.
_PRIMITIVES = """
    abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate
    convert_element_type copy cos custom_jvp_call custom_vmap_call div dot_general dynamic_slice
    dynamic_update_slice eq erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le
    log log1p logistic lt lt_to max min mul ne neg not or pad pow random_bits random_fold_in
    random_split random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev
    rsqrt scan select_n shift_right_logical sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh tile transpose unstack while
"""
PRIMITIVES = frozenset(_PRIMITIVES.split())

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def at_top_level() -> bool:
    """Whether no JAX transformation is in progress."""
    return get_opaque_trace_state() == _TOP_LEVEL


def compiled(function: Callable[..., Any], *static: Hashable, small: bool) -> Callable[..., Any]:
    """`function` jitted, with its leading arguments fixed. A `small` one may become one kernel."""
    tuned = at_top_level() and jax.default_backend() == "cpu"
    return _jit(function, static, tuned, small and tuned)


def small_program(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator: `compiled` as small, with the first argument static."""

    @functools.wraps(function)
    def call(static: Hashable, *args: Any) -> Any:
        return compiled(function, static, small=True)(*args)

    return call


@functools.lru_cache(256)
def _jit(function: Callable[..., Any], static: tuple, tuned: bool, small: bool) -> Any:
    plain = functools.partial(function, *static)
    return _Fused(plain) if small else jax.jit(plain, compiler_options=WIDE if tuned else None)


class _Fused:
    """A program that is one kernel where its operations allow, and else compiles as usual."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # The mark goes on a second result, since XLA fails on a kernel with one large result.
        self.plain = jax.jit(lambda *args: (function(*args), jnp.zeros(())))
        self.program = jax.jit(self._marked, compiler_options=SELF_CONTAINED)

    def _marked(self, *args: Any) -> Any:
        result, mark = self.plain(*args)
        if fits_one_kernel(self.plain.trace(*args).jaxpr.jaxpr):
            mark = set_xla_metadata(mark, xla_cpu_small_call=True, inlineable=False)
        return result, mark

    def __call__(self, *args: Any) -> Any:
        try:
            return self.program(*args)[0]
        except jax.errors.JaxRuntimeError:  # the mark is no stable interface of XLA
            self.program = self.plain
            return self.plain(*args)[0]


def fits_one_kernel(jaxpr: Any) -> bool:
    return all(
        equation.primitive.name in PRIMITIVES
        and not _needs_blas(equation)
        and all(map(fits_one_kernel, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _needs_blas(equation: Any) -> bool:
    """Whether it is a sizeable product of two matrices, neither of them a vector."""
    if equation.primitive.name != "dot_general":
        return False
    summed, batch = equation.params["dimension_numbers"]
    shapes = [operand.aval.shape for operand in equation.invars]
    rows, columns = (
        math.prod(n for axis, n in enumerate(shape) if axis not in (*inner, *outer))
        for shape, inner, outer in zip(shapes, summed, batch, strict=True)
    )
    length = math.prod(shapes[0][axis] for axis in summed[0])
    return min(rows, columns) > 1 and rows * columns * length > NAIVE_PRODUCT
