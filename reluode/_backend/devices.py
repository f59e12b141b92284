"""Spreading work over devices, in one process or in several joined by `jax.distributed`."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from reluode._backend.kernels import at_top_level
from reluode._backend.processor import on_cpu

AXIS = "shards"
SPLIT = PartitionSpec(AXIS)
WHOLE = PartitionSpec()
_SETTINGS: PyTree = jax.enable_x64, jax.default_device, jax.debug_nans, jax.numpy_rank_promotion


def mesh_of(devices: Sequence[jax.Device] | None) -> Mesh | None:
    """A mesh with automatic axes, as explicit ones break scans. The default device needs none."""
    if devices is None or list(devices) == [jax.default_device.value or jax.devices()[0]]:
        return None
    return Mesh(np.array(devices), (AXIS,))


@contextlib.contextmanager
def working_on(devices: Sequence[jax.Device] | None, points: object) -> Iterator[Mesh | None]:
    """The mesh of these devices; by default, of those that `jax.set_mesh` named or that hold the
    points. The caller's own mesh is set aside meanwhile."""
    ambient = jax.sharding.get_mesh()
    if devices is None and not ambient.empty:
        devices = list(ambient.devices.flat)
    elif devices is None and isinstance(points, jax.Array) and points.committed:
        devices = sorted(points.sharding.device_set, key=lambda device: device.id)
    with contextlib.nullcontext() if ambient.empty else jax.set_mesh(None):
        yield mesh_of(devices)


def on_devices(
    devices: Sequence[jax.Device] | None,
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    *arrays: PyTree,
) -> PyTree:
    """`function(*static, mesh, *arrays)` on these devices, wherever the arrays are.

    Without devices, the work stays with the arrays. If they or the context have a mesh with
    explicit axes, the compiler partitions the work over it, and each device gets the whole result.
    """
    if devices is not None and at_top_level():
        with working_on(devices, None) as mesh:
            home = devices[0] if mesh is None else NamedSharding(mesh, WHOLE)
            arrays = jax.tree.map(
                lambda v: jax.device_put(v, home) if getattr(v, "committed", False) else v, arrays
            )
            return function(*static, mesh, *arrays)
    types = (v.aval for v in jax.tree.leaves(arrays) if isinstance(v, jax.Array))
    for explicit in (jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)):
        if not explicit.empty and explicit.explicit_axes:
            return _partitioned(function, static, explicit, arrays)
    return function(*static, mesh_of(devices), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _partitioned(
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    mesh: AbstractMesh,
    arrays: PyTree,
) -> PyTree:
    with jax.sharding.use_abstract_mesh(mesh):
        bound = functools.partial(function, *static, None)
        return jax.sharding.auto_axes(bound, out_sharding=WHOLE)(*arrays)


def idle_cores(mesh: Mesh | None) -> int:
    """Threads that can run programs side by side. Collectives need a fixed order, so allow none."""
    if mesh is not None or not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_pool(threads: int) -> ThreadPoolExecutor:
    """Threads with the caller's settings, which a `with` statement sets for one thread only."""
    return _pool(threads, *(option.value for option in _SETTINGS))


def side_by_side(function: Callable[[int], PyTree], count: int) -> list[PyTree]:
    """`function(k)` for each k below `count`, each on a thread. The threads are kept for the next
    call, since starting one takes as long as a small gradient."""
    pool = _kept_pool(count - 1, *(option.value for option in _SETTINGS))
    others = [pool.submit(function, k) for k in range(1, count)]
    return [function(0), *(other.result() for other in others)]


def _pool(threads: int, *values: Hashable) -> ThreadPoolExecutor:
    def inherit() -> None:
        for option, value in zip(_SETTINGS, values, strict=True):
            option(value).__enter__()

    return ThreadPoolExecutor(threads, initializer=inherit)


_kept_pool = functools.lru_cache(4)(_pool)


def place(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec) -> PyTree:
    """Put host arrays, which every process holds alike, on the devices."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, spec)

    def put(leaf: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

    return jax.tree.map(put, tree)


def fetch(tree: PyTree) -> PyTree:
    """The whole of every array, on the host of every process."""
    if all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)


def sharded(
    function: Callable[..., PyTree], mesh: Mesh | None, ins: PyTree, outs: PyTree
) -> Callable[..., PyTree]:
    """The function run by each device on its own share."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
