"""How often random labels are separable, and how often they change along the best axis.

There are n red and n blue points, all drawn from one continuous law with independent coordinates.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from scipy.special import gammaln

from reluode._base.checks import require_count, require_size
from reluode._base.keys import Key, as_key


def _validate(n: int, d: int) -> None:
    require_count(n, "the number of points in a class")
    require_count(d, "the dimension")


def log_separable(n: int, d: int = 1) -> float:
    """The logarithm of `separable`, which stays accurate long after that chance underflows.

    Args:
        n: The number of points of each of the two colours.
        d: The number of coordinates of a point.

    Returns:
        log(1 − (1 − q)ᵈ), where q = 2/C(2n, n) is the chance for one axis.
    """
    _validate(n, d)
    if n == 1:
        return 0.0
    log_ways = (
        math.log(math.comb(2 * n, n))
        if n < 1000
        else math.lgamma(2 * n + 1) - 2 * math.lgamma(n + 1)
    )
    log_q = math.log(2) - log_ways
    log_hazard = math.log(d) + (log_q if log_q < -40 else math.log(-math.log1p(-math.exp(log_q))))
    return (
        log_hazard if log_hazard < -40 else math.log(-math.expm1(-math.exp(min(log_hazard, 700))))
    )


def separable(n: int, d: int = 1) -> float:
    """The chance that a threshold on some axis separates n red points from n blue ones.

    All the points are drawn from one continuous law with independent coordinates.

    Args:
        n: The number of points of each of the two colours.
        d: The number of coordinates of a point.

    Returns:
        1 − (1 − q)ᵈ, where q = 2/C(2n, n) is the chance for one axis.
    """
    return math.exp(log_separable(n, d))


def changes_law_exact(n: int, d: int = 1) -> list[Fraction]:
    """The law of the fewest changes of colour along any axis, as exact fractions.

    Along one axis, k changes cut the colours into ⌊k/2⌋ + 1 and ⌊(k + 1)/2⌋ runs, either way round,
    and n points fall into r runs in C(n − 1, r − 1) ways.

    Args:
        n: The number of points of each of the two colours.
        d: The number of coordinates of a point.

    Returns:
        For k = 0, …, 2n − 1, the chance that the best axis has k changes.
    """
    _validate(n, d)
    require_size(n * n * d, "these fractions", 10**8)
    tail = 0
    tails = [0]
    for k in range(2 * n - 1, 0, -1):
        tail += 2 * math.comb(n - 1, k // 2) * math.comb(n - 1, (k - 1) // 2)
        tails.append(tail**d)
    return [Fraction(0)] + [Fraction(tails[-k] - tails[-k - 1], tails[-1]) for k in range(1, 2 * n)]


def changes_law(n: int, d: int = 1) -> np.ndarray:
    """`changes_law_exact` in floats, each to nearly full relative accuracy, for any size.

    Args:
        n: The number of points of each of the two colours.
        d: The number of coordinates of a point.

    Returns:
        For k = 0, …, 2n − 1, the chance that the best axis has k changes.
    """
    _validate(n, d)
    require_size(8 * n, "this law")
    k = np.arange(1, 2 * n)
    logs = -np.add(*(gammaln(r + 1) + gammaln(n - r) for r in (k // 2, (k - 1) // 2)))
    one = np.exp(logs - logs.max())
    one /= one.sum()
    # P(k) = Sᵈ(1 − (1 − p/S)ᵈ) with S = P(at least k), summed from whichever end is smaller.
    below = np.append(0, np.cumsum(one)[:-1])
    tail = np.cumsum(one[::-1])[::-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_tail = np.where(below < 0.5, np.log1p(-below), np.log(tail))
        law = np.exp(float(d) * log_tail) * -np.expm1(
            float(d) * np.log1p(-np.minimum(one / tail, 1))
        )
    return np.append(0, np.where(one > 0, law, 0))


def sample_changes(key: Key, n: int, d: int = 1) -> Int[Array, ""]:
    """One draw of the fewest label changes over the axes. Map it over keys for a Monte Carlo.

    Args:
        key: A JAX key or an integer, for the random draws.
        n: The number of points of each of the two colours.
        d: The number of coordinates of a point.

    Returns:
        The number of changes along the best axis.
    """
    red = jnp.argsort(jax.random.uniform(as_key(key), (d, 2 * n))) < n
    return (red[:, 1:] != red[:, :-1]).sum(1).min()
