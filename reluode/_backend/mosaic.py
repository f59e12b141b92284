"""Launching Pallas kernels on the Mosaic GPU backend, and deciding whether to trust one."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from reluode._backend.kernels import LOG

Function = Callable[..., PyTree]

# A vector has a multiple of LANES numbers, and a matrix that is summed by rows has TILE rows.
LANES = 128
TILE = 64
# A vector in shared memory has failed to compile when its length was no multiple of this.
ALIGNMENT = 256
# An H100 gives a program 227 KB of shared memory, and the compiler needs a little of that.
SHARED_BYTES = 220 * 2**10
# The members of a `vmap` lie along an axis of the grid that CUDA limits to this length.
MOST_MEMBERS = 2**16 - 1

# Tests set this to run the kernels on a CPU, through the interpreter of Pallas.
interpreted = False
_verdicts: dict[Hashable, bool] = {}


def device() -> jax.Device | None:
    """The default device, if kernels can run on it."""
    home = jax.default_device.value
    home = home if isinstance(home, jax.Device) else jax.local_devices(backend=home)[0]
    nvidia = home.platform == "gpu" and "cuda" in home.client.platform_version.lower()
    return home if jax.__version_info__ >= (0, 11) and (nvidia or interpreted) else None


def either(kernel: Function, portable: Function, is_chosen: Callable[[int], bool]) -> Function:
    """The kernel if it `is_chosen` for one member, and else the portable function.

    Each `vmap` multiplies the members and chooses again. Derivatives are the portable function's.
    """
    if not is_chosen(1):
        return portable
    function = jax.custom_jvp(_for_members(kernel, portable, is_chosen, 1))
    function.defjvp(functools.partial(jax.jvp, portable))
    return function


def _for_members(
    kernel: Function, portable: Function, is_chosen: Callable[[int], bool], members: int
) -> Function:
    @jax.custom_batching.custom_vmap
    def call(*args: PyTree) -> PyTree:
        if interpreted:
            return kernel(*args)
        # A traced program may yet be compiled for a CPU, which then gets the portable function.
        return jax.lax.platform_dependent(*args, cuda=kernel, default=portable)

    @call.def_vmap
    def batched(size: int, mapped: PyTree, *args: PyTree) -> PyTree:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        function = jax.vmap(portable, axes)
        if is_chosen(members * size):
            function = _for_members(jax.vmap(kernel, axes), function, is_chosen, members * size)
        results = function(*args)
        return results, jax.tree.map(lambda _: True, results)

    return call


def launch(
    body: Callable[..., None],
    programs: int,
    inputs: PyTree,
    outputs: PyTree,
    shared: Sequence[jax.ShapeDtypeStruct],
    bits: bool,
) -> PyTree:
    """Run `body(program, inputs, outputs, *shared)` on references, and return the outputs.

    A body that reads the `bits` of a scalar needs the lane semantics, as the default cannot.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    arrays, structure = jax.tree.flatten((inputs, outputs))
    count = len(jax.tree.leaves(inputs))

    def kernel(*refs: PyTree) -> None:
        trees = jax.tree.unflatten(structure, refs[: len(arrays)])
        body(jax.lax.axis_index("program"), *trees, *refs[len(arrays) :])

    options: PyTree = {
        "out_type": tuple(arrays[count:]),
        "scratch_types": tuple(plgpu.SMEM(v.shape, v.dtype) for v in shared),
        "interpret": vars(plgpu)["InterpretGPUParams"]() if interpreted else None,
    }
    if bits:
        semantics = plgpu.LoweringSemantics.Lane
        options["compiler_params"] = plgpu.CompilerParams(lowering_semantics=semantics)
    run = plgpu.kernel(kernel, grid=(programs,), grid_names=("program",), **options)
    return jax.tree.unflatten(jax.tree.structure(outputs), run(*arrays[:count]))


def loop(count: ArrayLike, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    """A `fori_loop`. Its bounds must be int32, even when x64 is on."""
    return jax.lax.fori_loop(np.int32(0), jnp.asarray(count, jnp.int32), body, carry)


def store_row_sums(tile: PyTree, target: PyTree, start: Array) -> None:
    """Sum all the rows of a tile at once. A sum for each row would cost a barrier each."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    load: PyTree = functools.partial(plgpu.load, layout=plgpu.Layout.WGMMA, optimized=False)
    target[pl.ds(start, TILE)] = (tile[...] if interpreted else load(tile)).sum(1)


def trusted(
    name: str,
    key: Hashable,
    kernel: Function,
    portable: Function,
    example: Callable[[], Sequence[PyTree]],
    axes: int = 1,
) -> bool:
    """Whether a kernel compiles on this device, and agrees with the portable function.

    Both are jitted, and the first `axes` of their results count members. They run on `example()`
    once for each `key`, even during a trace.
    """
    key = name, key, device(), jax.enable_x64.value
    if key not in _verdicts:
        with jax.core.eval_context():
            fault = _fault(kernel, portable, example(), axes)
        if fault:
            LOG.warning("The %s kernel is not used, so this will be slower. It %s", name, fault)
        _verdicts[key] = not fault
    return _verdicts[key]


def _fault(kernel: PyTree, portable: Function, args: Sequence[PyTree], axes: int) -> str | None:
    # The portable function runs first, so that an error which is not the kernel's is raised.
    expected = jax.device_get(portable(*args))
    try:
        traced = kernel.trace(*args)
    except NotImplementedError as error:
        return f"failed to compile: {error}"
    try:
        traced.lower()
    except Exception as error:  # Mosaic GPU refuses a kernel with exceptions of many types.
        return f"failed to compile: {error!r}"
    try:
        found = jax.device_get(kernel(*args))  # The last stage of compilation happens here.
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        return f"failed to compile: {error}"
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    differ = np.any([_differs(*pair, axes) for pair in pairs], 0)
    # Rounding alone can put a point of an odd member on the other side of a ReLU's kink.
    if differ.mean() > 0.1:
        return f"disagrees with the portable path in {differ.sum()} of {differ.size} trials."
    return None


def _differs(found: np.ndarray, expected: np.ndarray, axes: int) -> np.ndarray:
    """For each member, whether the arrays differ by more than the root of the precision."""
    tolerance = 4 * jnp.finfo(found.dtype).eps ** 0.5 if found.dtype.kind == "f" else 0
    found, expected = (v.reshape(*v.shape[:axes], -1).astype(float) for v in (found, expected))
    with np.errstate(all="ignore"):
        error, size = (np.linalg.norm(v, axis=-1) for v in (found - expected, expected))
        return np.isfinite(size) & ~(error <= tolerance * size)
