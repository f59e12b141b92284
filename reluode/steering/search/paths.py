"""A path from the sources to the targets along which no two points come close."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float

from reluode._base.checks import Points

WAYPOINTS = 32
REPULSION = 0.3

Path = Float[np.ndarray, "waypoints N m"]


@jax.jit
@jax.value_and_grad
def _action(inner: Array, x: Array, y: Array, spacing: float) -> Array:
    """Kinetic energy, plus the relative motion of close pairs, which is what stretches space,
    plus a repulsion that peaks halfway, where the two ends must meet exactly."""
    path = jnp.concatenate([x[None], inner.reshape(-1, *x.shape), y[None]])
    steps, middles = jnp.diff(path, axis=0), (path[1:] + path[:-1]) / 2

    def pairs(v: Array) -> Array:
        return ((v[:, :, None] - v[:, None]) ** 2).sum(-1)

    closeness = spacing**2 / (pairs(middles) + jnp.eye(len(x)))
    motion = (steps**2).sum() + (pairs(steps) * closeness**2 / (1 + closeness)).sum()
    halfway = np.sin(np.pi * (np.arange(WAYPOINTS) + 0.5) / WAYPOINTS) ** 2
    crowding = (closeness**2 / (1 + closeness / 4)).sum((1, 2))
    return WAYPOINTS * motion + REPULSION * (halfway * crowding).mean()


def plan(x: Points, y: Points, rng: np.random.Generator) -> Path:
    """Waypoints between points of about unit range."""
    (n, m), s = x.shape, np.linspace(0, 1, WAYPOINTS + 1)[:, None, None]
    path = x + s * (y - x)
    if n == 1 or m == 1:
        return path
    # A random bow decides on which side a head-on pair passes.
    inner = (path + 0.1 * s * (1 - s) * rng.normal(size=x.shape))[1:-1]
    best = scipy.optimize.minimize(
        lambda z: jax.device_get(_action(z, x, y, 1.2 * n ** (-1 / m))),
        inner.ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 200},
    )
    path[1:-1] = best.x.reshape(inner.shape)
    return path


def along(path: Path, s: float) -> Points:
    """The configuration at s in [0, 1]."""
    if s >= 1:
        return path[-1]
    k, share = divmod(s * (len(path) - 1), 1)
    return path[int(k)] + share * (path[int(k) + 1] - path[int(k)])
