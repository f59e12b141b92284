"""Loops: controls that stir the points and then undo it.

A loop moves nothing, but its derivative is rich. Seen from the start, each field is bent by the
stirring so far, and enough bent copies move every point independently. So a small change to a
loop takes all the points a step in any direction.

A loop is made of excursions, each followed by its inverse. Many are drawn at random, cut short
where they would stretch space too much, and chosen by what they add to the controllability Gramian.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array

from reluode._backend.kernels import small_program
from reluode.steering.model import GHOST, Model, Sweeps

CANDIDATES = 48
SAMPLES = 24
STRETCH = 10.0  # at which an excursion turns back
RADIUS = 5.0  # or this far from the centre, in half ranges of the data
STEP_ERROR = 1e-6  # or where a Runge–Kutta step does not retrace itself this closely


class Basis(NamedTuple):
    """`speeds[i]` is the size of V_i on the data; `rotation` is the mix closest to a unit rotation.

    Rotation stirs best, since it stretches space only linearly in time.
    """

    speeds: np.ndarray
    rotation: np.ndarray

    @classmethod
    def of(
        cls, model: Model, centre: np.ndarray, scale: np.ndarray, rng: np.random.Generator
    ) -> "Basis":
        """For data in the box centre ± scale."""
        m = len(centre)
        z = rng.uniform(-1, 1, (32 * m, m))
        z = np.vstack([z, -z])
        values = np.asarray(_values(model, centre + scale * z)) / scale
        values = np.nan_to_num(values, posinf=0, neginf=0).swapaxes(0, 1)
        speeds = np.sqrt((values**2).sum(2).mean(1))
        speeds = np.where(speeds > 0, speeds, 1)
        values /= speeds[:, None, None]
        slopes = np.linalg.pinv(z) @ values
        skew = (slopes - slopes.mT) / 2
        turning, whole = (z @ skew).reshape(len(values), -1), values.reshape(len(values), -1)
        mix = scipy.linalg.eigh(
            turning @ turning.T, whole @ whole.T + 1e-6 * len(z) * np.eye(len(whole))
        )[1][:, -1]
        rate = np.linalg.norm(np.tensordot(mix, skew, 1), 2)
        return cls(speeds, mix / speeds / rate if rate > 1e-3 * np.abs(mix).max() else 0 * mix)


@jax.jit(static_argnums=0)
def _values(model: Model, x: Any) -> Array:
    return jax.vmap(model.fields.values)(x)


def _draw(model: Model, basis: Basis, length: int, rng: np.random.Generator) -> np.ndarray:
    """Constant mixes of rotation and random pushes, which change now and then: [C, length, p]."""
    fastest, shape = 1.6 if model.exact else 0.25, (CANDIDATES, 1, 1)
    turn = fastest * rng.uniform(0.3, 1, shape) * (rng.random(shape) < 0.85)
    push = fastest * np.exp(rng.uniform(np.log(0.02), np.log(0.3), shape))
    # Each field gets a strength of its own, as the mix that keeps points bounded is not known.
    push = push * np.exp(-2 * rng.random((CANDIDATES, 1, len(basis.speeds))) ** 2)
    legs = (
        turn * basis.rotation
        + push * rng.normal(size=(CANDIDATES, 8, len(basis.speeds))) / basis.speeds
    )
    leg = (np.arange(length) / length * rng.uniform(1, 8, (CANDIDATES, 1))).astype(int)
    return model.sweeps(np.take_along_axis(legs, leg[:, :, None], 1))


@small_program
def _explore(model: Model, candidates: Any, x: Any, centre: Any, scale: Any) -> tuple[Array, Array]:
    """The states [C, length, m, m + 1, N] of the points and their ghosts before each sweep, in
    standard units, and whether the sweep stays within the limits."""
    m, centre, scale = len(x), centre[:, None], scale[:, None]

    def advance(states: Array, row: Array) -> tuple[Array, Any]:
        moved = model.step(row, states)
        z = ((moved - centre) / scale).reshape(m, m + 1, -1)
        stretch = (((z[:, 1:] - z[:, :1]) / GHOST) ** 2).sum((0, 1))
        fine = (stretch < STRETCH**2) & (jnp.abs(z[:, 0]).max(0) < RADIUS)
        if not model.exact:
            fine &= (
                jnp.abs((model.step(-row, moved) - states) / scale)[:, : len(fine)].max(0)
                < STEP_ERROR
            )
        return moved, (((states - centre) / scale).reshape(z.shape), fine.all())

    start = (x[:, None] + GHOST * scale[:, :, None] * jnp.eye(m, m + 1, 1)[:, :, None]).reshape(
        m, -1
    )
    return jax.vmap(lambda rows: jax.lax.scan(advance, start, rows)[1])(candidates)


def loop(
    model: Model,
    basis: Basis,
    x: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    size: int,
    rng: np.random.Generator,
) -> Sweeps:
    """A loop of `size` sweeps that gives good control over the points x [N, m]."""
    (n, m), length = x.shape, min(size // 2, max(size // 4, 32))
    candidates = _draw(model, basis, length, rng)
    states, fine = map(np.asarray, _explore(model, candidates, x.T, centre, scale))
    lengths = np.logical_and.accumulate(fine, 1).sum(1)

    # The Gramian of each excursion, from the fields pulled back to its start at a sample of times.
    times = (np.maximum(lengths, 1)[:, None] * (np.arange(SAMPLES) + 0.5) / SAMPLES).astype(int)
    z = np.moveaxis(states[np.arange(CANDIDATES)[:, None], times], -1, 2)
    values = (
        np.asarray(_values(model, (centre + scale * z[..., 0]).reshape(-1, m)))
        / scale
        / basis.speeds[:, None]
    )
    jacobians = (z[..., 1:] - z[..., :1]) / GHOST + 1e-9 * np.eye(m)
    pulled = np.linalg.solve(jacobians, np.nan_to_num(values).reshape(*z.shape[:3], -1, m).mT)
    pulled = np.moveaxis(pulled, 1, -1).reshape(CANDIDATES, n * m, -1)
    gramians = pulled @ pulled.mT / SAMPLES

    parts, room = [], size // 2
    total = 1e-3 * np.eye(n * m)
    while room and lengths.any():
        # An excursion that squeezes space has a Gramian that would round the others away.
        inverse = np.linalg.inv(total + 1e-13 * np.trace(total) * np.eye(n * m))
        gains = np.einsum("cij,ij->c", gramians, inverse @ inverse)
        best = np.argmax(np.where(lengths > 0, gains, -1))
        out = candidates[best, : min(lengths[best], room)]
        parts += [out, model.inverse(out)]
        total, room, lengths[best] = total + len(out) * gramians[best], room - len(out), 0
    return np.concatenate([*parts, np.zeros((2 * room, len(model.order)))])
