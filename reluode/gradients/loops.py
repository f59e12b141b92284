"""A scan whose length is traced. The hand adjoint may use one, as nothing differentiates it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def scan_to(
    body: Callable[..., PyTree],
    carry: PyTree,
    xs: PyTree,
    stop: Array | None,
    reverse: bool = False,
    unroll: int = 1,
) -> PyTree:
    """`lax.scan` over the entries before `stop`, or over all; the other outputs are zero. Only
    a scan over all can be unrolled."""
    if stop is None:
        return jax.lax.scan(body, carry, xs, reverse=reverse, unroll=unroll)
    # The body is needed twice below, and `jit` traces it only once.
    body = jax.jit(body, inline=True)
    length = len(jax.tree.leaves(xs)[0])

    def entry(k: PyTree) -> PyTree:
        return jax.tree.map(lambda v: jax.lax.dynamic_index_in_dim(v, k, keepdims=False), xs)

    def step(i: Array, state: PyTree) -> PyTree:
        # An unsigned index spares the arithmetic that wraps negative ones around.
        k = (stop - 1 - i if reverse else i).astype(jnp.uint32)
        carry, out = body(state[0], entry(k))
        return carry, jax.tree.map(lambda rows, row: _put(rows, row, k), state[1], out)

    shapes = jax.eval_shape(body, carry, entry(0))[1]
    outputs = jax.tree.map(lambda s: jnp.zeros((length, *s.shape), s.dtype), shapes)
    return jax.lax.fori_loop(0, stop, step, (carry, outputs))


@jax.custom_batching.custom_vmap
def _put(rows: Array, row: Array, k: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(rows, row, k, 0)


@_put.def_vmap
def _put_batched(
    size: int, batched: list[bool], rows: Array, row: Array, k: Array
) -> tuple[Array, bool]:
    """All members write at one index. JAX's own rule would make this a checked scatter."""
    assert not batched[2]
    rows, row = (
        v if is_batched else jnp.broadcast_to(v, (size, *v.shape))
        for v, is_batched in zip((rows, row), batched, strict=False)
    )
    return jax.lax.dynamic_update_index_in_dim(rows, row, k, 1), True
