"""Proving in ball arithmetic that some brackets are independent."""

from collections.abc import Sequence

import numpy as np

from reluode._base.floats import EPS
from reluode.lie import series
from reluode.lie.balls.enclosures import TINY, Enclosure, Table, bilinear, rounded
from reluode.lie.words import Word

# Any positive vector v serves the proof. So many power iterations bring it near the best one, and
# this floor keeps it positive.
ITERATIONS = 20
FLOOR = 1e-30
CONTRACTION = 0.99  # The margin covers the rounding of the last sums, whose terms are all positive.


def enclose_words(jets: Enclosure, variables: int, words: Sequence[Word]) -> Enclosure:
    """The matrix [m·N, words] of the brackets, from the series of the fields as `expand` gives
    them. Each column is scaled by some power of two."""
    jets = _normalised(jets)
    longest = max(map(len, words))
    known: dict[Word, Enclosure] = {(i,): _taken(jets, [i]) for i in range(jets.mid.shape[2])}
    for length in range(2, longest + 1):
        tails = sorted({word[-length:] for word in words if len(word) >= length})
        for letter in {tail[0] for tail in tails}:
            group = [tail for tail in tails if tail[0] == letter]
            inner = _joined([known[tail[1:]] for tail in group])
            outer = _normalised(_bracket(known[letter,], inner, variables, longest - length))
            known |= {tail: _taken(outer, [k]) for k, tail in enumerate(group)}
    values = _joined([Enclosure(*(part[:1] for part in known[word])) for word in words])
    return Enclosure(*(part[0].mT.reshape(-1, len(words)) for part in values))


def _taken(jets: Enclosure, words: list[int]) -> Enclosure:
    return Enclosure(*(part[:, :, words] for part in jets))


def _joined(pieces: Sequence[Enclosure]) -> Enclosure:
    return Enclosure(*(np.concatenate(parts, 2) for parts in zip(*pieces, strict=True)))


def _normalised(jets: Enclosure, axes: tuple[int, ...] = (0, 1, 3)) -> Enclosure:
    """Scaling by a power of two is exact, and keeps long brackets within the range of floats."""
    power = -np.frexp((np.abs(jets.mid) + jets.radius).max(axes, keepdims=True))[1]
    return rounded(np.ldexp(jets.mid, power), np.ldexp(jets.radius, power) + TINY * (jets.mid != 0))


def _bracket(u: Enclosure, v: Enclosure, m: int, order: int) -> Enclosure:
    def bound(f: Table, g: Table) -> Table:
        return series.along(g, f, m, order) + series.along(f, g, m, order)

    # A term passes through a product of series, the sum over the m variables, the derivative's
    # power and the difference.
    steps = series.most_terms(m, order) + m + 2
    return bilinear(lambda f, g: series.bracket(f, g, m, order), bound, u, v, steps)


def independent(matrix: Enclosure) -> bool:
    """Whether every matrix M in the enclosure has independent columns, and so a nonzero minor.

    It has if some X brings XM close enough to the identity: |I − XM|·v < v for a positive v shows
    that the spectral radius of I − XM is below 1.
    """
    if not np.isfinite(matrix).all():
        return False
    mid, radius = _normalised(_normalised(matrix, (0,)), (1,))
    rows, columns = mid.shape
    # The rows that are known best get the most weight.
    weights = 1 / (radius.max(1) + EPS)
    q, r = np.linalg.qr(weights[:, None] * mid)
    with np.errstate(all="ignore"):
        if not np.diag(r).all():
            return False
        x = np.linalg.solve(r, q.T) * weights
        spread = radius + rows * EPS * np.abs(mid)  # This includes the rounding of X times mid.
        gap = np.abs(np.eye(columns) - x @ mid) + np.abs(x) @ spread
        v = np.ones(columns)
        for _ in range(ITERATIONS):
            v = gap @ v
            v = v / v.max() + FLOOR
        return bool((gap @ v < CONTRACTION * v).all())
