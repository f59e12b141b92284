"""Shears with a dense normal that are exactly orthogonal in floating point.

On a binary grid the normal is a vector of integers, and a·w = 0 is an equation in integers. Its
solutions are a lattice, with a reduced basis about 2^{bits/(k − 1)} long over k coordinates. So
moving w to a nearby solution costs only that many of its last bits.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from reluode._base.floats import round_bits
from reluode.construct.frames import Vector

SPAN = 8  # A correction is spread over at most this many coordinates.

_integers = np.frompyfunc(int, 1, 1)


class Lattice(NamedTuple):
    """The normal `a` is `integers` over `units`, up to a power of two.

    Corrections change the coordinates in `support`. The rows of `reduced` are a basis of the
    solutions there, and then a vector v with integers·v = 1. The integers are Python's.
    """

    a: Vector
    units: Vector
    integers: Shaped[np.ndarray, " d"]
    support: Int[np.ndarray, " k"]
    reduced: Shaped[np.ndarray, "k k"]

    @classmethod
    def near(cls, direction: Vector, lengths: Vector) -> "Lattice":
        """The lattice of a normal near this one, for coordinates of these typical lengths."""
        from flint import fmpz_mat

        units = round_bits(lengths, 1)
        weights = direction * units
        support = np.argsort(-np.abs(weights))[:SPAN]
        bits = min(12 * (len(support) - 1), 50)
        integers = np.round(np.ldexp(weights / np.abs(weights).max(), bits)).astype(np.int64)
        # The largest is a power of two, so one odd integer leaves them no common factor.
        integers[support[1]] |= 1
        # With the normal as a heavy last column, reduction puts the solutions first.
        exact = integers.astype(object)
        weighted = np.c_[np.eye(len(support), dtype=object), exact[support] << 200]
        rows = _integers(fmpz_mat(weighted.tolist()).lll().tolist())
        rows[-1] *= 1 if rows[-1, -1] > 0 else -1
        a = np.ldexp(integers, -bits) / units
        return cls(a, units, exact, support, rows[:, :-1])

    def snap(self, w: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The rows of w, each moved to a nearby exact solution of a·w = 0."""
        from flint import fmpz_mat

        w = w / self.units
        exponents = np.frexp(np.abs(w).max(1, keepdims=True))[1] - 51
        whole = np.round(np.ldexp(w, -exponents)).astype(np.int64).astype(object)
        basis = self.reduced[:-1]
        correction = np.outer(whole @ self.integers, self.reduced[-1])
        # Babai's rounding shortens the correction without changing its product with the normal.
        gram, products = (fmpz_mat((basis @ rows.T).tolist()) for rows in (basis, correction))
        numerators, denominator = gram.solve(products).numer_denom()
        steps = (2 * _integers(numerators.tolist()) + int(denominator)) // (2 * int(denominator))
        whole[:, self.support] -= correction - steps.T @ basis
        return np.ldexp(whole.astype(float), exponents) * self.units
