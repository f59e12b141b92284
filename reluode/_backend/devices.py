"""Spreading work over devices, in one process or in several joined by `jax.distributed`."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "shards"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    """None for a single device. `Mesh` has automatic axes; explicit ones break scans."""
    return None if devices is None or len(devices) < 2 else Mesh(np.array(devices), (AXIS,))


def idle_cores(mesh: Mesh | None) -> int:
    """Threads that can run programs side by side. Collectives need a fixed order, so allow none."""
    if mesh is not None or jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_pool(threads: int) -> ThreadPoolExecutor:
    """Threads with the caller's precision, which `with jax.enable_x64()` sets for one thread."""
    x64 = jax.enable_x64.value
    return ThreadPoolExecutor(threads, initializer=lambda: jax.enable_x64(x64).__enter__())


def place(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    """Put host arrays, which every process holds alike, on the devices."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, spec)

    def put(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

    return jax.tree.map(put, tree)


def fetch(tree: Any) -> Any:
    """The whole of every array, on the host of every process."""
    if all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)


def sharded(
    function: Callable[..., Any], mesh: Mesh | None, ins: Any, outs: Any
) -> Callable[..., Any]:
    """The function run by each device on its own share."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
