"""The search for few layers, bounded by a count of generations so that no clock matters."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import precise, strips

from reluode import certify, classify
from reluode.fit import few_layers as search

X = np.random.default_rng([36, 5]).random((36, 5))
Y = np.arange(36) % 2


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "classes"), [(0, 2), (1e4, 2), (0, 3)])
def test_search_beats_auto_and_is_certified(offset, classes):
    x, y = X + offset, np.arange(36) % classes
    found = classify(x, y, "search", generations=12)
    assert found.layers < classify(x, y, "shortest").layers
    assert_array_equal(strips(precise(found.control, x)[:, 0], classes), y)


def test_neither_the_clock_nor_the_cores_matter(monkeypatch):
    first = classify(X, Y, "search", generations=4)
    monkeypatch.setattr(search, "idle_cores", lambda _: 5)
    again = classify(X, Y, "search", generations=4, budget=1e-9)
    assert first.method == "search"
    assert_array_equal(first.control.w, again.control.w)


@pytest.mark.parametrize("failures", [1, 100])
def test_a_failed_proof_falls_back_on_a_longer_control(failures, monkeypatch):
    refused = []

    def failing(model, x, y):
        if len(refused) == failures:
            return certify(model, x, y)
        refused.append(model.layers)
        return SimpleNamespace(proved=False)

    monkeypatch.setattr(search, "certify", failing)
    found, start = classify(X, Y, "search", generations=4), classify(X, Y, "shortest")
    assert found.layers > max(refused) and certify(found, X, Y).proved
    assert found.method == ("search" if failures == 1 else start.method)
