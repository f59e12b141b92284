"""Every flow, model and objective gives one result: eagerly, and under jit, vmap, jvp and grad."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import precise, random_control, replay

import reluode
from reluode import (
    Control,
    Diffrax,
    Euler,
    Exact,
    Logistic,
    Objective,
    ReluodeError,
    Squared,
    adjoint_grad,
    classify,
    datasets,
    five_fields,
    flow,
)

RNG = np.random.default_rng(0)
X, Y, GOALS = RNG.uniform(-1, 1, (8, 2)), np.arange(8) % 2, RNG.uniform(-1, 1, (8, 2))
DIAGONAL = Control.neurons([np.diag([0.5, -2])], [np.eye(2)], [[0.3, 1]])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_one_result(function, subject, x, rtol=1e-11, derivatives=True):
    """`function(subject, x)` under every transformation. Differences vouch for the derivatives."""
    eager = np.asarray(function(subject, x))
    close = functools.partial(assert_allclose, rtol=rtol, atol=rtol)
    close(jax.jit(function)(subject, x), eager)
    close(jax.jit(lambda x: function(subject, x))(x), eager)
    pair = jax.tree.map(lambda v: jnp.stack([v, v]), (subject, x))
    close(jax.vmap(function)(*pair), np.stack([eager, eager]))
    if not derivatives:
        return
    v = np.random.default_rng(1).normal(size=np.shape(x))
    value, tangent = jax.jit(lambda s, x: jax.jvp(lambda x: function(s, x), (x,), (v,)))(subject, x)
    close(value, eager)
    # Rounding drowns a short step and a long one crosses kinks, so each entry takes its best.
    misses = [
        (function(subject, x + h * v) - function(subject, x - h * v)) / (2 * h) - tangent
        for h in (1e-7, 1e-5, 1e-3)
    ]
    assert np.abs(misses).min(0).max() <= 1e-5 * np.abs(tangent).max()
    total, gradient = jax.value_and_grad(lambda x: function(subject, x).sum())(x)
    close(total, eager.sum())
    assert_allclose(np.vdot(gradient, v), tangent.sum(), rtol=1e-7)


def shears(n=40, width=2):
    v = RNG.integers(-99, 99, n) / 16
    control = Control.neurons(np.outer(v, [3, -5]), np.tile([5, 3], (n, 1)), RNG.normal(size=n))
    return control.regroup(width)


FLOWS = {
    "closed form": lambda: (random_control(0), None),
    "ResNet": lambda: (random_control(0, width=3, scheme="euler"), None),
    "Euler steps": lambda: (random_control(0, width=3, activation="tanh"), Euler(3)),
    "held durations": lambda: (Control.random(0, 3, 4, 2), None),
    "powers": lambda: (random_control(1, activation="relu^2").rescale(9).refine(2)[:3], None),
    "runs of shears": lambda: (shears(width=1), None),
    "explicit closed form": lambda: (DIAGONAL, Exact()),
    "commuting": lambda: (DIAGONAL, None),
    "solver": lambda: (random_control(0, width=2, activation="tanh"), None),
    "wide runs of shears": lambda: (shears(), None),
    "coupled": lambda: (random_control(0, width=2), None),
    "momentum": lambda: (Control.neurons([[0.0]], [[1.0]], [0.5], momentum=True), None),
    "one field at a time": lambda: (Control.affine(five_fields(2), np.eye(5) / 2), None),
    "mixed fields": lambda: (Control.affine(five_fields(2), np.ones((2, 5)) / 4), None),
}


@pytest.mark.parametrize("name", [*list(FLOWS)[:5], *map(slow, list(FLOWS)[5:])])
def test_flows(name):
    control, integrator = FLOWS[name]()
    assert_one_result(lambda c, x: flow(c, x, integrator), control, X)


@pytest.mark.slow
def test_log_det_and_trajectory():
    # Differences see each point's plain derivative, which is that without the boundary term.
    plain = functools.partial(reluode.flow_and_log_det, bandwidth=0)
    assert_one_result(lambda c, x: plain(c, x)[1] + x[:, 0], DIAGONAL, X)
    assert_one_result(functools.partial(flow, trajectory=True), random_control(0), X)


REGIONS = {0: reluode.Ball([5, 5], 1), 1: reluode.Box([0, 0], [1, np.inf])}
MODELS = {
    "classify": lambda: classify(X, Y),
    "train": lambda: reluode.train(X, Y, key=0, layers=3, width=4, steps=100),
    "narrow": lambda: reluode.classify_narrow(X, Y),
    "regions": lambda: reluode.classify_into(X, Y, REGIONS),
    "interpolate": lambda: reluode.interpolate(X, GOALS),
    "lifted line": lambda: classify(X[:, 0], Y, added_dimensions=1),
    "smooth": lambda: reluode.classify_smoothly(X, Y, price=10),
    "wide": lambda: classify(X, Y, "shear", width=3),
    "momentum": lambda: reluode.classify_momentum(X, Y),
    "power": lambda: reluode.classify_power(X, Y, 2),
    "steer": lambda: reluode.steer(five_fields(2), X[:2], GOALS[:2], key=0),
    "network": lambda: reluode.train_network(five_fields(2), X[:2], GOALS[:2], key=0, steps=9),
    "autonomous": lambda: reluode.steer_autonomous(X, GOALS, 4, key=0, steps=9),
}


@pytest.mark.parametrize("name", [*list(MODELS)[:3], *map(slow, list(MODELS)[3:])])
def test_models(name):
    model = MODELS[name]()
    x = X[: 2 if name in ("steer", "network") else None, : model.features] + 1e-3
    # Constructions cancel large terms, which magnifies the rounding of a different order of sums.
    rtol = 1e-6 if name == "power" else 1e-8
    assert_one_result(lambda m, x: m.transform(x), model, x, rtol)
    assert_one_result(lambda m, x: m.predict(x), model, x, rtol, derivatives=False)
    ends = model.transform(x)
    for other in (flow(model, x), jax.jit(model.transform)(x), jax.vmap(model.transform)(x)):
        assert_allclose(np.reshape(other, ends.shape), ends, rtol=rtol, atol=rtol)
    if hasattr(model, "labels"):
        assert_array_equal(np.ravel(jax.jit(jax.vmap(model.classes))(x)), model.classes(x))
    assert_array_equal(pickle.loads(pickle.dumps(model)).transform(x), ends)


OBJECTIVES = {
    "logistic": (Objective(), Y, Euler()),
    "all costs": (Objective(Logistic(3), 0.3, 0.1, 0.1), Y, Exact()),
    "squared": (Objective(Squared(), 0.2), GOALS, Euler(2)),
    "own function": (Objective(lambda x, y: jnp.cosh(x - y).sum()), GOALS, None),
    "solver": (Objective(Squared(), 0.2, 0.1), GOALS, Diffrax()),
}


@pytest.mark.parametrize("name", [*list(OBJECTIVES)[:1], *map(slow, list(OBJECTIVES)[1:])])
def test_objectives(name):
    (objective, y, integrator), control = OBJECTIVES[name], random_control(3)
    assert_one_result(lambda c, x: objective(c, x, y, integrator), control, X)

    def by_hand(control, x):
        return adjoint_grad(control, x, y, objective, integrator)[1].a

    assert_one_result(by_hand, control, X, derivatives=False)
    assert_allclose(by_hand(control, X), jax.grad(objective)(control, X, y, integrator).a, 1e-11)


@pytest.mark.slow
def test_a_verified_wide_shear_lands_as_well_under_jit():
    x, y = map(np.asarray, datasets.random_labels(0, 400))
    control = classify(x, y, "shear", width=2, angle=30).control
    eager, traced = flow(control, x), jax.jit(flow)(control, x)
    assert_allclose(traced, eager, rtol=0, atol=1e-9)
    assert_allclose(traced[:5], precise(control, x[:5]).astype(float), rtol=0, atol=1e-9)


@pytest.mark.parametrize("horizon", [0.37, 3.0])
def test_rescaling_under_jit_keeps_neurons_commuting(horizon):
    oblique = Control.neurons([[[3.0, -5], [7, 2]]], [[[2.0, -7], [5, 3]]], [[0.1, 0.2]], 0.01)
    for control in (shears(), oblique):
        traced = jax.jit(Control.rescale)(control, horizon)
        assert_allclose(traced.w, control.rescale(horizon).w, rtol=1e-14)
        assert_allclose(precise(traced, X).astype(float), replay(control, X), rtol=1e-9)


@pytest.mark.slow
def test_an_update_cannot_keep_a_closed_form_that_it_spoils():
    def updated(control):
        return optax.apply_updates(control, jax.tree.map(lambda v: 0 * v + 0.1, control))

    def edited(control):
        return eqx.tree_at(lambda c: c.w, control, control.w + 0.1)

    for change in (updated, edited):
        truth = flow(change(DIAGONAL), X, Diffrax())
        assert np.abs(truth - replay(change(DIAGONAL), X)).max() > 1e-3
        assert_allclose(flow(change(DIAGONAL), X), truth, atol=1e-12)
    assert_allclose(jax.jit(lambda c: flow(edited(c), X))(DIAGONAL), truth, atol=1e-12)
    batch = jax.tree.map(lambda *v: jnp.stack(v), DIAGONAL, edited(DIAGONAL))
    assert_allclose(jax.vmap(flow, (0, None))(batch, X), [replay(DIAGONAL, X), truth], atol=1e-12)


@pytest.mark.slow
def test_the_gradient_of_a_commuting_control_is_that_of_its_ode():
    value, gradient = jax.value_and_grad(lambda c: flow(c, X).sum())(DIAGONAL)
    assert_allclose(value, replay(DIAGONAL, X).sum(), rtol=1e-14)
    step = np.zeros((1, 2, 2)) + [[0, 1e-5], [0, 0]]
    ends = [flow(eqx.tree_at(lambda c: c.w, DIAGONAL, DIAGONAL.w + s), X) for s in (step, -step)]
    assert_allclose(gradient.w[0, 0, 1], (ends[0] - ends[1]).sum() / 2e-5, rtol=1e-5)


def test_a_point_without_an_image_is_refused_or_marked():
    pole = Control.affine(five_fields(2), [[0, 0, 0, 0, 2.0]])
    x = np.array([[0, 0.1], [0, 1], [0, -1], [0, 2]])
    with pytest.raises(ReluodeError, match="rows 1 and 3: .* pole"):
        reluode.Transport(pole).predict(x)
    model = reluode.Classifier(pole, (2.5, 7.5))
    assert jax.jit(model.classes)(x).tolist() == [0, -1, 0, -1]
    assert_array_equal(jax.jit(model.predict)(x), [2.5, np.nan, 2.5, np.nan])
    with pytest.raises(ReluodeError, match="use classes"):
        jax.jit(model.replace(labels=("a", "b")).predict)(x)


@pytest.mark.slow
def test_the_core_runs_under_jaxs_strict_settings():
    with jax.numpy_rank_promotion("raise"), jax.debug_nans():
        for name in ("closed form", "ResNet", "powers", "wide runs of shears", "mixed fields"):
            control, integrator = FLOWS[name]()
            assert np.isfinite(jax.jit(flow, static_argnums=2)(control, X, integrator)).all()
        adjoint_grad(random_control(0), X, Y, Objective(Logistic(3), 0.1, 0.1))


def test_a_float64_control_is_never_silently_rounded():
    model = classify(*datasets.random_labels(0, 50))
    on_host, x = jax.device_get(model), np.asarray(datasets.random_labels(0, 50)[0])
    saved, ends = pickle.dumps(model), model.transform(x)
    with jax.enable_x64(False):
        assert_allclose(np.asarray(flow(on_host, x)), ends, atol=1e-6)
        for call in (lambda: pickle.loads(saved), jax.jit(lambda: on_host.predict(x))):
            with pytest.raises(ReluodeError, match="jax_enable_x64"):
                call()


def test_a_plain_model_prints_on_one_line():
    control = Control.random(0, 2, 2, 2)
    model = reluode.Classifier(control, ("no", "yes"), columns=("p", "q"))
    assert repr(model) == f"Classifier({control}, labels=('no', 'yes'), columns=('p', 'q'))"


def test_gradients_print_and_misuse_is_named():
    model = classify(X, Y)
    assert "Classification" in repr(eqx.filter(model, eqx.is_array))
    batch = jax.vmap(lambda h: Control.random(0, 2, 2, 2, horizon=h))(jnp.array([1.0, 3]))
    assert_allclose(batch.horizon, [1, 3])
    for call in (lambda: batch[1], lambda: reluode.certify(batch, X, Y)):
        with pytest.raises(ReluodeError, match="batch of controls"):
            call()
    with pytest.raises(ReluodeError, match=r"pass its \.control"):
        adjoint_grad(model, X, Y)
    assert not jax.jit(model.replace(labels=(False, True)).predict)(np.array([np.nan, 0]))
