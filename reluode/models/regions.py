"""Open sets that can stand for labels in place of the strips."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from reluode._base.checks import require_choice, require_positive
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, safe_norm
from reluode._base.labels import Classes

Vector = Sequence[float] | Float[np.ndarray, " d"]


def _vector(region: "Region", name: str, finite: bool = True) -> np.ndarray:
    value = np.asarray(getattr(region, name), float)
    if value.ndim != 1 or np.isnan(value).any() or (finite and np.isinf(value).any()):
        raise ReluodeError(f"the {name} of a region must be a vector of numbers, not {value}")
    object.__setattr__(region, name, tuple(value.tolist()))
    return value


def _beside(x: Numbers, vector: Vector) -> np.ndarray:
    """The vector with as many axes as the points."""
    return np.array(vector, np.result_type(x.dtype, np.float32), ndmin=x.ndim)


@dataclass(frozen=True)
class Ball:
    """The open ball of the points that are nearer to a centre than a radius.

    Args:
        centre: The centre, with one number for each coordinate.
        radius: The Euclidean radius, which must be positive.
    """

    centre: Vector
    radius: float

    def __post_init__(self) -> None:
        _vector(self, "centre")
        require_positive(self.radius, "the radius")
        object.__setattr__(self, "radius", float(self.radius))

    def depth(self, x: Float[Numbers, "... d"]) -> Float[Numbers, "..."]:
        """The distance of each point from the boundary, negative outside.

        Args:
            x: The points, of shape [..., d].
        """
        return self.radius - safe_norm(x - _beside(x, self.centre), -1)

    def core(self) -> "Ball":
        """A ball inside the region."""
        return self


@dataclass(frozen=True)
class Box:
    """The open box where low < x < high in every coordinate.

    Args:
        low: The lower end in each coordinate, which may be −∞.
        high: The upper end in each coordinate, which may be ∞.
    """

    low: Vector
    high: Vector

    def __post_init__(self) -> None:
        low = _vector(self, "low", False)
        high = _vector(self, "high", False)
        if low.shape != high.shape or not (low < high).all():
            raise ReluodeError(f"the box from {self.low} to {self.high} is empty")

    def depth(self, x: Float[Numbers, "... d"]) -> Float[Numbers, "..."]:
        """The distance of each point from the nearest face, negative outside.

        Args:
            x: The points, of shape [..., d].
        """
        return backend(x)[0].minimum(x - _beside(x, self.low), _beside(x, self.high) - x).min(-1)

    def core(self) -> Ball:
        """A ball inside the region."""
        low = np.array(self.low)
        high = np.array(self.high)
        side = (high - low).min() if np.isfinite(high - low).any() else 2.0
        low = np.where(np.isfinite(low), low, np.minimum(high - side, -side / 2))
        return Ball((low + np.where(np.isfinite(high), high, low + side)) / 2, side / 2)


@dataclass(frozen=True)
class HalfSpace:
    """The open half-space where normal·x > offset.

    Args:
        normal: A vector that points into the half-space, at right angles to its boundary. It may
            have any length but 0.
        offset: The value of normal·x on the boundary.
    """

    normal: Vector
    offset: float = 0.0

    def __post_init__(self) -> None:
        if not _vector(self, "normal").any() or not np.isfinite(self.offset):
            raise ReluodeError("a half-space needs a non-zero normal and a finite offset")
        object.__setattr__(self, "offset", float(self.offset))

    def depth(self, x: Float[Numbers, "... d"]) -> Float[Numbers, "..."]:
        """The distance of each point from the boundary, negative outside.

        Args:
            x: The points, of shape [..., d].
        """
        return ((x * _beside(x, self.normal)).sum(-1) - self.offset) / math.hypot(*self.normal)

    def core(self) -> Ball:
        """A ball inside the region."""
        length = np.linalg.norm(self.normal)
        return Ball(np.array(self.normal) / length * (self.offset / length + 1), 1.0)


Region = Ball | Box | HalfSpace
KINDS: dict[str, type[Region]] = {"Ball": Ball, "Box": Box, "HalfSpace": HalfSpace}


def depths(regions: Sequence[Region], classes: Classes, x: np.ndarray) -> np.ndarray:
    """Each point's depth in the region of its class."""
    result = np.empty(len(x))
    for k, region in enumerate(regions):
        result[classes == k] = region.depth(x[classes == k])
    return result


def describe(region: Region) -> dict[str, Any]:
    return {"kind": type(region).__name__, **asdict(region)}


def from_description(description: dict[str, Any]) -> Region:
    require_choice(description["kind"], "a region", KINDS)
    return KINDS[description["kind"]](**{k: v for k, v in description.items() if k != "kind"})
