"""The differentiable stand-in for the flow on which the search runs.

A *sweep* is one row of parameters. Where every field has a closed-form flow, it runs the fields
one at a time, there and back, and is exact. Otherwise it is one layer of all the fields at once,
taken by one Runge–Kutta step.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._backend.kernels import small_program
from reluode.control import Control
from reluode.fields import State
from reluode.fields.systems import VectorFields

GHOST = 1e-6  # the distance of the neighbours that measure stretch

Sweeps = Float[np.ndarray, "S p"]


@dataclass(frozen=True)
class Model:
    fields: VectorFields

    @property
    def exact(self) -> bool:
        return self.fields.flows is not None

    @property
    def order(self) -> np.ndarray:
        """The field that each parameter of a sweep drives."""
        indices = np.arange(len(self.fields))
        return np.append(indices, indices[::-1]) if self.exact else indices

    def sweeps(self, u: Float[np.ndarray, "... q"]) -> Sweeps:
        """Sweeps that follow Σ uⁱV_i for unit time each."""
        return u[..., self.order] / 2 if self.exact else u

    def inverse(self, sweeps: Sweeps) -> Sweeps:
        return -sweeps[::-1, ::-1] if self.exact else -sweeps[::-1]

    def step(self, row: Array, x: State) -> State:
        """One sweep. A row [p, N] gives each point parameters of its own."""
        if self.fields.flows is not None:
            for t, i in zip(row, self.order, strict=True):
                x = self.fields.flows[i](t, x)
            return x
        velocity = functools.partial(self.fields, {"u": row})
        k1 = velocity(x)
        k2 = velocity(x + k1 / 2)
        k3 = velocity(x + k2 / 2)
        return x + (k1 + 2 * (k2 + k3) + velocity(x + k3)) / 6

    def apply(self, sweeps: Sweeps, x: np.ndarray) -> np.ndarray:
        """Where the sweeps take the points x [N, m]."""
        return np.asarray(end(self, sweeps, x.T)).T if len(sweeps) else x

    def control(self, sweeps: Sweeps) -> Control:
        """The control of horizon 1 that the sweeps stand for."""
        u = sweeps
        if self.exact:
            times, index = sweeps.ravel(), np.tile(self.order, len(sweeps))
            times, index = times[times != 0], index[times != 0]
            starts = np.flatnonzero(np.diff(index, prepend=-1))  # neighbours of one field join
            u = np.zeros((len(starts), len(self.fields)))
            u[np.arange(len(starts)), index[starts]] = (
                np.add.reduceat(times, starts) if len(starts) else 0
            )
        u = u[u.any(1)] if u.any() else np.zeros((1, len(self.fields)))
        return Control.affine(self.fields, u * len(u))


@small_program
def end(model: Model, sweeps: Any, x: Any) -> State:
    return jax.lax.scan(lambda x, row: (model.step(row, x), None), x, sweeps)[0]


def _tangents(function: Any, at: Array, count: int) -> Array:
    """The derivatives along each of the first axis's `count` unit vectors, for all points."""
    basis = jnp.broadcast_to(
        jnp.eye(count).reshape(count, count, *(1,) * (at.ndim - 1)), (count, *at.shape)
    )
    return jax.vmap(lambda e: jax.jvp(function, (at,), (e,))[1])(basis)


@small_program
def derivative(model: Model, sweeps: Any, x: Any) -> Float[Array, "N m m"]:
    """The Jacobian of the map at each point."""
    return _tangents(functools.partial(end, model, sweeps), x, len(x)).transpose(2, 1, 0)


def sensitivity(model: Model, sweeps: Any, x: Any) -> Float[Array, "parameters m N"]:
    """The derivative of every end point in every parameter.

    Points do not interact, so one backward pass with an m × m costate at each gives it all.
    """
    m = len(x)
    states = jax.lax.scan(lambda x, row: (model.step(row, x), x), x, sweeps)[1]

    def retreat(p: Array, layer: Any) -> tuple[Array, Array]:
        row, x = layer
        # Each point gets its own copy of the row, so that nothing is summed over points.
        pullback = jax.vjp(model.step, jnp.broadcast_to(row[:, None], (len(row), x.shape[1])), x)[1]
        to_row, p = jax.vmap(pullback, out_axes=(1, 0))(p)
        return p, to_row

    identity = jnp.broadcast_to(jnp.eye(m)[:, :, None], (m, *x.shape))
    return jax.lax.scan(retreat, identity, (sweeps, states), reverse=True)[1].reshape(-1, *x.shape)
