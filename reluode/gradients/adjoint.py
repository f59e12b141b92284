"""The adjoint: the gradient of the cost, from a costate that runs backwards through the layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from reluode._backend import devices as spread
from reluode._backend.embedding import embedded
from reluode._backend.kernels import LoopForm, at_top_level, compiled, is_small, loop_form
from reluode._backend.memory import chunk_size, parallel_parts
from reluode.control import Control
from reluode.fields import Params, State
from reluode.flows import Integrator, trainable
from reluode.gradients import fused_gradient
from reluode.gradients.loops import scan_to
from reluode.gradients.losses import losses_of
from reluode.gradients.objective import Batch, Objective, as_gradient, as_objective, marked

PLAIN = Objective()

Gradient = tuple[Array, Control]


def adjoint_grad(
    control: Control,
    x: Any,
    y: Any = None,
    objective: Objective | None = None,
    integrator: Integrator | None = None,
    *,
    devices: Sequence[jax.Device] | None = None,
) -> Gradient:
    """The objective's value and its gradient, by the adjoint method.

    The method moves the points forwards, and then carries the costate, which is the gradient of the
    cost in the states, backwards through the layers. The result equals `jax.grad` of the objective.
    With `Euler` or `Exact` it is the discrete adjoint, derived by hand. With `Diffrax` the costate
    goes back through the solver's own steps, under error control, which gives the gradient of the
    ODE's cost.

    Points go through in chunks, so memory does not grow with N·K. A `Likelihood` takes all the
    points at once, by autodiff. The function can be traced.

    Args:
        control: The control at which the gradient is taken.
        x: The points, of shape [N, d].
        y: One target for each point: a class number from 0 for the logistic loss, or a point for
            the squared loss. A `Likelihood` takes none.
        objective: The cost of a control, as an `Objective` or a bare loss. The default is the
            logistic loss of two classes.
        integrator: How the points are moved. The default is `Euler()` for a ResNet, `Exact()` for
            an ODE of ReLU layers of width 1, and otherwise `Diffrax()`.
        devices: The JAX devices among which the points are shared. By default they are not shared
            out, unless x is sharded already.

    Returns:
        The value, and the gradient as a `Control` of the same shape.
    """
    objective = as_objective(objective or PLAIN)
    batch = objective.batch(control, x, y)
    static = (trainable(control, integrator),)
    result = spread.on_devices(devices, _adjoint_grad, static, control, batch, objective)
    return marked(objective, result, batch)


def _adjoint_grad(
    integrator: Integrator, mesh: Mesh | None, control: Control, batch: Batch, objective: Objective
) -> Gradient:
    n, d = batch.x.shape
    amplitudes = control.amplitudes
    top = at_top_level()
    depth, width = amplitudes.shape[:2]
    parts = 1
    if top and objective.pointwise:
        parts = max(parallel_parts(n, depth * width, d, amplitudes.dtype.itemsize), 1)
    if parts > 1:
        parts = min(parts, spread.idle_cores(mesh))
    small = mesh is None and is_small(d, width, -(-n // parts))
    if small and not top:
        return _embedded(integrator, control, batch, objective)
    if parts == 1:
        return compiled(value_and_grad, integrator, mesh, small=small)(control, batch, objective)
    # XLA runs a chain of small kernels on one core, so each core takes a part of the points.
    program = compiled(_part, integrator, parts, small=small)

    def part(k: int) -> Gradient:
        return jax.block_until_ready(program(control, batch, objective, k))

    return _mean(spread.side_by_side(part, parts))


@jax.jit(static_argnums=0)
def _embedded(
    integrator: Integrator, control: Control, batch: Batch, objective: Objective
) -> Gradient:
    return embedded(lambda: value_and_grad(integrator, None, control, batch, objective))


def _part(
    integrator: Integrator,
    parts: int,
    control: Control,
    batch: Batch,
    objective: Objective,
    k: Array,
) -> Gradient:
    """The k-th of equal parts. The last overlaps its neighbour, with weight 0 where it does."""
    n = len(batch.x)
    size = -(-n // parts)
    start = jnp.minimum(k * size, n - size)
    x, y = (jax.lax.dynamic_slice_in_dim(v, start, size) for v in (batch.x, batch.y))
    weights = jnp.where(start + jnp.arange(size) >= k * size, parts / n, 0)
    return value_and_grad(integrator, None, control, Batch(x, y, weights), objective, one_core=True)


@jax.jit
def _mean(parts: list[Gradient]) -> Gradient:
    return jax.tree.map(lambda *v: sum(v) / len(v), *parts)


def value_and_grad(
    integrator: Integrator,
    mesh: Mesh | None,
    control: Control,
    batch: Batch,
    objective: Objective,
    depth: Array | None = None,
    fuse: bool = True,
    one_core: bool = False,
    training: bool = False,
) -> Gradient:
    """The kernel of `adjoint_grad`, for weighted points. Layers from `depth` on, which may be
    traced, must be padding, and cost nothing: one program then serves every depth. With `fuse`,
    a GPU kernel may do the work. `one_core` says that the other cores have work of their own, and
    `training` that the program serves one run of `train`, so that its compilation counts."""
    dtype = jnp.result_type(batch.x, *jax.tree.leaves(control))
    control, objective = jax.tree.map(lambda v: jnp.asarray(v, dtype), (control, objective))
    if not objective.pointwise:
        return jax.value_and_grad(objective.on)(control, batch, integrator)
    steps, stepper = integrator.single_steps(control.free_durations())
    pieces = len(steps.durations) // len(control.durations)
    last = None if depth is None else depth * pieces
    form = loop_form(len(steps.durations), steps.dimension, steps.width, len(batch.x), training)
    of_chunk = (
        functools.partial(_by_hand, stepper, form, last)
        if stepper.has_adjoint
        else functools.partial(_by_autodiff, stepper)
    )
    if fuse and mesh is None and depth is None:
        of_chunk = functools.partial(fused_gradient.fastest, stepper, of_chunk)
    value, gradient = over_chunks(of_chunk, steps, batch, objective, mesh, one_core)
    to_params = gradient.params
    to_h = gradient.durations
    if pieces > 1:
        to_params, to_h = jax.tree.map(
            lambda g: g.reshape(-1, pieces, *g.shape[1:]).sum(1), (to_params, to_h / pieces)
        )
    result = value, as_gradient(control, to_params, to_h)
    if objective.l2 is None and objective.l1 is None:
        return result
    return jax.tree.map(jnp.add, result, objective.penalty(control))


def points_in_a_pass(control: Control, n: int, one_core: bool = False) -> int:
    shape = len(control.durations), control.dimension, control.width
    return chunk_size(n, *shape, control.amplitudes.dtype.itemsize, one_core)


def over_chunks(
    function: Callable[[Control, Batch, Objective], PyTree],
    control: Control,
    batch: Batch,
    objective: Objective,
    mesh: Mesh | None,
    one_core: bool = False,
) -> PyTree:
    """The sum of a function over chunks of the points, which each device takes one at a time."""
    n = len(batch.x)
    shards = 1 if mesh is None else mesh.size
    dtype = control.durations.dtype
    size = points_in_a_pass(control, -(-n // shards), one_core)
    extra = -n % (size * shards)

    def chunked(values: Array, mode: str) -> Array:
        padded = jnp.pad(values, [(0, extra)] + [(0, 0)] * (values.ndim - 1), mode)
        return padded.reshape(-1, size, *values.shape[1:])

    # Padding repeats a real point, whose flow is as finite as the data's, with weight 0.
    given = jnp.asarray(1 / n if batch.weights is None else batch.weights, dtype)
    weights = chunked(jnp.broadcast_to(given, n), "constant")
    y = batch.y.astype(dtype) if jnp.issubdtype(batch.y.dtype, jnp.floating) else batch.y
    chunks = Batch(chunked(batch.x.astype(dtype), "edge"), chunked(y, "edge"), weights)

    def total(control: Control, chunks: Batch, objective: Objective) -> PyTree:
        def one(k: Array | int) -> PyTree:
            return function(control, jax.tree.map(lambda v: v[k], chunks), objective)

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


def _by_autodiff(
    integrator: Integrator, control: Control, batch: Batch, objective: Objective
) -> Gradient:
    return jax.value_and_grad(objective.mean_loss)(control, batch, integrator)


def _by_hand(
    integrator: Integrator,
    form: LoopForm,
    depth: Array | None,
    control: Control,
    batch: Batch,
    objective: Objective,
) -> Gradient:
    """Forwards through the layers, keeping a tape; then the costate p backwards along it."""
    y = jnp.moveaxis(batch.y, 0, -1)
    weights = batch.weights
    along = objective.running_loss
    layers = control.params, control.durations
    unroll = form.unroll
    deferred = form.deferred and depth is None
    # In a loop a layer's results are one row, since small kernels cost more than their work.
    looped = not deferred and (depth is not None or unroll < len(control.durations))
    assert weights is not None

    def packed(*parts: PyTree) -> PyTree:
        return ravel_pytree(parts)[0] if looped else parts

    def advance(x: State, layer: tuple[Params, Array]) -> tuple[State, PyTree]:
        moved, saved = integrator.forward(control.field, *layer, x)
        if deferred:
            return moved, (None, x)
        # Only the running cost reads the states on the way back.
        return moved, (saved, None if objective.running is None else x)

    def retreat(p: State, step: PyTree) -> tuple[State, PyTree]:
        (params, h), (saved, x) = step
        if deferred:  # A thin layer is cheaper to compute again than to store.
            saved = integrator.forward(control.field, params, h, x)[1]
        p, to_params, to_h = integrator.backward(control.field, params, h, saved, p)
        if objective.running is None:
            return p, packed(to_params, to_h, jnp.zeros_like(h))
        cost = objective.running * (weights * losses_of(along, x, y)).sum()
        cost = jnp.where(h < 0, -cost, cost)
        length = jnp.abs(h)
        p += length * objective.running * weights[None] * along.gradients(x, y)
        return p, packed(to_params, to_h + cost, h * cost)

    def costate_only(p: State, step: PyTree) -> tuple[State, State]:
        return retreat(p, step)[0], p

    end, tape = scan_to(advance, batch.x.T, layers, depth, unroll=unroll)
    terminal = weights[None] * objective.loss.gradients(end, y)
    steps = layers, tape
    if deferred:
        # The compiler drops the half of `retreat` that each of its two uses ignores.
        _, costates = scan_to(costate_only, terminal, steps, None, reverse=True, unroll=unroll)
        _, rows = jax.vmap(retreat)(costates, steps)
    else:
        _, rows = scan_to(retreat, terminal, steps, depth, reverse=True, unroll=unroll)
    if looped:
        unravel = ravel_pytree(jax.tree.map(lambda v: v[0], (*layers, control.durations)))[1]
        rows = jax.vmap(unravel)(rows)
    to_params, to_h, costs = rows
    value = (weights * losses_of(objective.loss, end, y)).sum() + costs.sum()
    return value, control.replace(params=to_params, durations=to_h)
