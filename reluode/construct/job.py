"""One classification call, which verifies candidate controls and keeps the shortest."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx

from reluode._base.checks import require_float64
from reluode._base.errors import ReluodeError
from reluode._base.keys import generator
from reluode._base.results import Result
from reluode.construct.frames import Vector
from reluode.construct.problem import Candidate, Construction, Failure, Problem
from reluode.control import Control
from reluode.models.base import lift
from reluode.models.classifier import Classifier
from reluode.ridges.carried import Carrier
from reluode.stats import Estimate
from reluode.verify.replay import deep_margins, least_margins


class Classification(Classifier, Result):
    """A classifier that is verified on the rows that it was built from.

    Attributes:
        method: The construction that gave the control.
        margin: A lower bound on the distance of the rows' final states from the edges of their
            strips. It does not say how far an input can move; `robust_radius` does.
        direction: The direction along which the heights are measured, if there is just one.
        estimate: The accuracy to expect on new rows, by cross-validation. Only the method "auto"
            has one.
        mended: How many rows the fitted scores got wrong, or nearly so, and were moved singly.
    """

    method: str = eqx.field(static=True, kw_only=True)
    margin: float = eqx.field(kw_only=True)
    direction: Vector | None = eqx.field(default=None, kw_only=True)
    estimate: Estimate | None = eqx.field(default=None, static=True, kw_only=True)
    mended: int = eqx.field(default=0, static=True, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the margin is positive, so that every row ends in the right place."""
        return self.margin > 0

    @property
    def sup_cost(self) -> float:
        """The control's greatest amplitude, sup |w|."""
        return self.control.sup_cost

    @property
    def l1_cost(self) -> float:
        """The control's amplitude integrated over time, ∫ |w| dt."""
        return self.control.l1_cost

    def __repr__(self) -> str:
        figures = (
            f"margin={self.margin:.4g}, sup_cost={self.sup_cost:.4g}, l1_cost={self.l1_cost:.4g}"
        )
        if self.estimate:
            figures += f", estimated_accuracy={self.estimate.accuracy:.3f}"
            figures += f", majority_rate={self.estimate.majority_rate:.3f}"
        counts = f"layers={self.layers}, switches={self.switches}"
        return f"Classification({self.method}, {counts}, {figures})"


class Job:
    """A problem, its shortest verified control, and the last control that failed."""

    def __init__(self, problem: Problem) -> None:
        require_float64("A construction")
        self.problem = problem
        self.width = problem.width
        self.horizon = problem.horizon
        self.seed = int(generator(problem.key).integers(2**32))
        self.best: Classification | None = None
        self.failure: Failure | None = None

    @property
    def fewest(self) -> float:
        return self.best.layers if self.best else math.inf

    def attempt(self, construction: Construction) -> "Job":
        """Verify the construction's candidates in turn, until one passes."""
        for candidate in construction.propose(replace(self.problem, fewest=self.fewest)):
            if not isinstance(candidate, Candidate):
                raise ReluodeError("propose must yield each control as Candidate(control)")
            if self.offer(construction.name, *candidate):
                break
        return self

    def offer(
        self, method: str, control: Control, direction: Vector | None = None, deep: bool = False
    ) -> bool:
        """Whether the control verifies. If so, it is kept unless an earlier one is as short."""
        problem = self.problem
        added = control.dimension - problem.x.shape[1]
        if added < 0 or control.width > self.width:
            raise ReluodeError(
                f"{method} proposed a control of dimension {control.dimension} and width "
                f"{control.width}, for dimension {problem.x.shape[1]} and width {self.width}"
            )
        if control.width < self.width:
            control = control.pad(width=self.width)
        if not math.isclose(control.horizon, self.horizon):
            control = control.rescale(self.horizon)
        total = problem.added_dimensions + added
        layout: dict[str, Any] = {"columns": problem.columns, "added_dimensions": total}
        # Verifying reads the neurons, so this model needs no chain of its own.
        model = Classifier(control, problem.labels, **layout, _carrier=Carrier(None))
        x, classes, rows = problem.to_verify
        margins = (deep_margins if deep else least_margins)(model, lift(x, added), classes)
        if not (margin := float(margins.min())) > 0:
            self.failure = Failure(method, control.layers, rows[margins.argmin()])
        elif control.layers < self.fewest:
            self.best = Classification(
                control, problem.labels, **layout, method=method, margin=margin, direction=direction
            )
        return margin > 0

    def result(self) -> Classification:
        if self.best is None:
            raise self.problem.unresolved(self.failure)
        return self.best
