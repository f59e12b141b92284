import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from oracles import random_control

from reluode import (
    Control,
    Diffrax,
    Euler,
    Exact,
    Logistic,
    Loss,
    Objective,
    ReluodeError,
    Squared,
    adjoint_grad,
    flow,
)


def problem(loss, d=2, n=17):
    rng = np.random.default_rng(d + n)
    y = (
        rng.integers(loss.classes, size=n)
        if isinstance(loss, Logistic)
        else rng.normal(size=(n, d))
    )
    return rng.normal(size=(n, d)), y


def assert_is_autodiff(control, x, y, objective, integrator, tolerance=1e-12):
    value, gradient = adjoint_grad(control, x, y, objective, integrator)
    reference = jax.jit(jax.value_and_grad(lambda c: objective(c, x, y, integrator)))(control)
    for ours, theirs in zip(
        jax.tree.leaves((value, gradient)), jax.tree.leaves(reference), strict=True
    ):
        assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def huber(x, y):
    return jnp.sqrt(1 + (x - y) ** 2).sum()


@pytest.mark.parametrize(
    ("activation", "width", "d", "n", "objective", "integrator"),
    [
        ("relu", 1, 1, 17, Objective(), Euler()),
        ("relu", 12, 10, 17, Objective(Logistic(5), 0.7, 0.1, 0.2), Euler()),
        ("relu", 8, 2, 4101, Objective(Squared(), running=0.3), Euler()),
        ("tanh", 8, 2, 17, Objective(l2=0.01), Euler()),
        ("tanh", 3, 9, 300, Objective(huber, 0.5, running_loss=Squared()), Euler(3)),
        ("sigmoid", 2, 3, 17, Objective(Squared(), l1=0.1), Euler()),
        ("softplus", 9, 3, 17, Objective(Logistic(3), 1.0), Euler()),
        (jax.nn.gelu, 4, 2, 17, Objective(running=2.0), Euler(2)),
        ("relu", 1, 2, 17, Objective(), Exact()),
        ("relu", 1, 12, 17, Objective(Logistic(4), 0.4, 0.1, 0.1), Exact()),
        ("relu", 1, 3, 1500, Objective(Squared(), 0.4), Exact()),
    ],
)
def test_adjoint_is_autodiff(activation, width, d, n, objective, integrator):
    control = random_control(d, 5, width, d, activation=activation).pad(6)
    assert_is_autodiff(control, *problem(objective.loss, d, n), objective, integrator)


@pytest.mark.parametrize("integrator", [Euler(), Exact()])
def test_delicate_layers(integrator):
    """A shear, a deep contraction, an overflowing frozen layer, and a point on each hyperplane."""
    w, a = [[2.0, 0], [0, -40], [800, 0]], [[0.0, 1], [0, 1], [1, 0]]
    control = Control.neurons(w, a, [0, 0, -1e3], 1.0)
    x, y = np.array([[0.3, 0.0], [0.5, 1.0], [-1, -1]]), np.ones((3, 2))
    assert_is_autodiff(control, x, y, Objective(Squared()), integrator)


def test_duplicating_the_sample_changes_nothing_and_vmap_works():
    control, objective = random_control(0, width=3, scheme="euler"), Objective(running=0.5, l2=0.1)
    x, y = problem(Logistic())
    once, twice = (
        ravel_pytree(adjoint_grad(control, np.tile(x, (k, 1)), np.tile(y, k), objective))[0]
        for k in (1, 2)
    )
    assert_allclose(once, twice, rtol=1e-12, atol=1e-15)
    values = jax.vmap(
        lambda alpha: adjoint_grad(control, x, y, Objective(running=0.5, l2=alpha))[0]
    )(jnp.array([0.1, 1]))
    assert_allclose(values[0], once[0])


def test_small_logistic_losses_do_not_cancel():
    rest = Control.neurons([[0.0]], [[0.0]], [0.0])
    assert_allclose(Objective()(rest, [[1 + 23 / 4]], [1]), np.log1p(np.exp(-23)), rtol=1e-14)


@pytest.mark.slow
def test_continuous_adjoint_is_the_limit_of_the_discrete_one():
    control, (x, y) = random_control(1, width=3, activation="tanh"), problem(Logistic())
    objective = Objective(running=0.5, l2=0.1)
    limit, coarse, fine = (
        ravel_pytree(adjoint_grad(control, x, y, objective, i))[0]
        for i in (Diffrax(), Euler(200), Euler(400))
    )
    assert np.linalg.norm(coarse - limit) / np.linalg.norm(fine - limit) == pytest.approx(
        2, abs=0.02
    )
    assert_allclose(2 * fine - coarse, limit, atol=1e-5)


CONTROL, (X, Y) = random_control(2, width=3, activation="tanh", scheme="euler"), problem(Logistic())


def test_refusals():
    with pytest.raises(ReluodeError, match="width 1"):
        adjoint_grad(random_control(0, width=2), X, Y, integrator=Exact())
    with pytest.raises(ReluodeError, match="-1 is not a class"):
        adjoint_grad(CONTROL, X, 2 * Y - 1)
    with pytest.raises(ReluodeError, match="N targets"):
        adjoint_grad(CONTROL, X, Y[:3])


def test_a_loss_that_gives_a_column_is_counted_once():
    class Column(Loss):
        def values(self, x, y):
            return (x[0] - y)[:, None] ** 2

    control, x, y = Control.random(0, 2, 2, 2), np.arange(10.0).reshape(5, 2), np.ones(5)
    truth = ((np.asarray(flow(control, x))[:, 0] - 1) ** 2).mean()
    for loss in (lambda state, target: (state[:1] - target) ** 2, Column()):
        assert adjoint_grad(control, x, y, loss)[0] == pytest.approx(truth, rel=1e-13)
    with pytest.raises(ReluodeError, match="one number for each"):
        adjoint_grad(control, x, y, lambda state, target: (state - target) ** 2)
