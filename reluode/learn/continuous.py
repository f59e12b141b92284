"""The continuous adjoint: −p′ = (D_x f)ᵀp + ∇ℓ, integrated backwards by diffrax."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from reluode.control import Control
from reluode.fields import State
from reluode.flows import Diffrax, flow
from reluode.learn.objective import Batch, Objective
from reluode.learn.pullbacks import field_backward, field_forward


def continuous_adjoint(
    control: Control, batch: Batch, objective: Objective, solver: Diffrax
) -> tuple[Array, Control]:
    """The ODE's cost and gradient. The state is integrated backwards beside the costate, from
    its stored value at each switch, so that errors do not build up over the layers."""
    field, weights, y = control.field, batch.weights, jnp.moveaxis(batch.y, 0, -1)
    path = flow(control, batch.x, solver, trajectory=True).mT

    def backwards(state: Any, layer: Any) -> Any:
        (x, p, *_), (params, h) = state, layer
        velocity, saved = field_forward(field, params, x)
        to_state, to_params = field_backward(field, params, saved, p)
        cost = jnp.zeros_like(h)
        if objective.running is not None:
            cost = objective.running * (weights * objective.along.values(x, y)).sum()
            to_state += objective.running * weights * objective.along.gradients(x, y)
        # A layer runs on unit time, where the derivative in h is the mean of the Hamiltonian.
        rates = jax.tree.map(lambda v: h * v, (-velocity, to_state, to_params, cost))
        return *rates, (p * velocity).sum() + cost

    def retreat(p: State, step: Any) -> tuple[State, Any]:
        (params, h), x = step
        start = (x, p, *jax.tree.map(jnp.zeros_like, (params, h, h)))
        _, p, *sums = solver.solve(backwards, start, (params, h))
        return p, sums

    terminal = weights * objective.loss.gradients(path[-1], y)
    steps = ((control.params, control.durations), path[1:])
    to_params, costs, to_h = jax.lax.scan(retreat, terminal, steps, reverse=True)[1]
    value = (weights * objective.loss.values(path[-1], y)).sum() + costs.sum()
    return value, control.replace(params=to_params, durations=to_h)
