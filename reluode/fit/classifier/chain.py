"""Scores after a chain of shears, whose directions and profiles are trained."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from reluode._backend.devices import idle_cores, thread_pool
from reluode._backend.processor import using_cpu
from reluode.fit.classifier.evidence import Sample, Table
from reluode.fit.classifier.linear import Linear
from reluode.fit.classifier.scores import KNOTS, Scores, Shears, summary_size
from reluode.fit.profiles import damped_cosines, orthonormal_pairs
from reluode.models.calibration import fit_gain, log_softmax
from reluode.training.descent import begin, clipped_adam, descend, warmed_up

DEPTH = 24
BOUNDING = 0.4  # With prototypes, the loss −log p becomes (1 − p^q)/q, with this q.
BATCH = 128
MAX_STEPS = 9000
# The points of training are drawn once, near the rows. There are at most this many points, and
# this many numbers. One size for all tables means one compilation for each dimension.
POOL = 2**16
POOL_ENTRIES = 2**22
JUDGES = 2**13  # So many fresh points of the same kind choose among the trained chains.
# Up to this dimension a vote of neighbours is a good teacher, and up to the second it is tried.
FEW = 3
SEVERAL = 6

Params = dict[str, Array]


class Recipe(NamedTuple):
    """How to train.

    A profile is a sum of cosines, which are damped beyond the frequency `roughness`. `decay`
    penalises the squared coefficients and `sparsity` the ℓ¹ norm of the unit normals, both against
    the summed loss. Training points are rows with noise of the deviation `jitter`. Where that is
    0, they fill the space between the rows and are labelled by their neighbours' vote.
    """

    steps: int
    rate: float
    roughness: float
    decay: float = 0.0
    sparsity: float = 0.0
    jitter: float = 0.0


TAUGHT = Recipe(6000, 0.005, 4.0)
GENTLE = Recipe(1500, 0.01, 1.3, decay=3.0, sparsity=1.0, jitter=0.1)
DETAILED = Recipe(4000, 0.005, 2.5, decay=0.1, sparsity=0.3, jitter=0.15)
IMITATING = Recipe(4000, 0.005, 4.0, jitter=0.25)


class Teacher(NamedTuple):
    """What labels the points of training: a linear fit if there is one, or else the rows."""

    voters: int
    linear: Linear | None


def _shears(params: Params, roughness: float) -> tuple[Array, Array, Array]:
    return *orthonormal_pairs(params["a"], params["u"]), damped_cosines(params["c"], roughness)


def _loss(params: Params, z: Array, wanted: Array, recipe: Recipe) -> Array:
    """The penalised cross-entropy of points [d, B]. `Scores` is the same model on the host."""
    knots = KNOTS.astype(np.float32)[:, None]
    spacing = float(KNOTS[1] - KNOTS[0])

    def shear(z: Array, parts: tuple[Array, ...]) -> tuple[Array, None]:
        a, u, profile = (part[:, None] for part in parts)
        height = jnp.clip((a * z).sum(0), knots[0], knots[-1])
        hats = jnp.maximum(1 - jnp.abs(height - knots) / spacing, 0)
        return z + u * (profile * hats).sum(0), None

    shears = _shears(params, recipe.roughness)
    summary = _summary(params)
    scores = summary[:, :-1] @ jax.lax.scan(shear, z, shears)[0] + summary[:, -1:]
    if "prototypes" in params:
        scores = -((scores - params["prototypes"][..., None]) ** 2).sum(1) / 2
    penalty = recipe.decay * ((params["c"] ** 2).sum() + (summary[:, :-1] ** 2).sum())
    penalty += recipe.sparsity * jnp.abs(shears[0]).sum()
    logs = jax.nn.log_softmax(scores, 0)
    if "prototypes" in params:
        # Where two classes meet whose prototypes are not neighbours, a third lies between them. An
        # unbounded loss would widen that band as a hedge, and a bounded one makes it thin.
        logs = jnp.expm1(BOUNDING * logs) / BOUNDING
    return penalty - (wanted * logs).sum(0).mean()


def _summary(params: Params) -> Array:
    return jnp.exp(params["log_gain"]) * params["summary"]


@jax.jit
def _train(
    params: Params, z: Float[Array, "batches d B"], wanted: Array, recipe: Recipe
) -> tuple[Params, tuple[Array, ...]]:
    def value_and_grad(params: Params, step: Array) -> tuple[Array, Params]:
        return jax.value_and_grad(_loss)(params, z[step % len(z)], wanted[step % len(z)], recipe)

    optimiser = clipped_adam(warmed_up(recipe.rate, recipe.steps), recipe.steps)
    stop = jnp.asarray(recipe.steps)
    state, _ = descend(optimiser, value_and_grad, begin(optimiser, params), MAX_STEPS, stop=stop)
    params = state.params
    return params, (*_shears(params, recipe.roughness), _summary(params))


def _start(sample: Sample, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Shears that do not move yet, in random directions."""
    d = sample.z.shape[1]
    count = sample.count
    size = summary_size(d, count)
    full = size == count - 1
    summary = rng.normal(0, (0.3 if full else 0.7) * d**-0.5, (count if full else size, d + 1))
    a, u = rng.normal(0, d**-0.5, (2, DEPTH, d))
    params = {"a": a, "u": u, "c": np.zeros((DEPTH, len(KNOTS))), "summary": summary}
    params["log_gain"] = np.ones(())
    if not full:
        means = sample.one_hot.T @ sample.z / np.maximum(sample.one_hot.sum(0), 1)[:, None]
        params["prototypes"] = np.e * (means @ summary[:, :-1].T + summary[:, -1])
        params["prototypes"] += rng.normal(0, 0.1, (count, size))
    return params


def _pool(
    sample: Sample, jitter: float, teacher: Teacher, rng: np.random.Generator, size: int = POOL
) -> tuple[np.ndarray, Table]:
    """Points near the rows, and the probabilities of the classes that are wanted at them."""
    z = sample.z
    classes = sample.classes
    size = max(min(size, POOL_ENTRIES // max(z.shape[1], sample.count)) // BATCH, 1) * BATCH
    rows = np.resize(rng.permutation(len(z)), size)
    noise = rng.normal(size=(size, z.shape[1]))
    if jitter:
        points = z[rows] + jitter * noise
        if teacher.linear is None:
            return points, sample.one_hot[rows]
        return points, np.exp(log_softmax(teacher.linear.refit(sample)(points)))
    tree = KDTree(z)
    distances, near = tree.query(z, list(range(1, min(8, len(z)) + 1)))
    # A point wanders about as far as the nearest other class, so that the boundary is taught too.
    reach = distances[:, distances.shape[1] // 2]
    for k in np.unique(classes):
        own = classes == k
        if not own.all():
            reach[own] = np.maximum(reach[own], KDTree(z[~own]).query(z[own])[0])
    # Points between neighbours of one class close the gaps through which a boundary might slip.
    other = near[rows, rng.integers(near.shape[1], size=size)]
    along, away = rng.random((2, size, 1))
    along[classes[rows] != classes[other]] = 0
    points = z[rows] + along * (z[other] - z[rows]) + away * reach[rows, None] * noise
    nearest = tree.query(points, list(range(1, min(teacher.voters + 1, len(z)) + 1)))
    return points, sample.vote(*nearest)


class Fit(NamedTuple):
    params: Params
    scores: Scores


def _fit(
    sample: Sample, recipe: Recipe, teacher: Teacher, rng: np.random.Generator, start: Params | None
) -> Fit:
    pool = _pool(sample, recipe.jitter, teacher, rng)
    batches = (v.reshape(-1, BATCH, v.shape[1]).transpose(0, 2, 1) for v in pool)
    recipe = recipe._replace(
        decay=recipe.decay / len(sample), sparsity=recipe.sparsity / len(sample)
    )
    single = functools.partial(jax.tree.map, lambda v: np.asarray(v, np.float32))
    with using_cpu(), jax.enable_x64(False):
        params, parts = _train(single(start or _start(sample, rng)), *single([*batches]), recipe)
    *shears, summary = (np.asarray(part, float) for part in parts)
    if "prototypes" in params:
        return Fit(
            params, Scores(Shears(*shears), summary, np.asarray(params["prototypes"], float))
        )
    return Fit(params, Scores(Shears(*shears), summary[1:] - summary[0]))


def _fit_each(work: Callable[..., Fit], jobs: Sequence, rng: np.random.Generator) -> list[Fit]:
    """Each job has its own random numbers, so the order in which they run does not matter."""
    with thread_pool(idle_cores(None)) as threads:
        return list(threads.map(work, jobs, rng.spawn(len(jobs))))


class Chain:
    """`held_out` scores each row of the sample by a chain that has not seen it.

    The first fold chooses the recipe. Every fold starts afresh, so the folds are also the restarts
    from which the final chain is picked.
    """

    def __init__(self, sample: Sample, rng: np.random.Generator, linear: Linear | None) -> None:
        self._rng = rng
        self._teacher = Teacher(sample.best_voters, linear)
        folds = sample.held_out
        d = int(np.count_nonzero(np.ptp(sample.z, axis=0)))
        recipes = [TAUGHT] * (d <= SEVERAL) + [GENTLE, DETAILED] * (d > FEW)
        recipes = [IMITATING] if linear else recipes

        def fit(job: tuple[Recipe, int], rng: np.random.Generator) -> Fit:
            return _fit(sample[~folds[job[1]]], job[0], self._teacher, rng, None)

        def loss(fit: Fit, rows: np.ndarray) -> float:
            return fit_gain(fit.scores(sample.z[rows]), sample.classes[rows]).loss

        self._recipe = recipes[0]
        fits = []
        if len(recipes) > 1:
            tried = _fit_each(fit, [(recipe, 0) for recipe in recipes], rng)
            best = int(np.argmin([loss(one, folds[0]) for one in tried]))
            self._recipe = recipes[best]
            fits = [tried[best]]
        fits += _fit_each(fit, [(self._recipe, k) for k in range(len(fits), len(folds))], rng)
        # A fold that is stuck in a poor minimum, as its own training rows show, starts again.
        misfits = np.array([loss(one, ~held) for one, held in zip(fits, folds, strict=True)])
        stuck = [k for k in np.argsort(-misfits)[:2] if misfits[k] > 1.2 * misfits.min() + 0.03]
        again = _fit_each(fit, [(self._recipe, k) for k in stuck], rng)
        for k, one in zip(stuck, again, strict=True):
            fits[k] = one if loss(one, ~folds[k]) < misfits[k] else fits[k]
        self._fits = fits
        self.held_out: Table = np.zeros(sample.one_hot.shape)
        for held, (_, scores) in zip(folds, fits, strict=True):
            self.held_out[held] = scores(sample.z[held])

    def refit(self, rows: Sample) -> Scores:
        """The two best chains are trained further on all the rows, and the better one is kept."""
        recipe = self._recipe._replace(
            steps=3 * self._recipe.steps // 2, rate=self._recipe.rate / 3
        )
        points, wanted = _pool(rows, recipe.jitter, self._teacher, self._rng, JUDGES)

        def misfit(fit: Fit) -> float:
            return float(-(wanted * log_softmax(fit.scores(points))).sum())

        def further(fit: Fit, rng: np.random.Generator) -> Fit:
            return _fit(rows, recipe, self._teacher, rng, fit.params)

        best = sorted(self._fits, key=misfit)[:2]
        return min(_fit_each(further, best, self._rng), key=misfit).scores
