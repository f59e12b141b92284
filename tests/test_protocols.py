"""A field, an integrator and a loss from outside the package work wherever the built-in ones do."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import RK4, random_control, replay

import reluode
from reluode import Control, Objective, ReluodeError, adjoint_grad, datasets, flow


@dataclass(frozen=True)
class Damped(reluode.Field):
    """x′ = u − x: a drift towards the origin, and a push."""

    amplitude = "u"

    def __call__(self, params, x):
        return params["u"][:, None] - x

    def dimension(self, params):
        return params["u"].shape[-1]


@dataclass(frozen=True)
class Hinge(reluode.Loss):
    classes = 2

    def values(self, x, y):
        return jax.nn.relu(1 - (2 * y - 1) * (x[0] - 1))


STEPPED = Control.of(Damped(), {"u": [[1], [0.5], [-0.5], [0.3]]}, 1.0)
X, Y = datasets.cloud()


def test_a_drifted_field(tmp_path):
    assert_allclose(flow(STEPPED, [0.0]), [0.1476096256], atol=2e-10)
    assert (STEPPED.layers, STEPPED.switches, STEPPED.l1_cost) == (4, 3, pytest.approx(2.3))
    for change in (Control.reverse, Control.prune, lambda c: c.rescale(2)):
        with pytest.raises(ReluodeError, match="move on their own"):
            change(STEPPED)
    reluode.save(tmp_path / "c.npz", STEPPED)
    assert flow(reluode.load(tmp_path / "c.npz", Damped()), [0.0]) == flow(STEPPED, [0.0])


def test_rk4_has_order_four_and_an_adjoint():
    errors = [abs(flow(STEPPED.refine(n), [0.0], RK4())[0] - 0.1476096256) for n in (8, 16)]
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.1)
    objective = Objective(reluode.Squared())
    gradient = adjoint_grad(STEPPED.refine(16), [[0.0]], [[0.0]], objective, RK4())[1]
    weights = np.exp(-np.arange(4)[::-1]) * (1 - np.exp(-1))
    assert_allclose(gradient.u.reshape(4, -1).sum(1), 2 * 0.1476096256 * weights, rtol=1e-6)


def test_the_hinge_loss():
    control, objective = random_control(0), Objective(Hinge(), running=0.1)
    ends = replay(control, X)[:, 0]
    assert_allclose(
        Objective(Hinge())(control, X, Y), np.maximum(1 - (2 * Y - 1) * (ends - 1), 0).mean()
    )
    assert reluode.check_gradient(control, X, Y, objective).passed


@pytest.mark.slow
def test_all_three_train_together():
    start = Control.of(Damped(), {"u": jnp.zeros((4, 2))}, 0.05)
    trained, losses = reluode.optimise(
        start, X, Y, Objective(Hinge()), optimiser=optax.adam(0.5), steps=100, integrator=RK4()
    )
    # The flow is x·e^{−0.2} plus a shift that the control is free to choose.
    shifts = np.linspace(-3, 3, 6001)[:, None]
    least = np.maximum(1 - (2 * Y - 1) * (X[:, 0] * np.exp(-0.2) + shifts - 1), 0).mean(1).min()
    assert losses[-1] == pytest.approx(least, abs=1e-3)
    assert_array_equal(trained.durations, start.durations)
    result = reluode.train(
        X, np.where(Y, "b", "a"), start=start, loss=Hinge(), integrator=RK4(), steps=300
    )
    assert result.accuracy(X, np.where(Y, "b", "a")) == result.train_accuracy > 0.9


def test_optimise_returns_the_map_that_it_trained():
    start = Control.random(0, 3, 1, 2)
    for integrator in (reluode.Exact(), reluode.Euler(4)):
        options = {"optimiser": optax.sgd(0.0), "steps": 1, "integrator": integrator}
        trained, losses = reluode.optimise(start, X, Y, Hinge(), **options)
        assert_allclose(Objective(Hinge())(trained, X, Y), losses[0], rtol=1e-12)


@pytest.mark.slow
def test_steps_that_are_too_long_for_the_ode_are_no_flow():
    start = Control.of(Damped(), {"u": jnp.zeros((1, 2))}, 2.5)
    result = reluode.train(X, Y, start=start, integrator=RK4(), steps=25)
    assert not result.flow_check.is_flow and "trained through" in result.flow_check.checked
