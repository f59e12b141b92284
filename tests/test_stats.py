import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from reluode import ReluodeError, datasets, stats


@given(st.integers(1, 10**6), st.floats(0, 1), st.sampled_from([0.5, 0.95, 0.999]))
def test_wilson_is_scipys(n, share, confidence):
    k = round(share * n)
    reference = scipy.stats.binomtest(k, n).proportion_ci(confidence, "wilson")
    assert_allclose(stats.wilson(k, n, confidence), reference, atol=1e-14)


def test_wilson_stays_inside_the_unit_interval():
    assert (stats.wilson(0, 7)[0], stats.wilson(20, 20)[1]) == (0, 1)


def test_evaluation_and_discordance():
    truth, a, b = list("xxxxyy"), list("xxxyyy"), list("yyyxxy")
    assert stats.evaluate(truth, a)[:3] == (1, 6, 1 / 6)
    assert stats.evaluate(truth, b).per_class == {"x": 0.75, "y": 0.5}
    assert stats.discordance(truth, a, b) == (
        4,
        1,
        pytest.approx(scipy.stats.binomtest(1, 5).pvalue),
    )
    assert stats.discordance(truth, a, a) == (0, 0, 1)
    with pytest.raises(ReluodeError, match="text"):
        stats.evaluate(["0", "1"], [0, 1])


def test_toy_data_have_their_shapes():
    key = jax.random.key(0)
    x, y = datasets.spheres(key, 200, 3)
    assert (np.floor(np.linalg.norm(x, axis=1)) == y).all()
    x, y = datasets.moons(key, 200, noise=0)
    assert_allclose(np.linalg.norm(x - y[:, None] * np.array([1, 0.5]), axis=1), 1)
    x, y = datasets.spirals(key, 200)
    z = (x[:, 0] + 1j * x[:, 1]) * (1 - 2 * y)
    assert_allclose(z / abs(z), np.exp(4j * np.pi * (abs(z) - 0.1) / 0.9))
    x, y = datasets.chessboard(key, 200, 2)
    assert ((x.prod(1) < 0) == y).all()
    x, y = datasets.two_gaussians(key, 100_000)
    assert np.mean(((x - np.array([0.35, 0.15])) @ np.array([1.9, 0.3]) > 0) != y) == pytest.approx(
        0.0163, abs=0.002
    )
