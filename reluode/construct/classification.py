"""`classify`: build candidate controls, and return the shortest one that verifies."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from reluode import checks
from reluode.classifier import Classifier
from reluode.construct import directions
from reluode.construct.directions import Projection
from reluode.construct.frames import Frame, frame, unit
from reluode.construct.line import monotone
from reluode.construct.problem import Problem, padded
from reluode.construct.profiles import Draft
from reluode.construct.runs import staircase_kernel, triangle_kernel
from reluode.construct.shear import Knots, shear_kernel
from reluode.control import Control
from reluode.errors import ReluodeError, RowError
from reluode.stats import spreads
from reluode.targets import margins

Method = Literal["auto", "shear", "runs"]
OBLIQUE_CONDITION = 1e8  # oblique shears lose its square to rounding, so beyond it none verifies


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Classifier):
    """A verified classifier. `margin` is a lower bound, over the training points, on the
    distance from the edge of the right strip; `direction` is the one that measures heights."""

    method: str
    margin: float
    direction: np.ndarray | None = None

    @property
    def layers(self) -> int:
        return self.control.layers

    @property
    def switches(self) -> int:
        return self.control.switches

    @property
    def sup_cost(self) -> float:
        return self.control.sup_cost

    @property
    def l1_cost(self) -> float:
        return self.control.l1_cost

    def __repr__(self) -> str:
        return (
            f"Classification({self.method}, layers={self.layers}, switches={self.switches}, "
            f"margin={self.margin:.4g}, sup_cost={self.sup_cost:.4g}, l1_cost={self.l1_cost:.4g})"
        )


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
    seed: int = 0,
) -> Classification:
    """A control whose true flow takes each point of x [N, d] into the strip of its label in y.

    "runs" takes layers in proportion to the label changes along a direction; "shear" lands
    every point exactly, with one neuron each; "auto" returns whichever is shorter. The result
    is verified, or a `ReluodeError` says why there is none.

    Heights are measured along `direction`, or along (sin φ, cos φ) for an `angle` φ in degrees,
    turned as little as it takes to part tied heights. By default a search, which `seed` makes
    repeatable, chooses it. `knots` and `targets` (a landing position for each class, k + ½ by
    default) belong to "shear". `added_dimensions` appends zero coordinates to the points.
    """
    checks.require_float64("A construction")
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_choice(knots, "knots", get_args(Knots))
    checks.require_count(width, "the width")
    checks.require_positive(horizon, "the horizon")
    checks.require_count(seed, "the seed", 0)
    problem = Problem.of(x, y, added_dimensions)
    n, d = problem.x.shape
    checks.require_size((n + width) * d, f"a control of width {width}")
    if targets is not None or knots != "previous":
        if method not in ("auto", "shear") or d == 1:
            raise ReluodeError(
                "knots and targets belong to the method shear, in dimension 2 or more"
            )
        method = "shear"
    job = _Job(problem, int(width), float(horizon), _given_direction(angle, direction, d), seed)

    if d == 1:
        try:
            control = monotone(problem.x[:, 0], problem.classes, problem.labels, horizon)
        except RowError as error:
            raise RowError(problem.rows[list(error.rows)], error.cause) from None
        job.offer("monotone", control.pad(width=width))
    else:
        if method != "shear":
            _runs(job)
        # A shear has a neuron for each point, so it can only win against as many.
        if method == "shear" or (method == "auto" and math.ceil(n / width) < job.fewest):
            _shear(job, _landing(targets, problem.labels), knots)
    return job.result(added_dimensions)


@dataclass
class _Job:
    """One call's settings, its best verified control so far, and its clearest failure."""

    problem: Problem
    width: int
    horizon: float
    direction: np.ndarray | None
    seed: int
    best: dict[str, Any] = field(default_factory=dict)
    widest: Projection | None = None

    @property
    def fewest(self) -> float:
        return self.best["control"].layers if self.best else math.inf

    def offer(self, method: str, control: Control, direction: np.ndarray | None = None) -> bool:
        """Whether the control verifies; it is kept if it is also the shortest."""
        margin = float(self.problem.margins(control).min())
        if margin > 0 and control.layers < self.fewest:
            self.best = {
                "control": control,
                "method": method,
                "margin": margin,
                "direction": direction,
            }
        return margin > 0

    def first_verified(
        self,
        method: str,
        projections: Iterable[Projection],
        build: Callable[[Frame], Draft],
        oblique: bool = True,
    ) -> None:
        """Try the directions in turn: each obliquely, which saves a layer, and then lifted."""
        scale = spreads(self.problem.x)
        for p in projections:
            if self.widest is None or p.condition < self.widest.condition:
                self.widest = p
            if p.condition == math.inf:
                continue
            slanted = oblique and p.direction[0] != 0 and p.condition < OBLIQUE_CONDITION
            for lifted in (False, True) if slanted else (True,):
                control, ok = build(frame(p.direction, scale, lifted=lifted))
                if ok and self.offer(method, control[: control.layers], unit(p.direction)):
                    return

    def projections(
        self, keys: np.ndarray, search: Callable[..., list[Projection]]
    ) -> Iterator[Projection]:
        rng, start = np.random.default_rng(self.seed), self.direction
        if start is None:
            found = search(self.problem.x, keys, rng)
            yield from found
            start = found[0].direction
        yield from directions.nearby(self.problem.x, keys, start, rng)

    def result(self, added_dimensions: int) -> Classification:
        problem = self.problem
        if self.best:
            known: dict[str, Any] = {"labels": problem.labels, "columns": problem.columns}
            return Classification(**self.best, **known, added_dimensions=added_dimensions)
        if self.widest is not None:
            pair = list(self.widest.closest)
        else:
            pair = list(directions.project(problem.x, problem.classes, np.ones(1)).closest)
        if pair[0] == pair[1]:
            raise ReluodeError("the coordinates are too large for float64 to land them in a strip")
        distance = math.dist(*problem.x[pair])
        raise RowError(
            problem.rows[pair],
            f"no control verified: float64 cannot part these points, {distance:.3g} apart among "
            f"coordinates up to {np.abs(problem.x).max():.3g}, and land them in strips of width 1",
        )


def _runs(job: _Job) -> None:
    binary = len(job.problem.labels) <= 2
    kernel = triangle_kernel if binary else staircase_kernel
    x, classes = padded(job.problem.x, job.problem.classes)
    job.first_verified(
        "runs",
        job.projections(job.problem.classes, directions.fewest_changes),
        lambda frame: kernel(x, classes, frame, job.horizon, width=job.width),
        oblique=binary,
    )


def _shear(job: _Job, landing: np.ndarray, knots: Knots) -> None:
    x, targets = padded(job.problem.x, landing[job.problem.classes])
    job.first_verified(
        "shear",
        job.projections(np.arange(len(job.problem.x)), directions.widest_gaps),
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
