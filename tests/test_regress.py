import json
import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import check_estimator

import reluode
from reluode import ReluodeError, certify, regress, sweep, train
from reluode.estimators import TrainedRegressor

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-2, 2, (2, 200, 2))


def truth(x):
    return x[:, 0] * x[:, 1] + x[:, 0]


Y = truth(X)


@pytest.fixture(scope="module")
def model():
    return regress(X, Y, key=0)


def test_new_rows_are_predicted(model):
    assert model.ok and model.predict(NEW).shape == (200,)
    assert model.score(NEW, truth(NEW)) == pytest.approx(r2_score(truth(NEW), model.predict(NEW)))
    assert min(model.score(NEW, truth(NEW)), model.r2) > 0.98 and model.linear_r2 < 0.7
    # The stored model, in the user's units, has the loss that training found in its own.
    assert model.train_r2 == pytest.approx(1 - model.loss, abs=1e-5)


def test_units_and_the_shape_of_one_target_change_nothing(model):
    scales = np.array([1e-9, 1e9])
    other = regress((X + 300) * scales, 7e12 + 1e9 * Y[:, None], key=0)
    predicted = other.predict((NEW + 300) * scales)
    assert predicted.shape == (200, 1)
    assert_allclose((predicted[:, 0] - 7e12) / 1e9, model.predict(NEW), atol=1e-6)


def test_jit_vmap_and_grad(model):
    predict = jax.jit(lambda model, x: jax.vmap(model.predict)(x))
    assert_allclose(predict(model, NEW), model.predict(NEW), atol=1e-12)
    steps = 1e-6 * np.eye(2)
    differences = (model.predict(NEW[0] + steps) - model.predict(NEW[0] - steps)) / 2e-6
    assert_allclose(jax.jit(jax.grad(model.predict))(NEW[0]), differences, atol=1e-6)


def test_a_file_is_replayed_by_numpy(model, tmp_path):
    reluode.save(tmp_path / "r.npz", model)
    assert_array_equal(reluode.load(tmp_path / "r.npz").predict(NEW), model.predict(NEW))
    with np.load(tmp_path / "r.npz") as file:
        arrays = dict(file)
    assert json.loads(str(arrays["meta"]))["format_version"] == 2
    x = np.c_[NEW, np.zeros(200)]
    for w, a, b, h in zip(*(arrays[name] for name in ("w", "a", "b", "durations")), strict=True):
        x = x + h * np.maximum(x @ a.T + b, 0) @ w
    assert_allclose(x @ arrays["readout"] + arrays["offset"], model.predict(NEW), atol=1e-12)
    np.savez(tmp_path / "r.npz", **arrays | {"readout": arrays["readout"][1:]})
    with pytest.raises(ReluodeError, match="damaged: a readout of shape"):
        reluode.load(tmp_path / "r.npz")


def test_a_certificate_bounds_the_misses(model):
    misses = np.abs(model.predict(X[:9]) - Y[:9])
    proof = certify(model, X[:9], Y[:9], tolerance=np.sort(misses)[-2:].mean())
    assert proof.wrong == (misses.argmax(),) and not proof.in_doubt
    assert misses.max() <= proof.error < misses.max() + 1e-10


def test_a_constant_column_is_ignored(model):
    padded = regress(np.c_[np.full(200, 1e20), X], Y, key=0)
    assert_allclose(padded.predict(np.c_[np.arange(200), NEW]), model.predict(NEW), atol=1e-6)


def test_a_linear_law_is_found_exactly():
    law = regress(X, X @ [2, -3] + 5, key=0)
    assert_allclose(law.predict(100 * NEW), 100 * NEW @ [2, -3] + 5, atol=1e-6)


def test_wild_cells_are_named_and_spoil_no_other_row():
    x, y = X.copy(), Y.copy()
    x[3, 1], y[8] = 9999, -1e30
    with pytest.warns(UserWarning, match="rows 3 and 8: a cell lies far beyond"):
        result = regress(x, y, key=0)
    assert result.outliers.tolist() == [3, 8]
    assert min(result.score(NEW, truth(NEW)), result.r2) > 0.98


@pytest.mark.parametrize(
    ("x", "y", "settings", "cause"),
    [
        (X[:5], Y[:5], {}, "5 samples are too few"),
        (X * 1e200, Y * 1e-200, {}, "differ in size"),
        (X, Y[1:], {}, "do not fit"),
        (X, np.where(Y > 0, Y, np.nan), {}, "of the targets is nan"),
        (X, ["a", "b"] * 100, {}, "real numbers"),
        (X, Y, {"standardise": False}, "standard units"),
        (X, Y, {"loss": "squared"}, "use train"),
    ],
)
def test_refusals(x, y, settings, cause):
    with pytest.raises(ReluodeError, match=cause):
        regress(x, y, key=0, **settings)


def test_a_warm_start_does_not_drop_the_readout(model):
    with pytest.raises(ReluodeError, match="readout"):
        train(X, Y, start=model, loss="squared")


def test_the_commands(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"y": Y, "u": X[:, 0], "v": X[:, 1]})
    table.to_csv("t.csv", index=False, sep=";", decimal=",")
    made = cli_json("regress", "t.csv", "--target", "y", "--out", "r.npz")
    assert made["r2"] == pytest.approx(model.r2, abs=1e-6)
    served = cli_json("predict", "r.npz", "t.csv")
    assert_allclose(served["predictions"], model.predict(X), atol=1e-6)
    assert served["r2"] == pytest.approx(r2_score(Y, served["predictions"]))
    table[["v", "u"]].to_csv("new.csv", index=False)
    table.assign(y=table.y.where(Y > 0)).to_csv("gaps.csv", index=False)
    for name in ("new.csv", "gaps.csv"):
        assert cli_json("predict", "r.npz", name) == {k: served[k] for k in ("predictions", "rows")}
    table[:5].to_csv("few.csv", index=False)
    assert cli_json("certify", "r.npz", "few.csv", "--tolerance", 1)["proved"]
    assert "give the tolerance" in cli("certify", "r.npz", "few.csv").stderr
    table.assign(y="cat").to_csv("text.csv", index=False)
    assert "use classify" in cli("regress", "text.csv", "--target", 1, "--out", "r.npz").stderr


@pytest.mark.slow
def test_several_targets_of_one_coordinate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def table(t):
        return pd.DataFrame({"t": t, "sin": 1e6 * np.sin(3 * t), "square": t**2, "fixed": 0.1})

    known, new = table(X[:, 0]), table(NEW[:, 0])
    result = regress(known.t, known.iloc[:, 1:], key=0)
    assert result.score(new.t, new.iloc[:, ::-1]) > 0.98
    assert result.predict(new.t).shape == (200, 3) and (result.predict(new.t)[:, 2] == 0.1).all()
    known.to_csv("t.csv", index=False)
    assert cli_json("regress", "t.csv", "--target", "sin,square,4", "--out", "r.npz")["r2"] > 0.98
    new.to_csv("bare.csv", index=False, header=False)
    assert cli_json("predict", "r.npz", "bare.csv")["r2"] > 0.98
    assert cli_json("plot", "r.npz", "t.csv", "--out", "f.png") == {"figure": "f.png"}


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "dtype"), [(0, np.float32), (1.7e9, np.float64)])
def test_without_x64(shift, dtype, tmp_path):
    with jax.enable_x64(False):
        result = regress(X + shift, Y, key=0)
        assert result.control.w.dtype == dtype and result.score(NEW + shift, truth(NEW)) > 0.98
        reluode.save(tmp_path / "r.npz", result)
    assert reluode.load(tmp_path / "r.npz").score(NEW + shift, truth(NEW)) > 0.98


@pytest.mark.slow
def test_tiny_tables_without_validation():
    line = regress([0, 1, 2, 3], [1, 3, 5, 7], key=0, validation=None)
    assert_allclose(line.predict([1.5, 4]), [4, 9], atol=0.02)
    assert np.isnan(line.r2)
    assert regress([[1, 2]], [5], key=0, validation=None).predict([[0, 0]]) == 5


@pytest.mark.slow
def test_a_sweep_of_regressions(model):
    runs = sweep(X, Y, grid={"l1": [0.5 / 200, 10]}, loss="regression", key=0)
    assert runs.best() == 0 and runs.results[1].r2 == pytest.approx(model.linear_r2, abs=0.01)
    assert runs.results[0].r2 == pytest.approx(model.r2, abs=0.005)


@pytest.mark.slow
def test_the_closed_form_is_a_flow():
    result = regress(X, Y, key=0, integrator=reluode.Exact())
    assert result.r2 > 0.9 and result.train_r2 == pytest.approx(1 - result.loss, abs=1e-4)
    back = reluode.flow(result.control.reverse(), result.transform(NEW))
    assert_allclose(back[:, :2], NEW, atol=1e-8)


@pytest.mark.slow
def test_noise_is_not_learnt():
    leads = []
    for seed in range(5):
        x, new, y, true = train_test_split(*load_diabetes(return_X_y=True), random_state=seed)
        linear = LinearRegression().fit(x, y).score(new, true)
        leads.append(regress(x, y, key=seed).score(new, true) - linear)
    assert np.mean(leads) > -0.03


@pytest.mark.slow
def test_the_squared_loss_predicts_and_warns_of_rough_targets(tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit = train(X, Y, loss="squared", key=0, steps=50)
    assert_array_equal(fit.predict(NEW), fit.transform(NEW)[:, 0])
    reluode.save(tmp_path / "r.npz", fit)
    loaded = reluode.load(tmp_path / "r.npz")
    assert_array_equal(loaded.predict(NEW), fit.predict(NEW))
    assert train(X, Y, start=loaded, loss="squared", steps=0).loss == pytest.approx(fit.loss)
    with pytest.warns(UserWarning, match="use reluode.regress") as caught:
        train(*make_friedman1(200, random_state=0), loss="squared", key=0, steps=0)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_the_checks_of_scikit_learn():
    with jax.enable_x64(False):
        check_estimator(TrainedRegressor(layers=2, width=8, steps=100), on_skip=None)


def test_the_estimator_is_regress(model):
    estimator = pickle.loads(pickle.dumps(TrainedRegressor().fit(X, Y)))
    assert_array_equal(estimator.predict(NEW), model.predict(NEW))
