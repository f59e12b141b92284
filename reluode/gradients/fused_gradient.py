"""The adjoint as one GPU kernel, built from the integrator's and the loss's own functions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from reluode._backend import fused, mosaic
from reluode._backend.fused import Network, Shape
from reluode.control import Control
from reluode.fields import Field, Params
from reluode.fields.activations import NAMED
from reluode.flows import Integrator
from reluode.gradients.losses import Logistic, Loss, Squared
from reluode.gradients.objective import Batch, Objective

# The mean loss of weighted points, and its gradient.
OfChunk = Callable[[Control, Batch, Objective], tuple[Array, Control]]

SPARE_POINTS = 8  # The kernel's trial has so many more points than lanes, to need a second program.
WEIGHTED_POINTS = 32  # About so many of them have a weight, so that hardly any lies at a kink.


def shape_of(integrator: Integrator, control: Control, objective: Objective) -> Shape | None:
    """The shape of the network, if the kernels cover it, its integrator and its losses."""
    field = control.field
    losses = {type(objective.loss), type(objective.running_loss)}
    neurons = field.driftless and field.sigma in NAMED.values() and set(control.params) == {*"wab"}
    covered = neurons and integrator.has_adjoint and losses <= {Logistic, Squared}
    if not (covered and mosaic.device()):
        return None
    sizes = len(control.w), control.width, control.dimension
    return Shape.of(*sizes, control.w.dtype, integrator.scheme == "euler")


def network_of(shape: Shape, integrator: Integrator, field: Field, objective: Objective) -> Network:
    def forward(theta: Array, h: Array, x: Array) -> tuple[Array, PyTree]:
        return integrator.forward(field, _params(theta, shape.dimension), h, x[:, None])

    def backward(theta: Array, h: Array, x: Array, p: Array) -> tuple[Array, Array, Array]:
        # Computing a layer again is faster than keeping its activations.
        params = _params(theta, shape.dimension)
        saved = forward(theta, h, x)[1]
        before, to_params, to_h = integrator.backward(field, params, h, saved, p[:, None])
        return before[:, 0], _rows(to_params).ravel(), to_h

    def weighted(loss: Loss, x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        point = x[:, None], y if loss.classes else y[:, None]
        return weight * loss.values(*point)[0], weight * loss.gradients(*point)[:, 0]

    def running(h: Array, x: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
        cost, to_x = weighted(objective.running_loss, x, y, weight)
        return jnp.abs(h) * cost, jnp.abs(h) * to_x, jnp.where(h < 0, -cost, cost)

    return Network(
        lambda *args: forward(*args)[0][:, 0],
        backward,
        functools.partial(weighted, objective.loss),
        None if objective.running is None else running,
    )


def _rows(params: Params) -> Float[Array, "... P 2*d+1"]:
    return jnp.concatenate([params["w"], params["a"], params["b"][..., None]], -1)


def _params(theta: Float[Array, "... rows"], d: int) -> Params:
    rows = theta.reshape(*theta.shape[:-1], -1, 2 * d + 1)
    return {"w": rows[..., :d], "a": rows[..., d:-1], "b": rows[..., 2 * d]}


def grouped(shape: Shape, params: Params) -> Float[Array, "K groups rows"]:
    return _rows(params).reshape(shape.depth, shape.groups, shape.rows)


def ungrouped(shape: Shape, theta: Float[Array, "K groups rows"]) -> Params:
    return _params(theta.reshape(shape.depth, -1), shape.dimension)


def table_of(batch: Batch) -> Float[Array, "columns N"]:
    """The coordinates, the targets and the weights of the points, each as a row."""
    n = len(batch.x)
    dtype = batch.x.dtype
    weights = jnp.full(n, 1 / n, dtype) if batch.weights is None else batch.weights
    return jnp.vstack([batch.x.T, batch.y.reshape(n, -1).T.astype(dtype), weights])


def running_weight(shape: Shape, objective: Objective) -> Float[Array, ""]:
    return jnp.asarray(0 if objective.running is None else objective.running, shape.dtype)


def fastest(
    integrator: Integrator, portable: OfChunk, control: Control, batch: Batch, objective: Objective
) -> tuple[Array, Control]:
    """`portable(control, batch, objective)`, by the kernel if that is faster and can be trusted."""
    args = (control, batch, objective)
    shape = shape_of(integrator, control, objective)
    n = len(batch.x)
    # XLA cannot share a kernel out over the devices that hold a sharded array.
    if shape is None or not all(jax.typeof(v).sharding.mesh.empty for v in jax.tree.leaves(args)):
        return portable(*args)
    lanes = fused.gradient_lanes(n)
    kernel = functools.partial(_by_kernel, shape, lanes, integrator)

    def is_chosen(members: int) -> bool:
        key = shape, lanes, integrator, jax.tree.structure(args), batch.y.shape[1:]
        ours, theirs = (jax.jit(jax.vmap(f, (0, None, None))) for f in (kernel, portable))
        example = functools.partial(_example, lanes, *args)
        wins = fused.gradient_wins(shape, n, members)
        return wins and mosaic.trusted("gradient", key, ours, theirs, example)

    return mosaic.either(kernel, portable, is_chosen)(*args)


def _by_kernel(
    shape: Shape,
    lanes: int,
    integrator: Integrator,
    control: Control,
    batch: Batch,
    objective: Objective,
) -> tuple[Array, Control]:
    network = network_of(shape, integrator, control.field, objective)
    inputs = grouped(shape, control.params), control.durations, table_of(batch)
    running = running_weight(shape, objective)
    value, to_theta, to_h = fused.gradient(shape, network, lanes, *inputs, running)
    return value, control.replace(params=ungrouped(shape, to_theta), durations=to_h)


def _example(
    lanes: int, control: Control, batch: Batch, objective: Objective
) -> tuple[Control, Batch, Objective]:
    """Two networks like this one, which move points gently, and points for two programs."""
    rng = np.random.default_rng(0)
    n = lanes + SPARE_POINTS
    dtype = control.w.dtype

    def draw(*shape: int) -> PyTree:
        return rng.uniform(-0.5, 0.5, shape).astype(dtype)

    params = {name: draw(2, *v.shape) for name, v in control.params.items()}
    params["w"] /= control.width
    durations = (1 + draw(2, len(control.durations))) / len(control.durations)
    y: PyTree = rng.integers(objective.loss.classes or 2, size=(n, *batch.y.shape[1:]))
    is_weighted = np.arange(n) % (lanes // WEIGHTED_POINTS + 1) == 0
    weights = is_weighted * (1 + draw(n)) / WEIGHTED_POINTS
    points = Batch(draw(n, control.dimension), y.astype(batch.y.dtype), weights)
    controls = control.replace(params=params, durations=durations)
    return controls, points, jax.tree.map(lambda _: dtype.type(0.5), objective)
