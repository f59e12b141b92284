"""Error-free floating-point arithmetic, in NumPy on concrete arrays and in JAX under a trace.

Shears reach amplitudes of 1e10 and more and cancel almost entirely, so their sums and their
products a·w cannot be left to ordinary rounding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

EPS = float(np.finfo(np.float64).eps)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(value: Any) -> Any:
    """An array, left where it is: on a device, under a trace, or else on the host."""
    if isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def backend(*arrays: Any) -> tuple[Any, ...]:
    """`(xp, *arrays)`: jax.numpy under a trace, else NumPy, which compiles nothing."""
    xp = jnp if is_traced(arrays) else np
    return xp, *(xp.asarray(array) for array in arrays)


def round_bits(x: Any, bits: Any) -> Any:
    """x rounded to `bits` significant bits. It has no derivative."""
    xp, x, bits = backend(x, bits)
    integer = np.dtype(f"i{x.dtype.itemsize}")
    unit = xp.ones((), integer) << (xp.finfo(x.dtype).nmant + 1 - bits).astype(integer)
    return ((x.view(integer) + (unit >> 1)) & -unit).view(x.dtype)


def exact_products(x: Any, y: Any) -> list[Any]:
    """Four arrays whose sum is exactly x·y: half-length factors multiply without rounding."""
    xp, x, y = backend(x, y)
    half = (xp.finfo(x.dtype).nmant + 1) // 2
    x_high, y_high = round_bits(x, half), round_bits(y, half)
    return [p * q for p in (x_high, x - x_high) for q in (y_high, y - y_high)]


def snap(x: Any, bound: Any) -> Any:
    """x rounded to a binary grid on which all sums up to `bound` are exact."""
    xp, x, bound = backend(x, bound)
    info = xp.finfo(x.dtype)
    step = xp.maximum(round_bits(bound, 1) * (2 * info.eps), info.tiny)
    return xp.round(x / step) * step


def accurate_dot(x: Any, y: Any) -> tuple[Any, Any]:
    """x·y over the last axis, good to the last bits, and whether it is exactly zero."""
    xp, x, y = backend(x, y)
    rest = xp.concatenate(exact_products(x, y), axis=-1)
    total = 0.0
    for _ in range(3):  # three grids hold all the bits of a product of two floats
        part = snap(rest, xp.abs(rest).sum(-1, keepdims=True))
        total, rest = total + part.sum(-1), rest - part
    return total + rest.sum(-1), (total == 0) & (rest == 0).all(-1)


def accurate_cumsum(*terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Running totals of the summed terms down axis 0, and a bound on their errors."""
    bound = sum(np.abs(term).sum(0) for term in terms)
    coarse, fine, size = (np.zeros_like(terms[0]) for _ in range(3))
    for term in terms:
        part = snap(term, bound)
        coarse += part
        fine += term - part
        size += np.abs(term - part)
    total = np.cumsum(coarse, 0) + np.cumsum(fine, 0)
    return total, EPS * (np.abs(total) + (len(total) + len(terms)) * np.cumsum(size, 0))


def safe_norm(x: Any, axis: Any) -> Any:
    """The Euclidean norm, with gradient 0 instead of NaN at the origin."""
    xp, x = backend(x)
    square = (x * x).sum(axis)
    return xp.where(square == 0, 0, xp.sqrt(xp.where(square == 0, 1, square)))
