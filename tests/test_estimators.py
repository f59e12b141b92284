import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import ROOT
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from reluode import ReluodeError, certify, classify
from reluode.estimators import ConstructedClassifier, TrainedClassifier

X, Y = load_wine(return_X_y=True, as_frame=True)
# Text sorts "10" before "9", whereas reluode sorts labels that spell numbers by their values.
NAMES = Y.map({0: "10", 1: "9", 2: "100"})
SMALL = {"layers": 2, "width": 8, "steps": 100}


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator", [ConstructedClassifier(), TrainedClassifier(**SMALL)], ids=["classify", "train"]
)
def test_the_checks_of_scikit_learn(estimator):
    with jax.enable_x64(False):
        check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize(
    "estimator",
    [
        ConstructedClassifier("shortest"),
        pytest.param(ConstructedClassifier(), marks=pytest.mark.slow),
        pytest.param(TrainedClassifier(**SMALL), marks=pytest.mark.slow),
    ],
    ids=["shortest", "classify", "train"],
)
def test_frames_text_labels_and_pickles_without_x64(estimator):
    with jax.enable_x64(False):
        p = estimator.fit(X, NAMES).predict_proba(X)
        copy = pickle.loads(pickle.dumps(estimator))
        assert_array_equal(copy.predict_proba(X), p)
        assert_array_equal(copy.predict(X), copy.classes_[p.argmax(1)])
        assert copy.score(X, NAMES) > 0.98 and not jax.enable_x64.value
        assert copy.model_.control.w.dtype == np.float64
        with pytest.raises(ValueError, match="feature names should match"):
            copy.predict(X.iloc[:, ::-1])
    assert list(copy.classes_) == ["10", "100", "9"] and copy.model_.columns == tuple(X.columns)


def test_the_model_is_that_of_classify():
    x, y = X.iloc[::6], NAMES.iloc[::6]
    model = ConstructedClassifier("shear", width=2, random_state=3).fit(x, y).model_
    assert_array_equal(model.control.w, classify(x, y, "shear", width=2, key=3).control.w)
    assert certify(model, x, y).proved


def test_equal_rows_vote_and_one_feature_gains_a_dimension():
    x = pd.DataFrame({"t": [0, 0, 0, 1, 1, 2, 3, 4, 4, 4]})
    y = list("aab" + "ac" + "c" + "a" + "ccc")
    estimator = ConstructedClassifier().fit(x, y)
    # The tie at 1 goes to c, which is more frequent, and b is outvoted in its only row.
    assert "".join(estimator.predict(x)) == "aaa" + "cc" + "c" + "a" + "ccc"
    p = estimator.predict_proba(x)
    assert_allclose(p.sum(1), 1)
    assert p.shape == (10, 3) and (p > 0).all() and estimator.model_.added_dimensions == 1
    with pytest.raises(ReluodeError, match="keeps order"):
        ConstructedClassifier(added_dimensions=0).fit(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [ConstructedClassifier(), TrainedClassifier()], ids=type)
def test_one_feature_generalises(estimator):
    x, new = np.random.default_rng(0).uniform(-2, 2, (2, 200, 1))
    assert estimator.fit(x, abs(x[:, 0]) < 1).score(new, abs(new[:, 0]) < 1) > 0.95


@pytest.mark.slow
def test_pipelines_and_workers():
    pipeline = make_pipeline(StandardScaler(), ConstructedClassifier())
    scores = cross_val_score(pipeline, X, NAMES, cv=2, error_score="raise")
    grid = {"constructedclassifier__method": ["shortest", "auto"]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, NAMES)
    assert search.best_params_ == {"constructedclassifier__method": "auto"}
    assert search.best_score_ == pytest.approx(scores.mean()) and scores.mean() > 0.9
    grid = {"steps": [0, 100]}
    search = GridSearchCV(TrainedClassifier(**SMALL), grid, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(X, NAMES).best_params_ == {"steps": 100}


@pytest.mark.slow
def test_a_diverged_training_is_refused():
    with pytest.raises(ReluodeError, match="diverged"):
        TrainedClassifier(**SMALL, learning_rate=1e9).fit(X, Y)


@pytest.mark.slow
def test_scikit_learn_is_optional():
    code = (
        "import sys; sys.modules['sklearn'] = None; from reluode import *; print('imported'); "
        "import reluode.estimators"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert run.stdout == "imported\n" and 'pip install "reluode[sklearn]"' in run.stderr
