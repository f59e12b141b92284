"""Which neurons commute, decided on the stored numbers, without a tolerance, traced or not.

Neurons i and j commute when a_i·w_j = a_j·w_i = 0. A product of 1e-7 is not zero: at the
amplitudes of a construction it moves points across their margin.
"""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from reluode._base.floats import EPS, accurate_dot, backend, round_bits, while_loop, with_derivative

Vectors = Float[ArrayLike, "... d"]
# This many products a_i·w_j are formed at once, which bounds the memory of a check.
BLOCK = 2**15


def orthogonal(a: Vectors, w: Vectors) -> Bool[np.ndarray, "..."]:
    """Whether a·w is exactly zero over the last axis."""
    xp, a, w = backend(a, w)
    if xp is not np:
        return accurate_dot(*xp.broadcast_arrays(a, w))[1]
    # On the host, disjoint supports settle most pairs, and a plain product most of the others.
    a, w = np.broadcast_arrays(np.asarray(a, np.float64), np.asarray(w, np.float64))
    result = np.array(~((a != 0) & (w != 0)).any(-1))
    products = a * w
    close = ~result & (np.abs(products.sum(-1)) <= a.shape[-1] * EPS * np.abs(products).sum(-1))
    if close.any():
        result[close] = accurate_dot(a[close], w[close])[1]
    return result


def first_coupled_layer(
    weights: Float[Array, "K P d"],
    normals: Float[Array, "K P d"],
    durations: Float[Array, " K"],
    shears: bool = False,
) -> Int[Array, ""] | int:
    """The first layer whose moving neurons do not commute, or K. With `shears`, every neuron
    must also have a·w = 0."""
    depth, width, d = weights.shape
    if width == 1 and not shears:
        return depth
    xp, w, a, durations = backend(weights, normals, durations)
    moving = (w != 0).any(-1) & (durations != 0)[:, None]
    # Shears that share a normal commute, which spares a construction's layers their P² products.
    normal = a[xp.arange(depth), moving.argmax(1), None]
    parallel = (~moving | ((a == normal).all(-1) & orthogonal(a, w))).all(1)
    suspect = (moving & (~parallel & (shears | (moving.sum(1) > 1)))[:, None]).ravel()
    size = min(max(BLOCK // (width * d), 1), depth * width)
    index = xp.arange(depth * width)

    def check_block(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (suspect & (index >= state[0])).argmax()
        rows = xp.minimum(first + xp.arange(size), len(index) - 1)
        layer = rows // width
        neuron = rows % width
        others = moving[layer] & (shears | (xp.arange(width)[None] != neuron[:, None]))
        coupled = (others & ~orthogonal(a[layer, neuron, None], w[layer])).any(1) & suspect[rows]
        return first + size, xp.where(coupled, layer, depth).min()

    def undecided(state: tuple[Array, Array]) -> Array:
        return (state[1] == depth) & (suspect & (index >= state[0])).any()

    return while_loop(xp, undecided, check_block, (index[0], index[0] + depth))[1]


def starts_run(w: Float[ArrayLike, "n d"], a: Float[ArrayLike, "n d"]) -> Bool[np.ndarray, " n"]:
    """Which neurons of a list begin a run: shears with one normal, or one neuron of any kind."""
    xp, shear, normals = backend(orthogonal(a, w), a)
    continues = shear[1:] & shear[:-1] & (normals[1:] == normals[:-1]).all(-1)
    return xp.append(True, ~continues)[: len(shear)]


def commuting_groups(
    w: Float[np.ndarray, "n d"], a: Float[np.ndarray, "n d"], width: int
) -> Int[np.ndarray, " groups"]:
    """Where groups begin when a list of neurons is packed, in order, `width` to a layer."""
    starts: list[int] = []
    runs = np.flatnonzero(starts_run(w, a))
    for begin, end in zip(runs, [*runs[1:], len(w)], strict=True):
        # The open group takes the run's neurons for as long as they commute with all it holds.
        while starts and begin < end and begin - starts[-1] < width:
            held = slice(starts[-1], begin)
            if not (orthogonal(a[held], w[begin]).all() and orthogonal(a[begin], w[held]).all()):
                break
            begin += 1
        starts.extend(range(begin, end, width))
    return np.array(starts, dtype=int)


def scale_parallel(weights: Vectors, normals: Vectors, factor: ArrayLike) -> Float[Array, "... d"]:
    """w·factor for neurons [..., P, d], rounded so that w stays exactly orthogonal to a normal.

    An oblique w of that kind is one number times a vector of short integers and powers of two.
    Rounding that number, and not each entry, keeps the direction at a relative cost of 1e-10.
    """
    xp, w, a, times = backend(weights, normals, factor)
    scaled = w * xp.broadcast_to(times, w.shape[:-1])[..., None]
    if w.dtype != np.float64 or (xp is np and ((w != 0).sum(-1) < 2).all()):
        return scaled
    if xp is not np:
        w, a, times = jax.lax.stop_gradient((w, a, times))
    # A neighbour's normal stands for all the others, to which w is orthogonal if they commute.
    delicate = orthogonal(a, w) | orthogonal(xp.roll(a, 1, -2), w)
    mantissas = xp.abs(xp.ldexp(xp.frexp(w)[0], 53).astype(np.int64))
    odd = mantissas // xp.maximum(mantissas & -mantissas, 1)
    common = xp.maximum(functools.reduce(xp.gcd, xp.moveaxis(odd, -1, 0)), 1)
    spare = 53 - xp.frexp(xp.maximum(odd.max(-1) // common - 1, 0).astype(w.dtype))[1]
    number = round_bits(common * xp.broadcast_to(times, common.shape), spare)
    # XLA may divide inexactly, but the true quotient is short, so rounding restores it.
    direction = round_bits(w / common[..., None], 26)
    kept = xp.where((delicate & (spare >= 32))[..., None], direction * number[..., None], scaled)
    return with_derivative(kept, scaled)
