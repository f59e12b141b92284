"""Shears with a dense normal that are exactly orthogonal in floating point.

On a binary grid the normal is a vector of integers, and a·w = 0 is an equation in integers. Its
solutions are a lattice, with a reduced basis about 2^{bits/(k − 1)} long over k coordinates. So
moving w to a nearby solution costs only that many of its last bits.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.floats import round_bits

SPAN = 8  # the most coordinates over which a correction is spread


@dataclass(frozen=True)
class Lattice:
    """The normal `a` is `integers` over `units`, up to a power of two."""

    a: np.ndarray
    units: np.ndarray
    integers: np.ndarray
    support: np.ndarray
    reduced: Any  # rows: a basis of the solutions, and then a vector with integers·v = 1

    @classmethod
    def near(cls, direction: np.ndarray, lengths: np.ndarray) -> "Lattice":
        """The lattice of a normal near this one, for coordinates of these typical lengths."""
        from flint import fmpz_mat

        units = round_bits(lengths, 1)
        weights = direction * units
        support = np.argsort(-np.abs(weights))[:SPAN]
        bits = min(12 * (len(support) - 1), 50)
        integers = np.round(np.ldexp(weights / np.abs(weights).max(), bits)).astype(np.int64)
        # The largest is a power of two, so one odd integer leaves them no common factor.
        integers[support[1]] |= 1
        weighted = [
            [int(i == j) for j in range(len(support))] + [v << 200]
            for i, v in enumerate(integers[support].tolist())
        ]
        rows = np.array(
            [[int(v) for v in row] for row in fmpz_mat(weighted).lll().tolist()], object
        )
        rows[-1] *= 1 if rows[-1, -1] > 0 else -1
        a = np.ldexp(integers, -bits) / units
        return cls(a, units, integers.astype(object), support, rows[:, :-1])

    def snap(self, w: np.ndarray) -> np.ndarray:
        """The rows of w [n, d], each moved to a nearby exact solution of a·w = 0."""
        from flint import fmpz_mat

        w = w / self.units
        exponents = np.frexp(np.abs(w).max(1, keepdims=True))[1] - 51
        whole = np.round(np.ldexp(w, -exponents)).astype(np.int64).astype(object)
        basis, correction = self.reduced[:-1], np.outer(whole @ self.integers, self.reduced[-1])
        # Babai's rounding shortens the correction without changing its product with the normal.
        numerators, denominator = (
            fmpz_mat((basis @ basis.T).tolist())
            .solve(fmpz_mat((basis @ correction.T).tolist()))
            .numer_denom()
        )
        steps = np.array(
            [
                [int((2 * v + denominator) // (2 * denominator)) for v in row]
                for row in numerators.tolist()
            ],
            object,
        )
        whole[:, self.support] -= correction - steps.T @ basis
        return np.ldexp(whole.astype(float), exponents) * self.units
