"""Scores after a chain of shears, whose directions and profiles are trained."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from reluode._backend.devices import idle_cores, thread_pool
from reluode._backend.processor import using_cpu
from reluode._base.floats import Numbers, backend
from reluode.fit.classifier.evidence import Sample, Table
from reluode.fit.classifier.linear import Linear
from reluode.fit.classifier.scores import Scores, affine, summary_size
from reluode.fit.ridges import trainer
from reluode.fit.ridges.smooth import SmoothChain
from reluode.fit.ridges.trainer import Recipe, Trainee
from reluode.models.calibration import fit_gain, log_softmax

DEPTH = 24
# A profile is linear between so many heights, which reach this far in standard units.
KNOTS = 16
REACH = 2.5
BOUNDING = 0.4  # With prototypes, the loss −log p becomes (1 − p^q)/q, with this q.
POOL = 2**16  # At most this many points of training are drawn near the rows.
JUDGES = 2**13  # So many fresh points of the same kind choose among the trained chains.
# Up to this dimension a vote of neighbours is a good teacher, and up to the second it is tried.
FEW = 3
SEVERAL = 6
# At most so many folds start again, if their loss exceeds the least by this factor and this margin.
MOST_RESTARTS = 2
STUCK_FACTOR = 1.2
STUCK_MARGIN = 0.03


class Lesson(NamedTuple):
    """A recipe, whose training points are rows with noise of the deviation `jitter`. Where that is
    0, they fill the space between the rows and are labelled by their neighbours' vote."""

    recipe: Recipe
    jitter: float = 0.0


TAUGHT = Lesson(Recipe(6000, 0.005, 4.0))
GENTLE = Lesson(Recipe(1500, 0.01, 1.3, decay=3.0, sparsity=1.0), jitter=0.1)
DETAILED = Lesson(Recipe(4000, 0.005, 2.5, decay=0.1, sparsity=0.3), jitter=0.15)
IMITATING = Lesson(Recipe(4000, 0.005, 4.0), jitter=0.25)


class Head(NamedTuple):
    """The trained parameters of the `Scores` after the shears."""

    matrix: Float[Numbers, "r d+1"]
    log_gain: Float[Numbers, ""]
    prototypes: Float[Numbers, "M r"] | None

    @property
    def summary(self) -> Float[Numbers, "r d+1"]:
        xp, log_gain, matrix = backend(self.log_gain, self.matrix)
        return xp.exp(log_gain) * matrix


class Teacher(NamedTuple):
    """What labels the points of training: a linear fit if there is one, or else the rows."""

    voters: int
    linear: Linear | None


def _loss(head: Head, z: Array, log_det: Array, wanted: Array, decay: float) -> Array:
    """The cross-entropy of sheared points [d, B], with the penalty on the head."""
    summary = head.summary
    scores = summary[:, :-1] @ z + summary[:, -1:]
    if head.prototypes is None:
        logs = jax.nn.log_softmax(scores, 0)
    else:
        logs = jax.nn.log_softmax(-((scores - head.prototypes[..., None]) ** 2).sum(1) / 2, 0)
        # Where two classes meet whose prototypes are not neighbours, a third lies between them. An
        # unbounded loss would widen that band as a hedge, and a bounded one makes it thin.
        logs = jnp.expm1(BOUNDING * logs) / BOUNDING
    return decay * (summary[:, :-1] ** 2).sum() - (wanted * logs).sum(0).mean()


def _untrained(sample: Sample, rng: np.random.Generator) -> Trainee:
    """Shears that do not move yet, in random directions, and a random head."""
    d = sample.z.shape[1]
    count = sample.count
    size = summary_size(d, count)
    full = size == count - 1
    matrix = rng.normal(0, (0.3 if full else 0.7) * d**-0.5, (count if full else size, d + 1))
    a, u = rng.normal(0, d**-0.5, (2, DEPTH, d))
    shears = SmoothChain(a, u, np.zeros((DEPTH, KNOTS)), None, None, REACH)
    head = Head(matrix, np.ones(()), None)
    if not full:
        means = sample.one_hot.T @ sample.z / np.maximum(sample.one_hot.sum(0), 1)[:, None]
        prototypes = affine(head.summary, means) + rng.normal(0, 0.1, (count, size))
        head = head._replace(prototypes=prototypes)
    return Trainee(shears, head)


def _pool(
    sample: Sample, jitter: float, teacher: Teacher, rng: np.random.Generator, size: int = POOL
) -> tuple[np.ndarray, Table]:
    """Points near the rows, and the probabilities of the classes that are wanted at them."""
    z = sample.z
    classes = sample.classes
    size = trainer.pool_size(size, max(z.shape[1], sample.count))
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
    trainee: Trainee
    scores: Scores


def _fit(
    sample: Sample, lesson: Lesson, teacher: Teacher, rng: np.random.Generator, last: Trainee | None
) -> Fit:
    batches = tuple(map(trainer.batches_of, _pool(sample, lesson.jitter, teacher, rng)))
    recipe = lesson.recipe.per_row(len(sample))
    trainee = last or _untrained(sample, rng)
    # The whole chain is trained, so it is a change from nothing.
    nothing = trainer.in_float32(jax.tree.map(np.zeros_like, trainee.change))
    with using_cpu(), jax.enable_x64(False):
        state = trainer.starting(trainee, recipe)
        state, shears = trainer.train(_loss, state, nothing, batches, recipe, recipe.steps)
    head = jax.tree.map(lambda leaf: np.asarray(leaf, float), state.params.head)
    summary = head.summary
    if head.prototypes is None:
        summary = summary[1:] - summary[0]
    return Fit(state.params, Scores(trainer.in_float64(shears), summary, head.prototypes))


def _fit_each(work: Callable[..., Fit], jobs: Sequence, rng: np.random.Generator) -> list[Fit]:
    """Each job has its own random numbers, so the order in which they run does not matter."""
    with thread_pool(idle_cores(None)) as threads:
        return list(threads.map(work, jobs, rng.spawn(len(jobs))))


class Chain:
    """`held_out` scores each row of the sample by a chain that has not seen it.

    The first fold chooses the lesson. Every fold starts afresh, so the folds are also the restarts
    from which the final chain is picked.
    """

    def __init__(self, sample: Sample, rng: np.random.Generator, linear: Linear | None) -> None:
        self._rng = rng
        self._teacher = Teacher(sample.best_voters, linear)
        folds = sample.held_out
        d = int(np.count_nonzero(np.ptp(sample.z, axis=0)))
        lessons = [TAUGHT] * (d <= SEVERAL) + [GENTLE, DETAILED] * (d > FEW)
        lessons = [IMITATING] if linear else lessons

        def fit(job: tuple[Lesson, int], rng: np.random.Generator) -> Fit:
            return _fit(sample[~folds[job[1]]], job[0], self._teacher, rng, None)

        def loss(fit: Fit, rows: np.ndarray) -> float:
            return fit_gain(fit.scores(sample.z[rows]), sample.classes[rows]).loss

        self._lesson = lessons[0]
        fits = []
        if len(lessons) > 1:
            tried = _fit_each(fit, [(lesson, 0) for lesson in lessons], rng)
            best = int(np.argmin([loss(one, folds[0]) for one in tried]))
            self._lesson = lessons[best]
            fits = [tried[best]]
        fits += _fit_each(fit, [(self._lesson, k) for k in range(len(fits), len(folds))], rng)
        # A fold that is stuck in a poor minimum, as its own training rows show, starts again.
        misfits = np.array([loss(one, ~held) for one, held in zip(fits, folds, strict=True)])
        limit = STUCK_FACTOR * misfits.min() + STUCK_MARGIN
        stuck = [k for k in np.argsort(-misfits)[:MOST_RESTARTS] if misfits[k] > limit]
        again = _fit_each(fit, [(self._lesson, k) for k in stuck], rng)
        for k, one in zip(stuck, again, strict=True):
            fits[k] = one if loss(one, ~folds[k]) < misfits[k] else fits[k]
        self._fits = fits
        self.held_out: Table = np.zeros(sample.one_hot.shape)
        for held, (_, scores) in zip(folds, fits, strict=True):
            self.held_out[held] = scores(sample.z[held])

    def refit(self, rows: Sample) -> Scores:
        """The two best chains are trained further on all the rows, and the better one is kept."""
        recipe = self._lesson.recipe
        recipe = recipe._replace(steps=3 * recipe.steps // 2, rate=recipe.rate / 3)
        lesson = self._lesson._replace(recipe=recipe)
        points, wanted = _pool(rows, lesson.jitter, self._teacher, self._rng, JUDGES)

        def misfit(fit: Fit) -> float:
            return float(-(wanted * log_softmax(fit.scores(points))).sum())

        def further(fit: Fit, rng: np.random.Generator) -> Fit:
            return _fit(rows, lesson, self._teacher, rng, fit.trainee)

        best = sorted(self._fits, key=misfit)[:2]
        return min(_fit_each(further, best, self._rng), key=misfit).scores
