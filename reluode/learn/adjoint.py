"""The discrete adjoint: the exact gradient of the discrete cost, with no autodiff of the flow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array

from reluode._backend import devices as spread
from reluode._backend.kernels import at_top_level, compiled
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields import RELU, State
from reluode.flows import Diffrax, Euler, Exact, Integrator
from reluode.flows.driver import is_small, require_integrator
from reluode.learn import pullbacks
from reluode.learn.continuous import continuous_adjoint
from reluode.learn.loops import scan_to
from reluode.learn.objective import Batch, Objective, single_steps

CPU_CHUNK = 1024  # points a pass, so that a layer's activations stay in the cache
THREAD_WORK = 2**21  # N·K·P·d that repays starting a thread
TAPE_BYTES = 2**29  # of stored states and activations in one pass

PLAIN, EULER = Objective(), Euler()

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
    objective = objective or PLAIN
    batch = objective.batch(control, x, y)
    integrator, mesh = differentiable(control, integrator), spread.mesh_of(devices)
    n = batch.x.shape[0]
    parts = min(n // CPU_CHUNK, n * control.amplitudes.size // THREAD_WORK)
    parts = parts and min(parts, spread.idle_cores(mesh))
    small = mesh is None and is_small(control)
    if parts < 2 or not at_top_level():
        return compiled(value_and_grad, integrator, mesh, small=small)(control, batch, objective)
    # XLA runs a chain of small kernels on one core, so each core takes a part of the points.
    program = compiled(_part, integrator, parts, small=small)

    def part(k: int) -> Gradient:
        return jax.block_until_ready(program(control, batch, objective, k))

    with spread.thread_pool(parts) as pool:
        return _mean(list(pool.map(part, range(parts))))


def _part(
    integrator: Integrator,
    parts: int,
    control: Control,
    batch: Batch,
    objective: Objective,
    k: Array,
) -> Gradient:
    """The k-th of equal parts. The last overlaps its neighbour, with weight 0 where it does."""
    n, size = len(batch.x), -(-len(batch.x) // parts)
    start = jnp.minimum(k * size, n - size)
    x, y = (jax.lax.dynamic_slice_in_dim(v, start, size) for v in (batch.x, batch.y))
    weights = jnp.where(start + jnp.arange(size) >= k * size, parts / n, 0)
    return value_and_grad(integrator, None, control, Batch(x, y, weights), objective)


@jax.jit
def _mean(parts: list[Gradient]) -> Gradient:
    return jax.tree.map(lambda *v: sum(v) / len(v), *parts)


def differentiable(control: Control, integrator: Integrator | None) -> Integrator:
    """The integrator, checked to stay valid when the parameters move."""
    if integrator is None and control.scheme == "euler":
        return EULER
    closed = control.field == RELU and control.width == 1
    if integrator is None:
        return Exact() if closed else Diffrax()
    require_integrator(integrator)
    if isinstance(integrator, Exact) and not closed:
        raise ReluodeError(
            "the closed form has an adjoint only for ReLU layers of width 1, since wider ones "
            "stop commuting when their parameters move; regroup(1), or use Euler() or Diffrax()"
        )
    return integrator


def value_and_grad(
    integrator: Integrator,
    mesh: Mesh | None,
    control: Control,
    batch: Batch,
    objective: Objective,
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


def chunk_size(control: Control, n: int) -> int:
    """Points in a pass: equal chunks, as large as the cache or the tape allows."""
    tape = (
        len(control.durations)
        * (control.dimension + 2 * control.width)
        * control.durations.dtype.itemsize
    )
    most = max(TAPE_BYTES // tape, 16)
    if jax.default_backend() == "cpu":
        most = min(most, CPU_CHUNK if control.width + control.dimension < 64 else CPU_CHUNK // 2)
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
    y, weights = jnp.moveaxis(batch.y, 0, -1), batch.weights
    layers = control.params, control.durations

    def advance(x: State, layer: Any) -> tuple[State, Any]:
        moved, saved = forward(control.field, layer[0], layer[1], x)
        return moved, (saved, None if objective.running is None else x)

    def retreat(p: State, step: Any) -> tuple[State, Any]:
        (params, h), (saved, x) = step
        p, to_params, to_h = backward(control.field, params, h, saved, p)
        if x is None:
            return p, ravel_pytree((to_params, to_h, jnp.zeros_like(h)))[0]
        cost = objective.running * (weights * objective.along.values(x, y)).sum()
        p += h * objective.running * weights * objective.along.gradients(x, y)
        return p, ravel_pytree((to_params, to_h + cost, h * cost))[0]

    end, tape = scan_to(advance, batch.x.T, layers, depth)
    terminal = weights * objective.loss.gradients(end, y)
    # A layer's results leave the loop as one row, since small kernels cost more than their work.
    rows = scan_to(retreat, terminal, (layers, tape), depth, reverse=True)[1]
    unravel = ravel_pytree(jax.tree.map(lambda v: v[0], (*layers, control.durations)))[1]
    to_params, to_h, costs = jax.vmap(unravel)(rows)
    value = (weights * objective.loss.values(end, y)).sum() + costs.sum()
    return value, control.replace(params=to_params, durations=to_h)
