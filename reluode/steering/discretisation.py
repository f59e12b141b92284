"""The differentiable stand-in for the flow, on which the search works.

A *step* is one row of parameters. If every field has a closed-form flow, it is a Strang splitting:
the fields act one at a time, there and back, and a control can do exactly that. Otherwise it is
one layer of all the fields at once, approximated by one Runge–Kutta step.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from reluode._backend.kernels import small_program
from reluode._base.checks import Points
from reluode.control import Control
from reluode.fields import State
from reluode.fields.affine.systems import VectorFields
from reluode.flows import flow
from reluode.flows.derivatives import sided_velocity
from reluode.steering import words
from reluode.steering.words import Letter

OFFSET = 1e-6  # Each point has m neighbours at this distance, whose images give its Jacobian.

Steps = Float[np.ndarray, "S p"]
TracedSteps = Float[Array, "S p"]
Jacobians = Float[np.ndarray, "N m m"]


def runge_kutta(fields: VectorFields, u: Float[Array, "q ..."], x: State, h: ArrayLike) -> State:
    """One classical step of length h. Inputs u [q, N] give each point its own."""
    velocity = functools.partial(sided_velocity, fields, u, extended=True)
    k1 = velocity(x)
    k2 = velocity(x + h / 2 * k1)
    k3 = velocity(x + h / 2 * k2)
    return x + h / 6 * (k1 + 2 * (k2 + k3) + velocity(x + h * k3))


@dataclass(frozen=True)
class Discretisation:
    fields: VectorFields

    @property
    def exact(self) -> bool:
        return self.fields.flows is not None

    @property
    def order(self) -> Int[np.ndarray, " p"]:
        """The field that each parameter of a step drives."""
        indices = np.arange(len(self.fields))
        return np.append(indices, indices[::-1]) if self.exact else indices

    def steps(self, u: Float[np.ndarray, "... q"]) -> Steps:
        """Steps that follow Σ uⁱV_i for unit time each."""
        return u[..., self.order] / 2 if self.exact else u

    def inverse(self, steps: Steps) -> Steps:
        return -steps[::-1, ::-1] if self.exact else -steps[::-1]

    def step(self, row: Float[Array, "p ..."], x: State) -> State:
        """One step. A row [p, N] gives each point parameters of its own."""
        if self.fields.flows is not None:
            for t, i in zip(row, self.order, strict=True):
                x = self.fields.flows[i](t, x)
            return x
        return runge_kutta(self.fields, row, x, 1.0)

    @small_program
    def end(self, steps: TracedSteps, x: State) -> State:
        return jax.lax.scan(lambda x, row: (self.step(row, x), None), x, steps)[0]

    def apply(self, steps: Steps, x: Points) -> Points:
        return np.asarray(self.end(steps, x.T)).T if len(steps) else x

    @small_program
    def jacobians(self, steps: TracedSteps, x: Float[Array, "N m"]) -> Float[Array, "N m m"]:
        # Points do not interact, so one shift of them all gives every point's derivative.
        return jax.jacfwd(lambda shift: self.end(steps, x.T + shift[:, None]).T)(0 * x[0])

    def sensitivity(self, steps: TracedSteps, x: State) -> Float[Array, "parameters m N"]:
        """The derivative of every end point in every parameter, by one backward pass with an
        m × m costate at each point."""
        states = jax.lax.scan(lambda x, row: (self.step(row, x), x), x, steps)[1]

        def retreat(p: Array, layer: tuple[Array, State]) -> tuple[Array, Array]:
            row, x = layer
            # Each point gets its own copy of the row, so that nothing is summed over points.
            rows = jnp.broadcast_to(row[:, None], (len(row), x.shape[1]))
            return jax.vmap(jax.vjp(self.step, rows, x)[1], out_axes=(1, 0))(p)[::-1]

        identity = jnp.broadcast_to(jnp.eye(len(x))[:, :, None], (len(x), *x.shape))
        derivatives = jax.lax.scan(retreat, identity, (steps, states), reverse=True)[1]
        return derivatives.reshape(-1, *x.shape)

    def control(
        self, steps: Steps, head: Sequence[Letter] = (), tail: Sequence[Letter] = ()
    ) -> Control:
        """The control of horizon 1 that the steps stand for, between two words."""
        if self.exact:
            letters = map(Letter, np.tile(self.order, len(steps)).tolist(), steps.ravel().tolist())
            return words.control(self.fields, [*head, *words.joined(list(letters)), *tail])
        u = steps[steps.any(1)] if steps.any() else np.zeros((1, len(self.fields)))
        return Control.affine(self.fields, u * len(u))


def flow_jacobians(control: Control, x: Points) -> Jacobians:
    # Points do not interact, so one shift of them all gives every point's derivative.
    return np.asarray(jax.jacfwd(lambda shift: flow(control, x + shift[None]))(0 * x[0]))


def stretch(jacobians: Jacobians) -> float:
    return float(np.linalg.norm(np.nan_to_num(jacobians, nan=1e150), 2, (1, 2)).max())
