from fractions import Fraction

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reluode._base.checks import first_equal_row
from reluode._base.floats import accurate_cumsum, accurate_dot, exact_products, round_bits
from reluode.fields.neural.commutation import orthogonal

reals = st.floats(1e-30, 1e30) | st.floats(-1e30, -1e-30)


@given(reals, reals)
def test_products_are_exact(x, y):
    assert sum(Fraction(float(p)) for p in exact_products(x, y)) == Fraction(x) * Fraction(y)


@given(reals, st.integers(1, 53))
def test_round_bits(x, bits):
    rounded = Fraction(float(round_bits(x, bits)))
    odd = abs(rounded.numerator) // (abs(rounded.numerator) & -abs(rounded.numerator))
    assert odd.bit_length() <= bits
    assert abs(rounded / Fraction(x) - 1) <= Fraction(1, 2**bits)


@given(reals, reals, st.floats(1, 1e10))
def test_orthogonality_is_decided_as_in_rational_arithmetic(p, q, v):
    a, w = np.array([p, q]), np.array([v * q, -v * p])
    exact = sum(Fraction(i) * Fraction(j) for i, j in zip(a, w, strict=True))
    assert orthogonal(a, w) == (exact == 0)
    assert orthogonal(a, np.array([q, -p]))
    for dot in (accurate_dot, jax.jit(accurate_dot)):
        np.testing.assert_allclose(dot(a, w)[0], float(exact), rtol=1e-15)


def test_cumsum_survives_cancellation_within_its_bound():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=500) * 10.0 ** rng.integers(-3, 13, 500)
    terms = np.stack([terms, rng.normal(size=500), -terms], 1).ravel()
    total, bound = accurate_cumsum(terms)
    exact = np.cumsum([Fraction(t) for t in terms])
    assert all(abs(Fraction(t) - e) <= b for t, e, b in zip(total, exact, bound, strict=True))
    assert bound[-1] < 1e-11


@given(st.lists(st.tuples(*[st.sampled_from([-0.0, 0.0, 1.0])] * 2), min_size=1, max_size=12))
def test_first_equal_row(rows):
    assert first_equal_row(np.array(rows)).tolist() == [rows.index(row) for row in rows]
