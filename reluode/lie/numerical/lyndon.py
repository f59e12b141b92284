"""All the Lyndon brackets up to a fixed length, in functions that JAX can trace.

The series and the tolerance are those of `hormander_rank`. That chooses its next brackets by the
values of the last, which no trace can do, so here a whole basis of the free Lie algebra is formed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from reluode._base.checks import require_float64, require_size
from reluode._base.floats import backend
from reluode.fields.affine.systems import VectorField, VectorFields, as_fields
from reluode.lie import series
from reluode.lie.brackets import generators
from reluode.lie.numerical.twins import Jets, as_columns, jets_of, spectrum, twin_series
from reluode.lie.words import lyndon_words, witt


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
        pairs = words[start : start + witt(q, n)]
        halves = [place[half] for pair in pairs for half in pair]  # type: ignore[union-attr]
        left, right = np.array(halves, int).reshape(-1, 2).T
        work = series.bracket_work(m, order) * len(left) * jets.shape[3]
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
    jets = jets_of(generators(as_fields(fields, points.shape[1])), points, length - 1)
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
        if level.shape[2]:  # A single field has no brackets.
            columns.append(as_columns(level))
        singular, tolerance = spectrum(jnp.concatenate(columns, 1))
        ranks.append((singular > tolerance).sum())
    return NumericalRank(jax.lax.cummax(jnp.stack(ranks)), singular, tolerance)
