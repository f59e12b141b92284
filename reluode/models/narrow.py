"""Networks of width 2 without the residual term: x_{k+1} = σ(A_k x_k + b_k)."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points, as_points
from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS, Numbers, backend
from reluode.models.base import States
from reluode.models.classifier import Labeller


def relu_layer(matrix: Float[Numbers, "2 d"], offset: Float[Numbers, "2"], x: States) -> States:
    xp, matrix, offset, x = backend(matrix, offset, x)
    s = x @ matrix.T if xp is np else xp.matmul(x, matrix.T, precision="highest")
    s = s + xp.broadcast_to(offset, s.shape)
    return np.maximum(s, 0) if xp is np else jax.nn.relu(s)


def collapse_regions(matrix: Any, offset: Any, x: Any) -> Int[np.ndarray, " N"]:
    """Which of the four regions of a layer x ↦ ReLU(Ax + b) of width 2 holds each point.

    Args:
        matrix: The matrix A, of shape [2, d].
        offset: The vector b, of shape [2].
        x: The points, of shape [N, d].

    Returns:
        A number for each point. Region 0 collapses to the origin, and 1 and 2 to the first and
        second axis. Only 3, where both neurons are active, is not collapsed.
    """
    return (relu_layer(matrix, offset, as_points(x)) > 0) @ [1, 2]


class NarrowNetwork(Labeller):
    """A network of width 2 whose layers are x ↦ ReLU(Ax + b). The strips read its first output.

    Attributes:
        first: The matrix A of the first layer, of shape [2, d].
        matrices: The matrices of the later layers, of shape [depth − 1, 2, 2].
        offsets: The vectors b of all the layers, of shape [depth, 2].
    """

    first: Float[np.ndarray, "2 d"]
    matrices: Float[np.ndarray, "depth-1 2 2"]
    offsets: Float[np.ndarray, "depth 2"]

    def __check_init__(self) -> None:
        k = len(self.matrices)
        shapes = self.first.shape[:-1], self.matrices.shape, self.offsets.shape
        if shapes != ((2,), (k, 2, 2), (k + 1, 2)):
            raise ReluodeError("the layers' shapes do not make a network of width 2")

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.offsets)

    @property
    def features(self) -> int:
        """The number of coordinates that a point must have."""
        return self.first.shape[1]

    @np.errstate(over="ignore", invalid="ignore")
    def transform(self, x: Any, depth: int | None = None) -> States:
        """The states after some of the layers.

        Args:
            x: The points, of shape [..., features], or a data frame.
            depth: The number of layers to apply. The default is all of them.
        """
        if depth == 0:
            return self.states(x)
        xp, state, matrices, offsets = backend(
            relu_layer(self.first, self.offsets[0], self.states(x)), self.matrices, self.offsets
        )
        layers = matrices[: depth and depth - 1], offsets[1:depth]
        if xp is not np:
            return jax.lax.scan(lambda x, layer: (relu_layer(*layer, x), None), state, layers)[0]
        for matrix, offset in zip(*layers, strict=True):
            state = np.maximum(state @ matrix.T + offset, 0)
        return state

    def enclose(self, x: Points) -> tuple[Points, Points]:
        """The final states of a constructed network, and a bound on their rounding in any order
        of summation.

        The height passes through unchanged, so its error counts once at each line's slope. The
        second channel enters each layer with weight ±1, so its errors only add up.

        Args:
            x: The points, of shape [N, d].
        """
        state = relu_layer(self.first, self.offsets[0], x)
        slopes = np.abs(self.matrices[:, :, 0])
        size = np.abs(x) @ np.abs(self.first[0]) + abs(self.offsets[0, 0])
        radius = (x.shape[1] + 2) * EPS * size * slopes.max(1).sum()
        for matrix, offset in zip(self.matrices, self.offsets[1:], strict=True):
            radius += 2 * EPS * (state @ np.abs(matrix).sum(0) + np.abs(offset).sum())
            state = np.maximum(state @ matrix.T + offset, 0)
        return state, np.stack([2 * radius] * 2, 1)

    def __repr__(self) -> str:
        return f"NarrowNetwork(depth={self.depth}, classes={len(self.labels)})"
