"""A round of training as one GPU kernel, in which each member is one program.

The kernel takes the engine's own step, on one vector of all the parameters. The points of each step
are drawn beforehand and the evaluation follows afterwards, both by the portable code.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from reluode._backend import fused
from reluode._backend.lanes import is_elementwise
from reluode.control import Control
from reluode.gradients import fused_gradient
from reluode.training import descent, engine
from reluode.training.descent import Descent, Scalar
from reluode.training.engine import ROUND, Count, Hyperparameters, Plan, State, Task
from reluode.training.groups.members import Group


def wins(group: Group, members: int, states: State) -> bool:
    """Whether the kernel covers this group, and is faster for a batch of so many members."""
    plan = group.plan
    first = group.variants[0]
    hyper: Hyperparameters = jax.tree.map(lambda v: v[0], first.hyper)
    shape = fused_gradient.shape_of(plan.integrator, first.start, engine.objective_of(plan, hyper))
    points = plan.batch_size or len(first.dataset.arrays.training.x)
    return (
        shape is not None
        and fused.training_wins(shape, points, members)
        and plan.integrator.single_steps(first.start)[1] == plan.integrator
        and _is_adam(states.loop.optimiser, shape.dtype)
        and _suits_one_vector(plan, hyper)
    )


def _is_adam(state: optax.OptState, dtype: DTypeLike) -> bool:
    """Whether the optimiser keeps only Adam's moments, in this dtype, and counts of steps."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: type(part) is not tuple)
    kinds = set(map(type, parts)) - {optax.EmptyState, optax.ScaleByScheduleState}
    plain = all(v.dtype in (jnp.int32, dtype) for v in jax.tree.leaves(state))
    return kinds == {optax.ScaleByAdamState} and plain


def _suits_one_vector(plan: Plan, hyper: Hyperparameters) -> bool:
    """Whether the optimiser treats each number alone, with operations that a kernel has."""
    optimiser = engine.optimiser_of(plan, hyper)
    if plan.optimiser is None:  # Its clipping sums over all the numbers, which the kernel can do.
        optimiser = optax.adam(plan.schedule or 1.0)
    vector = jax.ShapeDtypeStruct((2,), hyper.learning_rate.dtype)
    try:
        traced = jax.make_jaxpr(lambda v: optimiser.update(v, optimiser.init(v), v))(vector)
    except Exception:  # It needs the parameters by name, or further arguments.
        return False
    return is_elementwise(traced)


def take_steps(
    plan: Plan, task: Task, state: State, count: Count, depth: Count | None
) -> tuple[Descent, Float[Array, " ROUND"]]:
    """`engine.take_steps` by the kernel. It goes through the layers past `depth` too."""
    start = task.start
    objective = engine.objective_of(plan, task.hyper)
    shape = fused_gradient.shape_of(plan.integrator, start, objective)
    assert shape is not None

    def is_params(part: PyTree) -> bool:
        return isinstance(part, dict)

    def pack(part: PyTree) -> Array:
        if not is_params(part):
            return part
        return fused.as_vector(shape, fused_gradient.grouped(shape, part))

    def unpack(old: PyTree, new: Array) -> PyTree:
        if not is_params(old):
            return new
        return fused_gradient.ungrouped(shape, fused.from_vector(shape, new))

    def update(loop: Descent, constants: PyTree, *cost: Array) -> tuple[Descent, Scalar]:
        scales, durations, unit, hyper = constants
        if durations is not None:
            # For the penalties, each number is a layer that lasts as long as its real one.
            numbers = Control({"w": engine.scaled(loop.params, scales)}, durations, start.field)
            penalty, slope = engine.objective_of(plan, hyper).penalty(numbers)
            cost = cost[0] + penalty, cost[1] + slope.w
        answer = engine.in_unit(unit, (cost[0], engine.scaled(cost[1], scales)))
        review = functools.partial(engine.review, hyper.steps)
        return descent.stepper(engine.optimiser_of(plan, hyper), lambda *_: answer, review)(loop)

    durations = None
    if objective.l2 is not None or objective.l1 is not None:
        durations = jax.tree.map(
            lambda v: jnp.broadcast_to(start.durations, v.T.shape).T, start.params
        )
    hyper = task.hyper._replace(key=None)  # type: ignore[arg-type]
    constants = state.scales, durations, engine.cost_unit(plan, task.data), hyper
    loop, values = fused.descend(
        shape,
        fused_gradient.network_of(shape, plan.integrator, start.field, objective),
        lambda loop, constants: engine.scaled(loop.params, constants[0]),
        update,
        jax.tree.map(pack, state.loop, is_leaf=is_params),
        jax.tree.map(pack, constants, is_leaf=is_params),
        start.durations,
        _tables(plan, task, state.loop.step),
        fused_gradient.running_weight(shape, objective),
        count,
        ROUND,
    )
    return jax.tree.map(unpack, state.loop, loop, is_leaf=is_params), values


def _tables(plan: Plan, task: Task, first: Count) -> Float[Array, "steps columns N"]:
    """The points of each step of the round. If no step draws any, one table serves them all."""
    training = engine.standard(plan, task.data, task.data.training)
    if plan.batch_size is None and task.hyper.noise is None:
        return fused_gradient.table_of(training)[None]
    steps = first + jnp.arange(ROUND, dtype=first.dtype)
    return jax.vmap(lambda k: fused_gradient.table_of(engine.sample(plan, task, training, k)))(
        steps
    )
