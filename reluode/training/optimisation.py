"""`optimise`: training as a pure function."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from reluode._backend.devices import on_devices
from reluode._backend.embedding import embedded
from reluode._backend.kernels import at_top_level, compiled, is_small
from reluode._base import checks
from reluode._base.keys import Key, as_key
from reluode.control import Control
from reluode.flows import Integrator, trainable
from reluode.gradients.adjoint import value_and_grad
from reluode.gradients.objective import Batch, Objective, as_objective, marked
from reluode.training.descent import Scalar, begin, descend


def optimise(
    control: Control,
    x: Float[ArrayLike, "N d"],
    y: ArrayLike | None = None,
    objective: Objective | None = None,
    *,
    optimiser: optax.GradientTransformation,
    steps: int,
    integrator: Integrator | None = None,
    batch_size: int | None = None,
    key: Key = 0,
    durations: bool = False,
    devices: Sequence[jax.Device] | None = None,
) -> tuple[Control, Float[Array, " steps"]]:
    """Take so many steps of an optax optimiser, as a pure function.

    It can be jitted, and vmapped over controls, data and learning rates. The gradient is that of
    `adjoint_grad`, in the control's dtype and the data's own units.

    Args:
        control: The control to start from, such as `Control.random` gives.
        x: The points, of shape [N, d].
        y: One target for each point: a class number from 0 for the logistic loss, or a point for
            the squared loss. A `Likelihood` takes none.
        objective: The cost of a control, as an `Objective` or a bare loss. The default is the
            logistic loss of two classes.
        optimiser: An optax optimiser, such as `optax.adam(0.01)`.
        steps: The number of steps to take.
        integrator: How the points are moved. The default is `Euler()` for a ResNet, `Exact()` for
            an ODE of ReLU layers of width 1, and otherwise `Diffrax()`.
        batch_size: The number of rows to draw for each step, with replacement. By default every
            step uses all the rows.
        key: A JAX key or an integer, for those draws.
        durations: Whether the layers' durations are trained too. They are trained through their
            logarithms, so that they stay positive.
        devices: The JAX devices among which the points are shared. By default they are not shared
            out, unless x is sharded already.

    Returns:
        The trained control, and the value of the objective before each step. The control stands for
        the map of the integrator, so `Euler(n)` gives each of its steps a layer.
    """
    checks.require_count(steps, "steps", 0)
    if batch_size is not None:
        checks.require_count(batch_size, "batch_size")
    objective = as_objective(objective)
    batch = objective.batch(control, x, y)
    integrator = trainable(control, integrator)
    draws = None if batch_size is None else as_key(key)
    static = optimiser, steps, integrator, batch_size, durations
    result = on_devices(devices, _dispatch, static, control, batch, objective, draws)
    return marked(objective, result, batch)


def minibatch(batch: Batch, size: int | None, key: PRNGKeyArray) -> Batch:
    """So many rows, drawn with replacement; all the rows for a size of None."""
    if size is None:
        return batch
    rows = jax.random.randint(key, (size,), 0, len(batch.x), jnp.int32)
    return Batch(batch.x[rows], batch.y[rows], None)


def _dispatch(*args: PyTree) -> tuple[Control, Float[Array, " steps"]]:
    """Under a trace the optimiser may hold a traced rate, so it must not key a compilation."""
    *static, start, batch, objective, key = args
    batch_size = static[3]
    mesh = static[-1]
    small = is_small(start.dimension, start.width, batch_size or len(batch.x))
    if not at_top_level():
        return embedded(lambda: _optimise(*args)) if small and mesh is None else _optimise(*args)
    return compiled(_optimise, *static, small=small)(start, batch, objective, key)


def _optimise(
    optimiser: optax.GradientTransformation,
    steps: int,
    integrator: Integrator,
    batch_size: int | None,
    durations: bool,
    mesh: Mesh | None,
    start: Control,
    batch: Batch,
    objective: Objective,
    key: PRNGKeyArray,
) -> tuple[Control, Float[Array, " steps"]]:
    batch = Batch(jnp.asarray(batch.x, start.amplitudes.dtype), jnp.asarray(batch.y), None)

    def control_of(params: PyTree) -> Control:
        control = start.replace(params={name: params[name] for name in start.params})
        if not durations:
            return control
        return control.replace(durations=start.durations * jnp.exp(params["durations"]))

    def gradient(params: PyTree, step: Int[Array, ""]) -> tuple[Scalar, PyTree]:
        control = control_of(params)
        rows = minibatch(batch, batch_size, jax.random.fold_in(key, step)) if batch_size else batch
        value, grad = value_and_grad(integrator, mesh, control, rows, objective)
        grads = grad.params | {"durations": grad.durations * control.durations}
        return value, {name: grads[name] for name in params}

    params = start.params | ({"durations": jnp.zeros_like(start.durations)} if durations else {})
    state, values = descend(optimiser, gradient, begin(optimiser, params), steps)
    trained = integrator.single_steps(control_of(state.solution))[0]
    return trained.replace(scheme=integrator.scheme), values
