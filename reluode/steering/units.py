"""Sweeps of the five fields that bring data in any units to about the unit cube.

V₁, V₂, V₃ and V₅ generate the projective maps, so they can shift and rescale every coordinate.
The search then runs at unit scale. These maps need only be near the intended ones: the points
are flowed through them, and their inverses are exact.
"""

import jax
import numpy as np
import scipy.special

from reluode._base.errors import ReluodeError
from reluode._base.scales import half_ranges
from reluode.steering.model import Model, Sweeps, end

FAR = 3  # data within this factor of the unit cube stay as they are
FLAT = 1e-6  # a coordinate this much narrower than the widest is constant but for noise


def extents(x: np.ndarray) -> np.ndarray:
    """The unit of each coordinate. Few points, or points in a subspace, say nothing about the unit
    of a thin direction."""
    half = half_ranges(x)
    blind = (len(x) <= 2 * x.shape[1]) | (half < FLAT * half.max())
    return np.where(blind, half.max(), half)


def normalising(model: Model, x: np.ndarray, rng: np.random.Generator) -> Sweeps:
    m, centre, half = x.shape[1], (x.max(0) + x.min(0)) / 2, extents(x)
    parts = [np.zeros((0, 10))]
    if (np.abs(centre) > FAR * half).any() or (np.abs(np.log(half)) > np.log(FAR)).any():
        parts.append(_translation(model, -centre))
        size = np.exp(np.log(half).mean())
        if half.max() > FAR * half.min():
            steps = int(np.ceil(np.abs(np.log(half / size)).max()))
            parts += [_diagonal(model, (size / half) ** (1 / steps), [0, 1], rng)] * steps
        if abs(np.log(size)) > np.log(FAR):
            steps = int(np.ceil(abs(np.log(size)) / 0.05))  # small, to stay clear of V₅'s pole
            step = _diagonal(model, np.full(m, size ** (-1 / steps)), [0, 1, 2, 4], rng)
            # The same step at scale ρ has ρ times the V₃ and 1/ρ times the V₅.
            powers = np.array([0, 0, 1, 0, -1])[model.order]
            parts += [step * (size ** (1 - k / steps)) ** powers for k in range(steps)]
    return np.concatenate(parts)


def _translation(model: Model, shift: np.ndarray) -> Sweeps:
    """V₃ between shears by V₁ moves along (t^{m−1}/(m−1)!, …, t, 1), and m such vectors span."""
    m = len(shift)
    t = np.linspace(-1, 1, m) * m / 2
    powers = np.arange(m)[::-1, None]
    sweeps = np.zeros((m, 10))
    sweeps[:, 0], sweeps[:, -1] = -t, t
    sweeps[:, 2] = np.linalg.solve(t**powers / scipy.special.factorial(powers), shift)
    return sweeps


def _diagonal(
    model: Model, factors: np.ndarray, fields: list[int], rng: np.random.Generator
) -> Sweeps:
    """Sweeps of these fields that scale the coordinates, fitted on enough points to fix the map."""
    m, used = len(factors), np.isin(model.order, fields)
    x, shape = rng.uniform(-1, 1, (m, m + 4)), (3 * m * m, 10)
    start = np.tile(model.sweeps(np.array([[1, -2 / m, 0, 0, 0]])), (shape[0] // 2, 1)) / m**0.5
    start = np.concatenate([start, model.inverse(start)])

    def residual(change: jax.Array) -> jax.Array:
        return (
            end(model, start + used * change.reshape(start.shape), x) - factors[:, None] * x
        ).ravel()

    jacobian, change = jax.jit(jax.jacrev(residual)), np.zeros(start.size)
    for _ in range(100):
        r = np.asarray(residual(change))  # type: ignore[arg-type]
        if not np.abs(r).max() > 1e-13:
            break
        step = np.linalg.lstsq(np.asarray(jacobian(change)), r, rcond=1e-10)[0]
        change -= step * min(1, 0.3 / np.linalg.norm(step))
    if not np.abs(r).max() < 1e-9:
        raise ReluodeError("found no control that brings these points to unit scale; rescale them")
    return start + used * change.reshape(start.shape)
