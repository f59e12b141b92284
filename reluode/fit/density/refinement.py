"""Training all the smooth slices together, for as long as the held-out likelihood rises."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float

from reluode._backend.devices import idle_cores, thread_pool
from reluode._backend.processor import using_cpu
from reluode.fit.density.quantiles import Rows
from reluode.fit.density.slices import still
from reluode.fit.ridges import trainer
from reluode.fit.ridges.smooth import SmoothChain
from reluode.fit.ridges.trainer import Recipe, Trainee

# Training takes a step for so many rows, but at least the second number of steps.
ROWS_PER_STEP = 4
LEAST_STEPS = 600
ROUNDS = 12  # The held-out rows are scored so many times.
PATIENCE = 4  # It stops after so many rounds without a better held-out likelihood.
POOL = 2**17  # The batches hold at most this many rows.
# A large sample can afford detail, and a small one needs a penalty. The held-out rows choose.
RECIPES = (
    Recipe(LEAST_STEPS, rate=0.005, roughness=5.0),
    Recipe(LEAST_STEPS, rate=0.005, roughness=1.5, decay=5.0),
)


def _loss(head: None, z: Float[Array, "d B"], log_det: Array, *_: object) -> Float[Array, ""]:
    """The mean negative log-likelihood, up to a constant."""
    return ((z * z).sum(0) / 2 - log_det).mean()


@jax.jit
def _held_out_loss(slices: SmoothChain, z: Float[Array, "d B"]) -> Float[Array, ""]:
    return _loss(None, *slices(z))


def refine(
    rows: Rows, smooth: list[SmoothChain], count: int, rng: np.random.Generator
) -> list[SmoothChain]:
    """So many trained slices, which start as the given ones followed by some that move nothing."""
    size, d = rows.fitted.shape
    more = [still(a) for a in rng.normal(0, d**-0.5, (count - len(smooth), d))]
    start = jax.tree.map(lambda *parts: np.array(parts), *smooth, *more)
    start = trainer.in_float32(start.replace(u=rng.normal(0, d**-0.5, (count, d))))
    pool = trainer.pool_size(POOL, d)
    order = np.concatenate([rng.permutation(size) for _ in range(math.ceil(pool / size))])[:pool]
    batches = trainer.batches_of(rows.fitted[order])
    steps = int(np.clip(rows.observations // ROWS_PER_STEP, LEAST_STEPS, trainer.MOST_STEPS))

    def train(recipe: Recipe) -> tuple[float, SmoothChain]:
        recipe = recipe._replace(steps=steps).per_row(rows.observations)
        tried = []
        with using_cpu(), jax.enable_x64(False):
            data, held = jax.device_put(((batches, None), rows.held.T.astype(np.float32)))
            state = trainer.starting(Trainee(jax.tree.map(np.zeros_like, start)), recipe)
            for done in range(ROUNDS):
                state, slices = trainer.train(_loss, state, start, data, recipe, steps // ROUNDS)
                loss = np.nan_to_num(_held_out_loss(slices, held), nan=np.inf)
                tried.append((float(loss), slices))
                # While the rate is high, the held-out loss of a large sample is only noisy.
                if steps == LEAST_STEPS and done - np.argmin([t[0] for t in tried]) >= PATIENCE:
                    break
        return min(tried, key=lambda pair: pair[0])

    with thread_pool(idle_cores(None)) as threads:
        best = min(threads.map(train, RECIPES), key=lambda pair: pair[0])[1]
    return list(trainer.in_float64(best).maps())
