"""Words of the free Lie algebra. A bracket is a field's index, or a pair of brackets."""

import functools
from typing import NamedTuple, TypeAlias

from reluode._base.checks import require_count, require_size

Bracket: TypeAlias = "int | tuple[Bracket, Bracket]"
# The word (i, j, k) stands for [V_i, [V_j, V_k]]. Unlike a deeply nested bracket, it pickles.
Word = tuple[int, ...]

MAX_WORDS = 10**6  # More words of one length would take minutes to list.


class _Lyndon(NamedTuple):
    letters: Word
    bracket: Bracket
    right_factor: Word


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
    shorter = sum(k * witt(q, k) for k in range(1, length) if length % k == 0)
    return (int(q) ** int(length) - shorter) // length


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
        require_size(witt(q, n), f"the words of length {n}", MAX_WORDS)
    # For Lyndon u < v, uv is Lyndon with standard factors (u, v) just when u is a letter or its
    # right factor is ≥ v.
    levels = [[], [_Lyndon((i,), i, ()) for i in range(q)]]
    for n in range(2, length + 1):
        pairs = ((u, v) for k in range(1, n) for u in levels[k] for v in levels[n - k])
        words = [
            _Lyndon(u.letters + v.letters, (u.bracket, v.bracket), v.letters)
            for u, v in pairs
            if u.letters < v.letters and (not u.right_factor or u.right_factor >= v.letters)
        ]
        levels.append(sorted(words, key=lambda word: word.letters))
    return [word.bracket for level in levels for word in level]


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
