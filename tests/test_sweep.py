import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reluode import ReluodeError, datasets, sweep, train
from reluode._backend import devices, mosaic
from reluode.training.groups import execution, trained

X, Y = datasets.cloud()
TINY = {"layers": 2, "width": 4}


def interrupt(done, total, objective):
    if done >= total / 2:
        raise KeyboardInterrupt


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimiser",
    [
        optax.noisy_sgd(0.05, key=0),
        optax.adam(0.05, mu_dtype=jnp.bfloat16),
    ],
    ids=["keys", "bfloat16"],
)
def test_any_state_resumes_on_another_number_of_cores(optimiser, tmp_path, monkeypatch):
    options = {"grid": {"key": range(3)}, "steps": 110, "optimiser": optimiser, **TINY}
    monkeypatch.setattr(devices, "idle_cores", lambda _: 3)
    whole, seen = sweep(X, Y, **options), []
    with pytest.raises(KeyboardInterrupt):
        sweep(X, Y, checkpoint=tmp_path / "c.npz", progress=interrupt, **options)
    monkeypatch.setattr(devices, "idle_cores", lambda _: 1)
    options |= {"checkpoint": tmp_path / "c.npz", "progress": lambda done, *_: seen.append(done)}
    for a, b in zip(whole.results, sweep(X, Y, **options).results, strict=True):
        assert_allclose(a.control.w, b.control.w, rtol=1e-9)
        assert_allclose(a.history.objective, b.history.objective, rtol=1e-9)
    assert seen == [100, 110]


@pytest.mark.slow
def test_members_that_differ_in_units_depth_and_length_equal_single_runs():
    data = {"plain": (X, Y), "scaled": (1e6 * X, Y)}
    grid = {
        "steps": [0, 40],
        "data": data,
        "key": jax.random.split(jax.random.key(0)),
        "layers": [3, 2],
    }
    result = pickle.loads(pickle.dumps(sweep(grid=grid, width=4, validation=0.25)))
    table, checks = result.table, result.flow_checks
    for i in (9, 15):
        point = dict(result.points[i], key=grid["key"][result.points[i]["key"]])
        alone = train(*data[point.pop("data")], **point, width=4, validation=0.25)
        member = result.results[i]
        assert member.unit_layers == alone.unit_layers == (0 if i == 9 else 3)
        for ours, theirs in zip(*map(jax.tree.leaves, (member, alone)), strict=True):
            assert_allclose(ours, theirs, rtol=1e-8, atol=1e-13)
        assert table.validation_loss[i] == member.validation_loss
        assert checks.drift[i] == pytest.approx(alone.flow_check.drift, rel=1e-6)
    assert [len(result.results[i].history.objective) for i in (0, -1)] == [0, 40]


def test_neither_calls_nor_data_nor_models_grow_with_the_members(monkeypatch):
    calls, compiled = [], execution.compiled

    def counting(*static, **options):
        def call(shared, *args):
            calls.append(shared.data.training.x.shape)
            return compiled(*static, **options)(shared, *args)

        return call

    monkeypatch.setattr(execution, "compiled", counting)
    monkeypatch.setattr(devices, "idle_cores", lambda _: 1)
    monkeypatch.setattr(trained, "Training", None)
    monkeypatch.setattr(mosaic, "device", lambda: None)
    grid = {"key": range(300), "learning_rate": [0.01, 0.02]}
    result = sweep(X, Y, grid=grid, steps=100, **TINY)
    assert result.table.loss.nunique() == 600 and result.table.loss.idxmin() == result.best("loss")
    # The four calls make the starts, evaluate them, train, and conclude. An accelerator
    # evaluates and trains in one.
    assert calls == [(1, *X.shape)] * (4 if jax.default_backend() == "cpu" else 3)


@pytest.mark.slow
def test_a_sweep_too_large_for_memory_runs_in_batches(monkeypatch):
    def losses():
        return sweep(X, Y, grid={"key": range(5)}, steps=30, **TINY).table.loss

    whole = losses()
    monkeypatch.setattr(execution, "CACHE_BYTES", 1)
    assert_allclose(losses(), whole, rtol=1e-9)
    monkeypatch.setattr(execution, "DEVICE_BYTES", 1)
    assert_allclose(losses(), whole, rtol=1e-9)
    assert len(np.unique(whole)) == 5


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"key": [0, -1]}, "seed"),
        ({"key": [0], "l2": [0.1, -1]}, "l2"),
        ({"key": [0], "steps": [1.5, 2]}, "steps"),
        ({"key": []}, "0 members"),
    ],
)
def test_every_value_of_an_axis_is_checked(grid, cause):
    with pytest.raises(ReluodeError, match=cause):
        sweep(X, Y, grid=grid)


def test_axes_keep_their_columns_and_one_key_is_no_axis():
    small = {"steps": 2, "layers": 1, "width": 2}
    runs = sweep(X, Y, grid={"loss": ["logistic", "squared"], "key": np.arange(1)}, **small)
    assert runs.table.loss_setting.tolist() == ["logistic", "squared"]
    assert runs.table.loss.tolist() == [result.loss for result in runs.results]
    assert type(runs.points[0]["key"]) is int
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        with pytest.raises(ReluodeError, match="must list its values"):
            sweep(X, Y, grid={"key": key}, **small)
