"""Matrix products in the forms that XLA runs fastest, at full precision on every device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._backend.processor import on_cpu

# A matrix is thin up to this many rows or columns, and is then best taken a vector at a time.
THIN = 4
# With fewer points than this, calling a library costs more, and twice that size counts as thin.
MANY_POINTS = 400


def is_thin(size: int, points: int) -> bool:
    return size <= (2 * THIN if points < MANY_POINTS else THIN)


def contract(matrix: Float[Array, "m n"], x: Float[Array, "n N"]) -> Float[Array, "m N"]:
    """matrix @ x. Without the highest precision, a GPU would round the factors to TF32."""
    if is_thin(*x.shape):
        first, *rest = (matrix[:, i, None] * x[None, i] for i in range(len(x)))
        return sum(rest, first)
    if is_thin(len(matrix), x.shape[1]):
        return jnp.stack([jnp.matmul(row, x, precision="highest") for row in matrix])
    if x.dtype == jnp.float64 and x.shape[1] > MANY_POINTS // 4 and on_cpu():
        # XLA would fold a transposition into the product, and take a routine half as fast for it.
        matrix = jax.lax.optimization_barrier(matrix)
    return jnp.matmul(matrix, x, precision="highest")


def over_points(left: Float[Array, "m N"], right: Float[Array, "n N"]) -> Float[Array, "m n"]:
    """left @ right.T, which sums over the points."""
    if not is_thin(*right.shape):
        return jnp.matmul(left, right.T, precision="highest")
    return jnp.stack([jnp.matmul(left, row, precision="highest") for row in right], 1)
