import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json, random_control
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import train_test_split

from reluode import (
    Control,
    Diffrax,
    Exact,
    ReluodeError,
    certify,
    check_flow,
    classify,
    datasets,
    load,
    sweep,
    train,
)

X, Y = datasets.cloud()
SMALL = {"key": 0, "layers": 3, "width": 4, "steps": 100}


@pytest.mark.parametrize("law", [datasets.spheres, datasets.spirals])
def test_defaults_on_toy_data(law):
    result = train(*law(jax.random.key(0), 1000), key=jax.random.key(1))
    assert result.accuracy(*law(jax.random.key(2), 5000)) >= 0.99


def test_defaults_on_digits_in_float32():
    x, y = load_digits(return_X_y=True)
    x, new, y, truth = train_test_split(x.astype("float32"), y, random_state=1)
    result = train(x, y, key=0)
    assert result.control.w.dtype == np.float32
    assert result.accuracy(new, truth) >= 0.95


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "tanh"}, {"integrator": Exact(), "width": 1, "layers": None}],
    ids=str,
)
def test_units_do_not_matter(options):
    labels = np.where(Y, "no", "yes")
    results = [
        train(X * scale + shift, labels, **SMALL | options)
        for scale, shift in (([1e6, 1e-6], 0), (1e-6, 0), (1, 1e6))
    ]
    assert_allclose([r.loss for r in results], results[0].loss, rtol=1e-3)
    assert results[0].train_accuracy == results[0].accuracy(X * [1e6, 1e-6], labels) == 1
    assert certify(results[2], X + 1e6, labels).proved


def test_point_targets_with_lbfgs_and_an_added_dimension():
    x = np.linspace(-300, 300, 20)
    options = {
        "loss": "squared",
        "optimiser": optax.lbfgs(),
        "activation": "tanh",
        "added_dimensions": 1,
    }
    result = train(x, -x + 50, **SMALL | options | {"steps": 300})
    assert_allclose(result.transform(x)[:, 0], -x + 50, atol=1)
    assert (np.diff(result.history.objective) <= 1e-12).all()


def test_through_a_solver():
    result = train(X[:24], Y[:24], **SMALL | {"integrator": Diffrax(steps=2), "activation": "tanh"})
    assert (result.control.scheme, result.train_accuracy, result.flow_check.is_flow) == (
        "ode",
        1,
        True,
    )
    assert result.accuracy(X[:24], Y[:24]) == 1


def test_early_stopping_keeps_the_best_control():
    x, y = datasets.random_labels(jax.random.key(0), 80)
    result = train(x, y, key=0, validation=0.25, patience=100, batch_size=16)
    history = result.history
    assert result.status == "stopped early" and history.steps[-1] == result.step + 100
    assert result.validation_loss == pytest.approx(history.validation_loss.min())
    assert train(X, Y, key=0, target_accuracy=1).step < 200


def test_warm_start_from_a_construction():
    x, y = datasets.two_gaussians(jax.random.key(0), 30, deviation=1)
    built = classify(x, y, "shear")
    start, result = (train(x, y, start=built, steps=steps) for steps in (0, 200))
    assert_array_equal(start.control.w, built.control.w)
    assert result.loss < start.loss / 2 and certify(result, x, y).proved


def test_folds_and_flips_are_counted():
    x = np.array([[-1.0, 0], [0.5, 0], [2, 0]])
    mirror = Control.neurons([[-3.0, 0]], [[1, 0]], [0], scheme="euler")  # x¹ ↦ −2x¹ on the right
    assert check_flow(mirror, x)[:3] == (3, 2, 0)
    stretch = Control.neurons([[0.9, 0]], [[1, 0]], [0], scheme="euler")  # 1.9 against e^0.9
    assert check_flow(stretch, x)[:3] == (3, 0, 1)
    assert check_flow(stretch.refine(50), x).is_flow


def test_sweep_members_equal_single_runs_and_compile_once():
    traces = []

    def optimiser(rate):
        traces.append(1)
        return optax.sgd(rate)

    data = {"a": (X, Y), "b": (2 * X, 1 - Y)}
    grid = {
        "data": data,
        "key": [0, 1],
        "layers": [2, 3],
        "learning_rate": [0.05, 1e9],
        "l2": [0, 0.1],
    }
    shared = {"optimiser": optimiser, "width": 4, "steps": 60}
    result = sweep(grid=grid, **shared)
    assert len(traces) == 2  # one program: its start, and its step
    sweep(grid=grid | {"key": [5, 6]}, **shared | {"steps": 30})
    assert len(traces) == 2
    table = result.table
    assert len(table) == 32 and ((table.status == "diverged") == (table.learning_rate > 1)).all()
    assert table.status[result.best("loss")] == "finished"
    for i in (0, 29):
        point = dict(result.points[i])
        alone = train(*data[point.pop("data")], **point, **shared)
        assert_allclose(result.results[i].control.w, alone.control.w, rtol=1e-9, atol=1e-13)


def test_an_interrupted_sweep_resumes_exactly(tmp_path):
    options = {"grid": {"key": [0, 1, 2]}, "layers": 2, "width": 4, "steps": 200, "batch_size": 16}
    whole, seen = sweep(X, Y, **options), []

    def interrupt(done, total, objective):
        if done >= total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(X, Y, checkpoint=tmp_path / "c.npz", progress=interrupt, **options)
    resumed = sweep(
        X, Y, checkpoint=tmp_path / "c.npz", progress=lambda *a: seen.append(a), **options
    )
    assert 0 < len(seen) <= 8
    for a, b in zip(whole.results, resumed.results, strict=True):
        assert_array_equal(a.control.w, b.control.w)
        assert_array_equal(a.history.objective, b.history.objective)
    with pytest.raises(ReluodeError, match="not a checkpoint of this run"):
        sweep(X, Y, checkpoint=tmp_path / "c.npz", activation="tanh", **options)


def test_command(tmp_path):
    wine, out = load_wine(as_frame=True).frame, tmp_path / "c.npz"
    wine.to_csv(tmp_path / "wine.csv")
    figures = cli_json("train", tmp_path / "wine.csv", "--out", out, "--steps", 300)
    labels = cli_json("predict", out, tmp_path / "wine.csv")["labels"]
    assert figures["accuracy"] == np.mean(labels == wine.target.astype(str)) > 0.98
    again = cli_json("train", tmp_path / "wine.csv", "--start", out, "--out", out, "--steps", 50)
    assert again["loss"] <= figures["loss"] and load(out).columns == tuple(wine.columns[:-1])
    failed = cli(
        "train",
        tmp_path / "wine.csv",
        "--out",
        tmp_path / "no.npz",
        "--steps",
        300,
        "--learning-rate",
        1e9,
    )
    assert (
        failed.exit_code == 1 and "diverged" in failed.stderr and not (tmp_path / "no.npz").exists()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "key="),
        ({"key": 0, "depth": 3}, "a setting must be one of"),
        ({"key": 0, "patience": 5}, "needs validation"),
        ({"key": 0, "l2": -1}, "l2"),
        ({"key": 0, "validation": 1.5}, "share"),
        ({"key": 0, "validation": (X, Y + 5)}, "not one of"),
        ({"key": 0, "optimiser": optax.adam(1), "learning_rate": 1}, "built in"),
        ({"key": 0, "activation": jnp.square, "loss": "hinge"}, "logistic, squared"),
        ({"start": random_control(0), "layers": 3}, "fixes layers"),
        ({"start": random_control(0, d=3)}, "dimension 3"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ReluodeError, match=cause):
        train(X, Y, **options)
