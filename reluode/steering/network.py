"""The depth-M Euler network of fixed fields, with Mq + 1 parameters trained by Adam."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from reluode._base import checks, keys
from reluode.control import Control
from reluode.fields.systems import as_fields
from reluode.flows import flow
from reluode.models.transport import Transport, distinct_pairs


class _Parameters(NamedTuple):
    u: Array
    log_gain: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class EulerNetwork(Transport):
    """`error` is the network's own largest miss, which its ODE need not share. `history` is the
    mean squared error before each step."""

    error: float
    history: np.ndarray

    def __repr__(self) -> str:
        return (
            f"EulerNetwork(depth={self.control.layers}, "
            f"gain={self.gain:.4g}, error={self.error:.2g})"
        )


def train_network(
    fields: Any,
    sources: Any,
    targets: Any,
    *,
    key: Any,
    depth: int = 32,
    steps: int = 5000,
    learning_rate: float = 0.05,
    tolerance: float = 1e-2,
) -> EulerNetwork:
    """Fit λ(x_M − x) to the targets, for x_{k+1} = x_k + Σ u_kⁱ V_i(x_k)/M, as Cuchiero, Larsson
    and Teichmann propose. It is `converged` if the error is within `tolerance`."""
    checks.require_count(depth, "the depth")
    checks.require_count(steps, "steps")
    checks.require_positive(learning_rate, "the learning rate")
    x, y, _ = distinct_pairs(sources, targets, merging=True)
    system = as_fields(fields, x.shape[1])
    checks.require_size(depth * x.size + steps, "this network and its history")
    start = Control.affine(
        system, keys.generator(key).normal(size=(depth, len(system))), scheme="euler"
    )
    best, history = _descend(start, x, y, learning_rate, steps)
    control, gain = start.replace(params={"u": best.u}), float(jnp.exp(best.log_gain))
    error = float(np.abs(gain * (flow(control, x) - x) - y).max())
    return EulerNetwork(
        control, gain=gain, converged=error <= tolerance, error=error, history=np.asarray(history)
    )


@functools.partial(jax.jit, static_argnums=4)
def _descend(
    start: Control, x: Array, y: Array, rate: Any, steps: int
) -> tuple[_Parameters, Array]:
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(rate, steps))
    )

    def loss(p: _Parameters) -> Array:
        return jnp.mean(
            (jnp.exp(p.log_gain) * (flow(start.replace(params={"u": p.u}), x) - x) - y) ** 2
        )

    def step(carry: Any, _: None) -> tuple[Any, Array]:
        p, state, best = carry
        value, gradient = jax.value_and_grad(loss)(p)
        updates, state = optimiser.update(gradient, state)
        return (
            optax.apply_updates(p, updates),
            state,
            optax.tree.where(value < best[0], (value, p), best),
        ), value

    first = _Parameters(start.u, jnp.zeros((), start.u.dtype))
    (_, _, (_, best)), history = jax.lax.scan(
        step, (first, optimiser.init(first), (jnp.inf, first)), length=steps
    )
    return best, history
