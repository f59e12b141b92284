"""Solver flows and all their derivatives against closed forms, in any units."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from reluode import (
    Control,
    Diffrax,
    Objective,
    ReluodeError,
    Squared,
    VectorFields,
    adjoint_grad,
    flow,
    polynomial_fields,
)

TOLERANCE = {"float64": 1e-7, "float32": 2e-3}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def second_coordinate(x, _):
    return x[1]


def saturating(k, v, centre, units):
    """z′ = −k tanh z and x₂′ = v tanh z, for z = (x₁ − centre)/units₁ and x₂ in units₂."""
    w, a = jnp.stack([-k, v]) * units, jnp.stack([1 / units[0], 0 * k])
    return Control.neurons(w[None], a[None], (-centre / units[0])[None], activation="tanh")


@jax.jit
def saturating_by_library(k, centre, z, units):
    """z(1), ∂z(1)/∂z(0) by jvp and by vjp, and ∂x₂(1)/∂v by the adjoint, all without units."""
    control, x = saturating(k, jnp.ones_like(k), centre, units), jnp.stack([z, 0 * z]) * units
    x = x.at[0].add(centre)
    (end, _), (forward, _) = jax.jvp(
        lambda x: flow(control, x), (x,), (jnp.eye(2, dtype=x.dtype)[0],)
    )
    reverse = jax.grad(lambda x: flow(control, x)[0])(x)[0]
    adjoint = adjoint_grad(control, x[None], x[:1], Objective(second_coordinate))[1].w[0, 0, 1]
    return (end - centre) / units[0], forward, reverse, adjoint


def saturating_by_formula(k, z):
    with mpmath.workdps(60):
        k, z = mpmath.mpf(float(k)), mpmath.mpf(float(z))
        end = mpmath.asinh(mpmath.sinh(z) * mpmath.exp(-k))
        slope = mpmath.cosh(z) * mpmath.exp(-k) / mpmath.cosh(end)
        return np.array([end, slope, slope, (z - end) / k], float)


def saturating_case(k, centre, z, units, dtype="float64"):
    return np.array(saturating_by_library(*(np.array(v, dtype) for v in (k, centre, z, units))))


@pytest.mark.slow
def test_the_gradient_at_a_rest_point():
    assert_allclose(saturating_case(10, 0, 0, [1, 1]), [0, np.exp(-10), np.exp(-10), 0], rtol=1e-8)


@pytest.mark.slow
def test_the_adjoint_of_a_contracting_layer():
    truth = (1 - np.arcsinh(np.sinh(1) * np.exp(-30))) / 30
    assert_allclose(saturating_case(30, 0.5, 1, [1, 1])[3], truth, rtol=1e-9)


@pytest.mark.slow
@dtypes
def test_at_and_near_a_rest_point_in_any_units(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        k = rng.choice([-20, -5, 0.3, 10, 20 if dtype == "float32" else 40])
        z, units = rng.choice([0, 1e-9, -1e-4, 0.5, 3]), 10.0 ** rng.integers(-12, 13, 2)
        found, truth = saturating_case(k, 0, z, units, dtype), saturating_by_formula(k, z)
        assert_allclose(found, truth, rtol=TOLERANCE[dtype], err_msg=f"{k}, {z}, {units}")


@pytest.mark.slow
@pytest.mark.parametrize("z", [2.0**-20, 2.0**-30])
def test_leaving_a_rest_point_that_is_not_the_origin(z):
    """The end is that of a start within 100 roundings of the given one."""
    found, truth = saturating_case(-12, 0.5, z, [1, 1]), saturating_by_formula(-12, z)
    assert_allclose(found, truth, rtol=1e-8 + 1e-14 / z)


@pytest.mark.slow
@dtypes
@pytest.mark.parametrize("k", [300, 3e4])
def test_stiff_layers(k, dtype):
    found, truth = saturating_case(k, 0.5, 1, [1, 1], dtype), saturating_by_formula(k, 1)
    assert_allclose(found[:3], 0, atol=np.finfo(dtype).eps * 50)
    assert_allclose(found[3], truth[3], rtol=TOLERANCE[dtype])


@jax.jit
def turned(u, x):
    fields = polynomial_fields(["-x2, x1", "x1, -x2"])
    along = functools.partial(flow, Control.affine(fields, u[None]))
    return along(x), jax.jacfwd(along)(x)


@pytest.mark.slow
@dtypes
@pytest.mark.parametrize("size", [0, 1e-12, 1e-9, 1e-5, 1, 1e12])
def test_linear_flows_in_any_units(size, dtype):
    for u in ([2 * np.pi, 0], [3, 5], [40, 1]):
        u, x = np.array(u, dtype), np.array([size, 0], dtype)
        truth = scipy.linalg.expm(np.array([[u[1], -u[0]], [u[0], -u[1]]], float))
        (end, jacobian), error = turned(u, x), TOLERANCE[dtype] * np.abs(truth).max()
        assert end.dtype == dtype
        assert_allclose(end, truth @ x, rtol=0, atol=error * size)
        assert_allclose(jacobian, truth, rtol=0, atol=error)


@pytest.mark.slow
def test_an_idle_neuron_has_the_right_gradient():
    """The path is a straight line, which one step follows exactly, but tanh along it is not."""
    control = Control.neurons([[[2.0], [0]]], [[[0], [30.0]]], [[40, 0]], activation="tanh")
    gradient = jax.grad(lambda c: flow(c, [-0.7])[0])(control).w[0, 1, 0]
    assert_allclose(gradient, np.log(np.cosh(39) / np.cosh(21)) / 60, rtol=1e-8)


def test_a_velocity_that_is_mostly_rounding():
    fields = VectorFields(
        [lambda x: jnp.stack([jnp.exp(x[0]) - 1, 0.3 * x[0] - 0.1 * (3 * x[0])])], 2
    )
    x = np.array([[1e-12, 0], [0.3, 0]])
    end = flow(Control.affine(fields, [[1.0]]), x)
    assert_allclose(end[:, 0], -np.log1p(np.e * np.expm1(-x[:, 0])), rtol=1e-3)
    assert_allclose(end[:, 1], 0, atol=1e-15)


@pytest.mark.slow
def test_a_derivative_in_what_a_field_closes_over():
    def end(k):
        return flow(Control.affine(VectorFields([lambda x: -k * x], 1), [[1.0]]), [2.0])[0]

    assert_allclose(jax.grad(end)(3.0), -2 * np.exp(-3), rtol=1e-8)


@pytest.mark.parametrize("solver", [diffrax.Heun(), diffrax.Kvaerno5()], ids=["Heun", "implicit"])
def test_other_solvers(solver):
    control = Control.neurons([[-1.0]], [[1.0]], [0.0], activation="tanh")
    assert_allclose(flow(control, [1.0], Diffrax(solver)), 0.419885, atol=5e-7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"max_steps": 0}, "max_steps"),
        ({"rtol": -1}, "negative"),
        ({"solver": diffrax.Euler()}, "no error estimate"),
        ({"solver": diffrax.Tsit5}, "such as diffrax.Tsit5()"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ReluodeError, match=cause):
        Diffrax(**options)


@pytest.mark.parametrize("band", [1 / 16, 1 / 1024])
def test_no_step_skips_a_band_where_neurons_do_not_cancel(band):
    w = [[1.0, 0], [0, 1 / band**2], [0, -2 / band**2], [0, 1 / band**2]]
    control = Control.neurons([w], [[[0, 0], *[[1, 0]] * 3]], [[1, band - 0.5, -0.5, -0.5 - band]])
    assert_allclose(flow(control, np.c_[np.linspace(-0.3, 0.3, 7), np.ones(7)])[:, 1], 2, rtol=1e-4)


@pytest.mark.slow
def test_many_points_are_solved_in_chunks_with_their_own_targets():
    """For x′ = u the path is straight, so the running cost has a closed form."""
    x, y = np.random.default_rng(0).normal(size=(2, 1300, 2))
    fields = VectorFields([lambda x: 0 * x + 1], 2)
    objective = Objective(Squared(), running=1.0)

    def solved(x):
        return objective(Control.affine(fields, [[1.0]], 1.0), x, y, Diffrax())

    def exact(x):
        miss = x - y
        return ((miss + 1) ** 2 + miss**2 + miss + 1 / 3).sum(1).mean()

    for ours, truth in zip(*(jax.value_and_grad(f)(x) for f in (solved, exact)), strict=True):
        assert_allclose(ours, truth, rtol=1e-8, atol=1e-12)
