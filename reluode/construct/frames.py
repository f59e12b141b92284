"""Frames: a normal that measures heights, and a direction of motion exactly orthogonal to it."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.floats import round_bits

RATIO_BITS = 20  # A ratio of two integers of this length matches a direction to about 1e-12.

Vector = Float[np.ndarray, " d"]


class Frame(NamedTuple):
    """The directions of a run of shears.

    Attributes:
        a: The height of a point x is a·x.
        u: The direction of the motion.
        bits: For v of at most so many bits, a·(v·u) is exactly 0.
        lift: The preliminary shear x ↦ x + lift·x¹ that must come first, if any.
    """

    a: Vector
    u: Vector
    bits: int
    lift: Vector | None = None


def require_plane(x: Points) -> None:
    if x.shape[1] < 2:
        raise ReluodeError("shears need dimension 2 or more; append a coordinate of zeros")


def unit(direction: Vector) -> Vector:
    direction = direction / np.abs(direction).max()
    return direction / np.linalg.norm(direction)


def frame(direction: ArrayLike, spread: Vector | float = 1.0, *, lifted: bool = False) -> Frame:
    """The two directions of a run of shears: one that measures heights, and one of motion.

    The height of a point x is direction·x, and the motion must leave it unchanged. So a direction
    that involves x¹ needs oblique motion, which is shared between x¹ and the coordinate that weighs
    most.

    Args:
        direction: The direction of the heights, of shape [d]. It cannot lie along x¹ alone.
        spread: The usual size of each coordinate, or one number for all. It decides which
            coordinate weighs most.
        lifted: Whether one more layer first adds x¹ to that coordinate, so that all later motion is
            along x¹ alone. That gives the same classifier, immune to rounding.

    Returns:
        A frame for the kernels, with the normal `a` and the direction of motion `u`.
    """
    direction = np.asarray(direction, np.float64)
    if direction.ndim != 1 or not np.isfinite(direction).all():
        raise ReluodeError(f"a direction must be a finite vector, not {direction}")
    weight = np.abs(direction * spread)
    if not (weight[1:] > 1e-14 * weight[0]).any():
        raise ReluodeError(
            "heights along x¹ alone (φ = 90°) leave no orthogonal motion that changes x¹; "
            "choose another direction"
        )
    j = 1 + weight[1:].argmax()
    a = unit(direction)
    u = np.eye(1, len(direction))[0]
    if a[0] == 0:
        return Frame(a, u, 53)
    if lifted:
        lift = np.zeros_like(a)
        lift[j] = a[0] / a[j]
        a[0] = 0
        return Frame(a, u, 53, lift)
    mantissa, exponent = math.frexp(a[0] / a[j])
    ratio = Fraction(mantissa).limit_denominator(2**RATIO_BITS)
    p = math.ldexp(ratio.numerator, exponent)
    q = ratio.denominator
    bits = 53 - (max(abs(ratio.numerator), q) - 1).bit_length()
    scale = round_bits(a[j] / q, bits)
    a[0] = scale * p
    a[j] = scale * q
    u[0] = q
    u[j] = -p
    return Frame(a, u, bits)
