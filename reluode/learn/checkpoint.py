"""A file from which an interrupted run goes on exactly where it was."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reluode._backend import devices as spread
from reluode._base.errors import ReluodeError
from reluode.io.archives import read_archive
from reluode.io.atomic import replacing, require_writable
from reluode.learn import engine
from reluode.learn.engine import Plan, Record, Run, Task

SECONDS = 10  # between writes
STRETCHES = 40  # between writes when several processes must agree on the moment


class Checkpoint:
    """The state of every job. With a path of None it keeps nothing."""

    def __init__(
        self, path: str | os.PathLike[str] | None, jobs: Iterable[tuple[Plan, Task]]
    ) -> None:
        self.path = path and require_writable(path)
        self.arrays: dict[str, Any] = {}
        self.pending: dict[int, tuple[Run, list[Record]]] = {}
        self.written = time.monotonic()
        if self.path:
            mark = _fingerprint(jobs)
            self.arrays = read_archive(self.path) if Path(self.path).exists() else {"run": mark}
            if str(self.arrays.get("run")) != mark:
                raise ReluodeError(
                    f"{path} is not a checkpoint of this run: the data, the settings or the "
                    "program differ. Remove it, or name another file"
                )

    def restore(self, job: int, like: Run) -> tuple[Run, list[Record]] | None:
        if f"{job}.step" not in self.arrays:
            return None
        leaves, structure = jax.tree.flatten(like)
        runs = jax.tree.unflatten(
            structure, [self.arrays[f"{job}.{i}"] for i in range(len(leaves))]
        )
        columns = (self.arrays[f"{job}.{name}"] for name in Record._fields)
        return runs, [Record(*row) for row in zip(*columns, strict=True)]

    def update(self, job: int, runs: Run, records: list[Record]) -> None:
        if self.path:
            self.pending[job] = (runs, records)
            alone = jax.process_count() == 1
            if (
                time.monotonic() - self.written > SECONDS
                if alone
                else len(records) % STRETCHES == 0
            ):
                self.write()

    def write(self) -> None:
        if not self.path or not self.pending:
            return
        for job, (runs, records) in self.pending.items():
            self.arrays |= {
                f"{job}.{i}": leaf for i, leaf in enumerate(jax.tree.leaves(spread.fetch(runs)))
            }
            columns = zip(Record._fields, zip(*records, strict=True), strict=True)
            self.arrays |= {f"{job}.{name}": np.stack(column) for name, column in columns}
        if jax.process_index() == 0:
            with replacing(self.path) as stream:
                np.savez(stream, **self.arrays)
        self.pending, self.written = {}, time.monotonic()


def _fingerprint(jobs: Iterable[tuple[Plan, Task]]) -> str:
    """A hash of the inputs and of the programs, whose text holds the optimiser and the losses."""
    digest = hashlib.sha256()
    for plan, tasks in jobs:
        runs = engine.begin.eval_shape(plan, tasks)
        program = jax.jit(engine.advance, static_argnums=0).lower(
            plan, tasks, runs, np.int32(0), None
        )
        digest.update(program.as_text().encode())
        for leaf in jax.tree.leaves(tasks):
            digest.update(leaf.tobytes())
    return digest.hexdigest()
