import jax.numpy as jnp
import numpy as np
import pytest
from oracles import cli_json, random_control

from reluode import Objective, adjoint_grad, check_gradient

CONTROL = random_control(2, width=3, activation="tanh", scheme="euler")
RNG = np.random.default_rng(19)
Y, X = RNG.integers(2, size=17), RNG.normal(size=(17, 2))


@pytest.mark.parametrize(
    ("block", "fault", "layers"),
    [
        ("a", lambda g: g.at[2].multiply(-1), [2]),
        ("w", lambda g: g.at[1:].set(g[:-1]), [1, 2, 3]),
        ("b", lambda g: g / CONTROL.durations[:, None], [0, 1, 2, 3]),
        ("w", lambda g: g.at[3, 1, 0].set(jnp.nan), [3]),
    ],
    ids=["sign", "shifted index", "dropped h", "nan"],
)
def test_planted_faults_are_caught_and_located(block, fault, layers):
    def faulty(control, x, y):
        gradient = adjoint_grad(control, x, y)[1]
        return gradient.replace(params={**gradient.params, block: fault(gradient.params[block])})

    check = check_gradient(CONTROL, X, Y, gradient=faulty)
    assert not check.passed and not check.slope > 1.2
    assert check.faults == [(block, layer) for layer in layers]


def test_the_true_adjoint_passes():
    check = check_gradient(CONTROL.pad(5), X, Y, Objective(running=0.2, l1=0.1))
    assert check.passed and check.max_relative_error < 1e-12
    assert check.slope == pytest.approx(2, abs=0.05)


def test_points_at_a_kink_are_flagged_and_do_not_fail_the_check():
    control, x = random_control(3, width=2, scheme="euler"), X.copy()
    a, b = control.a[0, 1], control.b[0, 1]
    x[5] = -b * a / (a @ a)
    check = check_gradient(control, x, Y)
    assert check.passed and check.kinks == (5,)


@pytest.mark.parametrize("xp", [jnp, np])
def test_a_users_own_function(xp):
    params = {"m": np.arange(6.0).reshape(3, 2), "s": 0.3}

    def function(p):
        return xp.sin(xp.asarray(p["m"])).sum() * p["s"]

    right = {"m": 0.3 * np.cos(params["m"]), "s": np.sin(params["m"]).sum()}
    assert check_gradient(function, params, right).passed
    wrong = {**right, "m": right["m"] * [[1], [1.001], [1]]}
    assert check_gradient(function, params, lambda _: wrong).faults == [("m", 1)]


def test_command():
    for options in ([], ["--integrator", "exact"]):
        figures = cli_json("gradcheck", *options)
        assert figures["passed"] and figures["max_relative_error"] < 1e-12
