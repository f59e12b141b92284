"""The discrete adjoint: the exact gradient of the discrete cost, with no autodiff of the flow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from reluode import devices as spread
from reluode.control import Control
from reluode.errors import ReluodeError
from reluode.fields import RELU, State
from reluode.flows import Diffrax, Euler, Exact, Integrator
from reluode.learn import pullbacks
from reluode.learn.continuous import continuous_adjoint
from reluode.learn.loops import scan_to
from reluode.learn.objective import Batch, Objective, single_steps

CPU_CHUNK = 1024  # points a pass, so that a layer's activations stay in the cache
TAPE_BYTES = 2**29  # of stored states and activations in one pass

Gradient = tuple[Array, Control]


def adjoint_grad(
    control: Control,
    x: Any,
    y: Any,
    objective: Objective | None = None,
    integrator: Integrator | None = None,
    *,
    devices: Sequence[Any] | None = None,
) -> Gradient:
    """The objective's value, and its gradient as a `Control` of the same shape.

    With `Euler` or `Exact` this is the discrete adjoint, and equals `jax.grad` of the objective.
    With `Diffrax` it is the continuous adjoint, the gradient of the ODE's cost with the running
    term as an integral. The default is the map that the control stands for. Points go through in
    chunks, so memory does not grow with N·K, and `devices` shares them out. It can be traced.
    """
    objective = Objective() if objective is None else objective
    batch = objective.batch(control, x, y)
    return _value_and_grad(
        control, batch, objective, differentiable(control, integrator), spread.mesh_of(devices)
    )


def differentiable(control: Control, integrator: Integrator | None) -> Integrator:
    """The integrator, checked to stay valid when the parameters move."""
    closed = control.field == RELU and control.width == 1
    if integrator is None:
        return Euler() if control.scheme == "euler" else Exact() if closed else Diffrax()
    if not isinstance(integrator, Integrator):
        raise ReluodeError(
            f"the integrator must be Exact(), Euler() or Diffrax(), not {integrator!r}"
        )
    if isinstance(integrator, Exact) and not closed:
        raise ReluodeError(
            "the closed form has an adjoint only for ReLU layers of width 1, since wider ones "
            "stop commuting when their parameters move; regroup(1), or use Euler() or Diffrax()"
        )
    return integrator


def value_and_grad(
    control: Control,
    batch: Batch,
    objective: Objective,
    integrator: Integrator,
    mesh: Mesh | None = None,
    depth: Array | None = None,
) -> Gradient:
    """The kernel of `adjoint_grad`, for weighted points. Layers from `depth` on, which may be
    traced, must be padding, and cost nothing: one program then serves every depth."""
    dtype = jnp.result_type(batch.x, *jax.tree.leaves(control))
    control, objective = jax.tree.map(lambda v: jnp.asarray(v, dtype), (control, objective))
    steps, stepper = single_steps(control, integrator)
    pieces = len(steps.durations) // len(control.durations)
    if isinstance(stepper, Diffrax):
        sweep = functools.partial(continuous_adjoint, solver=stepper)
    else:
        sweep = functools.partial(
            _discrete_adjoint,
            exact=isinstance(stepper, Exact),
            depth=None if depth is None else depth * pieces,
        )
    value, gradient = over_chunks(sweep, steps, batch, objective, mesh)
    if pieces > 1:
        gradient = jax.tree.map(lambda g: g.reshape(-1, pieces, *g.shape[1:]).sum(1), gradient)
        gradient = gradient.replace(durations=gradient.durations / pieces)
    if objective.l2 is None and objective.l1 is None:
        return value, gradient
    return jax.tree.map(jnp.add, (value, gradient), objective.penalty(control))


_value_and_grad = jax.jit(value_and_grad, static_argnums=(3, 4))


def chunk_size(control: Control, n: int) -> int:
    """Points in a pass: equal chunks, as large as the cache or the tape allows."""
    tape = (
        len(control.durations)
        * (control.dimension + 2 * control.width)
        * control.durations.dtype.itemsize
    )
    most = max(TAPE_BYTES // tape, 16)
    if jax.default_backend() == "cpu":
        most = min(most, CPU_CHUNK)
    return -(-n // -(-n // most))


def over_chunks(
    sweep: Callable[[Control, Batch, Objective], Any],
    control: Control,
    batch: Batch,
    objective: Objective,
    mesh: Mesh | None,
) -> Any:
    """The sum of `sweep` over chunks of the points, which each device takes one at a time."""
    n, shards, dtype = len(batch.x), 1 if mesh is None else mesh.size, control.durations.dtype
    size = chunk_size(control, -(-n // shards))
    extra = -n % (size * shards)

    def chunked(values: Array, mode: str) -> Array:
        padded = jnp.pad(values, [(0, extra)] + [(0, 0)] * (values.ndim - 1), mode)
        return padded.reshape(-1, size, *values.shape[1:])

    # Padding repeats a real point, whose flow is as finite as the data's, with weight 0.
    weights = chunked(
        jnp.broadcast_to(jnp.asarray(1 / n if batch.weights is None else batch.weights, dtype), n),
        "constant",
    )
    y = batch.y.astype(dtype) if jnp.issubdtype(batch.y.dtype, jnp.floating) else batch.y
    chunks = Batch(chunked(batch.x.astype(dtype), "edge"), chunked(y, "edge"), weights)

    def total(control: Control, chunks: Batch, objective: Objective) -> Any:
        def one(k: Any) -> Any:
            return sweep(control, jax.tree.map(lambda v: v[k], chunks), objective)

        if len(chunks.x) == 1:
            result = one(0)
        else:
            zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0))
            result = jax.lax.fori_loop(
                0, len(chunks.x), lambda k, s: jax.tree.map(jnp.add, s, one(k)), zero
            )
        return result if mesh is None else jax.lax.psum(result, spread.AXIS)

    ins = (spread.WHOLE, spread.SPLIT, spread.WHOLE)
    return spread.sharded(total, mesh, ins, spread.WHOLE)(control, chunks, objective)


def _discrete_adjoint(
    control: Control, batch: Batch, objective: Objective, exact: bool, depth: Array | None
) -> Gradient:
    """Forwards through the layers, keeping a tape; then the costate p backwards along it."""
    forward = pullbacks.exact_forward if exact else pullbacks.euler_forward
    backward = pullbacks.exact_backward if exact else pullbacks.euler_backward
    y, weights, layers = (
        jnp.moveaxis(batch.y, 0, -1),
        batch.weights,
        (control.params, control.durations),
    )

    def advance(x: State, layer: Any) -> tuple[State, Any]:
        moved, saved = forward(control.field, layer[0], layer[1], x)
        return moved, (saved, None if objective.running is None else x)

    def retreat(p: State, step: Any) -> tuple[State, Any]:
        (params, h), (saved, x) = step
        p, to_params, to_h = backward(control.field, params, h, saved, p)
        if x is None:
            return p, (to_params, to_h, None)
        cost = objective.running * (weights * objective.along.values(x, y)).sum()
        p += h * objective.running * weights * objective.along.gradients(x, y)
        return p, (to_params, to_h + cost, h * cost)

    end, tape = scan_to(advance, batch.x.T, layers, depth)
    terminal = weights * objective.loss.gradients(end, y)
    to_params, to_h, costs = scan_to(retreat, terminal, (layers, tape), depth, reverse=True)[1]
    value = (weights * objective.loss.values(end, y)).sum()
    return value if costs is None else value + costs.sum(), control.replace(
        params=to_params, durations=to_h
    )
