"""The depth-M Euler network of fixed fields, with Mq + 1 parameters trained by Adam."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from reluode._base import checks, keys
from reluode._base.columns import column_names
from reluode.control import Control
from reluode.fields.affine.systems import as_fields
from reluode.flows import flow
from reluode.models.landing import TRAINED_SHARE, Landing, Tolerance
from reluode.models.transport import Approximation, Transport, distinct_pairs
from reluode.training.descent import Descent, Scalar, begin, clipped_adam, descend
from reluode.verify.misses import tolerance_of
from reluode.verify.replay import largest_misses


class _Parameters(NamedTuple):
    u: Float[Array, "M q"]
    log_gain: Scalar


class EulerNetwork(Approximation):
    """The result of `train_network`, which is a `Transport` with a gain.

    Its `error` is the network's own largest miss, which its ODE need not share.

    Attributes:
        history: The mean squared error before each step.
    """

    history: Float[np.ndarray, " steps"] = eqx.field(kw_only=True)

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
    key: keys.Key = 0,
    depth: int = 32,
    steps: int = 5000,
    learning_rate: float = 0.05,
    tolerance: Tolerance = None,
) -> EulerNetwork:
    """Fit λ(x_M − x) to the targets, as Cuchiero, Larsson and Teichmann propose.

    The network is x_{k+1} = x_k + (V₀(x_k) + Σ u_kⁱ V_i(x_k))/M, where V₀ is the drift, if any.

    Args:
        fields: A `VectorFields`, or a list of functions.
        sources: The points x, of shape [N, m].
        targets: One target for each source.
        key: A seed or a JAX key, which draws the first u.
        depth: The number M of layers.
        steps: The number of steps of Adam.
        learning_rate: Adam's greatest rate.
        tolerance: The largest miss at which the result counts as `converged`, as one number or one
            for each coordinate. A coordinate's default is 1% of its targets' half range, or else
            of their size.

    Returns:
        The network with the least error that was met.
    """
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
    control = start.replace(params={"u": best.u})
    gain = float(jnp.exp(best.log_gain))
    model = Transport(control, gain=gain)
    allowed = tolerance_of(model, x, y, tolerance, TRAINED_SHARE)
    landing = Landing(largest_misses(model, x, y), allowed)
    return EulerNetwork(
        control,
        columns=column_names(sources),
        gain=gain,
        converged=landing.landed,
        tolerance=tuple(allowed),
        error=float(landing.misses.max()),
        history=np.asarray(history),
    )


@functools.partial(jax.jit, static_argnums=4)
def _descend(
    start: Control, x: Array, y: Array, rate: float, steps: int
) -> tuple[_Parameters, Array]:
    """The parameters with the least error that were met, and the error before each step."""

    def loss(p: _Parameters) -> Scalar:
        ends = flow(start.replace(params={"u": p.u}), x)
        return jnp.mean((jnp.exp(p.log_gain) * (ends - x) - y) ** 2)

    def keep_best(before: Descent, after: Descent, value: Scalar) -> Descent:
        best = optax.tree.where(value < before.notes[0], (value, before.params), before.notes)
        return after._replace(notes=best)

    optimiser = clipped_adam(rate, steps)
    first = _Parameters(start.u, jnp.zeros((), start.u.dtype))
    state = begin(optimiser, first, notes=(jnp.inf, first))
    state, history = descend(
        optimiser, lambda p, _: jax.value_and_grad(loss)(p), state, steps, review=keep_best
    )
    return state.notes[1], history
