"""The Euler network with the logistic loss, as each peer library would have it written."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp

SIGMA = {"relu": jax.nn.relu, "tanh": jnp.tanh}


def logistic(x1: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.softplus((1 - 2 * y) * 4 * (x1 - 1)).mean()


def by_scan(theta: tuple, h: float, x: jax.Array, activation: str) -> jax.Array:
    def layer(x: jax.Array, p: tuple) -> tuple[jax.Array, None]:
        return x + h * SIGMA[activation](x @ p[1].T + p[2]) @ p[0], None

    return jax.lax.scan(layer, x, theta)[0]


def by_diffrax(theta: tuple, h: float, x: jax.Array, activation: str) -> jax.Array:
    """Time counts layers, so each step reads its own; a checkpoint a step means no recomputing."""
    depth = len(theta[0])

    def field(t: jax.Array, x: jax.Array, theta: tuple) -> jax.Array:
        w, a, b = (v[jnp.round(t).astype(int)] for v in theta)
        return h * SIGMA[activation](x @ a.T + b) @ w

    times = jnp.array([0, depth, 1], x.dtype)
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=depth)
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(
        term, diffrax.Euler(), *times, x, theta, adjoint=adjoint, max_steps=depth
    ).ys[0]


def jax_gradient(
    network: Callable[..., jax.Array], h: float, activation: str
) -> Callable[..., Any]:
    return jax.jit(
        jax.value_and_grad(lambda theta, x, y: logistic(network(theta, h, x, activation)[:, 0], y))
    )


def torch_loss(theta: list, h: float, x: Any, y: Any, activation: str) -> Any:
    import torch
    from torchdiffeq import odeint

    sigma, layers = getattr(torch, activation), list(zip(*(v.unbind() for v in theta), strict=True))

    def field(t: Any, x: Any) -> Any:
        w, a, b = layers[round(float(t))]
        return sigma(torch.nn.functional.linear(x, a, b)) @ (h * w)

    times = torch.tensor([0, len(layers)], dtype=x.dtype)
    end = odeint(field, x, times, method="euler", options={"step_size": 1})[-1]
    return torch.nn.functional.softplus((1 - 2 * y) * 4 * (end[:, 0] - 1), threshold=50).mean()
