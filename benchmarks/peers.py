"""The Euler network with the logistic loss, in each of the ways that a JAX user might write it."""

import functools
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

SIGMA = {"relu": jax.nn.relu, "tanh": jnp.tanh}
# Without the highest precision, a GPU would round the factors to TF32.
dot = functools.partial(jnp.matmul, precision="highest")

Theta = tuple[Float[Array, "K P d"], Float[Array, "K P d"], Float[Array, "K P"]]
Points = Float[Array, "N d"]
# A network takes its parameters, the step, the points and the activation to the first coordinates.
Network = Callable[[Theta, float, Points, str], Float[Array, " N"]]


def logistic(x1: Float[Array, " N"], y: Float[Array, " N"]) -> Float[Array, ""]:
    return jax.nn.softplus((1 - 2 * y) * 4 * (x1 - 1)).mean()


def by_rows(
    theta: Theta, h: float, x: Points, activation: str, unroll: bool = False
) -> Float[Array, " N"]:
    def layer(x: Points, p: tuple) -> tuple[Points, None]:
        w, a, b = p
        return x + dot(SIGMA[activation](dot(x, a.T) + b), h * w), None

    return jax.lax.scan(layer, x, theta, unroll=unroll)[0][:, 0]


def by_columns(
    theta: Theta, h: float, x: Points, activation: str, unroll: bool = False
) -> Float[Array, " N"]:
    """The points are the last axis, which keeps the long axis contiguous."""

    def layer(x: Float[Array, "d N"], p: tuple) -> tuple[Float[Array, "d N"], None]:
        w, a, b = p
        return x + dot(h * w.T, SIGMA[activation](dot(a, x) + b[:, None])), None

    return jax.lax.scan(layer, x.T, theta, unroll=unroll)[0][0]


def by_diffrax(theta: Theta, h: float, x: Points, activation: str) -> Float[Array, " N"]:
    """Time counts layers, so each step reads its own; a checkpoint a step means no recomputing."""
    depth = len(theta[0])

    def field(t: Float[Array, ""], x: Points, theta: Theta) -> Points:
        w, a, b = (v[jnp.round(t).astype(int)] for v in theta)
        return dot(SIGMA[activation](dot(x, a.T) + b), h * w)

    times = jnp.array([0, depth, 1], x.dtype)
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=depth)
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(
        term, diffrax.Euler(), *times, x, theta, adjoint=adjoint, max_steps=depth
    ).ys[0, :, 0]


SCANS: dict[str, Network] = {
    "rows": by_rows,
    "columns": by_columns,
    "rows_unrolled": functools.partial(by_rows, unroll=True),
    "columns_unrolled": functools.partial(by_columns, unroll=True),
}


def loss(network: Network, h: float, activation: str) -> Callable[..., Float[Array, ""]]:
    return lambda theta, x, y: logistic(network(theta, h, x, activation), y)
