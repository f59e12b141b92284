"""The numerical rank of the brackets of any smooth fields, from their Taylor series.

The fields are expanded once at each point. A bracket is then a product of short series, so the
cost is polynomial in the length. Every bracket is computed twice, the second time from slightly
shaken series and points; the difference says how much of it is rounding, and sets the tolerance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from reluode._base.checks import require_float64, require_size
from reluode._base.floats import EPS, Numbers, backend
from reluode.fields.affine.systems import VectorField, VectorFields, as_fields
from reluode.lie import series
from reluode.lie.brackets import generators
from reluode.lie.rounding import noise, rounding_size
from reluode.lie.taylor import taylor
from reluode.lie.words import lyndon_words, witt

SHAKE = 2.0**-36  # This perturbation is far above rounding, and small enough to act linearly.
SAFETY = 30  # The tolerance is this many times the norm of the estimated rounding errors.

# The series of some brackets at N points. Twins have a last axis for the plain and shaken copies.
Jets = Float[Numbers, "n m words N ..."]
Twins = Float[Numbers, "rows columns 2"]
Matrix = Float[Numbers, "rows columns"]


def _expand(fields: VectorFields, points: Array, order: int) -> Jets:
    return jax.vmap(lambda x: taylor(fields.values, x, order).mT, out_axes=-1)(points)


def shaken(points: Numbers) -> Numbers:
    """The points moved a little, which shows what depends on their rounding."""
    return points * (1 + SHAKE * noise(points.shape))


def bulk(jets: Jets, points: Numbers, variables: int, order: int, least: Jets | float = 0) -> Jets:
    """The size of the numbers whose rounding each coefficient may hold. Even one that should be 0
    may hold that of the field's value and slope, as at a point that was turned onto an axis.
    The size is no less than `least` for the value."""
    xp, jets, points = backend(jets, points)
    degrees = series.exponents(variables, order).sum(1)[:, None, None, None]
    reach = xp.maximum(xp.abs(points).max(), 1) ** -degrees.astype(float)
    sizes = xp.abs(jets[: 1 + variables] / reach[: 1 + variables]).max((0, 1), keepdims=True)
    return xp.maximum(sizes, least) * reach


def twin_series(fields: VectorFields, points: Numbers, order: int) -> Jets:
    """The series of each field scaled to size 1, beside its shaken copy."""
    both = _expand(fields, jnp.concatenate([points, shaken(points)]), order)
    jets, moved = jnp.split(both, 2, -1)
    scale = jnp.abs(jets).max((0, 1, 3), keepdims=True, where=jnp.isfinite(jets), initial=1e-300)
    reach = jnp.maximum(jnp.abs(points).max(), 1)
    hidden = jax.vmap(lambda x: rounding_size(fields.values, x, reach).max(1), out_axes=-1)(points)
    sizes = jnp.abs(jets) + bulk(jets, points, fields.m, order, hidden[None, None])
    shake = SHAKE * noise(jets.shape) * sizes
    return jnp.stack([jets / scale, (moved + shake) / scale], -1)


def balanced(twins: Twins) -> tuple[Matrix, Matrix]:
    """The matrix and its rounding errors, with the columns and then the rows
    scaled to equal error. A bracket that is only rounding thus stays negligible."""
    xp, twins = backend(twins)
    values = twins[..., 0]
    errors = (twins[..., 1] - values) * (EPS / SHAKE)
    for axis in (0, 1):
        size = (xp.abs(errors) / EPS + xp.abs(values)).max(axis, keepdims=True)
        size = xp.where(size > 0, size, 1)
        values = values / size
        errors = errors / size
    return values, errors


def spectrum(twins: Twins) -> tuple[Float[Numbers, " r"], Float[Numbers, ""]]:
    """The singular values of the balanced matrix, and the tolerance below which they are noise."""
    xp, values, errors = backend(*balanced(twins))
    singular = xp.linalg.svd(values, compute_uv=False)
    return singular, SAFETY * (xp.linalg.svd(errors, compute_uv=False)[0] + EPS * singular[0])


def as_columns(jets: Jets) -> Twins:
    """The values of the brackets, with a column for each."""
    xp, values = backend(jets[0])
    m, words, n, *twins = values.shape
    return xp.moveaxis(values, 2, 0).reshape(n * m, words, *twins)


def _lyndon_jets(jets: Jets, m: int, length: int) -> list[Jets]:
    """The series of the Lyndon brackets, one array for each length."""
    xp, jets = backend(jets)
    q = jets.shape[2]
    levels = [jets]
    words = lyndon_words(q, length)
    place = {word: i for i, word in enumerate(words)}
    for n in range(2, length + 1):
        order = length - n
        start = sum(level.shape[2] for level in levels)
        known = xp.concatenate([level[: series.size(m, order + 1)] for level in levels], 2)
        halves = [place[half] for word in words[start : start + witt(q, n)] for half in word]  # type: ignore[union-attr]
        left, right = np.array(halves, int).reshape(-1, 2).T
        work = _work(m, order, len(left), jets.shape[3]) / m**2
        require_size(work, f"the brackets of length {n}")
        levels.append(series.bracket(known[:, :, left], known[:, :, right], m, order))
    return levels


def bracket_values(
    fields: VectorFields | Sequence[VectorField], points: ArrayLike, length: int
) -> Float[Array, "words N m"]:
    """All the brackets of `lyndon_words(q, length)` at the points [N, m]. It can be traced.

    Args:
        fields: A system, or a list of JAX functions. A drift is the last of the q letters.
        points: The points, one in each row.
        length: The length of the longest brackets.

    Returns:
        The value of each bracket at each point.
    """
    points = jnp.asarray(points, float)
    jets = _expand(generators(as_fields(fields, points.shape[1])), points, length - 1)
    levels = _lyndon_jets(jets, points.shape[1], length)
    return jnp.concatenate([level[0] for level in levels], 1).transpose(1, 2, 0)


class NumericalRank(NamedTuple):
    """The result of `rank_kernel`.

    Attributes:
        growth: `growth[k]` is the rank of the brackets up to length k + 1.
        singular_values: The singular values of the matrix of all the brackets.
        tolerance: The singular values above this were counted.
    """

    growth: Int[Array, " length"]
    singular_values: Float[Array, " r"]
    tolerance: Float[Array, ""]


def rank_kernel(
    fields: VectorFields | Sequence[VectorField], points: ArrayLike, length: int
) -> NumericalRank:
    """The rank of all Lyndon brackets up to a fixed length. It vmaps over points and over fields
    drawn inside the mapped function.

    Args:
        fields: A system, or a list of JAX functions. A drift counts as one more field.
        points: The points [N, m], which the fields move together.
        length: The length of the longest brackets.

    Returns:
        The `growth` vector, and the `singular_values` that were counted if above `tolerance`.
    """
    require_float64("A numerical rank")
    points = jnp.asarray(points, float)
    m = points.shape[1]
    columns = []
    ranks = []
    twins = twin_series(generators(as_fields(fields, m)), points, length - 1)
    for level in _lyndon_jets(twins, m, length):
        columns += [as_columns(level)] if level.shape[2] else []
        singular, tolerance = spectrum(jnp.concatenate(columns, 1))
        ranks.append((singular > tolerance).sum())
    return NumericalRank(jax.lax.cummax(jnp.stack(ranks)), singular, tolerance)


def _work(m: int, order: int, words: int, n: int) -> float:
    return 4.0 * series.size(2 * m, order) * m * m * words * n
