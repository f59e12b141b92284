"""`classify`: build candidate controls, and return the shortest one that verifies."""

import math
import time
from typing import Any, Literal, get_args

import numpy as np

from reluode._base import checks
from reluode._base.errors import ReluodeError, RowError
from reluode._base.labels import margins
from reluode.construct import clusters
from reluode.construct.frames import frame
from reluode.construct.job import Classification, Job
from reluode.construct.line import monotone
from reluode.construct.problem import Problem, padded
from reluode.construct.runs import staircase_kernel, triangle_kernel
from reluode.construct.shear import Knots, shear_kernel

Method = Literal["auto", "shear", "runs", "clusters", "search"]


def classify(
    x: Any,
    y: Any,
    method: Method = "auto",
    *,
    width: int = 1,
    horizon: float = 1.0,
    angle: float | None = None,
    direction: Any = None,
    knots: Knots = "previous",
    targets: Any = None,
    added_dimensions: int = 0,
    budget: float = 30.0,
    generations: int | None = None,
    seed: int = 0,
) -> Classification:
    """A control whose true flow takes each point of x [N, d] into the strip of its label in y.

    "runs" takes layers in proportion to the label changes along a direction; "shear" lands
    every point exactly, with one neuron each; "clusters" moves d points with three neurons;
    "auto" returns whichever is shortest. "search" spends `budget` seconds looking for fewer
    layers still, or else that many `generations`, which do not depend on the machine's speed.
    The result is verified, or a `ReluodeError` says why there is none.

    Heights are measured along `direction`, or along (sin φ, cos φ) for an `angle` φ in degrees,
    turned as little as it takes to part tied heights. By default a search, which `seed` makes
    repeatable, chooses it. `knots` and `targets` (a landing position for each class, k + ½ by
    default) belong to "shear". `added_dimensions` appends zero coordinates to the points.
    """
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_choice(knots, "knots", get_args(Knots))
    checks.require_positive(budget, "the time budget")
    if generations is not None:
        checks.require_count(generations, "generations")
    deadline, problem = time.monotonic() + budget, Problem.of(x, y, added_dimensions)
    n, d = problem.x.shape
    if targets is not None or knots != "previous":
        if method not in ("auto", "shear") or d == 1:
            raise ReluodeError(
                "knots and targets belong to the method shear, in dimension 2 or more"
            )
        method = "shear"
    job = Job(problem, width, horizon, seed, _given_direction(angle, direction, d))
    if job.direction is not None and method == "clusters":
        raise ReluodeError("the method clusters takes no angle or direction")

    any_method = method in ("auto", "search")
    if d == 1:
        _line(job)
        return job.result(added_dimensions)
    if method == "runs" or any_method:
        _runs(job)
    # The other two are built only where their known counts could win.
    if method == "clusters" or (any_method and job.direction is None and clusters.promising(job)):
        clusters.clusters(job)
    if method == "shear" or (any_method and math.ceil(n / width) < job.fewest):
        _shear(job, _landing(targets, problem.labels), knots)
    if method == "search":
        from reluode.construct.search import search  # it alone needs optax and the adjoint

        search(job, deadline, generations)
    return job.result(added_dimensions)


def _line(job: Job) -> None:
    problem = job.problem
    try:
        control = monotone(problem.x[:, 0], problem.classes, problem.labels, job.horizon)
    except RowError as error:
        raise RowError(problem.rows[list(error.rows)], error.cause) from None
    job.offer("monotone", control.pad(width=job.width))


def _runs(job: Job) -> None:
    binary = len(job.problem.labels) <= 2
    kernel = triangle_kernel if binary else staircase_kernel
    x, classes = padded(job.problem.x, job.problem.classes)
    frames = job.frames(job.projections(by_class=True), oblique=binary)
    job.first_verified(
        "runs", frames, lambda frame: kernel(x, classes, frame, job.horizon, width=job.width)
    )


def _shear(job: Job, landing: np.ndarray, knots: Knots) -> None:
    x, targets = padded(job.problem.x, landing[job.problem.classes])
    frames = job.frames(job.projections(by_class=False))
    job.first_verified(
        "shear",
        frames,
        lambda frame: shear_kernel(x, targets, frame, job.horizon, width=job.width, knots=knots),
    )


def _given_direction(angle: float | None, direction: Any, d: int) -> np.ndarray | None:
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
    if np.shape(direction) != (d,):
        raise ReluodeError(
            f"the direction has shape {np.shape(direction)}, for points of dimension {d}"
        )
    frame(direction)  # refuses a direction that cannot serve
    return np.asarray(direction, np.float64)


def _landing(targets: Any, labels: tuple[Any, ...]) -> np.ndarray:
    classes = np.arange(len(labels))
    if targets is None:
        return classes + 0.5
    targets = np.asarray(targets, np.float64)
    if targets.shape != classes.shape or not np.isfinite(targets).all():
        raise ReluodeError(f"targets must be {len(labels)} finite numbers, one for each class")
    if (outside := np.flatnonzero(margins(targets, classes, len(labels)) <= 0)).size:
        k = outside[0]
        raise ReluodeError(f"the target {targets[k]} lies outside the strip of label {labels[k]!r}")
    return targets
