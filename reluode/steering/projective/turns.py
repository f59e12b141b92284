"""Turns: linear maps made of V₁ and V₂, which point the other three fields in any direction."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from reluode._base.errors import ReluodeError
from reluode.fields.affine.five import V1, V2
from reluode.steering import words
from reluode.steering.words import Letter, Word

Matrices = Float[np.ndarray, "n m m"]

# A walk prefers steps that keep its condition number below this.
CONDITION = 6
CANDIDATES = 12  # Each step of a walk is chosen among this many random ones.
ANGLES = (0.3, 1.2)  # A step turns by about this many radians: enough to be new, and no half turn.
IMBALANCE = 0.4  # This is the spread of the logarithms by which its two flows are unequal.
TINY = 1e-300  # This keeps a zero vector from being divided by 0.

# Gauss–Newton seeks a scaling to this accuracy, since the points are flowed through what it finds.
ACCURACY = 1e-11
DIVERGED = 3  # With a miss this large, the linear model no longer leads back.
MAX_ITERATIONS = 30  # It converges quadratically, so it needs far fewer if it converges at all.
RANK_CUTOFF = 1e-12  # Smaller singular values are rounding, as no word changes the determinant.
MAX_HALVINGS = 5  # Each halving of the goal doubles the word's length.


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
        angles = rng.uniform(*ANGLES, (CANDIDATES, 1))
        times = angles * np.exp(IMBALANCE * rng.normal(size=(CANDIDATES, 2)))
        times *= [ratio / math.sqrt(m - 1), -1 / ratio / math.sqrt(m - 1)]
        pairs = [[Letter(V1, a), Letter(V2, b)] for a, b in times.tolist()]
        maps = [words.matrix(second, m) @ words.matrix(first, m) @ total for first, second in pairs]
        best = np.maximum(np.linalg.cond(maps), CONDITION).argmin()
        word = word + pairs[best]
        total = maps[best]
    return Walk.of(word, m)


def most_independent(vectors: Float[np.ndarray, "n m"], count: int) -> Int[np.ndarray, " count"]:
    """The places, in order, of the vectors that span best."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(TINY)
    return np.sort(scipy.linalg.qr(units.T, mode="r", pivoting=True)[1][:count])


def diagonal(factors: Float[np.ndarray, " m"]) -> Word:
    """A word that scales the coordinates by these factors, whose product is 1.

    A walk and its inverse together do nothing, but small changes to their times give every map
    near the identity. Gauss–Newton finds the least change, and the goal is halved until it does.
    """
    m = len(factors)
    out = walk(m, 2 * m * m).word  # It has several letters for each entry of the goal.
    loop = out + words.inverse(out)
    fields = [letter.field for letter in loop]
    generators = np.array([np.eye(m, k=1), np.diag(np.arange(1.0, m), -1)])[fields]
    for repeats in 2 ** np.arange(MAX_HALVINGS + 1):
        goal = np.diag(factors ** (1 / repeats))
        times = np.array([letter.time for letter in loop])
        for _ in range(MAX_ITERATIONS):
            path = Walk.of(list(map(Letter, fields, times.tolist())), m)
            miss = path.backs[-1] @ goal - np.eye(m)
            if np.abs(miss).max() < ACCURACY:
                return path.word * repeats
            if not np.abs(miss).max() < DIVERGED:
                break
            jacobian = (path.backs[1:] @ generators @ path.maps[1:]).reshape(len(times), -1).T
            times = times + np.linalg.lstsq(jacobian, miss.ravel(), rcond=RANK_CUTOFF)[0]
    raise ReluodeError("found no control that brings these points to unit scale; rescale them")
