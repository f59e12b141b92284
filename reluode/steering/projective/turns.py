"""Turns: linear maps made of V₁ and V₂, which point the other three fields in any direction."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from reluode._base.errors import ReluodeError
from reluode.steering import words
from reluode.steering.words import V1, V2, Letter, Word

Matrices = Float[np.ndarray, "n m m"]

# A walk prefers steps that keep its condition number below this.
CONDITION = 6


class Walk(NamedTuple):
    """A word of V₁ and V₂. `maps[k]` is the map of its first k letters, with inverse `backs[k]`."""

    word: Word
    maps: Matrices
    backs: Matrices

    @classmethod
    def of(cls, word: Word, m: int) -> "Walk":
        maps = [np.eye(m)]
        backs = [np.eye(m)]
        for letter in word:
            maps.append(words.matrix(letter, m) @ maps[-1])
            backs.append(backs[-1] @ words.matrix(Letter(letter.field, -letter.time), m))
        return cls(word, np.array(maps), np.array(backs))

    def between(self, start: int, end: int) -> Word:
        """The letters that lead from one place on the walk to another."""
        return self.word[start:end] if start <= end else words.inverse(self.word[end:start])


@functools.cache
def walk(m: int, steps: int) -> Walk:
    """A fixed, irregular walk that turns space about without distorting it much.

    Scaled coordinate by coordinate, A and B are each other's transposes. So short flows along V₁
    and −V₂ in turn are nearly a rotation, and unequal ones stir in the other directions.
    """
    rng = np.random.default_rng(m)
    ratio = math.factorial(m - 1) ** (0.5 / (m - 1))
    word: Word = []
    total = np.eye(m)
    for _ in range(steps):
        times = rng.uniform(0.3, 1.2, (12, 1)) * np.exp(0.4 * rng.normal(size=(12, 2)))
        times *= [ratio / math.sqrt(m - 1), -1 / ratio / math.sqrt(m - 1)]
        pairs = [[Letter(V1, a), Letter(V2, b)] for a, b in times.tolist()]
        maps = [words.matrix(second, m) @ words.matrix(first, m) @ total for first, second in pairs]
        best = np.maximum(np.linalg.cond(maps), CONDITION).argmin()
        word = word + pairs[best]
        total = maps[best]
    return Walk.of(word, m)


def most_independent(vectors: Float[np.ndarray, "n m"], count: int) -> Int[np.ndarray, " count"]:
    """The places, in order, of the vectors that span best."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300)
    return np.sort(scipy.linalg.qr(units.T, mode="r", pivoting=True)[1][:count])


def diagonal(factors: Float[np.ndarray, " m"]) -> Word:
    """A word that scales the coordinates by these factors, whose product is 1.

    A walk and its inverse together do nothing, but small changes to their times give every map
    near the identity. Gauss–Newton finds the least change, and the goal is halved until it does.
    """
    m = len(factors)
    out = walk(m, 2 * m * m).word
    fields, start = np.transpose(out + words.inverse(out))
    generators = np.array([np.eye(m, k=1), np.diag(np.arange(1.0, m), -1)])[fields.astype(int)]
    for repeats in 2 ** np.arange(6):
        goal = np.diag(factors ** (1 / repeats))
        times = start
        for _ in range(30):
            path = Walk.of(list(map(Letter, fields.astype(int).tolist(), times.tolist())), m)
            miss = path.backs[-1] @ goal - np.eye(m)
            if np.abs(miss).max() < 1e-11 or not np.abs(miss).max() < 3:
                break
            slopes = (path.backs[1:] @ generators @ path.maps[1:]).reshape(len(times), -1)
            times = times + np.linalg.lstsq(slopes.T, miss.ravel(), rcond=1e-12)[0]
        if np.abs(miss).max() < 1e-11:
            return path.word * repeats
    raise ReluodeError("found no control that brings these points to unit scale; rescale them")
