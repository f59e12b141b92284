"""Bundled and synthetic data. Generators take an explicit key and work under jit and vmap."""

from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base.checks import require_choice
from reluode._base.keys import Key, as_key

Sample = tuple[Float[Array, "N d"], Int[Array, " N"]]


def cloud(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """The laboratory data of the course *Mathematical Foundations of Control and Machine Learning*.

    Args:
        split: Which part to give. "train", "validation" and "test" hold 72, 24 and 24 points of the
            law of `two_gaussians`. "joint" holds 2000 more, meant for one final evaluation and for
            no choice.

    Returns:
        The points, of shape [N, 2], and their labels, which are 0 or 1.
    """
    require_choice(split, "the split", ("train", "validation", "test", "joint"))
    file = resources.files("reluode") / "data" / ("joint.csv" if split == "joint" else "cloud.csv")
    rows = np.loadtxt(file.read_text().splitlines(), str, delimiter=",", skiprows=1)
    if split != "joint":
        rows = rows[rows[:, 3] == split]
    return rows[:, :2].astype(float), rows[:, 2].astype(int)


def seven_points() -> tuple[np.ndarray, np.ndarray]:
    """The worked example of the shear construction, from the same course as `cloud`.

    Returns:
        Seven points of the plane, and their labels, which are 0 or 1.
    """
    x = [[0.3, 0.2], [1.6, 0.45], [0.8, 0.7], [1.3, 0.95], [0.1, 1.2], [1.9, 1.5], [-0.5, -0.4]]
    return np.array(x), np.array([1, 0, 1, 0, 1, 0, 1])


def two_gaussians(key: Key, n: int, deviation: float = 0.45) -> Sample:
    """Two Gaussian classes of equal size, about (−0.6, 0) and (1.3, 0.3).

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        deviation: The standard deviation of each coordinate. With the default, the best possible
            classifier is wrong at 1.6% of points.

    Returns:
        The points, of shape [n, 2], and their labels, which are 0 or 1.
    """
    y = jnp.arange(n) % 2
    centres = jnp.array([[-0.6, 0.0], [1.3, 0.3]])
    return centres[y] + deviation * jax.random.normal(as_key(key), (n, 2)), y


def random_labels(key: Key, n: int, dimension: int = 2, classes: int = 2) -> Sample:
    """Uniform points of the unit cube, in equal classes that have nothing to do with them.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        dimension: The number of coordinates of a point.
        classes: The number of classes.

    Returns:
        The points, of shape [n, dimension], and their labels, which count from 0.
    """
    return jax.random.uniform(as_key(key), (n, dimension)), jnp.arange(n) % classes


def _noisy(key: Key, x: Array, noise: float) -> Array:
    return x + noise * jax.random.normal(jax.random.fold_in(as_key(key), 1), x.shape)


def spheres(key: Key, n: int, dimension: int = 2, noise: float = 0.0) -> Sample:
    """Class 0 at radii up to ½, inside class 1 at radii from 1 to 1½.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        dimension: The number of coordinates of a point.
        noise: The standard deviation of the Gaussian noise that is added to each coordinate.

    Returns:
        The points, of shape [n, dimension], and their labels.
    """
    y = jnp.arange(n) % 2
    turn, reach = jax.random.split(jax.random.fold_in(as_key(key), 0))
    directions = jax.random.normal(turn, (n, dimension))
    radii = y + jax.random.uniform(reach, (n,)) / 2
    return _noisy(
        key, directions * (radii / jnp.linalg.norm(directions, axis=1))[:, None], noise
    ), y


def moons(key: Key, n: int, noise: float = 0.1) -> Sample:
    """Two interlocking half circles.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        noise: The standard deviation of the Gaussian noise that is added to each coordinate.

    Returns:
        The points, of shape [n, 2], and their labels, which are 0 or 1.
    """
    y = jnp.arange(n) % 2
    t = jnp.pi * jax.random.uniform(jax.random.fold_in(as_key(key), 0), (n,))
    arc = jnp.stack([jnp.cos(t), jnp.sin(t)], 1)
    return _noisy(key, jnp.where(y[:, None], jnp.array([1, 0.5]) - arc, arc), noise), y


def spirals(key: Key, n: int, turns: float = 2.0, noise: float = 0.0, classes: int = 2) -> Sample:
    """Interleaved Archimedean spirals, from radius 0.1 to 1.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        turns: How many times each spiral winds around the origin.
        noise: The standard deviation of the Gaussian noise that is added to each coordinate.
        classes: The number of spirals, each of which is one class.

    Returns:
        The points, of shape [n, 2], and their labels, which count from 0.
    """
    y = jnp.arange(n) % classes
    t = jax.random.uniform(jax.random.fold_in(as_key(key), 0), (n,))
    angle = 2 * jnp.pi * (turns * t + y / classes)
    return _noisy(
        key, (0.1 + 0.9 * t)[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1), noise
    ), y


def chessboard(key: Key, n: int, squares: int = 4) -> Sample:
    """Uniform points of [−1, 1]², labelled by the colour of their square.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points.
        squares: The number of squares along each side.

    Returns:
        The points, of shape [n, 2], and their labels, which are 0 or 1.
    """
    x = jax.random.uniform(as_key(key), (n, 2))
    return 2 * x - 1, (squares * x).astype(int).sum(1) % 2


class Law(NamedTuple):
    """A probability law in the plane whose density is known, to measure a fitted one against.

    Attributes:
        sample: A function of a key and a count, which gives so many points.
        log_prob: A function of points [..., 2], which gives the logarithm of the density at each.
    """

    sample: Callable[[Key, int], Float[Array, "N 2"]]
    log_prob: Callable[[Float[Array, "... 2"]], Float[Array, "..."]]


def _checkerboard_points(key: Key, n: int) -> Array:
    x = 8 * jax.random.uniform(as_key(key), (n, 2))
    # A point of a white square moves to the black one above it, or from the top row to the bottom.
    return x.at[:, 1].add(2 * ((x // 2).sum(1) % 2)) % 8 - 4


def _checkerboard_log_prob(x: Array) -> Array:
    black = ((jnp.asarray(x) // 2).sum(-1) % 2 == 0) & (jnp.abs(x) <= 4).all(-1)
    return jnp.where(black, -np.log(32), -jnp.inf)


_TURNS = np.arange(8) * np.pi / 4
_CENTRES = 8**0.5 * np.c_[np.cos(_TURNS), np.sin(_TURNS)]
_DEVIATION = 8**-0.5


def _eight_points(key: Key, n: int) -> Array:
    return _noisy(key, jax.random.choice(as_key(key), _CENTRES, (n,)), _DEVIATION)


def _eight_log_prob(x: Array) -> Array:
    each = jax.scipy.stats.norm.logpdf(jnp.asarray(x)[..., None, :], _CENTRES, _DEVIATION).sum(-1)
    return jax.nn.logsumexp(each, -1) - np.log(8)


LAWS = {
    "checkerboard": Law(_checkerboard_points, _checkerboard_log_prob),
    "eight Gaussians": Law(_eight_points, _eight_log_prob),
}
"""The uniform law on eight squares of side 2, and eight Gaussians on a circle of radius √8."""
