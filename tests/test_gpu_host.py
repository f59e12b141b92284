"""What the host does for a GPU. These tests need neither a GPU nor the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reluode import Euler, Exact, datasets, five_fields, steer, sweep
from reluode._backend import devices, lanes, mosaic, processor
from reluode.fields.activations import NAMED
from reluode.steering.search.attempts import Search
from reluode.training.groups import batches, execution, fused_training, members

X, Y = datasets.cloud()


@pytest.mark.slow
def test_an_unwatched_sweep_is_one_batch_and_one_wait(monkeypatch):
    events, compiled, fetch = [], execution.compiled, devices.fetch

    def counting(function, *static, **options):
        def call(shared, members, *args):
            events.append((function.__name__, members.variant.shape))
            return compiled(function, *static, **options)(shared, members, *args)

        return call

    def run(count, **options):
        events.clear()
        grid = {"learning_rate": np.linspace(0.01, 0.02, count)}
        return sweep(X[::10], Y[::10], grid=grid, key=0, layers=1, width=1, steps=1010, **options)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(mosaic, "device", lambda: None)
    monkeypatch.setattr(execution, "compiled", counting)
    monkeypatch.setattr(devices, "fetch", lambda tree: events.append("wait") or fetch(tree))
    lengths = set()
    for count in (300, 2):
        queued = run(count)
        # The 1010 steps take two calls, and the host waits for nothing until it has made both.
        assert events[:3] == [(name, (1, count)) for name in ("begin", "advance", "advance")]
        assert [event[0] for event in events[3:] if event != "wait"] == ["conclude"]
        lengths.add(len(events))
    assert len(lengths) == 1
    watched = run(2, progress=lambda *_: None)
    assert events.count(("advance", (1, 2))) > batches.ROUNDS
    for ours, theirs in zip(
        *map(jax.tree.leaves, (queued.results[1], watched.results[1])), strict=True
    ):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "count", "settings", "wins"),
    [
        ("float32", 256, {}, True),
        ("float32", 4096, {}, True),
        ("float64", 256, {}, True),
        ("float64", 4096, {}, False),
        ("float32", 4096, {"batch_size": 8}, False),
        ("float32", 1, {"width": 32, "layers": 8}, True),
        ("float32", 1, {"width": 256}, False),
        ("float32", 1, {"layers": 1000}, False),
        ("float32", 1, {"added_dimensions": 3}, False),
        ("float32", 1, {"integrator": Exact(), "width": 1}, True),
        ("float32", 1, {"integrator": Euler(2)}, False),
        ("float32", 1, {"activation": jnp.sin}, False),
        ("float32", 1, {"optimiser": optax.adam}, True),
        ("float32", 1, {"optimiser": optax.adamw(optax.linear_schedule(0.1, 0, 9))}, True),
        ("float32", 1, {"learning_rate": lambda k: jnp.array([0.1, 0.2])[k % 2]}, False),
        ("float32", 1, {"optimiser": optax.sgd}, False),
        ("float32", 1, {"optimiser": optax.lamb}, False),
        ("float32", 1, {"optimiser": optax.lbfgs()}, False),
        ("float32", 1, {"optimiser": optax.adam(0.1, mu_dtype=jnp.bfloat16)}, False),
    ],
)
def test_where_the_training_kernel_is_chosen(dtype, count, settings, wins, monkeypatch):
    monkeypatch.setattr(mosaic, "device", lambda: jax.devices()[0])
    options = {"data": (np.asarray(X, dtype), Y), "key": 0, "layers": 20, "width": 8} | settings
    (group,) = members.groups_of(options, {})
    batch = jax.tree.map(lambda v: v[None], group.members)
    states = jax.eval_shape(functools.partial(batches.begin, group.plan, None), group.shared, batch)
    assert fused_training.wins(group, count, states) == wins


def test_lanes_give_every_activation_and_its_slope():
    def layer(a, x):
        heights = (a @ x,), (jnp.ones(2),)
        return jnp.stack([jnp.concatenate(jax.jvp(sigma, *heights)) for sigma in NAMED.values()])

    @jax.jit
    def by_lanes(a, x):
        matrix, points = lanes.entries(list(a.ravel()), a.shape), lanes.entries(list(x))
        return jnp.array(lanes.on_lanes(layer, matrix, points).tolist())

    a, x = np.array([[1, 0.5], [-2, 0]]), np.array([[0, 1e-9, -0.7, 3, 40], [0, 0, 1, -2, 5]])
    expected = jax.jit(jax.vmap(layer, (None, 1), -1))(a, x)
    assert_allclose(by_lanes(a, x), expected, rtol=1e-13, atol=1e-16)
    with pytest.raises(NotImplementedError, match="sort"):
        lanes.on_lanes(jnp.sort, lanes.entries(list(x)))


def test_the_check_raises_what_is_not_the_kernels_fault(monkeypatch):
    class Exhausting:
        trace = jax.jit(jnp.sin).trace

        def __call__(self, x):
            raise jax.errors.JaxRuntimeError(self.message)

    def check(kernel, portable=jnp.sin):
        return mosaic.trusted("test", 0, kernel, portable, lambda: [np.ones(2)])

    monkeypatch.setattr(mosaic, "_verdicts", {})
    with pytest.raises(ZeroDivisionError):
        check(jax.jit(jnp.sin), lambda x: 1 / 0)
    kernel = Exhausting()
    kernel.message = "RESOURCE_EXHAUSTED: out of memory"
    with pytest.raises(jax.errors.JaxRuntimeError):
        check(kernel)
    kernel.message = "INTERNAL: ptxas failed"
    assert not check(kernel)


@pytest.mark.slow
def test_steering_moves_to_the_cpu_and_leaves_its_result_free(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 2, 2))
    seen, solve = [], Search.solve
    monkeypatch.setattr(Search, "solve", lambda *a: seen.append(processor.on_cpu()) or solve(*a))
    result = steer(five_fields(2), x, y, key=0)
    assert result.ok and seen == [True] and not processor.on_cpu()
    assert not any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(result))
