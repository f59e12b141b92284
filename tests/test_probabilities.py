import json
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from reluode import (
    Ball,
    Classifier,
    Control,
    ReluodeError,
    classify,
    classify_narrow,
    load,
    save,
    sweep,
    train,
)
from reluode.models.calibration import favouring

SMALL = {"key": 0, "layers": 3, "width": 4, "steps": 100}


def gaussians(seed, n, count=2, d=2):
    """Overlapping classes, and the true probabilities, which are those of a logistic model."""
    rng, angles = np.random.default_rng(seed), 2 * np.pi * np.arange(count) / count
    means = np.pad(np.c_[np.cos(angles), np.sin(angles)], [(0, 0), (0, d - 2)])
    y = rng.integers(count, size=n)
    x = means[y] + rng.normal(size=(n, d))
    return x, y, softmax(x @ means.T, 1)


def ring(seed, n):
    """A law that no logistic model can follow."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    p = softmax(np.c_[np.zeros(n), 5 * (np.linalg.norm(x, axis=1) - 1.2)], 1)
    return x, (rng.random(n) < p[:, 1]).astype(int), p


def calibration_error(p, law):
    """The expected calibration error of the predicted label, in ten bins, against the known law."""
    confidence, right = p.max(1), law[np.arange(len(p)), p.argmax(1)]
    return np.abs(np.bincount((10 * confidence).astype(int), confidence - right)).sum() / len(p)


X, Y, _ = gaussians(0, 120)
NEW, TRUTH, _ = gaussians(1, 120)
STILL = Control.neurons(np.zeros((1, 1, 2)), np.ones((1, 1, 2)), np.zeros((1, 1)))
BALLS = Ball([1, 0], 0.5), Ball([-1, 0], 0.5)
MODELS = {
    "fitted": lambda: classify(*gaussians(0, 150, count=3, d=8)[:2]),
    "shortest": lambda: classify(X[:12], Y[:12], "shortest").calibrate(NEW, TRUTH),
    "narrow": lambda: classify_narrow(X[:12], Y[:12]).calibrate(NEW, TRUTH),
    "regions": lambda: Classifier(STILL, (0, 1), regions=BALLS).calibrate(NEW, TRUTH),
    "trained": lambda: train(X, Y, **SMALL),
    "float32": lambda: train(X.astype("float32"), Y, **SMALL),
}


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("narrow", "regions") else pytest.param(kind, marks=pytest.mark.slow)
        for kind in MODELS
    ],
)
def test_probabilities_are_the_same_everywhere(kind, tmp_path):
    model = MODELS[kind]()
    dtype, tolerance = ("float32", 1e-4) if kind == "float32" else ("float64", 1e-6)
    x = gaussians(2, 120, d=model.features)[0].astype(dtype)
    p = model.predict_proba(x)
    assert_allclose(p.sum(1), 1)
    assert (p > 0).all() and np.ptp(p[:, 0]) > 0.05
    assert_array_equal(p.argmax(1), model.predict(x))
    assert_allclose(model.predict_proba(x[0]), p[:1], atol=tolerance)
    save(tmp_path / "c.npz", model)
    for copy in load(tmp_path / "c.npz"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict_proba(x), p, atol=tolerance)
    with jax.enable_x64(kind != "float32"), jax.numpy_rank_promotion("raise"):
        traced = jax.jit(lambda model, x: jax.vmap(model.predict_proba)(x))(model, x)
        slope = jax.jit(jax.grad(lambda x: model.predict_proba(x)[:, 0].sum()))(x)
    assert_allclose(traced, p, atol=tolerance)
    h = 1e-3 if kind == "float32" else 1e-5
    step = (h * np.eye(model.features)[0]).astype(dtype)
    difference = (model.predict_proba(x + step) - model.predict_proba(x - step))[:, 0] / (2 * h)
    # A difference is wrong where it straddles a kink.
    assert np.isfinite(slope).all() and np.isclose(slope[:, 0], difference, 0.01, 1e-3).mean() > 0.9


def test_calibrate_finds_the_gain_of_a_known_law():
    x, y, law = gaussians(3, 4000)
    # Class 1 has the log-odds −2x¹, and the strips part at x¹ = 1.
    x = x * [-30, 1] + [1, 0]
    assert_allclose(Classifier(STILL, (0, 1)).calibrate(x, y).predict_proba(x), law, atol=0.04)


def test_favouring_is_the_nearest_table_that_agrees():
    rng = np.random.default_rng(0)
    table, classes = rng.dirichlet(np.ones(4), 20), rng.integers(4, size=20)
    found = favouring(table, classes)
    assert_array_equal(found.argmax(1), classes)
    for p, k, q in zip(table, classes, found, strict=True):
        order = {"type": "ineq", "fun": lambda q, k=k: q[k] - q}
        nearest = minimize(lambda q, p=p: ((q - p) ** 2).sum(), p, constraints=order, tol=1e-12)
        assert_allclose(q, nearest.x, atol=1e-5)
    assert np.isnan(favouring(table[0], np.array(-1))).all()


def test_a_classifier_that_is_mostly_wrong_still_agrees_with_itself():
    model = Classifier(STILL, (0, 1), regions=BALLS).calibrate(NEW, 1 - TRUTH)
    assert_array_equal(model.predict_proba(X).argmax(1), model.predict(X))
    assert_allclose(model.predict_proba(X), 0.5)


def test_probabilities_are_low_among_many_classes_that_were_not_learned():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 120, 2)), np.arange(120) % 40
    model = classify(x[0], y, "runs").calibrate(x[1], y)
    assert model.predict_proba(x[0]).max(1).mean() < 2 / 40


@pytest.mark.slow
def test_probabilities_allow_for_wrong_labels_far_from_the_boundary():
    x, y, _ = gaussians(0, 400, count=3, d=8)
    x[:, :2] += 6 * np.c_[np.cos(2 * np.pi * y / 3), np.sin(2 * np.pi * y / 3)]
    x *= np.exp(0.5 * np.random.default_rng(1).normal(size=(400, 1)))
    y[::5] = (y[::5] + 1 + np.arange(80) % 2) % 3
    # Every fifth label is wrong, however plain the row.
    assert_allclose(np.quantile(classify(x, y).predict_proba(x).max(1), [0.3, 0.9]), 0.8, atol=0.05)


def test_a_calibration_does_not_pass_to_another_control():
    model = Classifier(STILL, (0, 1)).calibrate(NEW, TRUTH)
    renamed = model.replace(labels=("a", "b"), columns=("u", "v"))
    assert_array_equal(renamed.predict_proba(X), model.predict_proba(X))
    other = classify(X[:12], Y[:12], "runs").control
    for changes in {"control": other}, {"regions": BALLS}:
        with pytest.raises(ReluodeError, match="calibrate"):
            model.replace(**changes).predict_proba(X)
    assert model.replace(control=other, calibration=model.calibration).calibration


def test_a_classifier_without_held_out_rows_says_what_to_do():
    with pytest.raises(ReluodeError, match="calibrate"):
        Classifier(STILL, (0, 1)).predict_proba(X)


@pytest.mark.parametrize(
    "damage",
    [
        {"mixing": [[1, 0]]},
        {"mixing": [[2, -1], [0, 1]]},
        {"mixing": [[0.5, 0.1], [0, 1]]},
        {"mixing": [[float("nan"), 0], [0, 1]]},
        {"mixing": "text"},
        {"readout": [[1, 2], [3, 4]]},
        {"readout": [[1, 2, float("inf")], [3, 4, 5]]},
        {"layer": 2},
        {"layer": -1},
        {"layer": "last"},
        None,
    ],
    ids=str,
)
def test_a_damaged_calibration_is_refused_by_name(damage, tmp_path):
    path = tmp_path / "c.npz"
    save(path, Classifier(STILL, (0, 1)).calibrate(NEW, TRUTH))
    with np.load(path) as file:
        arrays = dict(file)
    meta = json.loads(arrays["meta"].item())
    meta["calibration"] = meta["calibration"] | damage if damage else {}
    np.savez(path, **arrays | {"meta": json.dumps(meta)})
    with pytest.raises(ReluodeError, match="is damaged: .*the calibration"):
        load(path)


@pytest.mark.slow
def test_the_members_of_a_sweep_have_the_probabilities_of_train(tmp_path):
    options = SMALL | {"validation": (NEW, TRUTH)}
    sound, diverged = sweep(X, Y, grid={"learning_rate": [0.02, 1e9]}, **options).results
    alone = train(X, Y, **options).replace(calibration=None).calibrate(NEW, TRUTH)
    assert_allclose(sound.predict_proba(X), alone.predict_proba(X), atol=1e-8)
    with pytest.raises(ReluodeError, match="diverged by step"):
        save(tmp_path / "c.npz", diverged)
    assert not (tmp_path / "c.npz").exists()
    save(tmp_path / "c.npz", diverged.control)


FITS = {
    "classify": classify,
    "validated": lambda x, y: train(x, y, key=0, validation=0.25, patience=200),
    "unvalidated": lambda x, y: train(x, y, key=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("law", [gaussians, ring])
@pytest.mark.parametrize("fit", FITS)
def test_calibration_on_fresh_rows(fit, law):
    (x, y, _), (new, truth, exact) = law(10, 1000), law(11, 20_000)
    model = FITS[fit](x, y)
    p, rival = model.predict_proba(new), LogisticRegression().fit(x, y).predict_proba(new)
    # No calibration can undo overfitting, so the model's own best is that from ample fresh rows.
    best = model.calibrate(*law(12, 10_000)[:2]).predict_proba(new)
    error = calibration_error(p, exact)
    ours, least, logistic, true = (log_loss(truth, q) for q in (p, best, rival, exact))
    print(f"{fit}, {law.__name__}:", np.round([error, ours, least, logistic, true], 3))
    assert error < 0.05 and ours < least + 0.1
    assert ours < logistic + (0.1 if law is gaussians else -0.2)
    assert fit == "unvalidated" or (error < 0.03 and ours < min(least + 0.01, true + 0.04))
