"""Training all the smooth slices together, for as long as the held-out likelihood rises."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._backend.devices import idle_cores, thread_pool
from reluode._backend.processor import using_cpu
from reluode.fit.density.quantiles import Rows
from reluode.fit.density.smooth import Smooth
from reluode.fit.profiles import damped_cosines, orthonormal_pairs
from reluode.training.descent import Descent, begin, clipped_adam, descend, warmed_up

BATCH = 128
RATE = 0.005
# Training takes a step for every four rows, within these limits, in so many rounds.
LEAST_STEPS = 600
MOST_STEPS = 9000
ROUNDS = 12
PATIENCE = 4  # It stops after so many rounds without a better held-out likelihood.
# The batches are drawn once. One size for all tables means one compilation for each dimension.
POOL = 2**17
POOL_ENTRIES = 2**22


class Recipe(NamedTuple):
    """Changes are sums of cosines, damped beyond the frequency `roughness`. `decay` penalises their
    squared coefficients, against the summed loss."""

    roughness: float
    decay: float


RECIPES = (Recipe(5.0, 0.0), Recipe(1.5, 5.0))


def _slices(start: Smooth, change: Smooth, recipe: Recipe) -> Smooth:
    a, u = orthonormal_pairs(start.a + change.a, start.u + change.u)
    log_slopes, shear = (damped_cosines(v, recipe.roughness) for v in change[2:4])
    return Smooth(a, u, start.log_slopes + log_slopes, shear, start.middle + change.middle)


@jax.jit
def _loss(slices: Smooth, z: Float[Array, "d B"]) -> Float[Array, ""]:
    z, log_det = jax.lax.scan(lambda z, one: one.step(z), z, slices)
    return ((z * z).sum(0) / 2 - log_det.sum(0)).mean()


@jax.jit
def _round(
    state: Descent, start: Smooth, batches: Array, recipe: Recipe, steps: int
) -> tuple[Descent, Smooth]:
    def objective(change: Smooth, step: Array) -> Array:
        penalty = recipe.decay * ((change.log_slopes**2).sum() + (change.shear**2).sum())
        return _loss(_slices(start, change, recipe), batches[step % len(batches)]) + penalty

    optimiser = clipped_adam(warmed_up(RATE, steps), steps)
    stop = jnp.asarray(steps // ROUNDS)
    state = descend(optimiser, jax.value_and_grad(objective), state, MOST_STEPS, stop=stop)[0]
    return state, _slices(start, state.params, recipe)


def refine(rows: Rows, smooth: list[Smooth], count: int, rng: np.random.Generator) -> list[Smooth]:
    """So many trained slices, which start as the given ones followed by some that move nothing."""
    size, d = rows.fitted.shape
    more = [Smooth.still(a) for a in rng.normal(0, d**-0.5, (count - len(smooth), d))]
    start = jax.tree.map(lambda *parts: np.array(parts, np.float32), *smooth, *more)
    start = start._replace(u=rng.normal(0, d**-0.5, (count, d)).astype(np.float32))
    pool = max(min(POOL, POOL_ENTRIES // d) // BATCH, 1) * BATCH
    order = np.concatenate([rng.permutation(size) for _ in range(-(-pool // size))])[:pool]
    batches = rows.fitted[order].reshape(-1, BATCH, d).transpose(0, 2, 1).astype(np.float32)
    steps = int(np.clip(rows.observations // 4, LEAST_STEPS, MOST_STEPS))

    def train(recipe: Recipe) -> tuple[float, Smooth]:
        recipe = recipe._replace(decay=recipe.decay / rows.observations)
        tried = []
        with using_cpu(), jax.enable_x64(False):
            data, held = jax.device_put((batches, rows.held.T.astype(np.float32)))
            state = begin(clipped_adam(RATE, steps), jax.tree.map(np.zeros_like, start))
            for done in range(ROUNDS):
                state, slices = _round(state, start, data, recipe, steps)
                tried.append((float(np.nan_to_num(_loss(slices, held), nan=np.inf)), slices))
                # While the rate is high, the held-out loss of a large sample is only noisy.
                if steps == LEAST_STEPS and done - np.argmin([t[0] for t in tried]) >= PATIENCE:
                    break
        return min(tried, key=lambda pair: pair[0])

    with thread_pool(idle_cores(None)) as threads:
        best = min(threads.map(train, RECIPES), key=lambda pair: pair[0])[1]
    a, u = orthonormal_pairs(*(np.asarray(v, float) for v in best[:2]))
    return [
        Smooth(*parts)
        for parts in zip(a, u, *(np.asarray(v, float) for v in best[2:]), strict=True)
    ]
