"""NumPy arrays of FLINT's balls: numbers with a radius that is proved to cover their rounding."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.typing import ArrayLike

Balls = np.ndarray
BallMap = Callable[[Balls], Balls]

# FLINT has one working precision for the whole process, so threads must take turns with it.
_PRECISION = threading.RLock()


@contextlib.contextmanager
def precision(bits: int) -> Iterator[None]:
    from flint import ctx

    with _PRECISION, ctx.workprec(bits), np.errstate(all="ignore"):  # FLINT sets NumPy's flags.
        yield


def each(function: Callable[..., Any], *arrays: Balls) -> Balls:
    """The function applied to every entry."""
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def exactly(x: ArrayLike) -> Balls:
    """Floats as balls of radius 0."""
    from flint import arb

    return each(arb, np.asarray(x, np.float64))


@functools.cache
def lost() -> Any:
    """The one ball, known by its identity, for a number that no precision would enclose."""
    from flint import arb

    return arb("nan")


def multiplier(matrix: ArrayLike) -> BallMap:
    """The map x ↦ x @ matrix, whose inner loops run in C."""
    from flint import arb_mat

    right = arb_mat(np.asarray(matrix, np.float64).tolist())
    return lambda x: np.array((arb_mat(x.tolist()) * right).tolist(), dtype=object)


def bounds(x: Balls) -> tuple[np.ndarray, np.ndarray]:
    """Floats below and above each ball. A ball that is not a number could be anywhere."""
    lower = each(lambda v: float(v.lower()), x)
    upper = each(lambda v: float(v.upper()), x)
    lower = np.fmax(lower.astype(float), -np.inf)
    upper = np.fmin(upper.astype(float), np.inf)
    return np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf)
