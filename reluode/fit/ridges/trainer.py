"""Training a chain of ridge maps, for the classifier's loss or for the density's.

The log-determinant of a true ridge map jumps at every knot, and differentiating it point by point
misses the mass that a moving knot passes over. So training uses maps whose slope is continuous.
Only afterwards are they replaced by true ones, which for shears changes nothing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from reluode._base.floats import Numbers, backend
from reluode.fit.ridges.smooth import SmoothChain
from reluode.training.descent import Descent, begin, clipped_adam, descend, warmed_up

BATCH = 128
# The loop is compiled for this many steps, and stops where a recipe asks.
MOST_STEPS = 9000
# The batches are drawn once, and hold at most this many numbers.
POOL_ENTRIES = 2**22

# A loss of the head, the moved points [d, B], their log-determinants, the targets and the decay.
Loss = Callable[[PyTree, Array, Array, PyTree, float], Float[Array, ""]]


class Recipe(NamedTuple):
    """How to train.

    The change of each profile is a sum of cosines, which are damped beyond the frequency
    `roughness`. `decay` penalises their squared coefficients and `sparsity` the ℓ¹ norm of the unit
    normals, both against the summed loss.
    """

    steps: int
    rate: float
    roughness: float
    decay: float = 0.0
    sparsity: float = 0.0

    def per_row(self, rows: int) -> "Recipe":
        """The recipe for the mean loss of so many rows."""
        return self._replace(decay=self.decay / rows, sparsity=self.sparsity / rows)


class Trainee(NamedTuple):
    """What the optimiser moves: the `change` of a chain, and the loss's own parameters."""

    change: SmoothChain
    head: PyTree = None


def pool_size(most: int, entries: int) -> int:
    """Whole batches of points with so many entries each. One size for all tables means one
    compilation for each dimension."""
    return max(min(most, POOL_ENTRIES // entries) // BATCH, 1) * BATCH


def batches_of(rows: Float[np.ndarray, "N n"]) -> Float[np.ndarray, "batches n B"]:
    return rows.reshape(-1, BATCH, rows.shape[1]).transpose(0, 2, 1).astype(np.float32)


def in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def in_float64(chain: SmoothChain) -> SmoothChain:
    """A trained chain, whose directions are made orthonormal to the finer precision."""
    chain = jax.tree.map(lambda leaf: np.asarray(leaf, float), chain)
    a, u = _orthonormal(chain.a, chain.u)
    return chain.replace(a=a, u=u)


def starting(trainee: Trainee, recipe: Recipe) -> Descent:
    return begin(clipped_adam(recipe.rate, recipe.steps), in_float32(trainee))


@functools.partial(jax.jit, static_argnums=0)
def train(
    loss: Loss,
    state: Descent,
    start: SmoothChain,
    batches: tuple[Float[Array, "batches d B"], PyTree],
    recipe: Recipe,
    steps: int,
) -> tuple[Descent, SmoothChain]:
    """So many more of the recipe's steps, on batches of points and their targets. The new state
    comes with the chain that it stands for."""

    def objective(trainee: Trainee, step: Array) -> Array:
        change, head = trainee
        z, targets = jax.tree.map(lambda table: table[step % len(table)], batches)
        chain = _changed(start, change, recipe.roughness)
        squares = sum((v**2).sum() for v in jax.tree.leaves((change.shear, change.log_slopes)))
        penalty = recipe.decay * squares + recipe.sparsity * jnp.abs(chain.a).sum()
        return loss(head, *chain(z), targets, recipe.decay) + penalty

    optimiser = clipped_adam(warmed_up(recipe.rate, recipe.steps), recipe.steps)
    gradient = jax.value_and_grad(objective)
    state = descend(optimiser, gradient, state, MOST_STEPS, stop=jnp.asarray(steps))[0]
    return state, _changed(start, state.params.change, recipe.roughness)


def _changed(start: SmoothChain, change: SmoothChain, roughness: float) -> SmoothChain:
    cosines = functools.partial(_damped_cosines, roughness=roughness)
    shear, log_slopes = jax.tree.map(cosines, (change.shear, change.log_slopes))
    chain = jax.tree.map(jnp.add, start, change.replace(shear=shear, log_slopes=log_slopes))
    a, u = _orthonormal(chain.a, chain.u)
    return chain.replace(a=a, u=u)


def _orthonormal(a: Float[Numbers, "K d"], u: Float[Numbers, "K d"]) -> tuple[Numbers, Numbers]:
    """Each a at unit length, and the part of each u that is normal to it. On the line that is 0."""
    xp, a, u = backend(a, u)
    a = a / xp.linalg.norm(a, axis=1, keepdims=True)
    if a.shape[1] == 1:
        return a, 0 * u
    u = u - a * (a * u).sum(1, keepdims=True)
    return a, u / xp.linalg.norm(u, axis=1, keepdims=True)


def _damped_cosines(coefficients: Float[Array, "K n"], roughness: float) -> Float[Array, "K n"]:
    """Sums of cosines at n even steps, damped beyond the frequency `roughness`. Adam moves all
    coefficients about equally fast, so a profile's broad shape is learned before its detail."""
    order = np.arange(coefficients.shape[1], dtype=np.float32)
    cosines = np.cos(np.pi * order[:, None] * (order + 0.5) / len(order))
    return jnp.matmul(coefficients / (1 + (order / roughness) ** 2), cosines, precision="highest")
