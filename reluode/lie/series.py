"""Power series in m variables, cut off at a total degree.

A series is an array whose first axis lists the coefficients by rising degree, so that cutting
it shorter is a slice. The arithmetic is done in NumPy, or in JAX under a trace.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int

from reluode._base.floats import Numbers, backend

Coefficients = Float[Numbers, "n ..."]
Indices = Int[np.ndarray, "..."]


def size(m: int, order: int) -> int:
    return math.comb(m + order, m)


@functools.cache
def exponents(m: int, order: int) -> Int[np.ndarray, "n m"]:
    choices = (itertools.combinations_with_replacement(range(m), k) for k in range(order + 1))
    return np.array([np.bincount(np.array(c, int), minlength=m) for c in itertools.chain(*choices)])


def _places(wanted: Int[np.ndarray, "... m"], m: int, order: int) -> Indices:
    known = {row.tobytes(): i for i, row in enumerate(exponents(m, order))}
    return np.reshape([known[row.tobytes()] for row in wanted.reshape(-1, m)], wanted.shape[:-1])


@functools.cache
def _pairs(m: int, order: int) -> tuple[Indices, Indices, Indices]:
    """The coefficients i and j whose product belongs to coefficient k, sorted by k."""
    e = exponents(m, order)
    partners = [size(m, order - degree) for degree in e.sum(1)]
    i, j = np.repeat(np.arange(len(e)), partners), np.concatenate(list(map(np.arange, partners)))
    k = _places(e[i] + e[j], m, order)
    by_k = np.argsort(k, kind="stable")
    return i[by_k], j[by_k], k[by_k]


def product(
    a: Coefficients, b: Coefficients, m: int, order: int, times: Callable = operator.mul
) -> Coefficients:
    """The Cauchy product, for any bilinear `times` that maps over the first axis."""
    i, j, k = _pairs(m, order)
    terms = times(a[i], b[j])
    if isinstance(terms, np.ndarray):
        return np.add.reduceat(terms, np.flatnonzero(np.diff(k, prepend=-1)), 0)
    return jax.ops.segment_sum(terms, k, size(m, order), indices_are_sorted=True)


@functools.cache
def _raised(m: int, order: int) -> tuple[Indices, Indices]:
    """For each variable and each coefficient below the order: the one above it, and its power."""
    lower = exponents(m, order - 1)
    return _places(lower + np.eye(m, dtype=int)[:, None], m, order), lower.T + 1


def gradient(a: Coefficients, m: int, order: int) -> Coefficients:
    """The m partial derivatives, each one order shorter, along a new first axis."""
    places, powers = _raised(m, order)
    return a[places] * powers.reshape(*powers.shape, *(1,) * (a.ndim - 1)).astype(a.dtype)


def integrate(value: Numbers, partials: Numbers, m: int, order: int) -> Coefficients:
    """The series with this constant term and this `gradient`."""
    (places, powers), (xp, value, partials) = _raised(m, order), backend(value, partials)
    first = np.unique(places, return_index=True)[1]
    divisors = powers.ravel()[first].reshape(-1, *(1,) * value.ndim).astype(value.dtype)
    return xp.concatenate([value[None], partials.reshape(-1, *value.shape)[first] / divisors])


def bracket(u: Coefficients, v: Coefficients, m: int, order: int) -> Coefficients:
    """[U, V] to this order, from fields [coefficients, m, ...] known to one more."""

    def along(f: Coefficients, g: Coefficients) -> Coefficients:
        partials = gradient(f, m, order + 1)
        return sum(product(partials[j], g[:, j, None], m, order) for j in range(m))

    return along(v, u) - along(u, v)
