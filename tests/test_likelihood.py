"""Log-determinants, and gradients of likelihoods, against Jacobians and closed forms."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import random_control
from scipy import integrate, stats

from reluode import (
    Control,
    Density,
    Diffrax,
    Euler,
    Exact,
    Field,
    Likelihood,
    ReluodeError,
    adjoint_grad,
    flow,
    flow_and_log_det,
    optimise,
)

slow = pytest.mark.slow
# Quantiles stand for a normal sample, without its noise.
NORMAL = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None]
PEAK = stats.norm.pdf(0)
X = np.random.default_rng(0).normal(size=(8, 2))


def neuron(b=0.0, unit=1.0):
    """It multiplies x + b by e where that is positive, so the mean log-determinant is P(x > −b)."""
    return Control.neurons([[1.0]], [[1.0]], jnp.array([b * unit]), 1.0)


def log_det(control, x, *args, **options):
    return flow_and_log_det(control, x, *args, **options)[1]


ROUTES = {
    "in the control": lambda b: log_det(neuron(b), NORMAL),
    "through the points": lambda b: log_det(neuron(), NORMAL + b),
    "in the control, point by point": lambda b: jax.vmap(lambda x: log_det(neuron(b), x))(NORMAL),
    "through the points, one by one": lambda b: jax.vmap(jax.jit(log_det), (None, 0))(
        neuron(), NORMAL + b
    ),
    "in small units": lambda b: log_det(neuron(b, 1e-9), 1e-9 * NORMAL),
    "with a far outlier": lambda b: log_det(neuron(b), np.r_[NORMAL, [[1e12]]]),
    "with a bandwidth": lambda b: jax.lax.map(
        lambda x: log_det(neuron(b), x, bandwidth=0.1), NORMAL
    ),
    "by the solver": lambda b: log_det(neuron(b), NORMAL[2::5], Diffrax(rtol=1e-6)),
}


@pytest.mark.parametrize(
    "route", [*list(ROUTES)[:4], *(pytest.param(name, marks=slow) for name in list(ROUTES)[4:])]
)
def test_the_gradient_has_its_boundary_term(route):
    value, slope = jax.jit(jax.value_and_grad(lambda b: ROUTES[route](b).mean()))(0.0)
    assert value == pytest.approx(0.5, abs=1e-3)
    assert slope == pytest.approx(PEAK, rel=0.03 if "solver" in route else 0.01)


def test_the_gradient_of_a_likelihood_is_that_of_its_integral():
    def cost(w, a, b):
        gain = np.expm1(a * w) / a

        def term(x):
            s = a * x + b
            return (stats.norm.logpdf(x + gain * max(s, 0)) + a * w * (s > 0)) * stats.norm.pdf(x)

        return -integrate.quad(term, -12, 12, points=[-b / a])[0]

    at = np.array([0.4, -1.5, 0.6])
    control = Control.neurons(at[None, :1], at[None, 1:2], at[2:], 1.0)
    value, gradient = adjoint_grad(control, NORMAL, None, Likelihood())
    expected = [(cost(*(at + h)) - cost(*(at - h))) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert value == pytest.approx(cost(*at), abs=1e-3)
    assert_allclose([gradient.params[name].item() for name in "wab"], expected, atol=3e-3)


@slow
def test_tables_keep_the_boundary_term_and_the_score():
    one = Control.neurons([[1.0]], [[1.0]], [0.0], 1.0).refine(32)
    slope = jax.grad(lambda b: log_det(one, NORMAL + b).mean())(0.0)
    assert slope == pytest.approx(PEAK, rel=0.01)
    score = -NORMAL * np.where(NORMAL > 0, np.e**2, 1)
    assert_allclose(Density(one).score(NORMAL), score, rtol=1e-12)
    assert_allclose(
        jax.vmap(jax.grad(Density(one).log_prob))(NORMAL[:, 0]), score[:, 0], rtol=1e-12
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_too_few_points_give_no_gradient_of_a_mean(mapped):
    def slope(n, **options):
        def each(x):
            return log_det(neuron(), x, **options)

        x = stats.norm.ppf((np.arange(n) + 0.5) / n)[:, None]
        return jax.jit(jax.grad(lambda b: (jax.vmap(each) if mapped else each)(x + b).mean()))(0.0)

    for n in 2, 15:
        with pytest.raises(ReluodeError, match="boundary term"):
            slope(n)
    assert slope(16) == pytest.approx(PEAK, rel=0.05)
    assert slope(15, bandwidth=0.5) == pytest.approx(PEAK, rel=0.05)


def test_few_points_keep_their_scores():
    density, x = Density(neuron()), NORMAL[100::400]
    score = -x * np.where(x > 0, np.e**2, 1)
    assert_allclose(density.score(x), score)
    assert_allclose(jax.jit(jax.vmap(jax.grad(density.log_prob)))(x[:, 0]), score[:, 0])


def test_what_would_be_biased_is_refused():
    with pytest.raises(ReluodeError, match="boundary term"):
        jax.grad(lambda b: log_det(neuron(b), NORMAL[:8]).mean())(0.0)
    with pytest.raises(ReluodeError, match="boundary term"):
        jax.vmap(jax.grad(lambda c, x: Density(c).log_prob(x)), (None, 0))(neuron(), NORMAL)
    leaky = random_control(0, activation=jax.nn.leaky_relu)
    with pytest.raises(ReluodeError, match="has branches"):
        jax.grad(lambda c: log_det(c, X).mean())(leaky)
    with pytest.raises(ReluodeError, match='scheme="ode"'):
        optimise(Control.random(0, 2, 1, 1), NORMAL, None, Likelihood(), optimiser=ADAM, steps=1)
    with pytest.raises(ReluodeError, match="Euler steps"):
        log_det(neuron(), NORMAL, Euler(4))
    with pytest.raises(ReluodeError, match="needs Diffrax"):
        log_det(leaky, X, Exact())
    with pytest.raises(ReluodeError, match="no targets"):
        Likelihood()(neuron(), NORMAL, NORMAL)
    with pytest.raises(ReluodeError, match="bandwidth"):
        Likelihood(bandwidth=-1)


@dataclass(frozen=True)
class Cubic(Field):
    amplitude = "u"

    def __call__(self, params, x):
        return -params["u"][:, None] * x**3

    def dimension(self, params):
        return params["u"].shape[-1]


@slow
def test_a_field_of_ones_own_against_its_closed_form():
    u = jnp.array([0.5, 2.0])

    def total(u):
        return log_det(Control.of(Cubic(), {"u": u[None]}, 1.0), X).sum()

    exact = jax.value_and_grad(lambda u: -1.5 * jnp.log1p(2 * u * X**2).sum())(u)
    for found, expected in zip(jax.value_and_grad(total)(u), exact, strict=True):
        assert_allclose(found, expected, rtol=1e-8)


@slow
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_wide_layers_against_the_jacobian(activation):
    control = random_control(3, width=3, activation=activation)
    ends, found = flow_and_log_det(control, X)
    steps = 1e-4 * np.array([np.eye(2), -np.eye(2), 0 * np.eye(2)])
    up, down, same = flow(control, X[:, None] + steps[:, None])
    assert_allclose(ends, same[:, 0], atol=1e-6)
    assert_allclose(found, np.linalg.slogdet((up - down) / 2e-4)[1], atol=1e-4)


@slow
def test_the_score_of_a_wide_layer_counts_the_time_of_crossing():
    density = Density(random_control(3, width=3)[:1])
    up, down = density.log_prob(X[:, None] + 1e-4 * np.array([np.eye(2), -np.eye(2)])[:, None])
    assert_allclose(density.score(X), (up - down) / 2e-4, rtol=1e-3, atol=1e-3)


ADAM = optax.adam(optax.cosine_decay_schedule(0.05, 600))


def two_modes(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(2000, 2)) * [0.3, 1] + rng.choice([-1, 1], (2000, 1)) * [1, 0]


def gain_over_a_gaussian(control):
    """In nats, on new rows. The true law gains 0.56."""
    x, fresh = two_modes(0), two_modes(1)
    gaussian = stats.multivariate_normal(x.mean(0), np.cov(x.T))
    return Density(control).log_prob(fresh).mean() - gaussian.logpdf(fresh).mean()


@slow
def test_optimise_learns_two_modes():
    start = Control.random(0, 24, 1, 2, scheme="ode")
    settings = {"optimiser": ADAM, "steps": 600, "batch_size": 256, "key": 0}
    control, _ = optimise(start, two_modes(0), objective=Likelihood(), **settings)
    assert gain_over_a_gaussian(control) > 0.35


@slow
@pytest.mark.parametrize(("bandwidth", "low", "high"), [(None, 0.35, 0.6), (0, -np.inf, 0.1)])
def test_a_loop_of_ones_own_learns_two_modes_only_with_the_term(bandwidth, low, high):
    x, control = two_modes(0), Control.random(1, 24, 1, 2, scheme="ode")

    @jax.jit
    def step(control, state):
        loss = jax.grad(lambda c: -Density(c).log_prob(x, bandwidth=bandwidth).mean())
        updates, state = ADAM.update(loss(control), state)
        return optax.apply_updates(control, updates), state

    state = ADAM.init(control)
    for _ in range(600):
        control, state = step(control, state)
    assert low < gain_over_a_gaussian(control) < high
