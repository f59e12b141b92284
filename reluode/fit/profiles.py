"""Parameters for training maps that move points by a profile of their height along a direction."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.floats import Numbers, backend

Vectors = Float[Numbers, "K d"]


def orthonormal_pairs(a: Vectors, u: Vectors) -> tuple[Vectors, Vectors]:
    """Each a at unit length, and the part of each u that is normal to it. On the line that is 0."""
    xp, a, u = backend(a, u)
    a = a / xp.linalg.norm(a, axis=1, keepdims=True)
    if a.shape[1] == 1:
        return a, 0 * u
    u = u - a * (a * u).sum(1, keepdims=True)
    return a, u / xp.linalg.norm(u, axis=1, keepdims=True)


def damped_cosines(coefficients: Float[Array, "K n"], roughness: float) -> Float[Array, "K n"]:
    """Sums of cosines at n even steps, damped beyond the frequency `roughness`. Adam moves all
    coefficients about equally fast, so a profile's broad shape is learned before its detail."""
    order = np.arange(coefficients.shape[1], dtype=np.float32)
    cosines = np.cos(np.pi * order[:, None] * (order + 0.5) / len(order))
    return jnp.matmul(coefficients / (1 + (order / roughness) ** 2), cosines, precision="highest")
