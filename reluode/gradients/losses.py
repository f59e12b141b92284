"""Losses of a state against its target. States are [d, N], and targets have the points last too."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import Numbers, backend, is_traced
from reluode.fields import State
from reluode.models.regions import Region


class Loss(ABC):
    """A loss for each point, which says how far its state is from what its target asks.

    Subclass it with `values`; the other members have defaults. Equal losses share compiled
    programs, so make the subclass a frozen dataclass.
    """

    classes: int | None = None
    """For a loss whose targets are class numbers, read by the strips: how many there are."""

    @abstractmethod
    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        """Each point's loss.

        Args:
            x: The states, of shape [d, N].
            y: The targets, with the points along the last axis.

        Returns:
            One number for each point, of shape [N].
        """

    def gradients(self, x: State, y: Array) -> State:
        """The gradient of each point's loss in its own state. The default uses autodiff.

        Args:
            x: The states, of shape [d, N].
            y: The targets, with the points along the last axis.
        """
        return jax.grad(lambda x: self.values(x, y).sum())(x)

    def checked(self, y: Array, dimension: int) -> Array:
        """The targets [N, ...] as `values` expects them, refused if they cannot be right.

        Args:
            y: The targets as the user gave them, with the points along the first axis.
            dimension: The number of coordinates of a state.
        """
        if self.classes is None:
            return y
        if y.size != len(y) or y.dtype.kind not in "biuf":
            raise ReluodeError("this loss takes one class number for each point")
        if not is_traced(y):
            _require_classes(np.asarray(y).ravel(), max(self.classes, 2))
        return y if y.ndim == 1 else y.reshape(-1)


def are_classes(y: Numbers, classes: int) -> Bool[Numbers, "..."]:
    """Which targets are class numbers. A single class is read as the first of two."""
    if classes <= 2:
        return y == y.astype(bool)
    return (y >= 0) & (y < classes) & (y % 1 == 0)


def _require_classes(y: np.ndarray, count: int) -> None:
    valid = are_classes(y, count)
    if np.count_nonzero(valid) < len(y):
        row = valid.argmin()
        raise RowError(
            [row], f"{y[row]} is not a class from 0 to {count - 1}; see Logistic(classes=)"
        )


@dataclass(frozen=True)
class Logistic(Loss):
    """The loss for labels, which is small when a state lies deep in the strip of its class.

    It adds the logistic loss of each edge of that strip. With two classes it is softplus((1 −
    2y)z), where z = sharpness·(x¹ − 1) and softplus(s) = log(1 + eˢ).

    Args:
        classes: The number of classes. The targets are class numbers from 0 to `classes` − 1.
        sharpness: The slope that the loss approaches outside the strip, for each unit of x¹. A
            greater one asks for less depth inside the strip.
    """

    classes: int = 2
    sharpness: float = 4.0

    def _edges(self, x: Numbers, y: Numbers) -> list[tuple[Numbers, Numbers, Numbers]]:
        """Each edge's outward sign, how far past it the point lies, and whether it exists."""
        y = y.astype(x.dtype)
        if self.classes <= 2:
            return [(1 - 2 * y, (1 - 2 * y) * (x[0] - 1), True)]
        return [(-1, y - x[0], y > 0), (1, x[0] - y - 1, y < self.classes - 1)]

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        xp, x, y = backend(x, y)
        first, *rest = (
            xp.where(real, xp.logaddexp(self.sharpness * past, 0), 0)
            for _, past, real in self._edges(x, y)
        )
        return sum(rest, first)

    def gradients(self, x: State, y: Array) -> State:
        first, *rest = (
            real * sign * jax.nn.sigmoid(self.sharpness * past)
            for sign, past, real in self._edges(x, y)
        )
        return jnp.pad(self.sharpness * sum(rest, first)[None], [(0, len(x) - 1), (0, 0)])


@dataclass(frozen=True)
class RegionLoss(Loss):
    """The logistic loss of a state's depth in the region of its class, in units of its size."""

    regions: tuple[Region, ...]
    sharpness: float

    def values(self, x: State, y: Int[Array, " N"]) -> Float[Array, " N"]:
        depths = [region.depth(x.T) / float(2 * region.core().radius) for region in self.regions]
        return jax.nn.softplus(-self.sharpness * jax.lax.select_n(y, *depths))


@dataclass(frozen=True)
class Squared(Loss):
    """|x − y|², on as many leading coordinates as the targets have."""

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        y = y.reshape(-1, x.shape[1])
        return ((x[: len(y)] - y) ** 2).sum(0)

    def gradients(self, x: State, y: Array) -> State:
        y = y.reshape(-1, x.shape[1])
        return jnp.pad(2 * (x[: len(y)] - y), [(0, len(x) - len(y)), (0, 0)])

    def checked(self, y: Array, dimension: int) -> Array:
        if y.ndim > 2 or y.size > len(y) * dimension:
            raise ReluodeError(f"targets of shape {y.shape} do not fit dimension {dimension}")
        return y


@dataclass(frozen=True)
class Pointwise(Loss):
    """A user's function of one state [d] and its target."""

    function: Callable[[Array, Array], Array]

    def values(self, x: State, y: Array) -> Float[Array, " N"]:
        return jax.vmap(self.function, -1)(x, y)


def losses_of(loss: Loss, x: State, y: Array) -> Float[Array, " N"]:
    """`loss.values`, for a loss that may be a user's own. A column of losses would broadcast
    against the weights, and be counted N times."""
    values = loss.values(x, y)
    if values.size != x.shape[1]:
        raise ReluodeError(
            f"a loss must give one number for each of {x.shape[1]} points, not {values.shape}"
        )
    return values.reshape(-1)


LossLike = Loss | Callable[[Array, Array], Array]


def as_loss(loss: LossLike) -> Loss:
    if not isinstance(loss, Loss) and (not callable(loss) or isinstance(loss, type)):
        raise ReluodeError(f"a loss must be a Loss, such as Squared(), or a function, not {loss!r}")
    return loss if isinstance(loss, Loss) else Pointwise(loss)
