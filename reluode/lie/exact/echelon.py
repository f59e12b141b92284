"""Gaussian elimination modulo a prime below 2³¹, on vectors that arrive in blocks.

FLINT eliminates a whole matrix in one call, which can be neither stopped at a deadline nor taken up
again when more vectors come.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

Residues = Int[np.ndarray, "rows columns"]

# A residue is cut into three limbs of this many bits. A limb times a residue then has 42 bits, so
# float64 adds up to 2¹¹ such products exactly.
LIMB = 11
# A block has at most this many vectors, which is few enough for those sums and takes a moment.
BLOCK = 256


class Reduced(NamedTuple):
    """Rows in reduced echelon form: they are the identity on the columns `leads`."""

    leads: list[int]
    rows: Residues


class Echelon:
    """The span of the vectors so far. Each block lacks the leading columns of the earlier ones."""

    def __init__(self, prime: int) -> None:
        self.prime = prime
        self.blocks: list[tuple[Reduced, Bool[np.ndarray, " columns"]]] = []

    def extend(self, vectors: Residues) -> list[int]:
        """Add a block, and say which of its vectors are independent of all before them."""
        for (leads, rows), others in self.blocks:
            vectors = self._minus(vectors[:, others], vectors[:, leads], rows)
        independent, (leads, rows) = self._reduce(vectors)
        if independent:
            others = np.ones(vectors.shape[1], bool)
            others[leads] = False
            self.blocks.append((Reduced(leads, rows[:, others]), others))
        return independent

    def _reduce(self, vectors: Residues) -> tuple[list[int], Reduced]:
        """The first independent rows and their echelon form, from those of the two halves."""
        if not vectors.any():
            return [], Reduced([], vectors[:0])
        if len(vectors) == 1:
            lead = int(np.flatnonzero(vectors)[0])
            inverse = pow(int(vectors[0, lead]), -1, self.prime)
            return [0], Reduced([lead], vectors * inverse % self.prime)
        half = len(vectors) // 2
        first, top = self._reduce(vectors[:half])
        rest = vectors[half:]
        second, bottom = self._reduce(self._minus(rest, rest[:, top.leads], top.rows))
        cleared = self._minus(top.rows, top.rows[:, bottom.leads], bottom.rows)
        both = Reduced(top.leads + bottom.leads, np.vstack([cleared, bottom.rows]))
        return first + [half + k for k in second], both

    def _minus(self, c: Residues, a: Residues, b: Residues) -> Residues:
        """C − AB modulo the prime."""
        limbs = np.stack([(a >> (k * LIMB)) % 2**LIMB for k in range(3)])
        low, middle, high = (limbs.astype(float) @ b.astype(float)).astype(np.int64)
        upper = ((high << LIMB) + middle) % self.prime
        return (c - (upper << LIMB) - low) % self.prime
