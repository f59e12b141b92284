"""One classification call: trying candidate controls, and keeping the shortest that verifies."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reluode._base import checks
from reluode._base.scales import spreads
from reluode.construct import directions
from reluode.construct.directions import Projection
from reluode.construct.frames import Frame, frame, unit
from reluode.construct.problem import Problem
from reluode.construct.profiles import Draft
from reluode.control import Control
from reluode.models.classifier import Classifier

OBLIQUE_CONDITION = 1e8  # oblique shears lose its square to rounding, so beyond it none verifies


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Classifier):
    """A verified classifier. `margin` is a lower bound, over the training points, on the
    distance from the edge of the right region; `direction` is the one that measures heights."""

    method: str
    margin: float
    direction: np.ndarray | None = None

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


@dataclass
class Job:
    """The settings, the best verified control so far, and the clearest failure."""

    problem: Problem
    width: int
    horizon: float
    seed: int
    direction: np.ndarray | None = None
    best: dict[str, Any] = field(default_factory=dict)
    widest: Projection | None = None

    def __post_init__(self) -> None:
        checks.require_float64("A construction")
        checks.require_count(self.width, "the width")
        checks.require_positive(self.horizon, "the horizon")
        checks.require_count(self.seed, "the seed", 0)
        n, d = self.problem.x.shape
        checks.require_size((n + self.width) * d, f"a control of width {self.width}")
        self.width, self.horizon = int(self.width), float(self.horizon)

    @property
    def fewest(self) -> float:
        return self.best["control"].layers if self.best else math.inf

    def offer(
        self,
        method: str,
        control: Control,
        direction: np.ndarray | None = None,
        margin: float | None = None,
    ) -> bool:
        """Whether the control verifies, or has a proved `margin`; the shortest is kept."""
        margin = float(self.problem.margins(control).min()) if margin is None else margin
        if margin > 0 and control.layers < self.fewest:
            self.best = {
                "control": control,
                "method": method,
                "margin": margin,
                "direction": direction,
            }
        return margin > 0

    def frames(
        self, projections: Iterable[Projection], oblique: bool = True, lifted: bool = True
    ) -> Iterator[tuple[Frame, np.ndarray]]:
        """The frames of each untied direction: oblique, which saves a layer, and then lifted."""
        scale = spreads(self.problem.x)
        for p in projections:
            if self.widest is None or p.condition < self.widest.condition:
                self.widest = p
            slanted = p.direction[0] != 0
            if p.condition < (OBLIQUE_CONDITION if slanted else math.inf) and (
                oblique or not slanted
            ):
                yield frame(p.direction, scale), unit(p.direction)
            if p.condition < math.inf and slanted and lifted:
                yield frame(p.direction, scale, lifted=True), unit(p.direction)

    def first_verified(
        self,
        method: str,
        frames: Iterable[tuple[Frame, np.ndarray]],
        build: Callable[[Frame], Draft],
    ) -> None:
        for candidate, direction in frames:
            control, ok = build(candidate)
            if ok and self.offer(method, control[: control.layers], direction):
                return

    def projections(self, by_class: bool) -> Iterator[Projection]:
        """Directions that part the classes, or else all the points, best first."""
        x, rng, start = self.problem.x, np.random.default_rng(self.seed), self.direction
        keys = self.problem.classes if by_class else np.arange(len(x))
        if start is None:
            found = (directions.fewest_changes if by_class else directions.widest_gaps)(
                x, keys, rng
            )
            yield from found
            start = found[0].direction
        yield from directions.nearby(x, keys, start, rng)

    def result(self, added_dimensions: int = 0) -> Classification:
        problem = self.problem
        if self.best:
            known: dict[str, Any] = {"labels": problem.labels, "columns": problem.columns}
            return Classification(**self.best, **known, added_dimensions=added_dimensions)
        raise problem.unresolved(self.widest)
