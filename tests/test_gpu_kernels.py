"""The fused kernels: on a GPU if there is one, and else through the interpreter of Pallas."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from reluode import Control, Euler, Exact, Objective, adjoint_grad, optimise, sweep, train
from reluode._backend import fused, mosaic
from reluode.fields.activations import NAMED
from reluode.gradients.losses import Logistic, Squared
from reluode.training.groups import batches, fused_training, members

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need jax 0.11"),
]

GPU = jax.default_backend() == "gpu"
TOLERANCE = {"float32": 2e-4, "float64": 1e-11}
TINY = {"layers": 2, "width": 2}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Switch the kernels on, and list the name of each one that a program is traced with."""
    if not GPU:
        from jax._src import callback, effects

        # The interpreter works by callbacks, which JAX would refuse inside a `custom_jvp`.
        effects.custom_derivatives_allowed_effects.add_type(callback.OrderedIOEffect)
        monkeypatch.setattr(mosaic, "interpreted", True)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    names, launch = [], mosaic.launch

    def listed(body, *args, **options):
        names.append(body.__qualname__.split(".")[0])
        return launch(body, *args, **options)

    monkeypatch.setattr(mosaic, "launch", listed)
    monkeypatch.setattr(mosaic, "_verdicts", {})
    jax.clear_caches()
    yield names
    jax.clear_caches()


@pytest.fixture
def unchecked(monkeypatch):
    """Use a kernel without its check, so that a wrong one cannot hide behind the portable path."""
    monkeypatch.setattr(mosaic, "trusted", lambda *args, **options: True)


def portably(function, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mosaic, "device", lambda: None)
        return function(*args, **options)


def points(n, d=2, dtype="float64", classes=2):
    x = np.random.default_rng(0).normal(size=(n, d)).astype(dtype)
    return x, np.digitize(x.sum(1), np.linspace(-2, 2, classes + 1)[1:-1])


def network(activation="tanh", width=2, d=2, dtype="float64", scheme="euler"):
    """Its second layer runs backwards, as it may after an optimiser has moved the durations."""
    rng = np.random.default_rng(1)
    w, a, b = (0.4 * rng.normal(size=(2, width, *s)).astype(dtype) for s in ([d], [d], []))
    control = Control.neurons(w, a, b, activation=activation, scheme=scheme)
    return control.replace(durations=jnp.array([0.4, -0.3], dtype))


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        scale = np.abs(np.nan_to_num(theirs)).max(initial=0)
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_same_training(found, expected, tolerance):
    assert (found.status, found.step) == (expected.status, expected.step)
    assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    ("control", "objective", "integrator"),
    [
        ({"activation": "relu", "dtype": "float32"}, Objective(), None),
        ({"activation": "tanh", "d": 1}, Objective(Logistic(3), running=0.3, l2=0.1, l1=0.2), None),
        ({"activation": "softplus", "d": 3}, Objective(Squared()), Euler(2)),
        ({"activation": "relu^3"}, Objective(running=0.5, running_loss=Squared()), None),
        ({"activation": "sigmoid", "width": 14, "dtype": "float32"}, Objective(running=0.3), None),
        ({"activation": "relu", "width": 1, "scheme": "ode"}, Objective(running=0.3), Exact()),
        ({"activation": "relu", "width": 1, "dtype": "float32"}, Objective(Squared()), Exact()),
    ],
    ids=["relu", "tanh", "softplus", "cube", "two groups", "closed form", "closed form float32"],
)
def test_the_gradient_equals_autodiff(control, objective, integrator, launches, unchecked):
    control = network(**control)
    dtype = control.w.dtype.name
    x, y = points(150, control.dimension, dtype, objective.loss.classes or 2)
    y = y if objective.loss.classes else np.sin(x[:, :2])
    found = adjoint_grad(control, x, y, objective, integrator)
    assert launches == ["gradient"]
    expected = jax.jit(jax.value_and_grad(lambda c: objective(c, x, y, integrator)))(control)
    assert_close(found, expected, TOLERANCE[dtype])


def test_long_vectors_give_the_same_gradient(launches, unchecked):
    control, (x, y) = network(), points(2**15 + 1)
    with pytest.MonkeyPatch.context() as patch:
        # The interpreter is slow for each program, so there a few programs stand for many.
        if not GPU:
            x, y = x[:1500], y[:1500]
            patch.setattr(fused, "gradient_lanes", lambda _: 1024)
        found = adjoint_grad(control, x, y)
    assert launches == ["gradient"]
    assert_close(found, jax.value_and_grad(Objective())(control, x, y), 1e-11)


def test_the_gradient_is_checked_once_and_passes_through_transformations(launches, caplog):
    control, (x, y) = network(), points(20)

    def transformed(gradient):
        def norm(control, x):
            return (gradient(control, x, y)[1].a ** 2).sum()

        controls = jax.tree.map(lambda v: jnp.stack([v, 2 * v]), control)
        nested = jax.vmap(jax.vmap(gradient, (0, None, None)), (None, 0, None))
        return (
            jax.jit(nested)(controls, np.stack([x, -x]), y),
            jax.jit(jax.grad(jax.jit(norm), (0, 1)))(control, x),
            jax.jit(jax.vmap(jax.jacfwd(norm), (0, None)))(controls, x),
        )

    assert_close(transformed(adjoint_grad), transformed(jax.value_and_grad(Objective())), 1e-11)
    assert "gradient" in launches and list(mosaic._verdicts.values()) == [True]
    assert not caplog.records


def test_optimise_and_long_batches_use_the_gradient_kernel(launches, unchecked):
    control, (x, y) = network(), points(130)
    options = {"optimiser": optax.sgd(0.1), "steps": 2}
    found = optimise(control, x, y, **options), train(x, y, key=0, **TINY, **options)
    assert set(launches) == {"gradient"} and len(launches) >= 2
    jax.clear_caches()
    assert_close(found[0], portably(optimise, control, x, y, **options), 1e-11)
    assert_same_training(found[1], portably(train, x, y, key=0, **TINY, **options), 1e-11)


def test_a_sweep_has_the_portable_results_histories_and_statuses(launches, caplog):
    # These are the defaults, with input noise, clipping and the cosine, over two rounds.
    x, y = points(40)
    grid = {"learning_rate": [0.05, 1e12], "steps": [2, 27]}
    options = {"grid": grid, "key": 0, "layers": 1, "width": 2, "validation": 0.25}
    found, expected = sweep(x, y, **options), portably(sweep, x, y, **options)
    assert set(launches) == {"descend"} and list(mosaic._verdicts.values()) == [True]
    assert not caplog.records
    assert list(found.table.status) == ["finished", "finished", "diverged", "diverged"]
    for ours, theirs in zip(found.results, expected.results, strict=True):
        assert_same_training(ours, theirs, 1e-9)


@pytest.mark.parametrize(
    ("dtype", "n", "settings"),
    [
        ("float32", 300, {"layers": 1, "width": 14, "batch_size": 200, "activation": "tanh"}),
        ("float32", 40, {"layers": 2, "integrator": Exact(), "optimiser": optax.adam}),
        ("float64", 40, {**TINY, "optimiser": optax.adam(0.1, 0.8), "l2": 0.1, "running": 0.2}),
        ("float64", 40, {"loss": "squared", "l1": 0.01, "learning_rate": lambda k: 0.1 / (1 + k)}),
    ],
    ids=["two groups and minibatches", "closed form", "adam", "warm start"],
)
def test_training_equals_the_portable_path(dtype, n, settings, launches, unchecked, monkeypatch):
    x, y = points(n, dtype=dtype)
    if "loss" in settings:
        y, settings = np.sin(x), settings | {"start": network().replace(durations=jnp.ones(2))}
        monkeypatch.setattr(mosaic, "SHARED_BYTES", 0)  # The tape must go to global memory.
    found = train(x, y, key=0, steps=4, **settings)
    assert set(launches) == {"descend"} and found.step > 0
    assert_same_training(found, portably(train, x, y, key=0, steps=4, **settings), TOLERANCE[dtype])


def test_members_of_several_depths_share_the_kernel(launches, unchecked):
    x, y = points(40)
    options = {
        "grid": {"layers": [1, 2]},
        "key": 0,
        "width": 2,
        "steps": 3,
        "activation": "sigmoid",
    }
    options["grid"]["target_accuracy"] = [0.1, 1]
    found, expected = sweep(x, y, **options), portably(sweep, x, y, **options)
    assert set(launches) == {"descend"}
    assert list(found.table.status) == ["reached target", "finished"] * 2
    for ours, theirs in zip(found.results, expected.results, strict=True):
        assert_same_training(ours, theirs, 1e-11)


def test_a_checkpoint_passes_between_the_two_paths(launches, unchecked, tmp_path):
    def interrupted(after, **options):
        def interrupt(done, total, objective):
            if done >= after:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train(x, y, progress=interrupt, **options)

    (x, y), options = points(40), {"key": 0, "layers": 1, "width": 1, "steps": 60}
    whole = portably(train, x, y, **options)
    options["checkpoint"] = tmp_path / "run.npz"
    portably(interrupted, 25, **options)
    interrupted(50, **options)
    assert set(launches) == {"descend"}
    seen = []
    resumed = portably(train, x, y, progress=lambda done, *_: seen.append(done), **options)
    assert seen == [60]
    assert_same_training(resumed, whole, 1e-9)


def spoil(monkeypatch, fault):
    """Replace the kernels by ones with this fault, which need no interpreter."""

    def launch(body, programs, inputs, outputs, shared, bits):
        if fault == "refused":
            raise NotImplementedError("no such operation")
        if fault == "mistyped":
            raise TypeError("a mistake of ours")
        if fault == "unlowerable":
            unknown = jax.extend.core.Primitive("unknown")
            unknown.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
            return jax.tree.map(lambda v: jnp.full(v.shape, unknown.bind(), v.dtype), outputs)
        return jax.tree.map(lambda v: jnp.ones(v.shape, v.dtype), outputs)

    monkeypatch.setattr(mosaic, "launch", launch)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("refused", "failed to compile"),
        ("unlowerable", "failed to compile"),
        ("wrong", "disagrees"),
    ],
)
def test_a_faulty_gradient_kernel_is_logged_once_and_avoided(fault, message, monkeypatch, caplog):
    spoil(monkeypatch, fault)
    control, (x, y) = network(), points(20)
    for n in (20, 19):
        found = jax.jit(adjoint_grad)(control, x[:n], y[:n])
    assert_close(found, jax.jit(jax.value_and_grad(Objective()))(control, x[:n], y[:n]), 1e-11)
    assert [message in line and "gradient" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(("fault", "message"), [("refused", "to compile"), ("wrong", "disagrees")])
def test_a_faulty_training_kernel_is_logged_once_and_avoided(fault, message, monkeypatch, caplog):
    spoil(monkeypatch, fault)
    monkeypatch.setattr(fused, "gradient_wins", lambda *_: False)
    for key in (0, 1):
        found = train(*points(40), key=key, steps=5, **TINY)
    assert_same_training(found, portably(train, *points(40), key=key, steps=5, **TINY), 1e-12)
    assert [message in line and "training" in line for line in caplog.messages] == [True]


def test_an_error_that_is_no_failure_to_compile_is_raised(monkeypatch, caplog):
    spoil(monkeypatch, "mistyped")
    with pytest.raises(TypeError, match="a mistake of ours"):
        adjoint_grad(network(), *points(20))
    assert not mosaic._verdicts and not caplog.records


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def for_cuda(monkeypatch, unchecked):
    """Lowering needs no GPU. It runs Mosaic's rules and its layout inference, but not `ptxas`."""
    monkeypatch.setattr(mosaic, "interpreted", False)
    monkeypatch.setattr(mosaic, "device", lambda: jax.devices()[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_activation_and_loss_lowers_for_cuda(dtype, for_cuda):
    x, y = points(20, dtype=dtype)
    cases = [(network(name, 1, dtype=dtype), Objective()) for name in NAMED]
    cases += [(network("relu", 1, dtype=dtype, scheme="ode"), Objective(Squared()))]
    cases += [(network(dtype=dtype), Objective(Logistic(3), running=0.1))]
    for control, objective in cases:
        assert "mosaic_gpu" in lowered(adjoint_grad, control, x, y, objective)


def test_the_kernel_is_left_out_where_it_would_lose_or_cannot_run(for_cuda):
    def is_fused(control, count=None, objective=None, n=72, **options):
        def gradient(x):
            return adjoint_grad(control, x, y, objective)

        x, y = points(n, control.dimension)
        x = x if count is None else np.broadcast_to(x, (count, *x.shape))
        function = gradient if count is None else jax.vmap(gradient)
        return "mosaic_gpu" in lowered(function, x, **options)

    assert is_fused(network()) and is_fused(network(), 256) and is_fused(network(), n=2**17)
    assert not is_fused(network(), 4096)
    assert not is_fused(network(), platform="cpu")
    assert not is_fused(network(d=13))
    assert not is_fused(network(width=64))
    assert not is_fused(network(jnp.sin))
    assert not is_fused(network(), objective=Objective(lambda x, y: (x[0] - y) ** 2))


@pytest.mark.parametrize(
    ("dtype", "kernel", "settings"),
    [
        ("float32", "training", {"batch_size": 256}),
        ("float64", "training", {"layers": 20, "width": 8, "optimiser": optax.adam, "l1": 0.1}),
        ("float32", "training", {"integrator": Exact(), "batch_size": 256, "running": 0.1}),
        ("float64", "training", {"integrator": Exact(), "layers": 8, "l2": 0.1}),
        ("float32", "gradient", {**TINY, "optimiser": optax.sgd}),
    ],
    ids=["defaults", "adam", "tape in global memory", "closed form", "another optimiser"],
)
def test_a_sweep_lowers_for_cuda(dtype, kernel, settings, for_cuda):
    data = points(300 if dtype == "float32" else 72, dtype=dtype)
    (group,) = members.groups_of({"data": data, **settings}, {"key": [0, 1]})
    plan = dataclasses.replace(group.plan, kernel=kernel)
    inputs = group.shared, jax.tree.map(lambda v: v[None], group.members)
    states = jax.eval_shape(functools.partial(batches.begin, plan, None), *inputs)
    assert fused_training.wins(group, 2, states) == (kernel == "training")
    advance = functools.partial(batches.advance, plan, None)
    assert "mosaic_gpu" in lowered(advance, *inputs, states, None, np.int32(0), np.int32(1))
