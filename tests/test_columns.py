"""Named columns are matched by name, and labels by value."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris

import reluode
from reluode import ReluodeError, certify, classify

X, Y = load_iris(return_X_y=True)


@pytest.mark.parametrize("names", [list("abcd"), [0, 1, 2, 3], [400, 500, 600, 700]], ids=str)
def test_permuting_columns_changes_no_result(names):
    table = pd.DataFrame(X, columns=names)
    model = classify(table, Y)
    for order in itertools.permutations(names):
        assert_array_equal(model.predict(table[list(order)]), Y)
    backwards = table[names[::-1]]
    assert [model.predict(row)[0] for _, row in backwards.iterrows()] == Y.tolist()
    assert model.accuracy(backwards, Y) == 1 and certify(model, backwards, Y).proved
    assert_allclose(reluode.flow(model, backwards), model.transform(X), atol=1e-6)
    assert_array_equal(model.predict(pd.DataFrame(X)), Y)


def test_two_tables_meet_by_name():
    a, b = (pd.DataFrame(v, columns=["a", "b"]) for v in np.random.default_rng(0).random((2, 5, 2)))
    assert_allclose(reluode.interpolate(a, b[["b", "a"]]).predict(a), b, atol=1e-9)
    assert_allclose(reluode.interpolate(a, b.set_axis(["p", "q"], axis=1)).predict(a), b, atol=1e-9)
    with pytest.raises(ReluodeError, match="neither by name nor by position"):
        reluode.interpolate(a, b.set_axis(["b", "c"], axis=1))
    objective, control = reluode.Objective(reluode.Squared()), reluode.Control.random(0, 2, 2, 2)
    assert objective(control, a, b[["b", "a"]]) == objective(control, a.to_numpy(), b.to_numpy())


def test_names_match_but_for_case_and_refusals_name_the_column():
    table = pd.DataFrame(X, columns=list("abcd"))
    model = classify(table, Y)
    assert_array_equal(
        model.predict(table.rename(columns=lambda c: f" {c.upper()}").iloc[:, ::-1]), Y
    )
    for other, cause in (
        (table[list("abc")], "lack .*'d'"),
        (table[list("abcdd")], "more than one"),
    ):
        with pytest.raises(ReluodeError, match=cause):
            model.predict(other)


def test_a_mask_is_never_dropped():
    hidden = np.arange(150) == 7
    x, y = np.ma.array(X, mask=hidden[:, None] & [0, 1, 0, 0]), np.ma.array(Y, mask=hidden)
    for call in (lambda: classify(x, Y), lambda: classify(X, y), lambda: classify(X, Y).predict(x)):
        with pytest.raises(ReluodeError, match="row 7: .* masked"):
            call()
    assert classify(np.ma.array(X), Y).accuracy(X, Y) == 1


def test_a_label_is_matched_by_its_value():
    model = classify(X, Y.astype(str))
    for spelled in (Y, Y * 1.0, (Y * 1.0).astype(str)):
        assert model.accuracy(X, spelled) == 1
    with pytest.raises(ReluodeError, match="row 0: the label 0.5 is not one of '0', '1', '2'"):
        model.accuracy(X, Y + 0.5)


def test_accents_match_however_they_are_encoded():
    composed, decomposed = (np.where(Y > 0, text, "x") for text in ("\xe9", "e\u0301"))
    assert classify(X, decomposed).accuracy(X, composed) == 1


def test_a_limit_gives_the_counts_in_their_unit():
    with pytest.raises(ReluodeError, match="5,001 points; the limit is 5,000 points"):
        reluode.classify_momentum(np.random.default_rng(0).random((5001, 2)), np.arange(5001) % 2)
