"""Running members: grouped by shape, batched to fit memory, spread over cores and devices."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

import jax
import numpy as np

from reluode._backend import devices as spread
from reluode._backend.kernels import compiled
from reluode.flows.driver import is_small
from reluode.learn import engine
from reluode.learn.adjoint import chunk_size
from reluode.learn.checkpoint import Checkpoint
from reluode.learn.engine import Plan, Record, Run, Task
from reluode.learn.members import Member
from reluode.learn.objective import Objective

CPU_BATCH_BYTES = 2**22  # larger batches fall out of the cache
DEVICE_BATCH_BYTES = 2**31

Progress = Callable[[int, int, float], None]
Outcome = tuple[Run, Record]


def execute(
    members: Sequence[Member],
    devices: Sequence[Any] | None,
    checkpoint: Any,
    progress: Progress | None,
) -> list[Outcome]:
    """Each member's final state, and its records stacked along a leading axis."""
    mesh = spread.mesh_of(devices)
    threads = spread.idle_cores(mesh)
    jobs = _jobs(members, mesh, threads)
    store = Checkpoint(checkpoint, ((job.plan, job.stacked()) for job in jobs))
    halt, lock, compiling = threading.Event(), threading.Lock(), threading.Lock()
    total, done = sum(job.steps for job in jobs), [0] * len(jobs)

    def work(index: int) -> Outcome:
        job = jobs[index]
        layout = (mesh, spread.WHOLE if job.plan.member_mesh is None else spread.SPLIT)
        tasks = spread.place(job.stacked(), *layout)
        small = mesh is None and is_small(job.tasks[0].start)
        with compiling:  # so that threads do not each compile the same program
            advance = compiled(engine.advance, job.plan, small=small)
            runs = engine.begin(job.plan, tasks)
            # The first stretch takes no step: it evaluates the start.
            runs, record = advance(tasks, runs, np.int32(0), job.depth)
        records = [spread.fetch(record)]
        if saved := store.restore(index, runs):
            runs, records = spread.place(saved[0], *layout), saved[1]
        while not halt.is_set() and (spread.fetch(runs.status) == engine.RUNNING).any():
            runs, record = advance(tasks, runs, np.int32(engine.STRETCH), job.depth)
            records = [*records, spread.fetch(record)]
            with lock:
                store.update(index, runs, records)
                done[index] = min((len(records) - 1) * engine.STRETCH, job.steps)
                if progress is not None:
                    progress(sum(done), total, float(np.fmin.reduce(records[-1].objective, None)))
        done[index] = job.steps
        return spread.fetch(runs), Record(
            *(np.stack(column, 1) for column in zip(*records, strict=True))
        )

    try:
        if threads == 1 or len(jobs) == 1:
            results = [work(index) for index in range(len(jobs))]
        else:
            with spread.thread_pool(threads) as pool:
                try:
                    futures = [pool.submit(work, index) for index in range(len(jobs))]
                    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                        future.result()
                finally:
                    halt.set()
                    pool.shutdown(cancel_futures=True)
            results = [future.result() for future in futures]
    finally:
        store.write()
    outcomes = {}
    for job, result in zip(jobs, results, strict=True):
        for slot, member in enumerate(job.members):
            outcomes[member] = jax.tree.map(lambda v, slot=slot: v[slot], result)
    return [outcomes[member] for member in range(len(members))]


@dataclasses.dataclass(frozen=True)
class _Job:
    """Members that run as one vmapped program."""

    plan: Plan
    tasks: list[Task]
    members: list[int]
    steps: int
    depth: np.int32 | None

    def stacked(self) -> Task:
        """Built only when the job runs, as it copies the data for every member."""
        return jax.tree.map(lambda *v: np.stack(v), *self.tasks)


def _jobs(members: Sequence[Member], mesh: Any, threads: int) -> list[_Job]:
    depths = [len(member.task.start.durations) for member in members]
    padded = _padded_depths(depths)
    tasks = [
        _deepened(task, padded[depth])
        for task, depth in zip(_same_terms([m.task for m in members]), depths, strict=True)
    ]
    groups: dict[Any, list[int]] = {}
    for index in np.argsort(depths, kind="stable")[::-1].tolist():
        leaves, structure = jax.tree.flatten(tasks[index])
        shapes = tuple((np.shape(leaf), leaf.dtype) for leaf in leaves)
        groups.setdefault((members[index].plan, structure, shapes), []).append(index)

    shards = 1 if mesh is None or len(members) == 1 else mesh.size
    cpu = jax.default_backend() == "cpu"
    jobs = []
    for (plan, _, _), indices in groups.items():
        plan = dataclasses.replace(
            plan, **{"point_mesh" if len(members) == 1 else "member_mesh": mesh}
        )
        fit = shards * max(
            (CPU_BATCH_BYTES if cpu else DEVICE_BATCH_BYTES) // _bytes(tasks[indices[0]]), 1
        )
        kinds = len({depths[i] for i in indices})
        # A batch runs as deep as its deepest member, so a CPU takes each depth apart.
        batches = max(-(-len(indices) // fit), -(-threads // len(groups)), kinds if cpu else 1)
        size = -(-len(indices) // (batches * shards)) * shards
        for first in range(0, len(indices), size):
            chosen = indices[first : first + size]
            # The last batch repeats a member, so that the group compiles once.
            filled = [tasks[i] for i in chosen + chosen[-1:] * (size - len(chosen))]
            depth = np.int32(depths[chosen[0]]) if kinds > 1 else None
            jobs.append(_Job(plan, filled, chosen, int(max(task.steps for task in filled)), depth))
    return jobs


def _padded_depths(depths: list[int]) -> dict[int, int]:
    """Depths within a factor 4 of a deeper one are padded to it, and share its program."""
    padded: dict[int, int] = {}
    shape = np.inf
    for depth in sorted(set(depths), reverse=True):
        padded[depth] = int(shape := shape if 4 * depth >= shape else depth)
    return padded


def _deepened(task: Task, depth: int) -> Task:
    extra = depth - len(task.start.durations)
    if not extra:
        return task

    def pad(tree: Any, value: int) -> Any:
        return jax.tree.map(
            lambda v: np.concatenate([v, np.full((extra, *v.shape[1:]), value, v.dtype)]), tree
        )

    return task._replace(start=pad(task.start, 0), scales=pad(task.scales, 1))


def _same_terms(tasks: list[Task]) -> list[Task]:
    """A term that one member uses gets weight 0 in the others, so that they share a program."""
    used = [
        name
        for name in ("running", "l2", "l1")
        if any(getattr(t.objective, name) is not None for t in tasks)
    ]
    noisy = any(task.noise is not None for task in tasks)

    def completed(task: Task) -> Task:
        zero = 0 * task.learning_rate
        noise = np.full(task.start.dimension, zero) if noisy and task.noise is None else task.noise
        weights = {name: getattr(task.objective, name) or zero for name in used}
        return task._replace(objective=Objective(task.objective.loss, **weights), noise=noise)

    return [completed(task) for task in tasks]


def _bytes(task: Task) -> int:
    """A member's working memory: its tape, its data, and copies of its parameters."""
    control = task.start
    tape = (
        len(control.durations)
        * (control.dimension + control.width)
        * chunk_size(control, len(task.data.x))
    )
    return (
        tape + task.data.x.size + 12 * control.amplitudes.size
    ) * control.durations.dtype.itemsize
