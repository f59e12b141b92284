"""`ok` means that the stated goal was met and checked: each result has a true and a false case."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracles import ROOT, cli
from test_reference import PUBLIC

import reluode
from reluode import Control, ReluodeError, datasets, five_fields, regress, sweep, train
from reluode._base.results import Result
from reluode.estimators import TrainedRegressor
from reluode.fit.density import fitting
from reluode.gradients.objective import Batch
from reluode.training import goals

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (200, 2))
SIDES = (X[:, 1] > 0).astype(int)
COINS = RNG.integers(2, size=200)
NOISE = RNG.normal(size=200)
SMALL = {"layers": 2, "width": 4, "steps": 200}


def test_the_manual_states_the_goal_of_every_result():
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    rows = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    kinds = [v for v in PUBLIC.values() if isinstance(v, type) and issubclass(v, Result)]
    assert {kind.__name__ for kind in kinds if f"`{kind.__name__}`" not in rows} == {"Fitted"}


def test_labels_that_cannot_be_learnt_give_a_model_that_works_but_is_not_ok(tmp_path):
    assert train(X, SIDES, validation=0.3, **SMALL).ok
    guess = train(X, COINS, validation=0.3, **SMALL)
    assert not guess.ok and not guess.diverged and "commonest label" in guess.failure
    assert "NOT OK" in repr(guess) and np.isfinite(guess.predict_proba(X)).all()
    reluode.save(tmp_path / "c.npz", guess)
    assert (reluode.load(tmp_path / "c.npz").predict(X) == guess.predict(X)).all()


def test_a_sweep_is_ok_if_a_member_is():
    options = {"layers": 2, "width": 4, "validation": 0.3}
    runs = sweep(X, SIDES, grid={"steps": [0, 200]}, **options)
    assert runs.ok and [member.ok for member in runs.results] == [False, True]
    idle = sweep(X, SIDES, grid={"key": [0, 1]}, steps=0, **options)
    assert not idle.ok and idle.best() in (0, 1)


@pytest.mark.slow
def test_a_diverged_training_is_not_ok(tmp_path):
    result = train(X, SIDES, learning_rate=1e9, **SMALL)
    assert result.diverged and not result.ok
    with pytest.raises(ReluodeError, match="diverged"):
        reluode.save(tmp_path / "c.npz", result)


@pytest.mark.slow
def test_a_target_accuracy_is_part_of_the_goal():
    y = np.where(np.arange(200) < 20, 1 - SIDES, SIDES)
    near, far = sweep(X, y, grid={"target_accuracy": [0.8, 1.0]}, **SMALL).results
    assert near.ok and not far.ok and "target_accuracy" in far.failure


def distance(state, target):
    return jnp.abs(state - target).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y", "baseline"),
    [
        ("squared", X @ [[0, 1], [-1, 0]], "mean"),
        ("squared", np.ones_like(X), "where they are"),
        (distance, X + 1, "where they are"),
    ],
    ids=["points", "one target", "own loss"],
)
def test_targets(loss, y, baseline):
    options = {"loss": loss, "layers": 2, "width": 4, "standardise": False}
    idle, trained = sweep(X, y, grid={"steps": [0, 200]}, **options).results
    assert trained.ok and not idle.ok and baseline in idle.failure


@pytest.mark.slow
def test_a_regression_of_noise_is_not_ok():
    assert regress(X, X[:, 0] + NOISE / 2, **SMALL).ok
    result = regress(X, NOISE, **SMALL)
    assert not result.ok and not result.diverged and "targets' mean" in result.failure
    assert not sweep(X, NOISE, grid={"key": [0]}, loss="regression", **SMALL).ok
    assert not TrainedRegressor(**SMALL).fit(X, NOISE).model_.ok


@pytest.mark.parametrize("rows", [30, 300])
def test_luck_seldom_meets_a_goal(rows):
    """The guesses know nothing of the targets, and have the spread at which luck helps most."""
    rng = np.random.default_rng(rows)
    lucky = []
    for _ in range(1000):
        y, guess = rng.normal(size=(2, rows))
        labels = goals.of_labels(goals.Judges(Batch(None, y > 0, None), rows))
        numbers = goals.of_regression(goals.Judges(Batch(None, y, None), rows))
        figures = {
            "validation_accuracy": np.mean((y > 0) == (guess > 0)),
            "r2": 1 - np.mean((y - 2 * guess / rows**0.5) ** 2) / y.var(),
        }
        lucky.append([labels.is_met(figures), numbers.is_met(figures)])
    assert (np.mean(lucky, 0) < 0.05).all()


@pytest.mark.parametrize("held", [0, 3])
@pytest.mark.parametrize("classes", [[0, 0, 0], [0, 0, 1]])
def test_an_exact_fit_meets_its_goal_on_few_rows(classes, held):
    judges = goals.Judges(Batch(None, np.array(classes), None), held)
    exact = dict.fromkeys(["train_accuracy", "validation_accuracy", "r2", "train_r2"], 1.0)
    assert goals.of_labels(judges).is_met(exact) and goals.of_regression(judges).is_met(exact)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "y"), [("train", COINS), ("regress", NOISE)], ids=["t", "r"])
def test_a_command_that_learns_nothing_fails_and_keeps_the_old_file(command, y, tmp_path):
    table, out = tmp_path / "t.csv", tmp_path / "c.npz"
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y}).to_csv(table, index=False)
    reluode.save(out, Control.random(0, 1, 1, 2))
    before = out.read_bytes()
    run = cli(command, table, "--out", out, "--validation", 0.3, "--steps", 50, "--json")
    assert run.exit_code == 1 and "not clearly better" in run.stderr and '"status"' in run.stdout
    assert out.read_bytes() == before
    assert reluode.load(tmp_path / "c.unconverged.npz").predict(X).shape == (200,)


@pytest.mark.slow
def test_an_approximation_is_ok_within_its_tolerance():
    x, y = X[:3], X[3:6]
    for tolerance, ok in ((100.0, True), (1e-9, False)):
        assert reluode.steer_autonomous(x, y, 4, steps=5, tolerance=tolerance).ok == ok
        assert reluode.train_network(five_fields(2), x, y, steps=5, tolerance=tolerance).ok == ok


def test_a_narrow_network_is_ok_or_refused():
    assert reluode.classify_narrow(*datasets.seven_points()).ok
    with pytest.raises(ReluodeError):
        reluode.classify_narrow([[0, 0], [0, 0]], [0, 1])


def test_a_smooth_classifier_that_gives_up_a_label_is_not_ok():
    assert reluode.classify_smoothly(X, SIDES, price=100.0).ok
    rare = (X[:, 1] > 1.8).astype(int)
    assert not reluode.classify_smoothly(X, rare, price=1e-3).ok


@pytest.mark.slow
def test_a_density_whose_control_is_wrong_is_not_ok(monkeypatch, tmp_path):
    assert reluode.fit_density(X, refine=False).ok
    assert reluode.fit_density(NOISE).ok
    right = fitting.control_of
    monkeypatch.setattr(fitting, "control_of", lambda *args: right(*args).reverse())
    assert not reluode.fit_density(X + 5, refine=False).ok
    pd.DataFrame(X + 5, columns=["a", "b"]).to_csv(tmp_path / "t.csv", index=False)
    run = cli("density", tmp_path / "t.csv", "--no-refine", "--out", tmp_path / "d.npz")
    assert run.exit_code == 1 and not (tmp_path / "d.npz").exists()
