"""Networks of width 2 without the residual term: x_{k+1} = σ(A_k x_k + b_k)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.checks import as_points
from reluode._base.errors import ReluodeError
from reluode.models.classifier import Labeller


def relu_layer(matrix: np.ndarray, offset: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.maximum(x @ matrix.T + offset, 0)


def collapse_regions(matrix: Any, offset: Any, x: Any) -> np.ndarray:
    """Which of one layer's four regions holds each point: 0 collapses to the origin, 1 and 2 to
    the first and second axis, and only 3, where both neurons are active, is not collapsed."""
    return (relu_layer(np.asarray(matrix), np.asarray(offset), as_points(x)) > 0) @ [1, 2]


@dataclass(frozen=True, eq=False)
class NarrowNetwork(Labeller):
    """The layer `first` [2, d], then the layers `matrices` [depth − 1, 2, 2], with `offsets`
    [depth, 2]. The first output is read by the strips."""

    first: np.ndarray
    matrices: np.ndarray
    offsets: np.ndarray

    def __post_init__(self) -> None:
        k = len(self.matrices)
        if (self.first.ndim, len(self.first), self.matrices.shape, self.offsets.shape) != (
            2,
            2,
            (k, 2, 2),
            (k + 1, 2),
        ):
            raise ReluodeError("the layers' shapes do not make a network of width 2")

    @property
    def depth(self) -> int:
        return len(self.offsets)

    @property
    def features(self) -> int:
        return self.first.shape[1]

    @np.errstate(over="ignore", invalid="ignore")
    def transform(self, x: Any, depth: int | None = None) -> np.ndarray:
        """The states after `depth` layers, by default all."""
        state = self.states(x)
        for matrix, offset in zip([self.first, *self.matrices][:depth], self.offsets, strict=False):
            state = relu_layer(matrix, offset, state)
        return state

    def __repr__(self) -> str:
        return f"NarrowNetwork(depth={self.depth}, classes={len(self.labels)})"
