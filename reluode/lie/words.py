"""Words of the free Lie algebra. A bracket is a field's index, or a pair of brackets."""

import functools
from typing import Any

from reluode._base.checks import require_count, require_size

Bracket = Any


@functools.cache
def witt(q: int, length: int) -> int:
    """The number of independent brackets of this length in q free generators.

    Witt's formula is the Möbius inverse of qⁿ = Σ_{k|n} k·witt(q, k), which is solved here.
    """
    require_count(q, "the number of fields")
    require_count(length, "the length")
    return (
        int(q) ** int(length) - sum(k * witt(q, k) for k in range(1, length) if length % k == 0)
    ) // length


def lyndon_words(q: int, length: int) -> list[Bracket]:
    """The standard bracketings of the Lyndon words up to this length, shortest first: a basis."""
    require_count(length, "the length")
    for n in range(1, length + 1):
        require_size(witt(q, n), f"the words of length {n}", 10**6)
    # Each word keeps its letters, its bracket and its right factor. For Lyndon u < v, uv is
    # Lyndon with standard factors (u, v) just when u is a letter or its right factor is ≥ v.
    levels: list[list[Any]] = [[], [((i,), i, None) for i in range(q)]]
    for n in range(2, length + 1):
        pairs = ((u, v) for k in range(1, n) for u in levels[k] for v in levels[n - k])
        words = [
            (u[0] + v[0], (u[1], v[1]), v[0])
            for u, v in pairs
            if u[0] < v[0] and (u[2] is None or u[2] >= v[0])
        ]
        levels.append(sorted(words, key=lambda word: word[0]))
    return [word[1] for level in levels for word in level]


def bracket_name(bracket: Bracket) -> str:
    """(0, (0, 1)) is "[V1, [V1, V2]]"."""
    lefts = []  # brackets nest hundreds deep on the right, so that side is a loop
    while isinstance(bracket, tuple):
        lefts.append(f"[{bracket_name(bracket[0])}, ")
        bracket = bracket[1]
    return f"{''.join(lefts)}V{bracket + 1}{']' * len(lefts)}"
