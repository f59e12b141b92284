"""Error-free floating-point arithmetic, in NumPy on concrete arrays and in JAX under a trace.

Shears reach amplitudes of 1e10 and more and cancel almost entirely, so their sums and their
products a·w cannot be left to ordinary rounding.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

EPS = float(np.finfo(np.float64).eps)

T = TypeVar("T")
# A NumPy array on the host, and a JAX array under a trace. Type checkers cannot tell which.
Numbers = Any


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(value: Any) -> Numbers:
    """An array, left where it is: on a device, under a trace, or else on the host."""
    if isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def backend(*arrays: Any) -> tuple[Numbers, ...]:
    """`(xp, *arrays)`: jax.numpy under a trace, else NumPy, which compiles nothing."""
    xp = jnp if is_traced(arrays) else np
    return xp, *(xp.asarray(array) for array in arrays)


def while_loop(
    xp: ModuleType, go_on: Callable[[T], ArrayLike], body: Callable[[T], T], state: T
) -> T:
    """`jax.lax.while_loop` under a trace, and Python's own loop on the host."""
    if xp is not np:
        return jax.lax.while_loop(go_on, body, state)
    while go_on(state):
        state = body(state)
    return state


def with_derivative(value: Numbers, like: Numbers) -> Numbers:
    """A rounded value, which is differentiated as the unrounded one."""
    return _substitute(value, like) if is_traced(like) else value


# Adding like − like would not do, as a fused multiply-add leaves its rounding error behind.
_substitute = jax.custom_jvp(lambda value, like: value)
_substitute.defjvp(lambda primals, tangents: (_substitute(*primals), tangents[1]))


def round_bits(x: Numbers, bits: Numbers) -> Numbers:
    """x rounded to `bits` significant bits. It has no derivative."""
    xp, x, bits = backend(x, bits)
    integer = np.dtype(f"i{x.dtype.itemsize}")
    unit = xp.ones((), integer) << (xp.finfo(x.dtype).nmant + 1 - bits).astype(integer)
    return ((x.view(integer) + (unit >> 1)) & -unit).view(x.dtype)


def exact_products(x: Numbers, y: Numbers) -> list[Numbers]:
    """Four arrays whose sum is exactly x·y: half-length factors multiply without rounding."""
    xp, x, y = backend(x, y)
    half = (xp.finfo(x.dtype).nmant + 1) // 2
    x_high = round_bits(x, half)
    y_high = round_bits(y, half)
    return [p * q for p in (x_high, x - x_high) for q in (y_high, y - y_high)]


def snap(x: Numbers, bound: Numbers) -> Numbers:
    """x rounded to a binary grid on which all sums up to `bound` are exact."""
    xp, x, bound = backend(x, bound)
    info = xp.finfo(x.dtype)
    step = xp.maximum(round_bits(bound, 1) * (2 * info.eps), info.tiny)
    return xp.round(x / step) * step


def accurate_dot(x: Numbers, y: Numbers) -> tuple[Numbers, Numbers]:
    """x·y over the last axis, good to the last bits, and whether it is exactly zero."""
    xp, x, y = backend(x, y)
    rest = xp.concatenate(exact_products(x, y), axis=-1)
    total = 0.0
    for _ in range(3):  # Three grids hold all the bits of a product of two floats.
        part = snap(rest, xp.abs(rest).sum(-1, keepdims=True))
        total = total + part.sum(-1)
        rest = rest - part
    return total + rest.sum(-1), (total == 0) & (rest == 0).all(-1)


def accurate_cumsum(*terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Running totals of the summed terms down axis 0, and a bound on their errors."""
    bound = sum(np.abs(term).sum(0, keepdims=True) for term in terms)
    coarse, fine, size = (np.zeros_like(terms[0]) for _ in range(3))
    for term in terms:
        part = snap(term, bound)
        coarse += part
        fine += term - part
        size += np.abs(term - part)
    total = np.cumsum(coarse, 0) + np.cumsum(fine, 0)
    return total, EPS * (np.abs(total) + (len(total) + len(terms)) * np.cumsum(size, 0))


def gentle_count(logarithm: float, dtype: Any) -> int:
    """In how many equal steps to scale by the factor with this logarithm. A neuron that scales
    loses as many digits to cancellation, so each step is mild enough to keep three quarters."""
    return math.ceil(4 * abs(logarithm) / -math.log(np.finfo(dtype).eps))


def gentle_factors(factor: float, dtype: Any = np.float64) -> list[float]:
    """`gentle_count` equal factors whose product is this one."""
    count = gentle_count(math.log(factor), dtype)
    return [factor ** (1 / count) for _ in range(count)]


def safe_norm(x: Numbers, axis: int) -> Numbers:
    """The Euclidean norm, with gradient 0 instead of NaN at the origin."""
    xp, x = backend(x)
    # Dividing by a power of two is exact, and keeps the squares from overflowing.
    size = round_bits(xp.abs(x if xp is np else jax.lax.stop_gradient(x)).max(axis) / 2, 1)
    size = xp.where((size > 0) & (size < xp.inf), size, 1)
    square = ((x / xp.expand_dims(size, axis)) ** 2).sum(axis)
    return size * xp.where(square == 0, 0, xp.sqrt(xp.where(square == 0, 1, square)))
