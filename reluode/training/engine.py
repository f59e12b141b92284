"""The training of one member, in three pure functions: `begin`, `advance` and `conclude`.

`advance` takes one round, which is 25 optimiser steps and then an evaluation. A member that has
ended stays as it is, so members of different lengths can share a `vmap`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from reluode._base.floats import Numbers
from reluode._base.labels import strip_of
from reluode.control import Control
from reluode.fields import Params
from reluode.flows import Integrator, default_integrator, flow
from reluode.flows.integrator import scan_layers
from reluode.gradients.adjoint import over_chunks, value_and_grad
from reluode.gradients.losses import Loss, Squared, losses_of
from reluode.gradients.objective import Batch, Objective
from reluode.models.regions import Region
from reluode.training import descent
from reluode.training.data import Arrays
from reluode.training.descent import Descent, Scalar
from reluode.training.optimisation import minibatch
from reluode.training.settings import Optimiser
from reluode.training.units import conjugate, step_scales

ROUND = 25  # An evaluation costs about as much as a step, so one follows only so many steps.
RUNAWAY = 1e8  # An objective this many times both its start and 1 has diverged.
BLOWN_UP = 10  # So has one that ends this many times above both, though it may pass that level.
ROW_ROUNDING = 1e-3  # A share times the number of rows may round to this much above a whole number.
HYPERPLANE_JITTER = 0.1  # A first hyperplane misses its point by about this, in standard units.
# A uniform float32 number can be 0, where the normal quantile is infinite. This is one step above.
UNIFORM_STEP = 2**-23
STATUSES = ("running", "finished", "stopped early", "reached target", "diverged")
RUNNING, FINISHED, STOPPED, REACHED, DIVERGED = range(5)

Count = Int[Array, ""]
Kernel = Literal["gradient", "training"]


@dataclass(frozen=True)
class Plan:
    """What a compiled program is specific to, besides shapes. `classes` is 0 without labels, and
    the devices of `mesh` share the points. `kernel` is the GPU kernel that may be used. A
    `cautious` plan leaves its start only for a gain in validation loss beyond that of chance."""

    integrator: Integrator
    loss: Loss
    classes: int
    regions: tuple[Region, ...] | None
    optimiser: Optimiser | None
    schedule: optax.Schedule | None
    batch_size: int | None
    keeps_best: bool
    warm: bool
    scales_steps: bool
    cautious: bool
    mesh: Mesh | None = None
    kernel: Kernel | None = None


class Hyperparameters(NamedTuple):
    """The settings that may differ between the members of one program. None drops a feature."""

    key: UInt32[Numbers, " 2"]
    learning_rate: Scalar
    steps: Count
    running: Scalar | None
    l2: Scalar | None
    l1: Scalar | None
    noise: Scalar | None
    patience: Count | None
    target_accuracy: Scalar | None


class Task(NamedTuple):
    """The inputs of one member. From scratch, `start` gives only the shape and the durations."""

    data: Arrays
    start: Control
    unit_layers: Control | None
    hyper: Hyperparameters


class Health(NamedTuple):
    """The status of a member, and its objective at the first step and at the latest."""

    status: Count
    first: Scalar
    latest: Scalar


class Best(NamedTuple):
    params: Params
    score: Scalar
    step: Count


class State(NamedTuple):
    """All that a member needs to go on. The optimiser sees the parameters divided by `scales`, and
    the notes of its loop are a `Health`."""

    loop: Descent
    scales: Params | None
    best: Best | None


class Score(NamedTuple):
    """The mean loss without penalties, and the number of points in the right class."""

    loss: Scalar
    right: Count


class Outcome(NamedTuple):
    """The control of `step`, on the user's coordinates, out of `steps` steps that were taken."""

    control: Control
    status: Count
    step: Count
    steps: Count
    training: Score
    validation: Score


def begin(plan: Plan, task: Task) -> State:
    params = task.start.params
    scales = None
    data = task.data
    if not plan.warm:
        params = _identity(task)
    elif plan.scales_steps:
        x = data.training.x
        scales = step_scales(task.start, x, plan.integrator, data.spread, data.tolerance)
        params = jax.tree.map(jnp.divide, params, scales)
    count = jnp.zeros((), jnp.int32)
    value = jnp.zeros_like(task.hyper.learning_rate)
    loop = descent.begin(optimiser_of(plan, task.hyper), params, Health(count, value, value))
    best = None
    if plan.keeps_best or task.hyper.patience is not None:
        best = Best(params, value + jnp.finfo(value.dtype).max, count)
    # With weak types in its first state, `advance` would be compiled twice.
    return jax.tree.map(
        lambda v: v.astype(v.dtype) if jax.typeof(v).weak_type else v,
        jax.tree.map(jnp.asarray, State(loop, scales, best)),
    )


def take_steps(
    plan: Plan, task: Task, state: State, count: Count, depth: Count | None
) -> tuple[Descent, Float[Array, " ROUND"]]:
    """The loop after `count` ≤ ROUND steps, and the objective before each."""
    training = standard(plan, task.data, task.data.training)
    return descent.descend(
        optimiser_of(plan, task.hyper),
        lambda params, k: _cost(plan, task, state, depth, params, sample(plan, task, training, k)),
        state.loop,
        ROUND,
        review=functools.partial(review, task.hyper.steps),
        stop=count,
    )


def review(steps: Count, before: Descent, after: Descent, value: Scalar) -> Descent:
    """Keep a step only if the member is still running, and the step has not diverged."""
    status, first, _ = before.notes
    first = jnp.where(before.step == 0, value, first)
    active = (status == RUNNING) & (before.step < steps)
    sound = value <= RUNAWAY * jnp.maximum(first, 1)
    sound &= jnp.isfinite(optax.tree.sum(after.params))
    after = after._replace(notes=Health(status, first, value))
    kept = optax.tree.where(active & sound, after, before)
    return _with_status(kept, active & ~sound, DIVERGED)


def advance(
    plan: Plan,
    task: Task,
    state: State,
    count: Count,
    depth: Count | None,
    take_steps: Callable[..., tuple[Descent, Array]] = take_steps,
) -> tuple[State, Float[Array, " ROUND+2"]]:
    """Take `count` ≤ ROUND steps, and evaluate. Layers from `depth` on must be padding.

    The record holds the objective before each step, and then the validation `Score`.
    """
    hyper = task.hyper
    data = task.data
    training = standard(plan, data, data.training)
    validation = data.validation and standard(plan, data, data.validation)
    loop, values = take_steps(plan, task, state, count, depth)
    params = loop.solution
    best = state.best
    control = _control(task, state, params)
    through = functools.partial(scan_layers, plan.integrator, False)
    score = _score(plan, through, control, validation)
    if hyper.target_accuracy is not None:
        right = _score(plan, through, control, training).right
        reached = right >= hyper.target_accuracy * len(training.x) - ROW_ROUNDING
        loop = _with_status(loop, reached, REACHED)
    if best is not None:
        value = score.loss
        if hyper.patience is None:
            value = _cost(plan, task, state, depth, params, training)[0]
        elif plan.cautious and validation is not None:
            error = _standard_error(plan, through, control, validation, score.loss)
            # Copies of a row share its noise, so they do not average it out.
            value += error * jnp.sqrt(1 if data.copies is None else data.copies[0])
        better = (value < best.score) | (loop.notes.status == REACHED)
        better &= state.loop.notes.status == RUNNING
        best = optax.tree.where(better, Best(params, value, loop.step), best)
        if hyper.patience is not None:
            loop = _with_status(loop, loop.step - best.step >= hyper.patience, STOPPED)
    loop = _with_status(loop, loop.step >= hyper.steps, FINISHED)
    record = jnp.concatenate([values, jnp.stack([v.astype(values.dtype) for v in score])])
    return State(loop, state.scales, best), record


def _standard_error(
    plan: Plan, through: Callable[..., Array], control: Control, rows: Batch, loss: Scalar
) -> Scalar:
    """How much of a gain in squared loss over the identity map the rows' noise could explain.

    Without this allowance, the best of many controls on a few rows is often only the luckiest.
    """
    unmoved = rows._replace(y=rows.x[:, : rows.y.shape[1]])
    return 2 * jnp.sqrt(loss * _score(plan, through, control, unmoved).loss / rows.y.size)


def conclude(plan: Plan, task: Task, state: State) -> Outcome:
    """Put the control on the user's coordinates, and score the map that it then stands for."""
    status, first, latest = state.loop.notes
    data = task.data
    params = state.loop.solution
    step = state.loop.step
    if plan.keeps_best and state.best is not None:
        params, _, step = state.best
    control = plan.integrator.single_steps(_control(task, state, params))[0]
    if not plan.warm:
        control = conjugate(control, data.target)
    if task.unit_layers is not None:
        control = task.unit_layers.concatenate(control)
    # Only a warm start can be a construction, whose shears need the shortcuts of `flow`.
    plain = functools.partial(scan_layers, default_integrator(control), False)
    training, validation = (
        _score(plan, flow if plan.warm else plain, control, batch)
        for batch in (data.training, data.validation)
    )
    # A member that ends far above where it began has diverged, even if it stayed finite.
    ceiling = BLOWN_UP * jnp.maximum(first, 1)
    blown = (latest > ceiling) & (not plan.keeps_best)
    if not plan.integrator.has_adjoint and plan.classes:
        # Steps that are too long can train a map that the ODE itself is nowhere near.
        blown |= (training.loss > ceiling) & (state.loop.step > 0)
    status = jnp.where(blown | ~jnp.isfinite(training.loss), DIVERGED, status)
    return Outcome(control, status, step, state.loop.step, training, validation)


def _cost(
    plan: Plan, task: Task, state: State, depth: Count | None, params: Params, batch: Batch
) -> tuple[Scalar, Params]:
    control = _control(task, state, params)
    objective = objective_of(plan, task.hyper)
    fuse = plan.kernel == "gradient"
    value, grad = value_and_grad(
        plan.integrator, plan.mesh, control, batch, objective, depth, fuse, training=True
    )
    return in_unit(cost_unit(plan, task.data), (value, _control(task, state, grad.params).params))


def objective_of(plan: Plan, hyper: Hyperparameters) -> Objective:
    return Objective(plan.loss, hyper.running, hyper.l2, hyper.l1)


def cost_unit(plan: Plan, data: Arrays) -> Scalar | None:
    """What the optimiser's objective is measured in, if not in the loss's own unit."""
    squared = plan.scales_steps and isinstance(plan.loss, Squared)
    return (data.tolerance**2).mean() if squared else None


def in_unit(unit: Scalar | None, costs: PyTree) -> PyTree:
    return costs if unit is None else jax.tree.map(lambda v: v / unit, costs)


def scaled(params: PyTree, scales: PyTree) -> PyTree:
    return params if scales is None else jax.tree.map(jnp.multiply, params, scales)


def _with_status(loop: Descent, condition: Array, status: int) -> Descent:
    """The loop, ended with this status if it is running and the condition holds."""
    old = loop.notes.status
    new = jnp.where(condition & (old == RUNNING), status, old)
    return loop._replace(notes=loop.notes._replace(status=new))


def _control(task: Task, state: State, params: Params) -> Control:
    return task.start.replace(params=scaled(params, state.scales))


def optimiser_of(plan: Plan, hyper: Hyperparameters) -> optax.GradientTransformation:
    rate = plan.schedule or hyper.learning_rate
    if plan.optimiser is None:
        return descent.clipped_adam(rate, hyper.steps)
    return plan.optimiser(rate) if callable(plan.optimiser) else plan.optimiser


def _key(task: Task) -> PRNGKeyArray:
    return jax.random.wrap_key_data(task.hyper.key, impl="threefry2x32")


def _identity(task: Task) -> Params:
    """The identity map, with random hyperplanes that each pass near a point of the data."""
    x = task.data.training.x
    layers, width, d = task.start.w.shape
    # One draw in float32 compiles fastest, and gives one start in every precision and padding.
    uniform = jax.random.uniform(_key(task), (layers, width, d + 2), jnp.float32).astype(x.dtype)
    # Each neuron's first number picks its point, its last the jitter, and the others its normal.
    normal = 2**0.5 * jax.lax.erf_inv(2 * uniform - 1 + UNIFORM_STEP)
    a = normal[..., 1:-1] / d**0.5
    rows = (uniform[..., 0] * len(x)).astype(jnp.int32)
    through = task.data.source.standard(x[rows.ravel()]).reshape(a.shape)
    b = HYPERPLANE_JITTER * normal[..., -1] - (a * through).sum(-1)
    real = task.start.durations[:, None] > 0
    return {"w": jnp.zeros_like(a), "a": a * real[..., None], "b": b * real}


def standard(plan: Plan, data: Arrays, batch: Batch) -> Batch:
    y = data.target.standard(batch.y) if isinstance(plan.loss, Squared) else batch.y
    return Batch(data.source.standard(batch.x), y, None)


def sample(plan: Plan, task: Task, batch: Batch, step: Count) -> Batch:
    """This step's points. They depend on the step alone, so resuming repeats them exactly."""
    if plan.batch_size is None and task.hyper.noise is None:
        return batch
    choose, shake = jax.random.split(jax.random.fold_in(_key(task), step))
    batch = minibatch(batch, plan.batch_size, choose)
    if task.hyper.noise is None:
        return batch
    deviation = task.hyper.noise * task.data.observed[None]
    return batch._replace(
        x=batch.x + deviation * jax.random.normal(shake, batch.x.shape, batch.x.dtype)
    )


def _score(
    plan: Plan, through: Callable[[Control, Array], Array], control: Control, batch: Batch | None
) -> Score:
    def of_chunk(control: Control, chunk: Batch, _: Objective) -> Score:
        ends = through(control, chunk.x)
        losses = losses_of(plan.loss, ends.T, jnp.moveaxis(chunk.y, 0, -1))
        weights = jnp.asarray(chunk.weights)
        right = (weights > 0) & (plan.classes > 0)
        if plan.regions:
            classes = jnp.stack([region.depth(ends) for region in plan.regions]).argmax(0)
            right &= (classes == chunk.y) & jnp.isfinite(ends).all(1)
        elif plan.classes:
            right &= (strip_of(ends[:, 0], plan.classes) == chunk.y) & jnp.isfinite(ends[:, 0])
        return Score((weights * losses).sum(), right.sum(dtype=np.int32))

    if batch is None:
        return Score(jnp.zeros((), control.durations.dtype), jnp.zeros((), jnp.int32))
    return over_chunks(of_chunk, control, batch, Objective(plan.loss), plan.mesh)
