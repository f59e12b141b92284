"""Constructions from outside the package, and what every construction returns."""

import functools
import pickle
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import precise, strips

import reluode
from reluode import Control, ReluodeError, classify
from reluode.construct import Candidate, Runs

X = np.random.default_rng(0).random((12, 2))
Y = (X[:, 1] > 0.5).astype(int)


@dataclass
class Threshold:
    """Push the points above each of these heights to the right."""

    heights: tuple
    name = "threshold"

    def propose(self, problem):
        for height in self.heights:
            w, a, b = [[-1, 0], [1e4, 0]], [[0, 0], [0, 1]], [1, -height]
            yield Candidate(Control.neurons(w, a, b, 1.0))


def test_an_outside_construction_is_verified_and_fitted_to_the_request():
    result = classify(X, Y, Threshold((0.0, 0.5)), width=3, horizon=0.25)
    assert (result.method, result.ok, result.control.width) == ("threshold", True, 3)
    assert result.control.horizon == pytest.approx(0.25)
    ends = precise(result.control, X)[:, 0].astype(float)
    assert_allclose(ends, X[:, 0] - 1 + 1e4 * np.maximum(X[:, 1] - 0.5, 0), atol=1e-11)
    assert result.margin == pytest.approx(abs(ends - 1).min())


def test_a_wrong_outside_construction_is_refused():
    lowest_above = np.where(Y, X[:, 1], np.inf).argmin()
    with pytest.raises(ReluodeError, match=f"row {lowest_above}: no control of threshold"):
        classify(X, Y, Threshold((X[lowest_above, 1],)))
    with pytest.raises(ReluodeError, match="proposed no control"):
        classify(X, Y, Threshold(()))
    with pytest.raises(ReluodeError, match="dimension 2 and width 1, for dimension 3"):
        classify(X, Y, Threshold((0.5,)), added_dimensions=1)
    with pytest.raises(ReluodeError, match="no Construction"):
        classify(X, Y, object())


def test_a_construction_cannot_change_the_labels_that_verify_it():
    class Relabelling(Threshold):
        def propose(self, problem):
            problem.classes[:] = 0
            return super().propose(problem)

    with pytest.raises(ValueError, match="read-only"):
        classify(X, Y, Relabelling((2.0,)))


def test_a_construction_can_mend_another_control():
    class Mended:
        name = "mended"

        def propose(self, problem):
            rough = next(Threshold((0.9,)).propose(problem)).control
            rest = replace(problem, x=np.asarray(reluode.flow(rough, problem.x)))
            return (Candidate(rough.concatenate(c.control)) for c in Runs().propose(rest))

    assert_array_equal(strips(precise(classify(X, Y, Mended()).control, X)[:, 0], 2), Y)


BALLS = {0: reluode.Ball([0, 0], 1), 1: reluode.Ball([4, 4], 1)}
MIXED = np.arange(12) % 2
CALLS = {
    "classify": functools.partial(classify, X, MIXED, "clusters"),
    "into": functools.partial(reluode.classify_into, X, MIXED, BALLS),
    "smoothly": functools.partial(reluode.classify_smoothly, X, MIXED, price=np.inf),
    "narrow": functools.partial(reluode.classify_narrow, X, MIXED),
    "momentum": functools.partial(reluode.classify_momentum, X, MIXED),
    "power": functools.partial(reluode.classify_power, X, MIXED, 2),
    "interpolate": functools.partial(reluode.interpolate, X.round(1), X[::-1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_take_a_key_and_are_pytrees_that_pickle(name):
    result = CALLS[name](key=jax.random.key(3))
    copies = (
        CALLS[name](key=3),
        pickle.loads(pickle.dumps(result)),
        jax.jit(lambda model: model)(result),
    )
    for copy in copies:
        assert copy.ok
        assert_array_equal(copy.transform(X), result.transform(X))
    assert (CALLS[name](key=4).transform(X) != result.transform(X)).any()
