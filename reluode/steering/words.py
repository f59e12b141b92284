"""Words: sequences of layers in which one field at a time acts, for a given time."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode.control import Control
from reluode.fields.affine.five import V1, FiveFlow
from reluode.fields.affine.systems import VectorFields


class Letter(NamedTuple):
    field: int
    time: float


Word = list[Letter]
Matrix = Float[np.ndarray, "m m"]


def inverse(word: Word) -> Word:
    return [Letter(field, -time) for field, time in reversed(word)]


@functools.cache
def _exponential(field: int, m: int) -> tuple[Matrix, Matrix]:
    """Entry (i, j) of the flow of V₁ or V₂ is its value at time 1, times time to a power."""
    powers = np.abs(np.subtract.outer(np.arange(m), np.arange(m)))
    return np.array(FiveFlow(field).on(1.0, list(np.eye(m)))), powers


def matrix(letter: Letter, m: int) -> Matrix:
    """The linear map of a letter of V₁ or V₂."""
    values, powers = _exponential(letter.field, m)
    return values * letter.time**powers


def moved(word: Word, x: Points) -> Points:
    """The points after a word of the five fields, in plain float64."""
    coordinates = list(x.T)
    for field, time in word:
        coordinates = FiveFlow(field).on(time, coordinates)
    return np.transpose(coordinates)


def in_units(word: Word, size: float, ratio: float = 1.0) -> Word:
    """The word that does the same in other units: `size` for the last coordinate, and for each
    earlier one `ratio` times the next. If the ratio is not 1, the word must not use V₄."""
    factors = ratio, 1 / ratio, size, 1 / size, 1 / size
    return [Letter(field, time * factors[field]) for field, time in word]


def joined(word: Word, exactly: bool = False) -> Word:
    """The word with neighbours of one field made one letter; with `exactly`, unless that rounds."""
    letters: Word = []
    for field, time in word:
        if letters and letters[-1].field == field:
            total = letters[-1].time + time
            if not exactly or math.fsum([letters[-1].time, time, -total]) == 0:
                letters.pop()
                time = total
        if time:
            letters.append(Letter(field, time))
    return letters


def control(fields: VectorFields, word: Word) -> Control:
    """The control of horizon 1 in which the letters act in turn, for exactly their times."""
    letters = joined(word, exactly=True)
    indices, times = np.transpose(letters or [Letter(V1, 0.0)])
    # Durations that are powers of two make every product u·duration exact.
    slots = 2 ** math.ceil(math.log2(len(times)))
    count = len(times)
    spare = np.diff(np.arange(count + 1) * (slots - count) // count)  # Each is 0 or 1.
    durations = (1 + spare) / slots
    u = np.eye(len(fields))[indices.astype(int)] * (times / durations)[:, None]
    return Control.affine(fields, u, durations)
