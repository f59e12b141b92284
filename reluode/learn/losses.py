"""Losses of a state against its target. States are [d, N], and targets have the points last too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.floats import backend
from reluode.fields import State


@dataclass(frozen=True)
class Logistic:
    """The logistic loss of each edge of the class's strip, for classes 0 to `classes` − 1.

    With two classes it is softplus((1 − 2y)z), z = sharpness·(x¹ − 1), a form that does not cancel.
    """

    classes: int = 2
    sharpness: float = 4.0

    def _edges(self, x: Any, y: Any) -> list[tuple[Any, Any, Any]]:
        """Each edge's outward sign, how far past it the point lies, and whether it exists."""
        y = y.astype(x.dtype)
        if self.classes <= 2:
            return [(1 - 2 * y, (1 - 2 * y) * (x[0] - 1), True)]
        return [(-1, y - x[0], y > 0), (1, x[0] - y - 1, y < self.classes - 1)]

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        xp, x, y = backend(x, y)
        edges = self._edges(x, y)
        terms = [
            xp.where(real, xp.logaddexp(self.sharpness * past, 0), 0) for _, past, real in edges
        ]
        return sum(terms[1:], terms[0])

    def gradients(self, x: State, y: Array) -> State:
        pull: Any = sum(
            real * sign * jax.nn.sigmoid(self.sharpness * past)
            for sign, past, real in self._edges(x, y)
        )
        return jnp.pad(self.sharpness * pull[None], [(0, len(x) - 1), (0, 0)])


@dataclass(frozen=True)
class Squared:
    """|x − y|², on as many leading coordinates as the targets have."""

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        y = y.reshape(-1, x.shape[1])
        return ((x[: len(y)] - y) ** 2).sum(0)

    def gradients(self, x: State, y: Array) -> State:
        y = y.reshape(-1, x.shape[1])
        return jnp.pad(2 * (x[: len(y)] - y), [(0, len(x) - len(y)), (0, 0)])


@dataclass(frozen=True)
class Pointwise:
    """A user's loss of one state [d] and its target. Autodiff supplies its own gradient only."""

    function: Callable[[Array, Array], Array]

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        return jax.vmap(self.function, -1)(x, y)

    def gradients(self, x: State, y: Array) -> State:
        return jax.vmap(jax.grad(self.function), -1, -1)(x, y)


Loss = Logistic | Squared | Pointwise


def as_loss(loss: Loss | Callable[[Array, Array], Array]) -> Loss:
    return loss if isinstance(loss, Loss) else Pointwise(loss)
