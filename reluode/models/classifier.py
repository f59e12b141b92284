"""Controls and networks together with what it takes to apply them to new points."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reluode._base.checks import as_points, select
from reluode._base.errors import ReluodeError, RowError
from reluode._base.labels import classes_of, strip_of
from reluode.control import Control
from reluode.fields import RELU
from reluode.flows import Exact, default_integrator, flow
from reluode.flows.ridges import replay
from reluode.models.regions import Region


def lift(x: np.ndarray, added_dimensions: int) -> np.ndarray:
    """The points with zero coordinates appended."""
    return np.pad(x, ((0, 0), (0, added_dimensions))) if added_dimensions else x


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(ABC):
    """A map of the user's coordinates followed by `added_dimensions` zeros.

    `columns` names those coordinates, if the data did.
    """

    columns: tuple[str, ...] | None = None
    added_dimensions: int = 0

    @property
    @abstractmethod
    def features(self) -> int:
        """The number of the user's coordinates."""

    @abstractmethod
    def transform(self, x: Any) -> np.ndarray:
        """The final states of the points."""

    def states(self, x: Any) -> np.ndarray:
        """Validated initial states. A data frame's columns are matched by name."""
        points = as_points(select(x, self.columns))
        if np.ndim(x) == 1 and self.features > 1:
            points = points.T
        if points.shape[1] != self.features:
            raise ReluodeError(
                f"the model takes {self.features} coordinates, "
                f"but the points have {points.shape[1]}"
            )
        return lift(points, self.added_dimensions)


@dataclass(frozen=True, eq=False)
class Model(Map):
    """The map of a control."""

    control: Control

    @property
    def features(self) -> int:
        return self.control.dimension - self.added_dimensions

    @property
    def layers(self) -> int:
        return self.control.layers

    @property
    def switches(self) -> int:
        return self.control.switches

    def transform(self, x: Any) -> np.ndarray:
        states, integrator = self.states(x), default_integrator(self.control)
        if self.control.field == RELU and isinstance(integrator, Exact):
            return replay(self.control, states)  # the very arithmetic that verified it
        return np.asarray(flow(self.control, states, integrator))


@dataclass(frozen=True, eq=False)
class Labeller(Map):
    """`labels[k]` owns the strip k < x¹ < k + 1 of the final states, or else `regions[k]`."""

    labels: tuple[Any, ...]
    regions: tuple[Region, ...] | None = field(default=None, kw_only=True)

    def classes(self, x: Any) -> np.ndarray:
        """The index in `labels` of each point's label. Outside all regions, the nearest wins."""
        if not self.labels:
            raise ReluodeError("this control was trained without labels; use transform")
        ends = self.transform(x)
        if not (finite := np.isfinite(ends if self.regions else ends[:, :1]).all(1)).all():
            raise RowError([finite.argmin()], "the final state of this point is not finite")
        if self.regions:
            return np.argmax([region.depth(ends) for region in self.regions], 0)
        return strip_of(ends[:, 0], len(self.labels))

    def predict(self, x: Any) -> np.ndarray:
        """The labels of new points, of the type that the training labels had."""
        return np.array(self.labels)[self.classes(x)]

    def accuracy(self, x: Any, y: Any) -> float:
        predicted = self.classes(x)
        return float(np.mean(predicted == classes_of(y, len(predicted), self.labels)))


@dataclass(frozen=True, eq=False)
class Classifier(Labeller, Model):
    """A control and its labels: `Classifier(control, labels)`."""
