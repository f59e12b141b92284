"""Which neurons commute, decided on the stored numbers and without a tolerance.

Neurons i and j commute when a_i·w_j = a_j·w_i = 0. A product of 1e-7 is not zero: at the
amplitudes of a construction it moves points across their margin.
"""

from typing import Any

import numpy as np

from reluode._base.floats import EPS, accurate_dot, backend, round_bits


def orthogonal(a: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Whether a·w is exactly zero over the last axis."""
    a, w = np.broadcast_arrays(np.asarray(a, np.float64), np.asarray(w, np.float64))
    result = np.array(~((a != 0) & (w != 0)).any(-1))
    # Disjoint supports settle most pairs, and a plain product most of the others.
    products = a * w
    close = ~result & (np.abs(products.sum(-1)) <= a.shape[-1] * EPS * np.abs(products).sum(-1))
    if close.any():
        result[close] = accurate_dot(a[close], w[close])[1]
    return result


def layers_commute(w: Any, a: Any, shears: bool = False) -> Any:
    """Whether the moving neurons of each layer commute, and are `shears`, from [..., P, d]."""
    xp, w, a = backend(w, a)
    zero = accurate_dot(a[..., :, None, :], w[..., None, :, :])[1]
    idle = (w == 0).all(-1)[..., :, None]
    return (zero | idle | (xp.eye(w.shape[-2], dtype=bool) & (not shears))).all((-1, -2))


def first_coupled_layer(w: np.ndarray, a: np.ndarray, durations: np.ndarray) -> int | None:
    """The first layer that has no closed form, or None."""
    if w.shape[1] == 1:
        return None
    moving = (w != 0).any(-1) & (durations != 0)[:, None]
    # Shears that share a normal commute: this spares the constructions' layers P² products.
    normal = a[np.arange(len(a)), moving.argmax(1), None]
    parallel = ~moving | ((a == normal).all(-1) & orthogonal(a, w))
    for k in np.flatnonzero((moving.sum(1) > 1) & ~parallel.all(1)):
        w_k, a_k = w[k, moving[k]], a[k, moving[k]]
        if not all(np.delete(orthogonal(a_i, w_k), i).all() for i, a_i in enumerate(a_k)):
            return int(k)
    return None


def shear_run_starts(w: np.ndarray, a: np.ndarray) -> np.ndarray:
    """Where runs begin in a list of neurons [n, d]: a run is shears with one normal, or one
    neuron of any kind."""
    shear = orthogonal(a, w)
    continues = shear[1:] & shear[:-1] & (a[1:] == a[:-1]).all(-1)
    return np.flatnonzero(np.append(True, ~continues)[: len(w)])


def commuting_groups(w: np.ndarray, a: np.ndarray, width: int) -> np.ndarray:
    """Where groups begin when a list of neurons is packed, in order, `width` to a layer."""
    starts: list[int] = []
    runs = shear_run_starts(w, a)
    for begin, end in zip(runs, [*runs[1:], len(w)], strict=True):
        # Fill the open group while the run's neurons commute with all that it holds.
        while starts and begin < end and begin - starts[-1] < width:
            held = slice(starts[-1], begin)
            if not (orthogonal(a[held], w[begin]).all() and orthogonal(a[begin], w[held]).all()):
                break
            begin += 1
        starts.extend(range(begin, end, width))
    return np.array(starts, dtype=int)


def scale_parallel(w: np.ndarray, a: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """w·factor, rounded so that an oblique shear stays a shear.

    Such a w is one number times a vector of short integers and powers of two. Rounding that
    number, and not each entry, keeps the direction exact at a relative cost of about 1e-10.
    """
    factor = np.broadcast_to(factor, w.shape[:-1])
    scaled = w * factor[..., None]
    broken = orthogonal(a, w) & ~orthogonal(a, scaled)
    if w.dtype != np.float64 or not broken.any():
        return scaled
    mantissas = np.ldexp(np.frexp(w[broken])[0], 53).astype(np.int64)
    odd = np.abs(mantissas) // np.maximum(mantissas & -mantissas, 1)
    common = np.gcd.reduce(odd, axis=-1)
    spare = 53 - np.frexp(odd.max(-1) // common)[1]
    kept = w[broken] / common[:, None] * round_bits(common * factor[broken], spare)[:, None]
    scaled[broken] = np.where(spare[:, None] >= 32, kept, scaled[broken])
    return scaled
