"""The numerical rank of the brackets of any smooth fields, from their Taylor series.

The fields are expanded once at each point. A bracket is then a product of short series, so the
cost is polynomial in the length. Every bracket is computed twice, the second time from slightly
shaken series; the difference says how much of it is rounding, and sets the tolerance.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float, Int

from reluode._base.checks import Points, require_float64, require_size
from reluode._base.errors import RowError
from reluode._base.floats import EPS, Numbers, backend
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.lie import series
from reluode.lie.taylor import taylor
from reluode.lie.words import Span, Word, lyndon_words, witt

SHAKE = 2.0**-36  # This perturbation is far above rounding, and small enough to act linearly.
SAFETY = 30  # The tolerance is this many times the norm of the estimated rounding errors.
MAX_WORK = 4e9  # One length of brackets may take this many multiplications.
CHUNK = 2**22  # The terms of one product may hold this many numbers.

# The series of some brackets at N points. Twins have a last axis for the plain and shaken copies.
Jets = Float[Numbers, "n m words N ..."]
Twins = Float[Numbers, "rows columns 2"]
Matrix = Float[Numbers, "rows columns"]


def _expand(fields: VectorFields, points: Array, order: int) -> Jets:
    return jax.vmap(lambda x: taylor(fields.values, x, order).mT, out_axes=-1)(points)


_expand_compiled = jax.jit(_expand, static_argnums=(0, 2))


def _twins(jets: Jets, points: Numbers, order: int) -> Jets:
    """Each field scaled to size 1, beside its shaken copy."""
    xp, jets, points = backend(jets, points)
    degrees = series.exponents(points.shape[1], order).sum(1)[:, None, None, None]
    reach = xp.maximum(xp.abs(points).max(), 1) ** -degrees.astype(float)
    # A coefficient that should be 0 may hold the rounding of the field's value and slope.
    bulk = xp.abs(jets / reach)[: 1 + points.shape[1]].max((0, 1), keepdims=True)
    scale = xp.maximum(xp.abs(jets).max((0, 1, 3), keepdims=True), 1e-300)
    noise = np.random.default_rng(0).normal(size=jets.shape) * (xp.abs(jets) + bulk * reach)
    return xp.stack([jets / scale, (jets + SHAKE * noise) / scale], -1)


def _balanced(twins: Twins) -> tuple[Matrix, Matrix]:
    """The matrix and its rounding errors, with the columns and then the rows
    scaled to equal error. A bracket that is only rounding thus stays negligible."""
    xp, twins = backend(twins)
    values = twins[..., 0]
    errors = (twins[..., 1] - values) * (EPS / SHAKE)
    for axis in (0, 1):
        noise = (xp.abs(errors) / EPS + xp.abs(values)).max(axis, keepdims=True)
        noise = xp.where(noise > 0, noise, 1)
        values, errors = values / noise, errors / noise
    return values, errors


def _spectrum(twins: Twins) -> tuple[Float[Numbers, " r"], Float[Numbers, ""]]:
    """The singular values of the balanced matrix, and the tolerance below which they are noise."""
    xp, values, errors = backend(*_balanced(twins))
    singular = xp.linalg.svd(values, compute_uv=False)
    return singular, SAFETY * (xp.linalg.svd(errors, compute_uv=False)[0] + EPS * singular[0])


def _columns(jets: Jets) -> Twins:
    """The values of the brackets, with a column for each."""
    xp, values = backend(jets[0])
    return xp.moveaxis(values, 2, 0).reshape(-1, values.shape[1], *values.shape[3:])


def _lyndon_jets(jets: Jets, m: int, length: int) -> list[Jets]:
    """The series of the Lyndon brackets, one array for each length."""
    xp, jets = backend(jets)
    q, levels = jets.shape[2], [jets]
    words = lyndon_words(q, length)
    place = {word: i for i, word in enumerate(words)}
    for n in range(2, length + 1):
        order, start = length - n, sum(level.shape[2] for level in levels)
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
    """All the brackets of `lyndon_words(q, length)` at the points [N, m]. It can be traced."""
    points = jnp.asarray(points, float)
    jets = _expand(as_fields(fields, points.shape[1]), points, length - 1)
    levels = _lyndon_jets(jets, points.shape[1], length)
    return jnp.concatenate([level[0] for level in levels], 1).transpose(1, 2, 0)


class NumericalRank(NamedTuple):
    """`growth[k]` is the rank of the brackets up to length k + 1."""

    growth: Int[Array, " length"]
    singular_values: Float[Array, " r"]
    tolerance: Float[Array, ""]


def rank_kernel(
    fields: VectorFields | Sequence[VectorField], points: ArrayLike, length: int
) -> NumericalRank:
    """The rank of all Lyndon brackets up to a fixed length. It vmaps over points and over fields
    drawn inside the mapped function."""
    require_float64("A numerical rank")
    points = jnp.asarray(points, float)
    m, columns, ranks = points.shape[1], [], []
    twins = _twins(_expand(as_fields(fields, m), points, length - 1), points, length - 1)
    for level in _lyndon_jets(twins, m, length):
        columns += [_columns(level)] if level.shape[2] else []
        singular, tolerance = _spectrum(jnp.concatenate(columns, 1))
        ranks.append((singular > tolerance).sum())
    return NumericalRank(jax.lax.cummax(jnp.stack(ranks)), singular, tolerance)


def _work(m: int, order: int, words: int, n: int) -> float:
    return 4.0 * series.size(2 * m, order) * m * m * words * n


def numerical_rank(fields: VectorFields, points: Points, max_length: int, deadline: float) -> Span:
    """Deepen the expansion until the rank is full, stalls, or costs too much."""
    (n, m), q = points.shape, len(fields)
    # The first depth is the one at which free fields would give twice the brackets needed.
    best, length = None, min(2, max_length)
    while length < max_length and q > 1 and sum(witt(q, k + 1) for k in range(length)) < 2 * n * m:
        length += 1
    while length > 1 and _work(m, length - 2, q * q, n) > MAX_WORK:
        length -= 1
    while True:
        jets = np.asarray(_expand_compiled(fields, points, length - 1))
        if not (finite := np.isfinite(jets).all((0, 1, 2))).all():
            raise RowError([finite.argmin()], "the fields are not finite and smooth at this point")
        found = _search(_twins(jets, points, length - 1), length, deadline)
        if best is not None and found.growth[-1] <= best.growth[-1]:
            stalled = f"brackets up to length {length} added nothing above rounding"
            return best._replace(stopped=found.stopped or stalled)
        best, longer = found, min(max(length + 2, length * 3 // 2), max_length)
        if found.growth[-1] == n * m or found.stopped or longer == length:
            return found
        if _work(m, longer - 2, q * q, n) > MAX_WORK:
            return found._replace(stopped="longer brackets would cost too much")
        length = longer


def _search(generators: Jets, length: int, deadline: float) -> Span:
    """Brackets [V_i, W] span the algebra, so each length keeps only its independent W."""
    _, m, q, n, _ = generators.shape
    level = generators
    words: list[Word] = [(i,) for i in range(q)]
    columns, spanning, growth, stopped = np.zeros((n * m, 0, 2)), [], [0], None
    chosen: list[int] = []
    for order in range(length - 1, -1, -1):
        old, columns = columns.shape[1], np.concatenate([columns, _columns(level)], 1)
        singular, tolerance = _spectrum(columns)
        growth.append(max(growth[-1], int((singular > tolerance).sum())))
        values = _balanced(columns)[0]
        basis = np.linalg.qr(values[:, chosen])[0]
        beyond = values[:, old:] - basis @ (basis.T @ values[:, old:])
        fresh = _pivots(beyond)[0][: growth[-1] - len(chosen)]
        chosen += (old + fresh).tolist()
        spanning += [words[k] for k in fresh]
        if growth[-1] == n * m or order == 0:
            break
        kept = _independent(level, 2 * n * m + 32)
        if not len(kept):
            stopped = "the longer brackets vanish to within rounding"
        elif time.monotonic() > deadline or _work(m, order - 1, q * len(kept), n) > MAX_WORK:
            stopped = "longer brackets would take too long"
        if stopped:
            break
        left, right = np.tile(np.arange(q), len(kept)), np.repeat(kept, q)
        words = [(int(i), *words[k]) for i, k in zip(left, right, strict=True)]
        count = min(len(left), 1 + int(_work(m, order - 1, len(left), n) / m / CHUNK))
        chunks = zip(np.array_split(left, count), np.array_split(right, count), strict=True)
        pairs = ((generators[: len(level), :, i], level[:, :, k]) for i, k in chunks)
        level = np.concatenate([series.bracket(v, w, m, order - 1) for v, w in pairs], 2)
        level /= np.maximum(np.abs(level).max((0, 1, 3, 4), keepdims=True), 1e-300)
    return Span(growth[1:], spanning, stopped, singular_values=singular, tolerance=float(tolerance))


def _pivots(matrix: Matrix) -> tuple[Int[np.ndarray, " columns"], Float[np.ndarray, " r"]]:
    r, pivots = scipy.linalg.qr(matrix, mode="r", pivoting=True)
    return pivots, np.abs(np.diag(r))


def _independent(level: Jets, most: int) -> Int[np.ndarray, " kept"]:
    """The brackets whose whole series are most independent, judged on a random projection."""
    twins = np.moveaxis(level, 2, 3).reshape(-1, level.shape[2], 2)
    values, errors = _balanced(twins)
    if len(values) > (rows := min(most, values.shape[1]) + 16):
        sketch = np.random.default_rng(0).normal(size=(rows, len(values)))
        values, errors = sketch @ values, sketch @ errors
    pivots, sizes = _pivots(values)
    return pivots[: min(most, int((sizes > SAFETY * np.linalg.norm(errors, axis=0).max()).sum()))]
