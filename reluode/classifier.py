"""A control together with what it takes to label new points."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode.checks import as_points, select
from reluode.control import Control
from reluode.errors import ReluodeError, RowError
from reluode.fields import RELU
from reluode.flows import Exact, default_integrator, flow
from reluode.flows.ridges import replay
from reluode.targets import classes_of, strip_of


def lift(x: np.ndarray, added_dimensions: int) -> np.ndarray:
    """The points with zero coordinates appended."""
    return np.pad(x, ((0, 0), (0, added_dimensions))) if added_dimensions else x


@dataclass(frozen=True, eq=False)
class Classifier:
    """`labels[k]` owns the strip k < x¹ < k + 1 at the final time.

    The control acts on the user's coordinates followed by `added_dimensions` zeros. `columns`
    names those coordinates, if the training data did.
    """

    control: Control
    labels: tuple[Any, ...]
    columns: tuple[str, ...] | None = None
    added_dimensions: int = 0

    @property
    def features(self) -> int:
        return self.control.dimension - self.added_dimensions

    def states(self, x: Any) -> np.ndarray:
        """Validated initial states. A data frame's columns are matched by name."""
        points = as_points(select(x, self.columns))
        if np.ndim(x) == 1 and self.features > 1:
            points = points.T
        if points.shape[1] != self.features:
            raise ReluodeError(
                f"the control takes {self.features} coordinates, but the points have "
                f"{points.shape[1]}"
            )
        return lift(points, self.added_dimensions)

    def transform(self, x: Any) -> np.ndarray:
        """The final states of the points."""
        states, integrator = self.states(x), default_integrator(self.control)
        if self.control.field == RELU and isinstance(integrator, Exact):
            return replay(self.control, states)  # the very arithmetic that verified it
        return np.asarray(flow(self.control, states, integrator))

    def classes(self, x: Any) -> np.ndarray:
        """The index in `labels` of each point's label."""
        if not self.labels:
            raise ReluodeError("this control was trained without labels; use transform")
        x1 = self.transform(x)[:, 0]
        if not np.isfinite(x1).all():
            raise RowError([np.isfinite(x1).argmin()], "the flow of this point is not finite")
        return strip_of(x1, len(self.labels))

    def predict(self, x: Any) -> np.ndarray:
        """The labels of new points, of the type that the training labels had."""
        return np.array(self.labels)[self.classes(x)]

    def accuracy(self, x: Any, y: Any) -> float:
        predicted = self.classes(x)
        return float(np.mean(predicted == classes_of(y, len(predicted), self.labels)))
