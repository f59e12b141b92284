"""The compiled heart of training: a stretch of optimiser steps for a batch of runs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from reluode._backend import devices as spread
from reluode._base.labels import strip_of
from reluode.control import Control
from reluode.fields import Params
from reluode.flows import Diffrax, Integrator, flow
from reluode.learn.adjoint import over_chunks, value_and_grad
from reluode.learn.losses import Logistic
from reluode.learn.objective import Batch, Objective

STRETCH = 25  # steps between evaluations, checkpoints and updates of the progress bar
RUNAWAY = 1e8  # an objective this many times its start, or this large, has diverged
STATUSES = ("running", "finished", "stopped early", "reached target", "diverged")
RUNNING, FINISHED, STOPPED, REACHED, DIVERGED = range(5)


@dataclass(frozen=True)
class Plan:
    """What a compiled program is specific to, besides shapes."""

    integrator: Integrator
    optimiser: Any
    batch_size: int | None
    keeps_best: bool
    point_mesh: Mesh | None = None
    member_mesh: Mesh | None = None


class Task(NamedTuple):
    """What may differ between the runs of one program. The optimiser sees params/scales."""

    start: Control
    scales: Params | None
    objective: Objective
    data: Batch
    validation: Batch | None
    noise: Any
    learning_rate: Any
    steps: Any
    patience: Any
    target_accuracy: Any
    key: Any
    depth: Any = None  # the deepest of a batch of padded members; one number for them all


class Run(NamedTuple):
    """All that a run needs to go on. `best` holds the parameters that scored best so far."""

    params: Params
    optimiser: Any
    step: Array
    status: Array
    first: Array
    best: Params
    best_score: Array
    best_step: Array


class Record(NamedTuple):
    """The objective before each step of a stretch, and the validation figures after it."""

    objective: Any
    step: Any
    validation_loss: Any
    validation_accuracy: Any


def control_of(task: Task, params: Params) -> Control:
    scaled = params if task.scales is None else {k: v * task.scales[k] for k, v in params.items()}
    return task.start.replace(params=scaled)


def _optimiser(plan: Plan, task: Task) -> optax.GradientTransformationExtraArgs:
    if plan.optimiser is None:

        def rate(step: Array) -> Array:
            done = jnp.asarray(step / jnp.maximum(task.steps, 1), task.learning_rate.dtype)
            return task.learning_rate * jnp.cos(jnp.pi / 2 * done) ** 2

        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    built = (
        plan.optimiser if hasattr(plan.optimiser, "update") else plan.optimiser(task.learning_rate)
    )
    return optax.with_extra_args_support(built)


def _begin(plan: Plan, task: Task) -> Run:
    params = task.start.params
    if task.scales is not None:
        params = {k: v / task.scales[k] for k, v in params.items()}
    zero, unknown = jnp.zeros((), jnp.int32), jnp.full_like(task.learning_rate, jnp.inf)
    return Run(
        params, _optimiser(plan, task).init(params), zero, zero, unknown, params, unknown, zero
    )


def _sample(plan: Plan, task: Task, step: Array) -> Batch:
    """This step's points. The key depends on the step alone, so a resumed run repeats exactly."""
    batch = task.data
    if plan.batch_size is None and task.noise is None:
        return batch
    choose, shake = jax.random.split(
        jax.random.fold_in(jax.random.wrap_key_data(task.key, impl="threefry2x32"), step)
    )
    if plan.batch_size is not None:
        rows = jax.random.randint(choose, (plan.batch_size,), 0, len(batch.x))
        batch = Batch(batch.x[rows], batch.y[rows], None)
    if task.noise is not None:
        batch = batch._replace(
            x=batch.x + task.noise * jax.random.normal(shake, batch.x.shape, batch.x.dtype)
        )
    return batch


def _gradient(plan: Plan, task: Task, batch: Batch, params: Params) -> tuple[Array, Params]:
    control = control_of(task, params)
    if isinstance(plan.integrator, Diffrax):  # through the solver, by the adjoint chosen for it

        def sweep(control: Control, batch: Batch, objective: Objective) -> Any:
            data_term = Objective(objective.loss, objective.running)
            return jax.value_and_grad(data_term.on)(control, batch, plan.integrator)

        parts = over_chunks(sweep, control, batch, task.objective, plan.point_mesh)
        value, gradient = jax.tree.map(jnp.add, parts, task.objective.penalty(control))
    else:
        value, gradient = value_and_grad(
            plan.integrator, plan.point_mesh, control, batch, task.objective, task.depth
        )
    return value, control_of(task, gradient.params).params


def _step(plan: Plan, task: Task, run: Run) -> tuple[Run, Array]:
    gradient = functools.partial(_gradient, plan, task, _sample(plan, task, run.step))

    # A line search differentiates the objective that it is given: let it find the adjoint.
    @jax.custom_jvp
    def objective(params: Params) -> Array:
        return gradient(params)[0]

    @objective.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, grads = gradient(*primals)
        return value, optax.tree.vdot(grads, *tangents)

    value, grads = gradient(run.params)
    updates, state = _optimiser(plan, task).update(
        grads, run.optimiser, run.params, value=value, grad=grads, value_fn=objective
    )
    first = jnp.where(run.step == 0, value, run.first)
    moved = run._replace(
        params=optax.apply_updates(run.params, updates),
        optimiser=state,
        step=run.step + 1,
        first=first,
    )
    active = (run.status == RUNNING) & (run.step < task.steps)
    sound = (value <= RUNAWAY * jnp.maximum(first, 1)) & jnp.isfinite(optax.tree.sum(moved.params))
    # Only what a result is made of has to be held still in a run that is over.
    held = {
        name: optax.tree.where(active & sound, getattr(moved, name), getattr(run, name))
        for name in ("params", "step", "first")
    }
    status = jnp.where(active & ~sound, DIVERGED, run.status)
    return moved._replace(**held, status=status), jnp.where(active, value, jnp.nan)


def _evaluate(plan: Plan, task: Task, control: Control, batch: Batch) -> tuple[Array, Array]:
    """The mean loss without penalties, and the share of points in the wrong strip."""

    def sweep(control: Control, batch: Batch, objective: Objective) -> tuple[Array, Array]:
        end, loss = flow(control, batch.x, plan.integrator).T, objective.loss
        wrong = strip_of(end[0], loss.classes) != batch.y if isinstance(loss, Logistic) else jnp.nan
        losses = loss.values(end, jnp.moveaxis(batch.y, 0, -1))
        return (batch.weights * losses).sum(), (batch.weights * wrong).sum()

    return over_chunks(sweep, control, batch, task.objective, plan.point_mesh)


def _advance(plan: Plan, task: Task, run: Run, count: Array) -> tuple[Run, Record]:
    def body(i: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, value = _step(plan, task, carry[0])
        return run, jnp.where(np.arange(STRETCH) == i, value, carry[1])

    was_running, nan = run.status == RUNNING, jnp.full_like(run.first, jnp.nan)
    run, values = jax.lax.fori_loop(0, count, body, (run, jnp.full(STRETCH, nan)))
    control, status = control_of(task, run.params), run.status
    loss, error = (
        (nan, nan) if task.validation is None else _evaluate(plan, task, control, task.validation)
    )

    reached = jnp.zeros_like(was_running)
    if task.target_accuracy is not None:
        missed = _evaluate(plan, task, control, task.data)[1]
        reached = (status == RUNNING) & (
            missed <= 1 - task.target_accuracy + task.data.weights[0] / 1000
        )
        status = jnp.where(reached, REACHED, status)
    best, best_score, best_step = run[-3:]
    if plan.keeps_best or task.patience is not None:
        score = _gradient(plan, task, task.data, run.params)[0] if task.patience is None else loss
        better = reached | (was_running & (score < best_score))
        best, best_score, best_step = optax.tree.where(
            better, (run.params, score, run.step), run[-3:]
        )
    if task.patience is not None:
        status = jnp.where(
            (status == RUNNING) & (run.step - best_step >= task.patience), STOPPED, status
        )
    status = jnp.where((status == RUNNING) & (run.step >= task.steps), FINISHED, status)
    run = run._replace(status=status, best=best, best_score=best_score, best_step=best_step)
    return run, Record(values, run.step, loss, 1 - error)


def _over_members(function: Any, tasks: Task, *more: Any) -> Any:
    """vmap, except for a single run, which keeps the faster layouts of unbatched code."""
    if len(tasks.steps) > 1:
        return jax.vmap(function)(tasks, *more)
    return jax.tree.map(lambda v: v[None], function(*jax.tree.map(lambda v: v[0], (tasks, *more))))


@functools.partial(jax.jit, static_argnums=0)
def begin(plan: Plan, tasks: Task) -> Run:
    local = functools.partial(_over_members, functools.partial(_begin, plan))
    runs = spread.sharded(local, plan.member_mesh, spread.SPLIT, spread.SPLIT)(tasks)
    # Weak types would compile `advance` twice.
    return jax.tree.map(lambda v: v.astype(v.dtype), runs)


def advance(plan: Plan, tasks: Task, runs: Run, count: Any, depth: Any) -> tuple[Run, Record]:
    """`count` ≤ STRETCH more steps of every run, then an evaluation."""

    def local(tasks: Task, runs: Run, count: Array, depth: Any) -> tuple[Run, Record]:
        return _over_members(
            lambda task, run: _advance(plan, task._replace(depth=depth), run, count), tasks, runs
        )

    ins = (spread.SPLIT, spread.SPLIT, spread.WHOLE, spread.WHOLE)
    return spread.sharded(local, plan.member_mesh, ins, spread.SPLIT)(tasks, runs, count, depth)
