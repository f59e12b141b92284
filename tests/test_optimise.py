"""`optimise`, the pure training function, against loops written with autodiff."""

from dataclasses import dataclass
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import RK4, random_control

from reluode import (
    Control,
    Diffrax,
    Field,
    Logistic,
    Loss,
    Objective,
    ReluodeError,
    adjoint_grad,
    datasets,
    flow,
    optimise,
    sweep,
    train,
)

X, Y = datasets.cloud()
START = random_control(0, layers=3, width=4, activation="tanh", scheme="euler")


def by_hand(optimiser, steps, control=START, objective=None):
    """The last parameters, the optimiser's state and the losses of a textbook optax loop."""
    cost = jax.jit(
        jax.value_and_grad(lambda p: (objective or Objective())(control.replace(params=p), X, Y))
    )
    params, state, losses = control.params, optimiser.init(control.params), []
    update = jax.jit(optimiser.update)
    for _ in range(steps):
        loss, grad = cost(params)
        updates, state = update(grad, state, params)
        params, losses = optax.apply_updates(params, updates), [*losses, loss]
    return params, state, losses


def test_it_is_the_textbook_loop_and_weight_decay_spares_the_durations():
    optimiser, objective = optax.adamw(0.05, weight_decay=0.5), Objective(running=0.1, l2=0.01)
    control, losses = optimise(START, X, Y, objective, optimiser=optimiser, steps=20)
    params, _, expected = by_hand(optimiser, 20, objective=objective)
    assert_allclose(losses, expected, rtol=1e-10)
    assert_allclose(control.a, params["a"], rtol=1e-8)
    assert_array_equal(control.durations, START.durations)


@pytest.mark.slow
def test_vmapped_over_keys_rates_and_data_it_equals_single_calls():
    def fit(key, rate, x):
        start = Control.random(key, 3, 4, 2, activation="tanh", scheme="euler")
        return optimise(start, x, Y, optimiser=optax.adam(rate), steps=10, batch_size=16, key=key)

    inputs = jax.random.split(jax.random.key(0), 2), jnp.array([0.01, 0.1]), jnp.stack([X, 2 * X])
    controls, losses = jax.jit(jax.vmap(fit))(*inputs)
    control, expected = fit(*(v[1] for v in inputs))
    assert_allclose(losses[1], expected, rtol=1e-10)
    assert_allclose(controls.w[1], control.w, rtol=1e-8)
    assert len(np.unique(losses)) == losses.size == 20


def test_durations_are_trained_on_request_and_stay_positive():
    control, _ = optimise(START, X, Y, optimiser=optax.sgd(30.0), steps=1, durations=True)
    h = START.durations
    slope = jax.grad(lambda h: Objective()(START.replace(durations=h), X, Y))(h)
    assert (h - 30 * slope < 0).any()
    assert_allclose(control.durations, h * np.exp(-30 * h * slope), rtol=1e-10)


@pytest.mark.slow
def test_a_line_search_on_a_float32_control_with_float64_data():
    start = jax.tree.map(jnp.float32, START)
    control, losses = optimise(start, X, Y, optimiser=optax.lbfgs(), steps=5)
    assert control.w.dtype == np.float32 and (np.diff(losses) < 0).all()


def test_a_schedule_free_optimiser_returns_its_averaged_iterate():
    optimiser = optax.chain(optax.clip(10.0), optax.contrib.schedule_free_sgd(0.1))
    params, state, _ = by_hand(optimiser, 10)
    expected = optax.contrib.schedule_free_eval_params(state[1], params)["w"]
    assert np.abs(expected - params["w"]).max() > 1e-3
    assert_allclose(optimise(START, X, Y, optimiser=optimiser, steps=10)[0].w, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimiser": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "lookahead"),
        ({"optimiser": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))}, "sam"),
        ({"optimiser": optax.adam}, r"optax.adam\(0.01\)"),
        ({"batch_size": 8, "key": None}, "a key must be"),
        ({"steps": -1}, "steps"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ReluodeError, match=cause):
        optimise(START, X, Y, **{"optimiser": optax.sgd(0.1), "steps": 1} | options)


@pytest.mark.slow
def test_a_control_trains_inside_an_equinox_model():
    class Network(eqx.Module):
        encoder: eqx.nn.Linear
        control: Control
        readout: eqx.nn.Linear

        def __call__(self, x):
            return jax.vmap(self.readout)(flow(self.control, jax.vmap(self.encoder)(x)))[:, 0]

    keys, (x, y) = jax.random.split(jax.random.key(0), 3), datasets.spheres(jax.random.key(0), 100)
    start = Network(
        eqx.nn.Linear(2, 3, key=keys[0]),
        Control.random(keys[1], 4, 8, 3, activation="tanh", scheme="euler"),
        eqx.nn.Linear(3, 1, key=keys[2]),
    )
    optimiser = optax.adamw(0.05, weight_decay=0.01)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: optax.sigmoid_binary_cross_entropy(m(x), y).mean())(model)
        updates, state = optimiser.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    model, state = start, optimiser.init(eqx.filter(start, eqx.is_array))
    for _ in range(200):
        model, state = step(model, state)
    # No affine map parts nested spheres, so the control itself has learnt.
    assert np.mean((model(x) > 0) == y) > 0.95
    assert np.abs(model.encoder.weight - start.encoder.weight).max() > 0.01
    assert_array_equal(model.control.durations, start.control.durations)


@dataclass(frozen=True)
class Affine(Field):
    amplitude = "m"

    def __call__(self, params, x):
        return params["m"][:, :-1] @ x + params["m"][:, -1:]

    def dimension(self, params):
        return params["m"].shape[-2]


@dataclass(frozen=True)
class Hinge(Loss):
    classes = 2

    def values(self, x, y):
        return jnp.maximum(1 + (1 - 2 * y) * (x[0] - 1), 0)


@pytest.mark.slow
def test_a_users_integrator_field_and_loss():
    start, optimiser = Control.of(Affine(), {"m": np.zeros((2, 2, 3))}), optax.adam(0.05)
    shared = {"optimiser": optimiser, "steps": 50, "integrator": RK4()}
    control, losses = optimise(start, X, Y, Objective(Hinge()), **shared)
    assert losses[-1] < losses[0] / 4
    shared |= {"start": start, "loss": Hinge(), "standardise": False, "keep_best": False}
    labels = np.array(["no", "yes"])[Y]
    member = sweep(X, labels, grid={"l2": [0, 0.1]}, **shared).results[0]
    for result in (train(X, labels, **shared), member):
        assert_allclose(result.control.params["m"], control.params["m"], rtol=1e-8)
        # The figures are those of the ODE, which `transform` solves, and not those of RK4.
        assert_allclose(result.loss, Hinge().values(result.transform(X).T, Y).mean(), rtol=1e-9)
        assert result.train_accuracy == result.accuracy(X, labels) > 0.95


SLOW = pytest.mark.slow
ROUTES = {
    "euler": ("euler", {}),
    "minibatches": ("euler", {"batch_size": 2, "key": 0}),
    "exact": ("ode", {}),
    "solver": ("ode", {"integrator": Diffrax(steps=2)}),
    "running": ("euler", {"objective": Objective(Logistic(4), 1.0, running_loss=Logistic())}),
}


@pytest.mark.parametrize(
    "route", ["euler", *(pytest.param(name, marks=SLOW) for name in list(ROUTES)[1:])]
)
def test_a_traced_label_out_of_range_gives_nan(route):
    scheme, options = ROUTES[route]
    x, good = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40.0) % 2
    start = Control.random(0, 2, 1, 2, scheme=scheme)

    def run(y):
        return optimise(start, x, y, optimiser=optax.sgd(0.1), steps=2, **options)

    labels = np.array([good, *(np.r_[good[1:], bad] for bad in (3, -1, 0.5, np.nan))])
    controls, losses = jax.jit(jax.vmap(run))(labels)
    assert np.isfinite(losses[0]).all() and np.isfinite(controls.w[0]).all()
    assert np.isnan(losses[1:]).all() and np.isnan(controls.w[1:]).all()
    with pytest.raises(ReluodeError, match="row 39.*not a class"):
        run(labels[1])


@pytest.mark.parametrize("classes", [2, pytest.param(3, marks=SLOW)])
def test_both_gradients_are_nan_for_a_traced_label_out_of_range(classes):
    x, control = np.eye(4, 2), Control.random(0, 2, 2, 2)
    objective = Objective(Logistic(classes))
    for route in jax.value_and_grad(objective), partial(adjoint_grad, objective=objective):
        value, gradient = jax.jit(route)(control, x, np.arange(4))
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves((value, gradient)))


@pytest.mark.slow
def test_a_seed_may_be_a_constant_of_the_callers_program():
    x, y = np.eye(8, 2), np.arange(8) % 2
    settings = {"optimiser": optax.sgd(0.1), "steps": 2, "batch_size": 4, "key": 0}
    run = partial(optimise, Control.random(0, 2, 1, 2), **settings)
    assert_allclose(jax.jit(run)(x, y)[1], run(x, y)[1])
