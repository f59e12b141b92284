"""The three programs of a sweep: the engine's functions, mapped over batches of members.

The members' arrays have the shape [batches, size, ...]. The members of a batch are vmapped, and the
batches run one after another, so that each stays in the cache. The devices of `mesh` share them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from reluode._backend.devices import SPLIT, WHOLE, sharded
from reluode.training import engine
from reluode.training.engine import ROUND, Count, Outcome, Plan, State, Task
from reluode.training.groups import fused_training
from reluode.training.groups.members import Members, Shared

ROUNDS = 40  # One call takes at most this many rounds, so that its records have a fixed size.


def begin(plan: Plan, mesh: Mesh | None, shared: Shared, members: Members) -> State:
    of_batch = functools.partial(_over_members, functools.partial(engine.begin, plan))
    return _over_batches(of_batch, mesh, shared, members)


def conclude(
    plan: Plan, mesh: Mesh | None, shared: Shared, members: Members, states: State
) -> Outcome:
    of_batch = functools.partial(_over_members, functools.partial(engine.conclude, plan))
    return _over_batches(of_batch, mesh, shared, members, states)


def advance(
    plan: Plan,
    mesh: Mesh | None,
    shared: Shared,
    members: Members,
    states: State,
    depths: Int[Array, " batches"] | None,
    first: Count,
    rounds: Count,
) -> tuple[State, Float[Array, "batches size ROUNDS ROUND+2"]]:
    """Take so many rounds from the one numbered `first`, and return their records.

    Round 0 takes no step, and so evaluates the start.
    """
    steps = fused_training.take_steps if plan.kernel == "training" else engine.take_steps

    def of_batch(whole: PyTree, members: Members, states: State, depth: Count | None) -> PyTree:
        shared, first, rounds = whole

        def unfinished(carry: tuple[Count, State, Array]) -> Array:
            return (carry[0] < rounds) & (carry[1].loop.notes.status == engine.RUNNING).any()

        def one_round(carry: tuple[Count, State, Array]) -> tuple[Count, State, Array]:
            k, states, records = carry
            left = members.hyper.steps.max() - ROUND * (first + k - 1)
            count = jnp.where(first + k > 0, jnp.minimum(left, ROUND), 0)
            of_member = functools.partial(
                engine.advance, plan, count=count, depth=depth, take_steps=steps
            )
            states, record = _over_members(of_member, shared, members, states)
            return k + 1, states, jax.lax.dynamic_update_index_in_dim(records, record, k, 1)

        records = jnp.zeros((len(members.variant), ROUNDS, ROUND + 2), shared.start.durations.dtype)
        return jax.lax.while_loop(unfinished, one_round, (jnp.int32(0), states, records))[1:]

    return _over_batches(of_batch, mesh, (shared, first, rounds), members, states, depths)


def _over_batches(
    function: Callable[..., PyTree], mesh: Mesh | None, whole: PyTree, *batches: PyTree
) -> PyTree:
    def local(whole: PyTree, batches: PyTree) -> PyTree:
        return jax.lax.map(lambda batch: function(whole, *batch), batches)

    return sharded(local, mesh, (WHOLE, SPLIT), SPLIT)(whole, batches)


def _over_members(
    function: Callable[..., PyTree], shared: Shared, members: Members, *more: PyTree
) -> PyTree:
    def of_member(member: Members, *more: PyTree) -> PyTree:
        start, opening = _entry((shared.start, shared.unit_layers), member.variant)
        data = _entry(shared.data, member.dataset)
        return function(Task(data, start, opening, member.hyper), *more)

    if len(members.variant) > 1:
        return jax.vmap(of_member)(members, *more)
    # Without vmap, a single member keeps the faster layouts of unbatched code.
    return jax.tree.map(lambda v: v[None], of_member(*_entry((members, *more), 0)))


def _entry(stack: PyTree, index: Int[ArrayLike, ""]) -> PyTree:
    """The only entry of a stack does not depend on the member, so vmap does not copy it."""
    return jax.tree.map(lambda v: v[0] if len(v) == 1 else v[index], stack)
