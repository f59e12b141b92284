"""Steps of the five fields that bring data in any units to about the unit cube.

V₁, V₂, V₃ and V₅ generate the projective maps, so they can shift and rescale every coordinate.
The search then works at unit scale. These maps need only be near the intended ones: the points
are flowed through them, and their inverses are exact.
"""

import numpy as np
import scipy.special
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.scales import Units, half_ranges
from reluode.steering.block import Block, Probe
from reluode.steering.discretisation import Discretisation, Steps

FAR = 3  # Data within this factor of the unit cube stay as they are.
FLAT = 1e-6  # A coordinate this much narrower than the widest is constant but for noise.


def box(x: Points) -> Units:
    """A box around the points. Few points, or points in a subspace, say nothing about the unit of
    a thin direction, which therefore gets the widest one."""
    half = half_ranges(x)
    unknown = (len(x) <= 2 * x.shape[1]) | (half < FLAT * half.max())
    return Units((x.max(0) + x.min(0)) / 2, np.where(unknown, half.max(), half))


def normalising(model: Discretisation, x: Points, rng: np.random.Generator) -> Steps:
    (centre, half), parts = box(x), [np.zeros((0, 10))]
    if (np.abs(centre) > FAR * half).any() or (np.abs(np.log(half)) > np.log(FAR)).any():
        parts.append(_translation(-centre))
        size = np.exp(np.log(half).mean())
        if half.max() > FAR * half.min():
            count = int(np.ceil(np.abs(np.log(half / size)).max()))
            parts += [_diagonal(model, (size / half) ** (1 / count), [0, 1], rng)] * count
        if abs(np.log(size)) > np.log(FAR):
            count = int(np.ceil(abs(np.log(size)) / 0.05))  # Small dilations avoid V₅'s pole.
            dilation = _diagonal(model, np.full_like(half, size ** (-1 / count)), [0, 1, 2, 4], rng)
            # The same dilation at scale ρ has ρ times the V₃ and 1/ρ times the V₅.
            powers = np.array([0, 0, 1, 0, -1])[model.order]
            parts += [dilation * (size ** (1 - k / count)) ** powers for k in range(count)]
    return np.concatenate(parts)


def _translation(shift: Float[np.ndarray, " m"]) -> Steps:
    """V₃ between shears by V₁ moves along (t^{m−1}/(m−1)!, …, t, 1), and m such vectors span."""
    m = len(shift)
    t, powers, steps = np.linspace(-1, 1, m) * m / 2, np.arange(m)[::-1, None], np.zeros((m, 10))
    steps[:, 0], steps[:, -1] = -t, t
    steps[:, 2] = np.linalg.solve(t**powers / scipy.special.factorial(powers), shift)
    return steps


def _diagonal(
    model: Discretisation, factors: np.ndarray, fields: list[int], rng: np.random.Generator
) -> Steps:
    """Steps of these fields that scale the coordinates, fitted on enough points to fix the map."""
    m = len(factors)
    x = rng.uniform(-1, 1, (m, m + 4)).T
    turn = np.tile(model.steps(np.array([[1, -2 / m, 0, 0, 0]])), (3 * m * m // 2, 1)) / m**0.5
    probe = Probe.of(x, np.tile(np.eye(m), (len(x), 1, 1)), 0, np.ones(m))
    block = Block(model, probe, np.isin(model.order, fields) * 1.0)
    loop = np.vstack([turn, model.inverse(turn)])
    steps, miss, _ = block.fit(loop, factors * x, 1e-13, 1e-2, 100)
    if miss > 1e-9:
        raise ReluodeError("found no control that brings these points to unit scale; rescale them")
    return steps
