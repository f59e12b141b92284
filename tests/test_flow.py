import diffrax
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import arrays, precise, random_control, replay
from scipy.integrate import solve_ivp

from reluode import Control, Diffrax, Euler, Exact, ReluodeError, flow, flow_and_log_det
from reluode._base.special import exprel
from reluode.verify.replay import replay as enclose

X = np.random.default_rng(0).normal(size=(6, 2))


def by_scipy(control, x, sigma):
    for w, a, b, t in zip(*arrays(control), strict=True):

        def velocity(_, z, w=w, a=a, b=b):
            return (sigma(z.reshape(X.shape) @ a.T + b) @ w).ravel()

        x = solve_ivp(velocity, (0, t), x.ravel(), "DOP853", rtol=1e-12, atol=1e-12).y[:, -1]
    return x.reshape(X.shape)


@pytest.mark.parametrize(
    ("activation", "sigma", "width"),
    [
        ("relu", lambda s: s * (s > 0), 1),
        ("relu", lambda s: s * (s > 0), 3),
        ("tanh", np.tanh, 3),
        (jnp.sin, np.sin, 2),
    ],
)
def test_default_flow_is_the_ode(activation, sigma, width):
    control = random_control(1, width=width, activation=activation)
    assert_allclose(flow(control, X), by_scipy(control, X, sigma), atol=1e-7)
    assert_allclose(jax.jit(flow)(control, X), flow(control, X), atol=1e-12)


@pytest.mark.parametrize("z", [0, 1e-12, -1e-5, 0.3, -0.999, 1.001, -40, 30, -800])
def test_exprel_and_two_derivatives(z):
    f = exprel
    for order in range(3):
        exact = mpmath.hyp1f1(order + 1, order + 2, z) / (order + 1)  # ∫₀¹ sⁿ e^{zs} ds
        assert_allclose(f(jnp.float64(z)), float(exact), rtol=1e-13)
        f = jax.grad(f)


def test_frozen_point_under_an_overflowing_expansion():
    control = Control.neurons([[800.0, 0]], [[1.0, 0]], [0.0])
    x = jnp.array([-1.0, 2.0])
    assert (flow(control, x) == x).all()
    gradients = jax.grad(lambda c, x: flow(c, x).sum(), (0, 1))(control, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert flow(control, -x)[0] == np.inf


def test_tiny_rate_over_a_long_time():
    control = Control.neurons([[1e-15, 0]], [[1.0, 0]], [0.0], 1e15)
    assert_allclose(flow(control, [1.0, 0.0]), [np.e, 0], rtol=1e-15)


def test_a_point_on_the_hyperplane_is_frozen_to_first_order():
    control = Control.neurons([[1.0, 2]], [[1.0, 0]], [0.0])
    for integrator in (Exact(), Euler()):
        assert (
            jax.jacobian(lambda x, i=integrator: flow(control, x, i))(jnp.zeros(2)) == np.eye(2)
        ).all()


def test_linear_system_with_a_stepped_input():
    u = np.array([1, 0.5, -0.5, 0.3])
    # y′ = u − y is one neuron with the identity as its activation.
    control = Control.neurons(np.ones((4, 1)), -np.ones((4, 1)), u, 1.0, activation=lambda s: s)
    assert_allclose(flow(control, [0.0]), [0.1476096256], atol=2e-10)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [49, 72, 100])
@pytest.mark.parametrize("integrator", [Exact(), Euler(3), Diffrax()])
def test_every_step_reads_its_own_layer(layers, integrator):
    speeds = np.arange(layers) ** 2.0
    control = Control.neurons(np.outer(speeds, [1, 0]), np.zeros((layers, 2)), np.ones(layers))
    path = flow(control, np.zeros(2), integrator, trajectory=True)
    assert_allclose(path[:, 0], np.append(0, np.cumsum(speeds)) / layers, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("integrator", "width"), [(Exact(), 1), (Euler(2), 3), (Diffrax(), 2)])
def test_transformations(integrator, width):
    options = {"width": width, "activation": "relu" if width == 1 else "tanh"}
    control, tangent = random_control(3, **options), random_control(4, **options)

    def along(t):
        moved = jax.tree.map(lambda p, v: p + t * v, control, tangent)
        return jnp.sin(flow(moved, X + t, integrator)).sum()

    f, h = jax.jit(along), 1e-4
    slope, curvature = (f(h) - f(-h)) / (2 * h), (f(h) - 2 * f(0.0) + f(-h)) / h**2
    assert_allclose(jax.jvp(along, (0.0,), (1.0,))[1], slope, rtol=1e-5)
    assert_allclose(jax.hessian(along)(0.0), curvature, rtol=1e-4)
    if width != 2:  # reverse over reverse through a solver takes long to compile
        assert_allclose(jax.grad(jax.grad(along))(0.0), curvature, rtol=1e-4)

    timed = jax.jit(lambda t: flow(control.replace(durations=t), X, integrator).sum())
    steps = 1e-5 * np.eye(4)
    central = [(timed(control.durations + e) - timed(control.durations - e)) / 2e-5 for e in steps]
    assert_allclose(jax.grad(timed)(control.durations), central, rtol=1e-5, atol=1e-8)

    batch = jax.tree.map(lambda *v: jnp.stack(v), control, tangent)
    both = jax.vmap(lambda c: jax.vmap(lambda x: flow(c, x, integrator))(X))(batch)
    assert_allclose(both, [flow(c, X, integrator) for c in (control, tangent)], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "adjoint", [diffrax.RecursiveCheckpointAdjoint(), diffrax.BacksolveAdjoint()]
)
def test_chosen_solver_and_adjoint(adjoint):
    control = random_control(5)
    gradients = [
        jax.grad(lambda c, i=i: flow(c, X, i).sum())(control)
        for i in (Exact(), Diffrax(diffrax.Dopri5(), adjoint))
    ]
    jax.tree.map(lambda g, h: assert_allclose(g, h, atol=1e-7), *gradients)


def test_a_failed_solve_is_nan_and_spoils_no_other_point():
    control = Control.neurons([[1.0]], [[1.0]], [0.0], activation=jnp.square)
    assert_allclose(flow(control, [[2.0], [0.5]]), [[np.nan], [1.0]], rtol=1e-8)


def test_log_det_and_shapes():
    control = random_control(6, d=3)
    x = np.random.default_rng(1).normal(size=(2, 5, 3))
    y, log_det = flow_and_log_det(control, x)
    jacobians = jax.vmap(jax.jacobian(lambda z: flow(control, z)))(x.reshape(-1, 3))
    assert_allclose(log_det.ravel(), np.linalg.slogdet(jacobians)[1], atol=1e-12)
    path = flow(control, x, trajectory=True)
    assert path.shape == (5, 2, 5, 3)
    assert_allclose(path[np.array([0, 2, 4])], [x, flow(control[:2], x), y], atol=1e-13)


def test_closed_form_never_runs_on_a_coupled_layer():
    coupled = random_control(7, width=2)
    with pytest.raises(ReluodeError, match="layer 0 has no closed form"):
        flow(coupled, X, Exact())
    exact = jax.jit(lambda c: flow(c, X, Exact()))
    assert np.isnan(exact(coupled)).all()

    diagonal = Control.neurons([np.diag([0.5, -2])], [np.eye(2)], [[0.3, 1]])
    assert_allclose(exact(diagonal), flow(diagonal, X, Diffrax()), atol=1e-8)
    with pytest.raises(ReluodeError, match="no derivative"):
        jax.grad(lambda c: exact(c).sum())(diagonal)
    timed = jax.grad(lambda t: flow(diagonal.replace(durations=t), X, Exact()).sum())
    assert_allclose(
        timed(diagonal.durations),
        (np.maximum(exact(diagonal) + diagonal.b, 0) @ diagonal.w[0]).sum(),
    )


def test_nearly_orthogonal_is_not_orthogonal():
    a, u = np.array([np.sin(1), np.cos(1)]), np.array([np.cos(1), -np.sin(1)])
    control = Control.neurons([1.1e10 * u], [a], [3.0])
    assert_allclose(flow(control, X), precise(control, X).astype(float), rtol=1e-14)
    with pytest.raises(ReluodeError, match="do not commute"):
        flow(Control.neurons([[1.1e10 * u, -0.7e10 * u]], [[a, a]], [[3.0, 2.0]]), X, Exact())


@pytest.mark.parametrize("seed", range(8))
def test_runs_of_shears_and_their_enclosure(seed):
    rng = np.random.default_rng(seed)
    v = rng.integers(-(2**30), 2**30, 60) / 2**10
    shears = Control.neurons(
        np.outer(v, [3, -5]), np.tile([5, 3], (60, 1)), rng.normal(size=60), rng.random(60)
    )
    control = random_control(seed, layers=2).concatenate(shears)
    x = np.vstack([X, [[0, -shears.b[3, 0] / 3]]])
    truth = precise(control, x)
    centre, radius = enclose(control, x)
    assert (abs(truth - centre) <= radius).all()
    assert_allclose(flow(control, x), truth.astype(float), rtol=1e-11)
    assert_allclose(jax.jit(lambda x: flow(control, x))(x), centre, rtol=1e-11)


@pytest.mark.parametrize("seed", range(20))
def test_enclosure_of_general_neurons(seed):
    control = random_control(seed, layers=12, d=3).rescale(1).replace(durations=jnp.full(12, 0.3))
    x = np.random.default_rng(seed).normal(size=(5, 3))
    centre, radius = enclose(control, x)
    assert (abs(precise(control, x) - centre) <= radius).all()
    assert_allclose(centre, replay(control, x), rtol=1e-9)


def test_float32_stays_float32():
    control = jax.tree.map(lambda v: v.astype("float32"), random_control(8))
    for integrator in (Exact(), Euler(2000), Diffrax()):
        y = flow(control, X.astype("float32"), integrator)
        assert y.dtype == np.float32
        assert_allclose(y, replay(control, X), atol=1e-3)


def test_refusals():
    with pytest.raises(ReluodeError, match="dimension 2"):
        flow(random_control(0), np.ones((2, 3)))
    with pytest.raises(ReluodeError, match="tanh has no closed-form"):
        flow(random_control(0, activation="tanh"), X, Exact())
