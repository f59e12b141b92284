import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import cli_json, random_control

from reluode import Control, Objective, ReluodeError, adjoint_grad, check_gradient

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


@pytest.mark.slow
def test_command():
    for options in ([], ["--integrator", "exact"]):
        figures = cli_json("gradcheck", *options)
        assert figures["passed"] and figures["max_relative_error"] < 1e-12


P = np.array([0.7, -1.3, 2.1])


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize("offset", [1e6, 1e12, 1e30, np.inf, np.nan])
def test_a_huge_offset_passes_no_wrong_gradient(xp, offset):
    def function(p):
        return offset + xp.sum(xp.asarray(p) ** 2)

    for claim in (-2 * P, 0 * P, 2.01 * P):
        assert not check_gradient(function, P, claim).passed
    right = check_gradient(function, P, 2 * P)
    assert right.passed == (np.isfinite(offset) if xp is jnp else offset == 1e6)
    assert right.max_relative_error < 1e-4 if right.passed else "rounding" in right.reason


def test_differences_see_through_an_offset_when_autodiff_is_the_claim():
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda tangent, _, p: -2 * p * tangent)

    def function(p):
        return 1e12 + square(p).sum()

    assert not check_gradient(function, P, jax.grad(function)).passed


@pytest.mark.parametrize("seed", range(30))
def test_only_the_right_gradient_passes_in_any_units(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-12, 13, (2, 3) if seed % 2 else ())
    height, offset = 10.0 ** rng.integers(-30, 30), 10.0 ** rng.integers(6)
    z = rng.uniform(0.2, 1.2, (2, 3))

    def function(p):
        return height * (offset + np.sin(np.asarray(p) / units).sum())

    right = height * np.cos(z) / units
    check = check_gradient(function, z * units, right)
    assert check.passed and check.max_relative_error < 1e-4
    for factor in (-1, 0, 1.01, np.nan, np.inf):
        wrong, (row, column) = right.copy(), rng.integers((2, 3))
        wrong[row, column] *= factor
        assert check_gradient(function, z * units, wrong).faults == [("params", row)]


@pytest.mark.parametrize("xp", [jnp, np])
def test_zero_gradients(xp):
    def bowl(p):
        return 1 + xp.sum(xp.asarray(p) ** 2)

    assert check_gradient(bowl, 0 * P, 0 * P).passed
    assert not check_gradient(bowl, 0 * P, 1e-20 * P).passed
    assert not check_gradient(bowl, 1e-9 * P, 0 * P).passed
    assert not check_gradient(lambda p: xp.abs(xp.asarray(p)).sum(), 0 * P, 0 * P).passed
    assert check_gradient(lambda p: xp.exp(xp.asarray(p)[0]), P, [1, 0, 0] * np.exp(P)).passed


def test_a_cancelled_offset_is_no_zero_gradient():
    for offset in (1e12, 1e30):
        check = check_gradient(lambda p, c=offset: (c + np.sum(np.asarray(p) ** 2)) - c, P, 0 * P)
        assert not check.passed


@pytest.mark.parametrize("size", [1.0, 3000.0])
def test_a_right_adjoint_passes_behind_a_change_of_units(size):
    rng = np.random.default_rng(0)
    w, a = rng.normal(size=(2, 3, 12, 2))
    b = rng.normal(size=(3, 12))
    # The first layer divides x¹ by the size, with a pair of opposite neurons.
    w[0], a[0], b[0] = 0, 0, 0
    w[0, :2, 0], a[0, :2, 0] = [1 - size, size - 1], [1 / size, -1 / size]
    w[1:] /= 12
    control = Control.neurons(w, a, b, durations=1.0, scheme="euler")
    x, y = rng.normal(size=(150, 2)) * [size, 1], rng.integers(2, size=150)
    objective = Objective(running=0.3)
    check = check_gradient(control, x, y, objective)
    assert check.passed and (size > 1 or check.reason.endswith("differences"))
    assert not check_gradient(control, x, y, objective, gradient=lambda c, x, y: c).passed


def test_with_every_row_at_a_kink_only_autodiff_judges():
    control = Control.neurons([[1.0, 1]] * 2, [[1.0, 0], [0, 1]], [0, 5], scheme="euler")
    x = X * [0, 1]
    check = check_gradient(control, x, Y)
    assert check.passed and len(check.kinks) == 17 and check.reason.endswith("with autodiff")
    assert np.isnan([cell.differences for cell in check.cells]).all()
    assert not check_gradient(control, x, Y, gradient=lambda c, x, y: c).passed


def test_the_result_pickles_and_passes_through_jit():
    check = pickle.loads(pickle.dumps(check_gradient(jnp.sum, P, np.ones(3))))
    assert check.ok and jax.jit(lambda c: c.max_relative_error + c.ok)(check) == 1


def test_refusals():
    with pytest.raises(ReluodeError, match="one number"):
        check_gradient(jnp.sin, P, P)
    with pytest.raises(ReluodeError, match="no parameters"):
        check_gradient(jnp.sum, P[:0], P[:0])
    with pytest.raises(ReluodeError, match="tolerance"):
        check_gradient(jnp.sum, P, P, tolerance=np.inf)
