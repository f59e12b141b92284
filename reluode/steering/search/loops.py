"""Loops: controls that stir the points and then undo it.

A loop moves nothing, but its derivative is rich. Seen from the start, each field is bent by the
stirring so far, and enough bent copies move every point independently. So a small change to a
loop takes all the points a short way in any direction.

A loop is made of excursions, each followed by its inverse. Many are drawn at random, cut short
where they would stretch space too much, and chosen by what they add to the controllability Gramian.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Bool, Float

from reluode._backend.kernels import small_program
from reluode._base.checks import Points
from reluode._base.scales import Units
from reluode.fields import State
from reluode.steering.discretisation import OFFSET, Discretisation, Steps

CANDIDATES = 48
SAMPLES = 24  # An excursion's Gramian is estimated from this many of its states.
# An excursion turns back at this stretch, at this many standard units from the centre, or where
# a Runge–Kutta step and its inverse miss their start by this much.
MAX_STRETCH, MAX_RADIUS, MAX_STEP_ERROR = 10.0, 5.0, 1e-6


class Loops:
    """A source of loops for data in the box centre ± scale.

    `speeds[i]` is the size of V_i there, and `rotation` is the mix closest to a unit rotation.
    Rotation stirs best, since it stretches space only linearly in time.
    """

    def __init__(self, model: Discretisation, units: Units, rng: np.random.Generator) -> None:
        self.model, self.units, self.rng, m = model, units, rng, model.fields.m
        z = rng.uniform(-1, 1, (32 * m, m))
        z = np.vstack([z, -z])
        values = self._fields_at(z).swapaxes(0, 1)
        speeds = np.sqrt((values**2).sum(2).mean(1))
        self.speeds = np.where(speeds > 0, speeds, 1)
        values /= self.speeds[:, None, None]
        slopes = np.linalg.pinv(z) @ values
        skew = (slopes - slopes.mT) / 2
        turning, whole = (z @ skew).reshape(len(values), -1), values.reshape(len(values), -1)
        gram = whole @ whole.T + 1e-6 * len(z) * np.eye(len(whole))
        mix = scipy.linalg.eigh(turning @ turning.T, gram)[1][:, -1]
        rate = np.linalg.norm(np.tensordot(mix, skew, 1), 2)
        self.rotation = mix / self.speeds / rate if rate > 1e-3 * np.abs(mix).max() else 0 * mix

    def _fields_at(self, z: Float[np.ndarray, "... m"]) -> Float[np.ndarray, "... q m"]:
        """The fields in standard units, with 0 wherever they are not finite."""
        (centre, scale), m = self.units, z.shape[-1]
        values = np.asarray(_values(self.model, (centre + scale * z).reshape(-1, m))) / scale
        return np.nan_to_num(values, posinf=0, neginf=0).reshape(*z.shape[:-1], -1, m)

    def _excursions(self, length: int) -> Float[np.ndarray, "candidates length p"]:
        """Constant mixes of rotation and random pushes, which change now and then."""
        rng, q, shape = self.rng, len(self.speeds), (CANDIDATES, 1, 1)
        fastest = 1.6 if self.model.exact else 0.25
        turn = fastest * rng.uniform(0.3, 1, shape) * (rng.random(shape) < 0.85)
        push = fastest * np.exp(rng.uniform(np.log(0.02), np.log(0.3), shape))
        # Each field gets a strength of its own, as the mix that keeps points bounded is not known.
        push = push * np.exp(-2 * rng.random((CANDIDATES, 1, q)) ** 2)
        mixes = turn * self.rotation + push * rng.normal(size=(CANDIDATES, 8, q)) / self.speeds
        current = (np.arange(length) / length * rng.uniform(1, 8, (CANDIDATES, 1))).astype(int)
        return self.model.steps(np.take_along_axis(mixes, current[:, :, None], 1))

    def draw(self, x: Points, size: int) -> Steps:
        """A loop of `size` steps that gives good control over the points."""
        candidates = self._excursions(min(size // 2, max(size // 4, 32)))
        states, within = map(np.asarray, _explore(self.model, candidates, x.T, self.units))
        lengths = np.logical_and.accumulate(within, 1).sum(1)

        # Each excursion's Gramian comes from the fields, pulled back to its start.
        times = (np.maximum(lengths, 1)[:, None] * (np.arange(SAMPLES) + 0.5) / SAMPLES).astype(int)
        z = np.moveaxis(states[np.arange(CANDIDATES)[:, None], times], -1, 2)
        jacobians = (z[..., 1:] - z[..., :1]) / OFFSET + 1e-9 * np.eye(x.shape[1])
        pulled = np.linalg.solve(jacobians, self._fields_at(z[..., 0]).mT / self.speeds)
        pulled = np.moveaxis(pulled, 1, -1).reshape(CANDIDATES, x.size, -1)
        gramians = pulled @ pulled.mT / SAMPLES

        parts, room, total = [], size // 2, 1e-3 * np.eye(x.size)
        while room and lengths.any():
            # An excursion that squeezes space has a Gramian that would round the others away.
            inverse = np.linalg.inv(total + 1e-13 * np.trace(total) * np.eye(x.size))
            gains = np.einsum("cij,ij->c", gramians, inverse @ inverse)
            best = np.argmax(np.where(lengths > 0, gains, -1))
            out = candidates[best, : min(lengths[best], room)]
            parts += [out, self.model.inverse(out)]
            total, room, lengths[best] = total + len(out) * gramians[best], room - len(out), 0
        return np.concatenate([*parts, np.zeros((2 * room, len(self.model.order)))])


@jax.jit(static_argnums=0)
def _values(model: Discretisation, x: Float[Array, "N m"]) -> Float[Array, "N q m"]:
    return jax.vmap(model.fields.values)(x)


@small_program
def _explore(
    model: Discretisation, candidates: Array, x: State, units: Units
) -> tuple[Float[Array, "candidates length m m+1 N"], Bool[Array, "candidates length"]]:
    """The points and their neighbours before each step, in standard units, and whether the step
    stays within the limits."""
    (m, n), centre, scale = x.shape, units.centre[:, None], units.scale[:, None]

    def advance(states: State, row: Array) -> tuple[State, tuple[Array, Array]]:
        moved = model.step(row, states)
        z = ((moved - centre) / scale).reshape(m, m + 1, n)
        stretch = (((z[:, 1:] - z[:, :1]) / OFFSET) ** 2).sum((0, 1))
        within = (stretch < MAX_STRETCH**2) & (jnp.abs(z[:, 0]).max(0) < MAX_RADIUS)
        if not model.exact:
            error = jnp.abs((model.step(-row, moved) - states) / scale)
            within &= error[:, :n].max(0) < MAX_STEP_ERROR
        return moved, (((states - centre) / scale).reshape(z.shape), within.all())

    start = x[:, None] + OFFSET * scale[:, :, None] * jnp.eye(m, m + 1, 1)[:, :, None]
    return jax.vmap(lambda rows: jax.lax.scan(advance, start.reshape(m, -1), rows)[1])(candidates)
