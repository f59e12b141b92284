"""`classify`: its arguments, and the shortest control of a method's constructions that verifies."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from jaxtyping import ArrayLike

from reluode._base import checks
from reluode._base.columns import select
from reluode._base.errors import ReluodeError, RowError
from reluode._base.keys import Key
from reluode._base.scales import spreads
from reluode.construct.clusters import Clusters
from reluode.construct.frames import Vector, frame, unit
from reluode.construct.job import Classification, Job
from reluode.construct.line import Monotone
from reluode.construct.problem import Candidate, Construction, Problem
from reluode.construct.profiles import moved, rescaling
from reluode.construct.runs import Runs
from reluode.construct.shear import Knots, Shear

BUDGET = 30.0  # By default the search may take so many seconds.
SHORTEST = (Runs(), Clusters(optional=True), Shear())
METHODS: dict[str, tuple[Construction, ...]] = {
    "auto": SHORTEST,
    "shear": (Shear(),),
    "runs": (Runs(),),
    "clusters": (Clusters(),),
    "search": SHORTEST,
    "shortest": SHORTEST,
}


def classify(
    x: Any,
    y: Any,
    method: str | Construction = "auto",
    *,
    width: int = 1,
    horizon: float = 1.0,
    angle: float | None = None,
    direction: ArrayLike | None = None,
    knots: Knots = "previous",
    targets: ArrayLike | None = None,
    added_dimensions: int = 0,
    budget: float = BUDGET,
    generations: int | None = None,
    key: Key = 0,
) -> Classification:
    """A control whose true flow takes each row of x into the strip of its label in y.

    The result is verified on these rows, or a `ReluodeError` says why there is none.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        method: "auto" fits a flow that generalises, mends the rows that it gets wrong, and
            estimates its accuracy on new rows. It returns a short construction where that does as
            well, or where there is nothing to learn. The other methods only memorise. "runs" takes
            layers in proportion to the label changes along a direction. "shear" lands every point
            exactly, with one neuron each. "clusters" moves d points with three neurons. "shortest"
            returns whichever of these three has the fewest layers, and "search" looks for fewer
            still. The method may also be your own `Construction`.
        width: The number of neurons in a layer.
        horizon: The total time.
        angle: An angle φ in degrees, to measure heights along (sin φ, cos φ). Like `direction`,
            `knots` and `targets`, it asks for a construction, so that "auto" fits nothing.
        direction: The direction along which to measure heights. It is turned as little as it
            takes to part tied heights. By default a search chooses it.
        knots: Where "shear" puts its knots: at the "previous" height, or at the "midpoint".
        targets: For "shear", where each class lands in x¹. The default for class k is k + ½.
        added_dimensions: How many zero coordinates to append to the points.
        budget: The seconds that "search" may spend.
        generations: A bound on the work of "search" that does not depend on the machine's speed.
            It replaces the budget.
        key: A JAX key or an integer, for all random choices.

    Returns:
        The verified classifier, with `predict`, `control` and the figures of the construction.
    """
    checks.require_choice(knots, "knots", get_args(Knots))
    checks.require_positive(budget, "the time budget")
    checks.require_count(1 if generations is None else generations, "generations")
    deadline = time.monotonic() + budget
    problem = Problem.of(x, y, key, width, horizon, added_dimensions)
    problem = replace(problem, direction=_given_direction(angle, direction, problem))
    return solve(problem, method, knots, targets, deadline, generations)


def solve(
    problem: Problem,
    method: str | Construction,
    knots: Knots = "previous",
    targets: ArrayLike | None = None,
    deadline: float | None = None,
    generations: int | None = None,
) -> Classification:
    """`classify`, for a problem that is already checked."""
    deadline = deadline or time.monotonic() + BUDGET
    job = Job(problem)
    on_line = problem.x.shape[1] == 1
    landing = targets is not None or knots != "previous"
    if landing and (method not in ("auto", "shortest", "shear") or on_line):
        raise ReluodeError("knots and targets belong to the method shear, in dimension 2 or more")
    if isinstance(method, Construction):
        if job.attempt(method).best:
            return job.result()
        if job.failure is None:
            raise ReluodeError(f"{method.name} proposed no control")
        raise RowError(
            [job.failure.row], f"no control of {method.name} verified: this point misses its strip"
        )
    checks.require_choice(str(method), "the method, if it is no Construction,", METHODS)
    constructions = (Shear(knots, targets),) if landing else METHODS[method]
    if method == "auto" and not landing and problem.direction is None:
        from reluode.fit.classifier.choice import generalising  # It needs much of SciPy.

        return generalising(problem, lambda rows: _attempt(Job(rows), constructions).result())
    _attempt(job, constructions)
    if method == "search" and not on_line:
        from reluode.fit.few_layers import search  # Only the search needs optax.

        search(job, deadline, generations)
    return job.result()


def _attempt(job: Job, constructions: tuple[Construction, ...]) -> Job:
    if job.problem.x.shape[1] == 1:
        return job.attempt(Monotone())
    for construction in constructions:
        job.attempt(construction)
    for construction in () if job.best else constructions:
        job.attempt(Standardised(construction))
    return job


@dataclass(frozen=True)
class Standardised:
    """Another construction, after two layers that give x¹ the scale and place of the strips."""

    inner: Construction

    @property
    def name(self) -> str:
        return self.inner.name

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        x = problem.x
        given = problem.direction
        half = problem.horizon / 2
        first = np.arange(x.shape[1]) == 0
        gains = np.where(first, 1 / spreads(x), 1)
        opening = rescaling(x, gains, np.where(first, 1, x.mean(0)), problem.width, half)
        given = None if given is None else given / gains
        rest = replace(problem, x=moved(x, opening), horizon=half, direction=given)
        for control, direction in self.inner.propose(rest):
            direction = None if direction is None else unit(direction * gains)
            yield Candidate(opening.concatenate(control), direction)


def _given_direction(angle: float | None, direction: Any, problem: Problem) -> Vector | None:
    d = problem.x.shape[1]
    if angle is not None:
        if direction is not None:
            raise ReluodeError("give an angle or a direction, not both")
        if not math.isfinite(angle):
            raise ReluodeError(f"the angle must be finite, not {angle}")
        phi = math.radians(angle)
        plane = [math.sin(phi) if angle % 180 else 0, math.cos(phi) if angle % 180 != 90 else 0]
        direction = np.pad(plane, (0, max(d - 2, 0)))
    if direction is None:
        return None
    direction = np.asarray(select(direction, problem.columns), np.float64)
    if direction.shape != (d,):
        raise ReluodeError(f"the direction has shape {direction.shape}, for dimension {d}")
    frame(direction)  # This refuses a direction that cannot serve.
    return direction
