"""Compiling loops of small operations for a CPU.

XLA runs each operation of a loop as a kernel of its own, and on small arrays the launches cost more
than the arithmetic. It can emit a whole call as one kernel, but by itself does so only for tiny
loops. Here a caller asks for that.
"""

import functools
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, get_opaque_trace_state, jaxprs_in_params
from jax.stages import Wrapped
from jaxtyping import Array, PyTree

from reluode._backend.processor import on_cpu
from reluode._backend.products import is_thin

LOG = logging.getLogger("reluode")
T = TypeVar("T")

WIDE: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
SELF_CONTAINED = WIDE | {
    "xla_cpu_experimental_ynn_fusion_type": "",  # One kernel cannot call this library.
    "xla_backend_optimization_level": 2,  # Level 3 compiles for longer, and runs no faster.
}
# A matrix product of up to this many multiplications needs no library.
NAIVE_PRODUCT = 2**12
# One core does a layer of up to this many neurons best.
NARROW = 64
# Up to this many layers compile within about a second when they are written out.
SHALLOW = 20
# On a CPU that is worth while once a layer's product takes this many multiplications. Training
# needs more, since it must win the time back within its own steps.
LAYER_WORK = 2**15
TRAINING_WORK = 2**21

# Sorts, scatters, factorisations, callbacks and collectives are what this leaves out.
_PRIMITIVES = """
    abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate
    convert_element_type copy cos custom_jvp_call custom_vmap_call device_put div dot_general
    dynamic_slice dynamic_update_slice eq erf_inv exp expm1 floor gather ge gt integer_pow iota
    is_finite jit le log log1p logistic lt lt_to max min mul ne neg not or pad pow random_bits
    random_fold_in random_split random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum
    rem reshape rev rsqrt scan select_n shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh tile transpose unstack while
"""
PRIMITIVES = frozenset(_PRIMITIVES.split())

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def at_top_level() -> bool:
    """Whether no JAX transformation is in progress."""
    return get_opaque_trace_state() == _TOP_LEVEL


def is_small(dimension: int, width: int, points: int) -> bool:
    """Whether a layer's products are all thin, so that a pass is fastest as one kernel."""
    return is_thin(dimension, points) and width <= NARROW


class LoopForm(NamedTuple):
    """How the adjoint goes through the layers. Each turn of a loop takes `unroll` of them. If the
    parameters' gradients are `deferred`, they are all summed at once after the loops."""

    unroll: int
    deferred: bool


def loop_form(depth: int, dimension: int, width: int, points: int, training: bool) -> LoopForm:
    """An accelerator pays for each launch and each turn of a loop. A wide network pays, on any
    device, for copying its activations to a tape and back, unless it has no loop at all."""
    cpu = on_cpu()
    if is_small(dimension, width, points):
        return LoopForm(1, False) if cpu else LoopForm(4, True)
    pays = not cpu or points * dimension * width >= (TRAINING_WORK if training else LAYER_WORK)
    return LoopForm(depth if pays and depth <= SHALLOW else 1, False)


def compiled(function: Callable[..., T], *static: Hashable, small: bool) -> Callable[..., T]:
    """`function` jitted, with its leading arguments fixed. A `small` one may become one kernel."""
    tuned = at_top_level() and on_cpu()
    return _jit(function, static, tuned, small and tuned)


def uncompiled(function: Callable[..., T], *static: Hashable, small: bool) -> Wrapped | None:
    """The jitted function behind `compiled` on a CPU, to compile ahead, unless it has been run."""
    program = compiled(function, *static, small=small)
    return program.program if isinstance(program, _Tuned) and not program.has_run else None


def small_program(function: Callable[..., T]) -> Callable[..., T]:
    """A decorator: `compiled` as small, with the first argument static."""

    @functools.wraps(function)
    def call(static: Hashable, *args: PyTree) -> T:
        return compiled(function, static, small=True)(*args)

    return call


@functools.lru_cache(256)
def _jit(function: Callable[..., T], static: tuple, tuned: bool, small: bool) -> Callable[..., T]:
    plain = functools.partial(function, *static)
    return _Tuned(plain, small) if tuned else jax.jit(plain)


class _Tuned(Generic[T]):
    """A program with our compiler options, which are no stable interface of XLA."""

    def __init__(self, function: functools.partial[T], small: bool) -> None:
        self.name = getattr(function.func, "__name__", "a program")
        self.plain = with_mark(function) if small else jax.jit(lambda *args: (function(*args), 0))
        options = SELF_CONTAINED if small else WIDE
        body = self._marked if small else self.plain
        self.program: Wrapped = jax.jit(body, compiler_options=options)
        self.has_run = False

    def _marked(self, *args: PyTree) -> tuple[T, Array]:
        fits = fits_one_kernel(self.plain.trace(*args).jaxpr.jaxpr)
        return as_one_kernel(self.plain, *args) if fits else self.plain(*args)

    def __call__(self, *args: PyTree) -> T:
        self.has_run = True
        try:
            return self.program(*args)[0]
        except jax.errors.JaxRuntimeError as error:
            # The options are to blame only if the program compiles without them and not with.
            if compiles(self.program, args) or not compiles(self.plain, args):
                raise
            LOG.warning(
                "XLA refused the options for %s, which will be slower: %s", self.name, error
            )
            self.program = self.plain
            return self.plain(*args)[0]


def with_mark(function: Callable[..., T]) -> Wrapped:
    """The function with a second result to mark, as XLA fails on a kernel with one large result."""
    return jax.jit(lambda *args: (function(*args), _mark(args)))


def as_one_kernel(program: Wrapped, *args: PyTree) -> tuple[PyTree, Array]:
    """Call a program made by `with_mark`, and ask XLA to emit the whole call as one kernel."""
    result, mark = program(*args)
    return result, set_xla_metadata(mark, xla_cpu_small_call=True, inlineable=False)


def _mark(args: tuple[PyTree, ...]) -> Array:
    """A number that reads every argument. XLA aborts on one kernel with an unused argument."""
    arrays = map(jnp.asarray, jax.tree.leaves(args))
    plain = (
        jax.random.key_data(v) if jnp.issubdtype(v.dtype, jax.dtypes.prng_key) else v
        for v in arrays
    )
    return sum((v.ravel()[0].astype(jnp.float32) == 0 for v in plain if v.size), jnp.int32(0))


def compiles(program: Wrapped, args: Sequence[PyTree]) -> bool:
    try:
        program.lower(*args).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in PRIMITIVES
        and not _needs_blas(equation)
        and all(map(fits_one_kernel, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _needs_blas(equation: JaxprEqn) -> bool:
    """Whether it is a sizeable product of two matrices, neither of them a vector."""
    if equation.primitive.name != "dot_general":
        return False
    summed, batch = equation.params["dimension_numbers"]
    shapes = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    rows, columns = (
        math.prod(n for axis, n in enumerate(shape) if axis not in (*inner, *outer))
        for shape, inner, outer in zip(shapes, summed, batch, strict=True)
    )
    length = math.prod(shapes[0][axis] for axis in summed[0])
    return min(rows, columns) > 1 and rows * columns * length > NAIVE_PRODUCT
