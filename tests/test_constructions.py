import itertools
import math
from collections import Counter
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli_json, precise, replay, strips
from sklearn import datasets as tables

import reluode
from reluode import (
    Control,
    Diffrax,
    Exact,
    ReluodeError,
    certify,
    classify,
    datasets,
    flow,
    interpolate,
    probability,
)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def round_trip(model, x, tmp_path):
    reluode.save(tmp_path / "c.npz", model)
    assert_array_equal(reluode.load(tmp_path / "c.npz").predict(x), model.predict(x))


@pytest.mark.parametrize(
    ("n", "d", "width"), [(200, 2, 1), (200, 5, 3), (1, 2, 1), (2, 3, 1), (20, 21, 1), (12, 40, 5)]
)
def test_interpolation(n, d, width, tmp_path):
    x, y = uniform(2, n, d)
    result = interpolate(x, y, width=width, horizon=3)
    assert result.layers <= (1 if d > n > 1 else 2) * math.ceil(n / width)
    assert result.control.horizon == pytest.approx(3)
    assert abs(precise(result.control, x[:12]) - y[:12]).max() <= result.error <= 1e-6
    assert_allclose(replay(result.control, x), y, atol=1e-6)
    round_trip(result, x, tmp_path)


def test_interpolating_a_grid_in_mixed_units_from_the_command_line(tmp_path):
    x = np.indices((4, 4, 3)).reshape(3, -1).T * [1e3, 1, 1e-3]
    y = np.random.default_rng(0).permutation(x)
    np.save(tmp_path / "a.npy", x), np.save(tmp_path / "b.npy", y)
    figures = cli_json(
        "interpolate",
        tmp_path / "a.npy",
        tmp_path / "b.npy",
        "--width",
        4,
        "--out",
        tmp_path / "c.npz",
    )
    assert (figures["layers"], figures["switches"]) == (24, 23)
    assert (
        abs(precise(reluode.load(tmp_path / "c.npz").control, x) - y) <= [1e-3, 1e-6, 1e-9]
    ).all()


def test_interpolation_past_float64_gives_the_error_reached():
    with pytest.raises(ReluodeError, match="error reached is"):
        interpolate(*uniform(2, 50, 2), tolerance=1e-17)


def test_open_sets(tmp_path):
    regions = {
        "a": reluode.Ball([5, 5], 0.01),
        "b": reluode.Box([0, 0], [1, np.inf]),
        "c": reluode.HalfSpace([-1, 0], 3),
    }
    x, y = uniform(30, 2), np.array(list("abc") * 10)
    result = reluode.classify_into(x, y, regions, width=2)
    a, b, c = (precise(result.control, x[y == label]).astype(float) for label in "abc")
    assert (
        (np.hypot(*(a - 5).T) < 0.01).all()
        and (b > 0).all()
        and (b[:, 0] < 1).all()
        and (c[:, 0] < -3).all()
    )
    assert_array_equal(result.predict(x), y)
    assert certify(result, x, y).proved and len(certify(result, x, np.roll(y, 1)).wrong) == 30
    round_trip(result, x, tmp_path)


@pytest.mark.parametrize(
    ("n", "others", "d"), [(30, 30, 2), (31, 90, 3), (100, 100, 10), (5, 9, 20), (2000, 2000, 50)]
)
def test_clusters_meet_their_bound(n, others, d):
    x, y = uniform(n + others, d), np.arange(n + others) < n
    result = classify(x, y, "clusters")
    assert result.switches <= 3 * math.ceil(n / d)
    assert_array_equal(replay(result.control, x)[:, 0] > 1, y)
    assert certify(result, x[::40], y[::40]).proved


@pytest.mark.parametrize("width", [1, 3])
def test_clusters_out_of_general_position(width):
    grid, cube = (
        np.indices((9, 9)).reshape(2, -1).T,
        np.array(list(itertools.product([0, 1], repeat=6))),
    )
    cases = [
        (grid, grid.sum(1) % 3),
        (cube, cube.sum(1) % 2),
        (grid[:9], grid[:9, 1] % 2),
        tables.load_wine(return_X_y=True),
    ]
    for x, y in cases:
        result = classify(x, y, "clusters", width=width)
        assert_array_equal(strips(replay(result.control, x)[:, 0], len(result.labels)), y)
        assert certify(result, x, y).proved


def test_clusters_sort_a_thousand_points_into_three_strips():
    x, y = datasets.random_labels(0, 1000, 2, 3)
    assert_array_equal(strips(replay(classify(x, y, "clusters").control, x)[:, 0], 3), y)


def test_a_refusal_does_not_blame_points_that_are_easy_to_part(monkeypatch):
    # A squeeze this hard leaves clusters no digits, as a far larger table would.
    monkeypatch.setattr("reluode.construct.clusters.FILL", 1e-7)
    with pytest.raises(ReluodeError, match="layers of clusters.*another method"):
        classify(*datasets.random_labels(0, 30, 2, 3), "clusters")


def test_auto_takes_clusters_in_high_dimension():
    assert classify(uniform(400, 30), np.arange(400) % 2).method == "clusters"


def test_smooth_profile_is_the_optimum_of_the_dense_program():
    x, y = uniform(25, 2), np.arange(25) % 2
    result = reluode.classify_smoothly(x, y, price=np.inf)
    h, sign = x @ result.direction, 1 - 2 * y
    knots = np.append(h.min() - 2 * np.ptp(h), h)
    system = sign[:, None] * np.maximum(h[:, None] - knots, 0)
    best = scipy.optimize.linprog(
        np.ones(52), np.c_[system, -system], sign * (1 - x[:, 0]) - 0.25
    ).fun
    shears = result.control[1:]
    assert shears.l1_cost * abs(shears.a[0, 0, 1] / result.direction[1]) == pytest.approx(
        best, rel=1e-6
    )
    assert certify(result, x, y).margin == pytest.approx(0.25, abs=1e-6)


@pytest.mark.slow
def test_smooth_profile_ignores_flipped_labels(tmp_path):
    fresh, errors = datasets.two_gaussians(jax.random.key(0), 20_000), []
    for seed, scale in enumerate([1, 1, 1, 1e4], 1):
        x, y = map(np.asarray, datasets.two_gaussians(jax.random.key(seed), 500))
        noisy = np.where(np.random.default_rng(seed).permutation(500) < 50, 1 - y, y)
        result = reluode.classify_smoothly(x * scale, noisy)
        errors.append(1 - result.accuracy(fresh[0] * scale, fresh[1]))
    assert max(errors) <= 0.04
    round_trip(result, x, tmp_path)


@pytest.mark.parametrize(
    ("n", "d", "classes", "exact"),
    [(2000, 3, 10, True), (2000, 1, 10, False), (300, 5, 2, False), (1, 2, 1, True)],
)
def test_narrow_networks(n, d, classes, exact, tmp_path):
    x, y = uniform(n, d), np.arange(n) % classes
    network, state = reluode.classify_narrow(x, y, exact=exact), x.astype(np.longdouble)
    for matrix, offset in zip([network.first, *network.matrices], network.offsets, strict=True):
        state = np.maximum(state @ matrix.T + offset, 0)
    assert network.depth <= n + 1
    assert_array_equal(strips(state[:, 0], classes), y)
    assert not exact or abs(state[:, 0] - y - 0.5).max() < 1e-6
    round_trip(network, x, tmp_path)


def test_runs_of_equal_labels_take_one_narrow_layer():
    assert reluode.classify_narrow(np.arange(90), np.arange(90) // 30 % 2).depth == 4
    assert reluode.collapse_regions(
        np.eye(2), [0, 0], [[-1, -1], [1, -1], [-1, 1], [1, 1]]
    ).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("power", [2, 3])
def test_powers_against_diffrax_with_blow_up(power):
    rng = np.random.default_rng(power)
    w, a = rng.normal(size=(2, 4, 2))
    w[1] = a[1, 1], -a[1, 0]
    control, x = (
        Control.neurons(w, a, rng.normal(size=4), 0.05, activation=f"relu^{power}"),
        uniform(8, 2),
    )
    assert_allclose(flow(control, x, Exact()), flow(control, x, Diffrax()), atol=1e-8)
    assert_allclose(certify(control, x, np.arange(8) % 2).lower, flow(control, x), atol=1e-13)
    gradients = [
        jax.grad(lambda c, i=i: flow(c, x, i).sum())(control).w
        for i in (Exact(), reluode.Euler(4000))
    ]
    assert_allclose(*gradients, rtol=1e-3, atol=1e-6)
    rising = Control.neurons(
        [[1.0], [1.0]], [[1.0], [1.0]], [0, 0], 0.1, activation=f"relu^{power}"
    )
    late = 6 ** (1 / (power - 1))
    assert_allclose(reluode.blow_up_time(rising, [[late], [0.5], [-9]])[1:], np.inf)
    assert_allclose(reluode.blow_up_time(rising, [late]), 1 / (6 * (power - 1)))
    assert np.isnan(flow(rising, [late])).all()


@pytest.mark.slow
def test_momentum_against_diffrax():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(5, 2))
    control, state = (
        Control.neurons(2 * a[:, ::-1] * [1, -1], a, rng.normal(size=5), 0.4, momentum=True),
        rng.normal(size=(30, 4)),
    )
    assert_allclose(flow(control, state, Exact()), flow(control, state, Diffrax()), atol=1e-7)
    assert reluode.check_gradient(
        control, state, -state, reluode.Objective(reluode.Squared()), reluode.Euler()
    ).passed
    with pytest.raises(ReluodeError, match="closed form"):
        flow(Control.neurons(a, a, np.zeros(5), momentum=True), state, Exact())


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("power", [None, 2, 3])
def test_other_dynamics_classify(power, classes, tmp_path):
    x, y = uniform(14, 2), np.arange(14) % classes
    result = (
        reluode.classify_power(x, y, power, width=2)
        if power
        else reluode.classify_momentum(x, y, width=2)
    )
    assert_array_equal(
        strips(flow(result.control, result.states(x), Diffrax(atol=1e-4))[:, 0], classes), y
    )
    assert_array_equal(result.predict(x), y)
    round_trip(result, x, tmp_path)


@pytest.mark.slow
def test_an_autonomous_field_steers_approximately(tmp_path):
    x, y = uniform(2, 5, 3)
    result = reluode.steer_autonomous(x, y, 24, key=0, steps=1000)
    assert (result.switches, result.control.width) == (0, 24)
    assert np.linalg.norm(
        flow(result.control, x, reluode.Euler(20_000)) - y, axis=1
    ).max() == pytest.approx(result.error, abs=1e-3)
    assert result.error < 0.02
    round_trip(result, x, tmp_path)


def test_a_relaxed_cost_need_not_be_convex():
    atoms = Control.neurons([[[-2.0], [2.0]]], [[[1.0], [1.0]]], [[0.0, 0.0]])
    ends = np.array(
        [flow(reluode.relaxed(atoms, jnp.array([1 - t, t])), [1.0])[0] for t in (0, 0.5, 1)]
    )
    assert_allclose(ends, np.exp([-2, 0, 2]), rtol=1e-8)
    assert (ends[1] - 6) ** 2 > np.mean((ends[::2] - 6) ** 2)


@pytest.mark.parametrize(("n", "d"), [(1, 1), (2, 3), (3, 2), (5, 1)])
def test_the_law_of_changes_by_enumeration(n, d):
    orders = [[i in reds for i in range(2 * n)] for reds in itertools.combinations(range(2 * n), n)]
    changes = [np.count_nonzero(np.diff(order)) for order in orders]
    counts = Counter(map(min, itertools.product(changes, repeat=d)))
    truth = [Fraction(counts[k], len(orders) ** d) for k in range(2 * n)]
    assert probability.changes_law_exact(n, d) == truth
    assert_allclose(probability.changes_law(n, d), np.array(truth, float), rtol=1e-13)
    assert probability.separable(n, d) == pytest.approx(float(truth[1]), rel=1e-13)


def test_probabilities_stay_accurate_when_large():
    assert_allclose(
        [probability.separable(n) for n in (2, 5, 10, 20)],
        [3.333e-1, 7.937e-3, 1.083e-5, 1.451e-11],
        rtol=1e-3,
    )
    assert_allclose(
        probability.changes_law(100, 7),
        np.array(probability.changes_law_exact(100, 7), float),
        rtol=1e-10,
        atol=1e-300,
    )
    assert probability.changes_law(10**5, 10**9).sum() == pytest.approx(1)
    truth = mpmath.log(2 * 10**9 / mpmath.binomial(10**4, 5000))
    assert probability.log_separable(5000, 10**9) == pytest.approx(float(truth), rel=1e-13)


def test_the_law_against_monte_carlo():
    draws = jax.vmap(lambda key: probability.sample_changes(key, 8, 4))(
        jax.random.split(jax.random.key(0), 20_000)
    )
    assert_allclose(
        np.bincount(draws, minlength=16) / 20_000, probability.changes_law(8, 4), atol=0.012
    )
