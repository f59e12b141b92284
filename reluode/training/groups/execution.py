"""Running groups of members on cores and devices, with progress reports and checkpoints."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from operator import methodcaller

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int, PyTree

from reluode._backend import devices, mosaic
from reluode._backend.kernels import compiled, compiles, is_small, uncompiled
from reluode._backend.processor import on_cpu
from reluode.gradients.adjoint import points_in_a_pass
from reluode.training.engine import ROUND, RUNNING, Kernel, Outcome, State
from reluode.training.groups import batches, fused_training
from reluode.training.groups.checkpoint import Checkpoint
from reluode.training.groups.members import Group
from reluode.training.settings import LEARNING_RATE

CACHE_BYTES = 2**22  # On a CPU, a batch that needs more than this falls out of the cache.
DEVICE_BYTES = 2**31  # This bounds both a batch on an accelerator and the states kept there.
# An accelerator that nobody watches is given this many rounds before the host waits for any.
QUEUED_ROUNDS = 10 * batches.ROUNDS
ROUNDS_GROWTH = 4  # A call cannot be interrupted, so it takes at most this many times all before.
# These copies of the parameters are rough counts, which only size the batches. The state holds the
# parameters, Adam's moments, the scales and the best. A step adds its gradient and a new state.
STATE_COPIES = 5
STEP_COPIES = 12
TRIAL_STEPS = 3  # Over many steps or large ones, rounding would carry two correct programs apart.

Progress = Callable[[int, int, float], None]
Records = Float[np.ndarray, "members rounds ROUND+2"]


def execute(
    groups: Sequence[Group],
    mesh: Mesh | None,
    path: str | os.PathLike[str] | None,
    progress: Progress | None,
) -> list[tuple[Outcome, Records]]:
    """For each group, the outcomes of its members and the records of their rounds.

    A group's members are dealt out to a team of jobs, and all jobs advance side by side.
    """
    checkpoint = Checkpoint(path, groups)
    threads = devices.idle_cores(mesh)
    alone = sum(len(group.members.variant) for group in groups) == 1
    crowded = sum(map(_state_bytes, groups)) > DEVICE_BYTES
    threads_each = -(-threads // len(groups))
    shards = 1 if alone or mesh is None else mesh.size
    teams = [
        [_Job(group, slots, mesh, alone, crowded) for slots in _slots(group, threads_each, shards)]
        for group in groups
    ]
    jobs = [job for team in teams for job in team]
    done = 0
    queued = not on_cpu() and not (progress or path)
    if not queued:
        # Round 0 runs here, before any thread does, so that the program is compiled only once.
        for job in jobs:
            job.accept(*job.advance(0, 1))
        done = 1
    for index, team in enumerate(teams):
        if saved := checkpoint.restore(index, team[0].states):
            done = max(done, saved[1].shape[1])
            for job in team:
                job.resume(*saved)

    def save() -> None:
        states = [_gather(team, [checkpoint.plain(job.states) for job in team]) for team in teams]
        checkpoint.write(states, [_records(team) for team in teams])

    total = sum(job.steps for job in jobs)
    with devices.thread_pool(threads) as pool:
        try:
            while active := [job for job in jobs if job.running]:
                if progress or path:
                    rounds = 1
                elif queued:
                    rounds = QUEUED_ROUNDS
                else:
                    rounds = min(ROUNDS_GROWTH * done, batches.ROUNDS)
                spread = pool.map if threads > 1 and len(active) > 1 else map
                # The jobs change once all have answered, so an interruption finds them in step.
                answers = list(spread(methodcaller("advance", done, rounds), active))
                for job, answer in zip(active, answers, strict=True):
                    job.accept(*answer)
                done += rounds
                if checkpoint.is_due(done):
                    save()
                if progress:
                    left = sum(j.steps - ROUND * (done - 1) for j in active if j.running)
                    progress(total - left, total, min(job.objective for job in active))
        finally:
            if path:
                save()
    return [(_gather(team, [job.conclude() for job in team]), _records(team)) for team in teams]


class _Job:
    """The members of a group that one call advances. `slots` [batches, size] numbers them.

    If the sweep is one member `alone`, the devices share its points. If they are too `crowded` to
    hold every state, the states wait on the host between calls.
    """

    def __init__(
        self, group: Group, slots: np.ndarray, mesh: Mesh | None, alone: bool, crowded: bool
    ) -> None:
        self.slots = slots
        self.mesh = mesh
        self.crowded = crowded
        self.spec = devices.WHOLE if alone else devices.SPLIT
        plan = dataclasses.replace(group.plan, mesh=mesh if alone else None)
        self.static = plan, None if alone else mesh
        self.small = mesh is None and _is_small(group)
        self.inputs = devices.place(group.shared, mesh, devices.WHOLE), self._own(group.members)
        depths = _depths(group)
        self.depths = self._place(depths[slots].max(1)) if np.ptp(depths) else None
        self.steps = int(group.members.hyper.steps[slots].max())
        self.records: list[np.ndarray] = []
        if devices.idle_cores(mesh) > 1:
            self._compile_ahead()
        # Random numbers compile ten times faster as one kernel, so every start counts as small.
        self.states = compiled(batches.begin, *self.static, small=mesh is None)(*self.inputs)
        if mesh is None and mosaic.device():
            kernel: Kernel = "training" if self._suits_kernel(group) else "gradient"
            self.static = dataclasses.replace(plan, kernel=kernel), None
        self.running = True
        self.objective = np.inf
        if crowded:
            self.states = devices.fetch(self.states)

    def _compile_ahead(self) -> None:
        """Compile the training program on one core, and the other two on another."""
        begin = uncompiled(batches.begin, *self.static, small=True)
        advance = uncompiled(batches.advance, *self.static, small=self.small)
        conclude = uncompiled(batches.conclude, *self.static, small=self.small)
        if not (begin and advance and conclude):
            return
        inputs = *self.inputs, begin.trace(*self.inputs).out_info[0]
        shares = [
            [(advance, (*inputs, self.depths, np.int32(0), np.int32(1)))],
            [(begin, self.inputs), (conclude, inputs)],
        ]
        devices.side_by_side(lambda k: [compiles(*call) for call in shares[k]], len(shares))

    def _suits_kernel(self, group: Group) -> bool:
        """Whether the training kernel is faster, and takes these members' first steps rightly."""
        if not fused_training.wins(group, self.slots.shape[1], self.states):
            return False
        shared, members = self.inputs
        inputs = shared, members, self.states, self.depths

        def example() -> PyTree:
            steps = jnp.full_like(members.hyper.steps, TRIAL_STEPS)
            rate = jnp.minimum(members.hyper.learning_rate, LEARNING_RATE)
            hyper = members.hyper._replace(steps=steps, learning_rate=rate)
            return shared, members._replace(hyper=hyper), *inputs[2:], np.int32(1), np.int32(1)

        plans = dataclasses.replace(group.plan, kernel="training"), group.plan
        kernel, portable = (compiled(batches.advance, plan, None, small=False) for plan in plans)
        key = group.plan, jax.tree.structure(inputs), *map(jax.typeof, jax.tree.leaves(inputs))
        return mosaic.trusted("training", key, kernel, portable, example, axes=2)

    def _place(self, tree: PyTree) -> PyTree:
        return devices.place(tree, self.mesh, self.spec)

    def _own(self, tree: PyTree) -> PyTree:
        return self._place(jax.tree.map(lambda v: v[self.slots], tree))

    def advance(self, first: int, rounds: int) -> tuple[State, np.ndarray]:
        program = compiled(batches.advance, *self.static, small=self.small)
        needed = min(rounds, -(-self.steps // ROUND) + 1 - first)
        states = self.states
        parts = []
        for begun in range(0, needed, batches.ROUNDS):
            span = np.int32(first + begun), np.int32(min(needed - begun, batches.ROUNDS))
            states, part = program(*self.inputs, states, self.depths, *span)
            parts.append(part)
        records = np.concatenate(devices.fetch(parts), 2)[:, :, :needed].copy()
        return devices.fetch(states) if self.crowded else states, records

    def accept(self, states: State, records: np.ndarray) -> None:
        status, _, latest = devices.fetch(states.loop.notes)
        self.running = (status == RUNNING).any()
        self.objective = float(latest.min())
        self.states = states
        self.records.append(records)

    def resume(self, states: State, records: Records) -> None:
        self.records = []
        self.accept(self._own(states), records[self.slots])

    def conclude(self) -> Outcome:
        return compiled(batches.conclude, *self.static, small=self.small)(*self.inputs, self.states)


def _gather(team: list[_Job], trees: list[PyTree]) -> PyTree:
    """One array for the whole group, in the order of its members, from each job's own."""

    def gather(*parts: np.ndarray) -> np.ndarray:
        shape = np.max([part.shape[2:] for part in parts], 0).astype(int)
        whole = np.zeros((max(job.slots.max() for job in team) + 1, *shape), parts[0].dtype)
        for job, part in zip(team, parts, strict=True):
            corner: PyTree = (job.slots, *map(slice, part.shape[2:]))
            whole[corner] = part  # A job that ended sooner has fewer records.
        return whole

    return jax.tree.map(gather, *map(devices.fetch, trees))


def _records(team: list[_Job]) -> Records:
    return _gather(team, [np.concatenate(job.records, 2) for job in team])


def _slots(group: Group, threads: int, shards: int) -> Int[np.ndarray, "jobs batches size"]:
    """Deal the members out to jobs, and to the devices within a job, and cut them into batches.

    The last member fills the spare slots, so that every job has one shape and one compilation.
    """
    count = len(group.members.variant)
    cpu = on_cpu()
    jobs_for_memory = -(-_state_bytes(group) // DEVICE_BYTES)
    jobs = min(max(threads, jobs_for_memory), count)
    workers = jobs * shards
    share = -(-count // workers)
    room = CACHE_BYTES if cpu else DEVICE_BYTES
    fit = max(room // _working_bytes(group), 1)
    if cpu and shards == 1 and group.plan.integrator.has_adjoint and _is_small(group):
        fit = 1  # One kernel has no launches for a batch to share, and one member is fastest.
    # A batch runs as deep as its deepest member, so a CPU keeps the depths apart.
    least_batches = len(np.unique(_depths(group))) if cpu else 1
    wanted_batches = max(-(-share // fit), least_batches)
    size = -(-share // wanted_batches)
    padded_share = -(-share // size) * size
    slots = np.arange(padded_share * workers).reshape(-1, size, workers)
    return np.minimum(slots, count - 1).transpose(2, 0, 1).reshape(jobs, -1, size)


def _is_small(group: Group) -> bool:
    start = group.variants[0].start
    x = group.variants[0].dataset.arrays.training.x
    return is_small(start.dimension, start.width, len(x))


def _depths(group: Group) -> Int[np.ndarray, " members"]:
    depths = np.array([len(variant.start.durations) for variant in group.variants], np.int32)
    return depths[group.members.variant]


def _state_bytes(group: Group) -> int:
    """What all the members need between steps."""
    params = group.variants[0].start.params.values()
    return STATE_COPIES * len(group.members.variant) * sum(array.nbytes for array in params)


def _working_bytes(group: Group) -> int:
    """What one member needs during a step: its tape, its data and copies of its parameters."""
    control = group.variants[0].start
    x = group.variants[0].dataset.arrays.training.x
    points = points_in_a_pass(control, len(x))
    tape = points * len(control.durations) * (control.dimension + control.width)
    return (tape + x.size + STEP_COPIES * control.amplitudes.size) * x.itemsize
