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
import scipy.sparse
from jaxtyping import Float, Int, UInt64

from reluode._base.floats import Numbers, backend

Coefficients = Float[Numbers, "n ..."]
Indices = Int[np.ndarray, "..."]

CHUNK = 2**22  # One sparse matrix of a product may hold about this many numbers.


def size(m: int, order: int) -> int:
    """The number of coefficients of a series."""
    return math.comb(m + order, m)


def bracket_work(m: int, order: int) -> float:
    """The multiplications in twin brackets at one point, for each component and each variable.
    Each twin has two products, and a product as many terms as a series in 2m variables."""
    return 4.0 * size(2 * m, order)


@functools.cache
def exponents(m: int, order: int) -> Int[np.ndarray, "n m"]:
    """The powers of the variables that each coefficient belongs to."""
    if order == 0:
        return np.zeros((1, m), int)
    choices = np.array(list(itertools.combinations_with_replacement(range(m), order)))
    return np.vstack([exponents(m, order - 1), (choices[..., None] == np.arange(m)).sum(1)])


def _keys(m: int, order: int) -> UInt64[np.ndarray, " n"]:
    """A number for each monomial, such that the key of a product is the sum of the keys."""
    weights = np.random.default_rng(0).integers(2**64, size=m, dtype=np.uint64)
    return exponents(m, order).astype(np.uint64) @ weights


def _places(wanted: UInt64[np.ndarray, "..."], m: int, order: int) -> Indices:
    keys, places = np.unique(_keys(m, order), return_index=True)
    assert len(keys) == size(m, order), "two monomials have one key"
    return places[np.searchsorted(keys, wanted)]


@functools.lru_cache(64)
def _pairs(m: int, order: int) -> tuple[Indices, Indices, Indices]:
    """The coefficients i and j whose product belongs to coefficient k, sorted by k."""
    e = exponents(m, order)
    partners = [size(m, order - degree) for degree in e.sum(1)]
    i = np.repeat(np.arange(len(e)), partners)
    j = np.concatenate(list(map(np.arange, partners)))
    keys = _keys(m, order)
    k = _places(keys[i] + keys[j], m, order)
    by_k = np.argsort(k, kind="stable")
    return i[by_k], j[by_k], k[by_k]


def most_terms(m: int, order: int) -> int:
    """The greatest number of terms in one coefficient of a product."""
    return int((exponents(m, order) + 1).prod(1).max())


def product(
    a: Coefficients, b: Coefficients, m: int, order: int, times: Callable = operator.mul
) -> Coefficients:
    """The Cauchy product, for any bilinear `times` that maps over the first axis."""
    if times is operator.mul and isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        a, b = sorted((a, b), key=lambda factor: factor[0].size)
        return _sparse_product(a, b, m, order)
    i, j, k = _pairs(m, order)
    return jax.ops.segment_sum(times(a[i], b[j]), k, size(m, order), indices_are_sorted=True)


def _sparse_product(a: Coefficients, b: Coefficients, m: int, order: int) -> Coefficients:
    """Multiplying by one series is a sparse matrix, which serves all the series that it meets."""
    n = size(m, order)
    shape = np.broadcast_shapes(a.shape[1:], b.shape[1:])
    used = a[:n].reshape(n, -1).any(1)
    if not used.any() or not b[:n].any():
        return np.zeros((n, *shape))
    if not used[1:].any():
        return a[:1] * b[:n]
    i, j, k = _pairs(m, order)
    if not used.all():
        kept = np.flatnonzero(used[i])
        i = i[kept]
        j = j[kept]
        k = k[kept]
    row_starts = np.searchsorted(k, np.arange(n))
    # The axes along which a varies come first. Along the others, one of its series meets many of b.
    own = [axis for axis in range(1, a.ndim) if a.shape[axis] > 1]
    shared = [axis for axis in range(1, a.ndim) if axis not in own]
    axes = [*own, 0, *shared]
    left = a[:n].transpose(axes).reshape(-1, n)
    right = np.broadcast_to(b[:n], (n, *shape)).transpose(axes)
    blocks = right.reshape(len(left), n, -1)
    parts = []
    step = max(1, CHUNK // len(i))
    for first in range(0, len(left), step):
        # The matrices of several series of a lie along the diagonal of one.
        chunk = slice(first, first + step)
        entries = left[chunk].take(i, 1)
        offsets = np.arange(len(entries))[:, None]
        side = len(entries) * n
        rows = np.append(row_starts + len(i) * offsets, entries.size)
        columns = (j + n * offsets).ravel()
        matrix = scipy.sparse.csr_array((entries.ravel(), columns, rows), (side, side))
        parts.append(matrix @ blocks[chunk].reshape(side, -1))
    return np.concatenate(parts).reshape(right.shape).transpose(np.argsort(axes))


@functools.cache
def _raised(m: int, order: int) -> tuple[Indices, Indices]:
    """For each variable and each coefficient below the order: the one above it, and its power."""
    raised = _keys(m, order - 1) + _keys(m, 1)[1:, None]
    return _places(raised, m, order), exponents(m, order - 1).T + 1


def gradient(a: Coefficients, m: int, order: int) -> Coefficients:
    """The m partial derivatives, each one order shorter, along a new first axis."""
    places, powers = _raised(m, order)
    return a[places] * powers.reshape(*powers.shape, *(1,) * (a.ndim - 1)).astype(a.dtype)


def integrate(value: Numbers, partials: Numbers, m: int, order: int) -> Coefficients:
    """The series with this constant term and this `gradient`."""
    places, powers = _raised(m, order)
    xp, value, partials = backend(value, partials)
    first = np.unique(places, return_index=True)[1]
    divisors = powers.ravel()[first].reshape(-1, *(1,) * value.ndim).astype(value.dtype)
    return xp.concatenate([value[None], partials.reshape(-1, *value.shape)[first] / divisors])


def along(f: Coefficients, g: Coefficients, m: int, order: int) -> Coefficients:
    """Df·g to this order, from fields [coefficients, components, ...] known to one more.

    The m variables are the first m coordinates, and the fields depend on no others.
    """
    places, powers = _raised(m, order + 1)
    powers = powers.reshape(*powers.shape, *(1,) * (f.ndim - 1)).astype(f.dtype)
    return sum(product(f[places[j]] * powers[j], g[:, j, None], m, order) for j in range(m))


def bracket(u: Coefficients, v: Coefficients, m: int, order: int) -> Coefficients:
    """[U, V] to this order, from fields as `along` takes them."""
    return along(v, u, m, order) - along(u, v, m, order)
