"""Words of the free Lie algebra. A bracket is a field's index, or a pair of brackets."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from reluode._base.checks import require_count, require_size

Bracket: TypeAlias = "int | tuple[Bracket, Bracket]"
# The word (i, j, k) stands for [V_i, [V_j, V_k]]. Unlike a deeply nested bracket, it pickles.
Word = tuple[int, ...]


class Span(NamedTuple):
    """What a search through the brackets found. `growth[k]` is the rank up to length k + 1, for
    each length that was finished, and `words` span it. `stopped` says why no longer ones were
    tried, unless a limit on the length was the cause. An `ambiguous` rank is the greatest possible
    in only some readings of the points."""

    growth: list[int]
    words: list[Word]
    stopped: str | None = None
    closed_dimension: int | None = None
    ambiguous: bool = False
    singular_values: Float[np.ndarray, " r"] | None = None
    tolerance: float | None = None


def nested(word: Word) -> Bracket:
    bracket: Bracket = word[-1]
    for letter in word[-2::-1]:
        bracket = (letter, bracket)
    return bracket


@functools.cache
def witt(q: int, length: int) -> int:
    """The number of independent brackets of this length in q free generators.

    Witt's formula is the Möbius inverse of qⁿ = Σ_{k|n} k·witt(q, k), which is solved here.

    Args:
        q: The number of generators.
        length: The number of letters in each bracket.

    Returns:
        The dimension of that part of the free Lie algebra.
    """
    require_count(q, "the number of fields")
    require_count(length, "the length")
    return (
        int(q) ** int(length) - sum(k * witt(q, k) for k in range(1, length) if length % k == 0)
    ) // length


def lyndon_words(q: int, length: int) -> list[Bracket]:
    """The standard bracketings of the Lyndon words up to this length, shortest first: a basis.

    Args:
        q: The number of letters, which are the indices 0 to q − 1.
        length: The number of letters in the longest words.

    Returns:
        The brackets, each an index or a pair of brackets.
    """
    require_count(length, "the length")
    for n in range(1, length + 1):
        require_size(witt(q, n), f"the words of length {n}", 10**6)
    # Each word keeps its letters, its bracket and its right factor. For Lyndon u < v, uv is
    # Lyndon with standard factors (u, v) just when u is a letter or its right factor is ≥ v.
    levels: list[list[tuple[Word, Bracket, Word]]]
    levels = [[], [((i,), i, ()) for i in range(q)]]
    for n in range(2, length + 1):
        pairs = ((u, v) for k in range(1, n) for u in levels[k] for v in levels[n - k])
        words = [
            (u[0] + v[0], (u[1], v[1]), v[0])
            for u, v in pairs
            if u[0] < v[0] and (not u[2] or u[2] >= v[0])
        ]
        levels.append(sorted(words, key=lambda word: word[0]))
    return [word[1] for level in levels for word in level]


def bracket_name(bracket: Bracket) -> str:
    """(0, (0, 1)) is "[V1, [V1, V2]]". The index −1 stands for the drift, "V0".

    Args:
        bracket: A field's index, counted from 0, or a pair of brackets.

    Returns:
        The name, in which the fields are counted from 1.
    """
    lefts = []  # Brackets nest hundreds deep on the right, so that side is a loop.
    while isinstance(bracket, tuple):
        lefts.append(f"[{bracket_name(bracket[0])}, ")
        bracket = bracket[1]
    return f"{''.join(lefts)}V{bracket + 1}{']' * len(lefts)}"
