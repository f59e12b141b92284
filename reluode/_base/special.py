"""Quotients that are 0/0 at the origin, where every shear sits.

Near 0 a series carries the derivatives. Elsewhere `exp` does: the derivative of `expm1` is
computed as expm1 + 1, which is 0 below −37.
"""

import math
from collections.abc import Callable

import numpy as np

from reluode._base.floats import Numbers, backend


def _patched(
    z: Numbers,
    radius: float,
    coefficient: Callable[[int], float],
    formula: Callable[[Numbers, Numbers], Numbers],
) -> Numbers:
    xp, z = backend(z)
    if xp is np and not z.any():  # Shears are the usual case on the host.
        return z + coefficient(0)
    near = xp.abs(z) < radius
    small = xp.where(near, z, 0)
    series = xp.zeros_like(z)
    for n in range(19, -1, -1):
        series = series * small + coefficient(n)
    return xp.where(near, series, formula(xp, xp.where(near, -1, z)))


def exprel(z: Numbers) -> Numbers:
    """(eᶻ − 1)/z, with accurate derivatives of every low order on the whole line."""
    return _patched(z, 1, lambda n: 1 / math.factorial(n + 1), lambda xp, z: (xp.exp(z) - 1) / z)


def exprel_slope(z: Numbers) -> Numbers:
    """The derivative of `exprel`, for the hand adjoint."""
    return _patched(
        z,
        1,
        lambda n: (n + 1) / math.factorial(n + 2),
        lambda xp, z: (xp.exp(z) * (1 - 1 / z) + 1 / z) / z,
    )


def logrel(z: Numbers) -> Numbers:
    """−log(1 − z)/z."""
    return _patched(z, 0.1, lambda n: 1 / (n + 1), lambda xp, z: -xp.log1p(-z) / z)
