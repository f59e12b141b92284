"""A file from which interrupted training goes on exactly where it was.

It holds the arrays of each group in the order of its members, so it does not depend on how they
were dealt out to cores and devices.
"""

import hashlib
import os
import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, PyTree

from reluode._base.errors import ReluodeError
from reluode.io.archives import read_archive
from reluode.io.atomic import replacing, require_writable
from reluode.training.engine import State
from reluode.training.groups import batches
from reluode.training.groups.members import Group, Members, Shared

SECONDS = 10  # This much time passes between two writes.
ROUNDS = 40  # Several processes must agree on the moment, so they count rounds instead.


class Checkpoint:
    """The states and the records of every group. With a path of None it keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None, groups: Sequence[Group]) -> None:
        self.path = require_writable(path) if path else None
        self.written = time.monotonic()
        self.saved = {}
        self.mark = _fingerprint(groups) if path else ""
        if self.path and self.path.exists():
            self.saved = read_archive(self.path)
            if str(self.saved.get("run")) != self.mark:
                raise ReluodeError(
                    f"{path} is not a checkpoint of this run: the data, the settings or the "
                    "program differ. Remove it, or name another file"
                )

    def is_due(self, rounds: int) -> bool:
        alone = jax.process_count() == 1
        due = time.monotonic() - self.written > SECONDS if alone else rounds % ROUNDS == 0
        return due and self.path is not None

    @staticmethod
    def plain(states: State) -> PyTree:
        """The states with their random keys, which some optimisers hold, as integers."""
        return jax.tree.map(lambda v: jax.random.key_data(v) if _is_key(v) else v, states)

    def restore(self, group: int, like: State) -> tuple[State, np.ndarray] | None:
        def restored(index: int, leaf: Array) -> Array | np.ndarray:
            array: PyTree = self.saved[f"{group}.{index}"]
            if _is_key(leaf):
                return jax.random.wrap_key_data(array.view("u4"), impl=jax.random.key_impl(leaf))
            return array.view(leaf.dtype)

        if not self.saved:
            return None
        leaves, structure = jax.tree.flatten(like)
        states = jax.tree.unflatten(structure, map(restored, range(len(leaves)), leaves))
        return states, self.saved[f"{group}.records"]

    def write(self, states: Sequence[PyTree], records: Sequence[np.ndarray]) -> None:
        arrays: PyTree = {f"{group}.records": array for group, array in enumerate(records)}
        for group, state in enumerate(states):
            for index, leaf in enumerate(jax.tree.leaves(state)):
                # The file keeps only the bits, since NumPy cannot name types such as bfloat16.
                arrays[f"{group}.{index}"] = leaf.view(f"V{leaf.itemsize}")
        if self.path and jax.process_index() == 0:
            with replacing(self.path) as stream:
                np.savez(stream, run=self.mark, **arrays)
        self.written = time.monotonic()


def _is_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _fingerprint(groups: Sequence[Group]) -> str:
    """A hash of the inputs, and of one member's program, which holds the optimiser and the loss."""
    digest = hashlib.sha256()
    for group in groups:

        def program(shared: Shared, member: Members, k: Array, group: Group = group) -> PyTree:
            states = batches.begin(group.plan, None, shared, member)
            return batches.advance(group.plan, None, shared, member, states, None, k, k)

        member = jax.tree.map(lambda v: v[None, :1], group.members)
        digest.update(jax.jit(program).lower(group.shared, member, np.int32(0)).as_text().encode())
        for leaf in jax.tree.leaves((group.shared, group.members)):
            digest.update(leaf.tobytes())
    return digest.hexdigest()
