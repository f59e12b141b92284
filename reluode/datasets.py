"""Bundled and synthetic data. Generators take an explicit key and work under jit and vmap."""

from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reluode.checks import require_choice

Sample = tuple[Float[Array, "N d"], Int[Array, " N"]]


def cloud(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """The laboratory data of the course *Mathematical Foundations of Control and Machine Learning*.

    "train", "validation" and "test" hold 72, 24 and 24 points of the law of `two_gaussians`.
    "joint" holds 2000 more, meant for one final evaluation and for no choice.
    """
    require_choice(split, "the split", ("train", "validation", "test", "joint"))
    file = resources.files("reluode") / "data" / ("joint.csv" if split == "joint" else "cloud.csv")
    rows = np.loadtxt(file.read_text().splitlines(), str, delimiter=",", skiprows=1)
    if split != "joint":
        rows = rows[rows[:, 3] == split]
    return rows[:, :2].astype(float), rows[:, 2].astype(int)


def seven_points() -> tuple[np.ndarray, np.ndarray]:
    """The same course's worked example of the shear construction."""
    x = [[0.3, 0.2], [1.6, 0.45], [0.8, 0.7], [1.3, 0.95], [0.1, 1.2], [1.9, 1.5], [-0.5, -0.4]]
    return np.array(x), np.array([1, 0, 1, 0, 1, 0, 1])


def two_gaussians(key: PRNGKeyArray, n: int, deviation: float = 0.45) -> Sample:
    """Equal classes about (−0.6, 0) and (1.3, 0.3). The default has a Bayes error of 1.6%."""
    y = jnp.arange(n) % 2
    centres = jnp.array([[-0.6, 0.0], [1.3, 0.3]])
    return centres[y] + deviation * jax.random.normal(key, (n, 2)), y


def random_labels(key: PRNGKeyArray, n: int, dimension: int = 2, classes: int = 2) -> Sample:
    """Uniform points of the unit cube, in equal classes that have nothing to do with them."""
    return jax.random.uniform(key, (n, dimension)), jnp.arange(n) % classes
