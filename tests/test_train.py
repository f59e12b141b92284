import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json, random_control
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import train_test_split

from reluode import (
    Ball,
    Diffrax,
    Exact,
    Objective,
    ReluodeError,
    certify,
    classify,
    classify_into,
    datasets,
    flow,
    load,
    optimise,
    sweep,
    train,
)
from reluode._base.scales import Units
from reluode.training.units import unit_layers

X, Y = datasets.cloud()
MOONS, SIDES = map(np.asarray, datasets.moons(jax.random.key(0), 300))
QUICK = {"key": 0, "steps": 400}
SMALL = {"key": 0, "layers": 3, "width": 4, "steps": 100}


@pytest.mark.parametrize("law", [datasets.spheres, datasets.spirals])
def test_defaults_on_toy_data(law):
    result = train(*law(jax.random.key(0), 1000), key=jax.random.key(1))
    assert result.accuracy(*law(jax.random.key(2), 5000)) >= 0.99


@pytest.mark.slow
def test_defaults_on_digits_in_float32():
    x, y = load_digits(return_X_y=True)
    x, new, y, truth = train_test_split(x.astype("float32"), y, random_state=1)
    result = train(x, y, key=0)
    assert result.control.w.dtype == np.float32
    assert result.accuracy(new, truth) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "tanh"}, {"integrator": Exact(), "width": 1, "layers": None}],
    ids=str,
)
@pytest.mark.parametrize("key", range(20))
def test_units_do_not_matter(options, key):
    """Adam can magnify a change of its data 1e8 times, in any units. So the points and their mean
    lie on a grid that the shift does not round, and all three tables hold the same data."""
    ticks = np.round(np.asarray(X) * 2**20)
    ticks[-1] -= ticks.sum(0) % len(X)
    x, labels = ticks / 2**20, np.where(Y, "no", "yes")
    tables = [x * [1e6, 1e-6], x * 1e-6, x + 1e6]
    results = [train(t, labels, **SMALL | options | {"key": key, "steps": 300}) for t in tables]
    assert_allclose([r.loss for r in results], results[0].loss, rtol=1e-4)
    # A start may leave a point unfitted, and then does so in all units alike.
    fitted = results[0].predict(tables[0]) == labels
    assert results[0].train_accuracy == fitted.mean() > 0.95
    for result, table in zip(results, tables, strict=True):
        assert_array_equal(result.predict(table) == labels, fitted)
    assert certify(results[2], tables[2][fitted], labels[fitted]).proved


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


@pytest.mark.slow
def test_through_a_solver():
    result = train(X[:24], Y[:24], **SMALL | {"integrator": Diffrax(steps=2), "activation": "tanh"})
    assert (result.control.scheme, result.train_accuracy, result.flow_check.is_flow) == (
        "ode",
        1,
        True,
    )
    assert result.accuracy(X[:24], Y[:24]) == 1


@pytest.mark.slow
def test_early_stopping_keeps_the_best_control():
    x, y = datasets.random_labels(jax.random.key(0), 80)
    result = train(x, y, key=0, validation=0.25, patience=100, batch_size=16)
    history = result.history
    assert result.status == "stopped early" and history.steps[-1] == result.step + 100
    assert result.validation_loss == pytest.approx(history.validation_loss.min())
    assert train(X, Y, key=0, target_accuracy=1).step < 200


@pytest.mark.slow
def test_warm_start_from_a_construction():
    x, y = datasets.two_gaussians(jax.random.key(0), 30, deviation=1)
    built = classify(x, y, "shear")
    start, result = (train(x, y, start=built, steps=steps) for steps in (0, 200))
    assert_array_equal(start.control.w, built.control.w)
    assert result.loss < start.loss / 2 and certify(result, x, y).proved


def r_squared(model, x, y):
    return 1 - np.mean((model.transform(x)[:, 0] - y) ** 2) / y.var()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (MOONS, 3e5 + 1e5 * MOONS[:, 0]),
        (MOONS, MOONS[:, 1] + 2000),
        (MOONS * [1e9, 1e-9] + [1e12, 0], 1e-7 * np.sin(MOONS.sum(1))),
    ],
    ids=["large", "shifted", "mixed"],
)
def test_regression_in_any_units(x, y):
    result = train(x, y, loss="squared", **QUICK)
    assert r_squared(result, x, y) > 0.999
    assert result.loss == pytest.approx(np.mean((result.transform(x)[:, 0] - y) ** 2), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_warm_regression_goes_on_in_any_units(unit):
    y = unit * np.sin(2 * MOONS[:, 0])
    first = train(MOONS * unit, y, loss="squared", **QUICK | {"steps": 10})
    assert train(MOONS * unit, y, loss="squared", start=first, steps=400).loss < first.loss / 10


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "softplus", "relu^2"])
@pytest.mark.parametrize("width", [1, 5])
def test_unit_layers_are_the_affine_change_of_units(activation, width):
    source = Units(np.array([1e6, 3.0, -2.0]), np.array([1e4, 1.0, 1e-3]))
    target = Units(np.array([0.0, 3.0, 5e3]), np.array([1.0, 1.0, 1e2]))
    like = random_control(0, 1, width, 3, activation=activation, scheme="euler")
    z = np.random.default_rng(0).normal(size=(20, 3))
    ends = flow(unit_layers(source, target, like), source.centre + source.scale * z)
    assert_allclose(target.standard(ends), z, atol=1e-5)


@pytest.mark.parametrize("column", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_column_of_timestamps_without_x64(column):
    x = MOONS + 1.7e9 * np.eye(2)[column]
    with jax.enable_x64(False):
        result = train(x, SIDES, **QUICK)
        assert result.train_accuracy == result.accuracy(x, SIDES) == 1
        assert np.mean(result.predict(x) == SIDES) == 1


@pytest.mark.parametrize(("row", "column"), [(0, 0), (1, 0), (0, 1)])
def test_one_outlier_spoils_no_other_point(row, column):
    x = MOONS.copy()
    x[row, column] = 9999
    result = train(x, SIDES, **QUICK)
    assert result.train_accuracy == result.accuracy(x, SIDES)
    assert result.accuracy(*datasets.moons(jax.random.key(1), 1000)) > 0.99


def test_units_ignore_outliers_but_not_sparse_columns_or_far_clusters():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=300), np.arange(300) < 5, rng.normal(size=300) + 1e4 * (SIDES == 0)]
    clean = Units.of(x)
    assert_allclose(clean.scale, [x[:, 0].std(), 1 / 6, x[:, 2].std()], rtol=0.15)
    x[7, [0, 2]] = 9999, 1e9
    assert_allclose(Units.of(x).scale, clean.scale, rtol=0.01)


@pytest.mark.parametrize("y", [MOONS[:, 0], MOONS[:, 0].astype(str), np.arange(300) * 7], ids=type)
def test_continuous_labels_are_refused(y):
    with pytest.raises(ReluodeError, match="continuous. To predict numbers, use regress"):
        train(MOONS, y, key=0)


def test_fractional_labels_may_be_classes():
    assert train(MOONS, SIDES + 0.5, **QUICK).labels == (0.5, 1.5)


@pytest.mark.slow
def test_a_warm_start_keeps_its_regions():
    x, y, regions = X[:6], np.arange(6) % 2, (Ball([-5, 4], 1), Ball([-5, -4], 1))
    built = classify_into(x, y, dict(enumerate(regions)))
    same = train(x, y, start=built, steps=0)
    assert same.regions == regions and same.train_accuracy == same.accuracy(x, y) == 1
    # Both balls lie in the strip of class 0, so only a loss on the regions can mend these points.
    shifted = x + 0.02
    before, after = (train(shifted, y, start=built, steps=steps) for steps in (0, 300))
    assert after.loss < before.loss and after.train_accuracy == after.accuracy(shifted, y) == 1
    assert (
        np.linalg.norm(after.transform(shifted) - [regions[k].centre for k in y], axis=1) < 1
    ).all()


@pytest.mark.slow
def test_columns_are_matched_by_name():
    x = pd.DataFrame(MOONS, columns=["a", "b"])
    options = {"loss": "squared", "steps": 25}
    for y in (x * [2, -1], x.set_axis(["u", "v"], axis=1)):
        first = train(x, y, validation=(x, y), key=0, **options)
        other_x, other_y = x.iloc[:, ::-1], y.iloc[:, ::-1]
        # Targets named like the points take their order; other names keep that of their first use.
        targets = other_y if "a" in y else y
        again = train(x, targets, validation=(other_x, other_y), key=0, **options)
        assert again.validation_loss == first.validation_loss == pytest.approx(first.loss)
        assert_array_equal(again.transform(other_x), first.transform(x))
        warm = train(other_x, other_y, start=first, loss="squared", steps=0, standardise=False)
        assert warm.loss == pytest.approx(first.loss)


@pytest.mark.slow
def test_a_schedule_as_the_learning_rate():
    options = SMALL | {"noise": 0, "steps": 30}
    schedule = optax.linear_schedule(0.1, 0.0, 20)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    ours = train(X, Y, learning_rate=schedule, **options)
    assert_allclose(ours.control.w, train(X, Y, optimiser=clipped, **options).control.w, rtol=1e-9)
    assert np.ptp(ours.history.objective[20:]) < 1e-9 < 1e-2 < np.ptp(ours.history.objective[:20])


@pytest.mark.slow
def test_a_schedule_free_optimiser_is_scored_and_returned_at_its_average():
    start, optimiser = random_control(0, scheme="euler"), optax.contrib.schedule_free_adamw(0.05)
    options = {"optimiser": optimiser, "steps": 30}
    result = train(
        X, Y, start=start, standardise=False, keep_best=False, validation=(X, Y), **options
    )
    assert_allclose(result.control.w, optimise(start, X, Y, **options)[0].w, rtol=1e-9)
    assert result.history.validation_loss[-1] == pytest.approx(result.loss, rel=1e-12)


@pytest.mark.slow
def test_under_the_checks_of_jax():
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        grid = sweep(X * 100, Y, grid={"steps": [10, 40]}, key=0, layers=2, width=4, l2=0.01)
        assert grid.ok and grid.results[1].accuracy(X * 100, Y) == grid.table.train_accuracy[1]
        warm = train(X, X, start=grid.results[0], loss="squared", steps=5, running=0.1)
        assert not warm.diverged
        assert optimise(warm.control, X, Y, optimiser=optax.adam(0.1), steps=2)


def test_a_result_pickles_and_is_a_pytree():
    result = train(MOONS, SIDES, **QUICK)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.ok and copy.loss == result.loss and copy.flow_check.folds == result.flow_check.folds
    assert_allclose(jax.jit(lambda model: model.transform(MOONS))(copy), result.transform(MOONS))


@pytest.mark.slow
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
        ({"key": None}, "a key must be"),
        ({"key": 0, "depth": 3}, "a setting must be one of"),
        ({"key": 0, "patience": 5}, "needs validation"),
        ({"key": 0, "l2": -1}, "l2"),
        (
            {"key": 0, "validation": 0.2, "patience": 10**10},
            "patience can be at most.*leave it out",
        ),
        ({"key": 0, "learning_rate": "fast"}, "must be a number"),
        ({"key": 0, "optimiser": optax.lookahead(optax.sgd(1), 5, 0.5)}, "lookahead"),
        ({"key": 0, "validation": 1.5}, "share"),
        ({"key": 0, "validation": (X, Y + 5)}, "not one of"),
        ({"key": 0, "optimiser": optax.adam(1), "learning_rate": 1}, "built in"),
        ({"key": 0, "activation": jnp.square, "loss": "hinge"}, "logistic, squared"),
        ({"loss": "regression"}, "call regress"),
        ({"start": random_control(0), "layers": 3}, "fixes layers"),
        ({"start": random_control(0, d=3)}, "dimension 3"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ReluodeError, match=cause):
        train(X, Y, **options)


@pytest.mark.parametrize("data", [(X, Y), X, [X], [(X, Y, Y)], [3]], ids=range(5))
def test_an_axis_of_data_must_list_pairs(data):
    with pytest.raises(ReluodeError, match="the axis data must list pairs"):
        sweep(grid={"data": data}, key=0)


@pytest.mark.parametrize("name", ["l1", "l2", "running"])
def test_an_objective_refuses_weights_that_make_no_cost(name):
    for weight in (-1, np.nan, jnp.array([1, -1.0]), "small"):
        with pytest.raises(ReluodeError, match=f"{name} must be a finite number"):
            Objective(**{name: weight})
    # A gradient in the weights has the type of an objective, and may well be negative.
    assert getattr(jax.grad(lambda o: -getattr(o, name))(Objective(**{name: 0.5})), name) == -1
