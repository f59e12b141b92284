import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import cli, cli_json
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import reluode
from reluode import ReluodeError, five_fields, load, polynomial_fields, steer
from reluode._base.scales import half_ranges
from reluode.steering.obstacles import obstacle


def pairing(n, m=2):
    return np.random.default_rng([n, m]).uniform(-1, 1, (2, n, m))


def replay_five(u, durations, x):
    """The planar five fields, one at a time, from their definitions in extended precision."""
    x1, x2 = np.asarray(x, np.longdouble).T
    for row in np.asarray(u, np.longdouble) * np.asarray(durations)[:, None]:
        assert np.count_nonzero(row) <= 1
        x1, x2 = x1 + row[0] * x2 + row[3] * x2**2, x2 + row[1] * x1 + row[2]
        assert (row[4] * x2 < 1).all()
        x1, x2 = x1 / (1 - row[4] * x2), x2 / (1 - row[4] * x2)
    return np.c_[x1, x2].astype(float)


def by_scipy(control, x):
    velocity = jax.jit(
        lambda u, z: jax.vmap(lambda p: u @ control.field.values(p))(z.reshape(x.shape)).ravel()
    )
    z = x.ravel()
    for u, t in zip(np.asarray(control.u), np.asarray(control.durations), strict=True):
        z = solve_ivp(
            lambda _, z, u=u: velocity(u, z),
            (0, t),
            z,
            "DOP853",
            first_step=t,
            rtol=1e-13,
            atol=1e-13,
        ).y[:, -1]
    return z.reshape(x.shape)


@pytest.mark.slow
def test_the_command_steers_eight_points(tmp_path):
    x, y = pairing(8)
    np.savetxt(tmp_path / "a.csv", x, delimiter=",", header="u,v", comments="")
    np.savetxt(tmp_path / "b.csv", y[:, ::-1], delimiter=",", header="v,u", comments="")
    words = (
        "steer",
        tmp_path / "a.csv",
        tmp_path / "b.csv",
        "--fields",
        "five",
        "--method",
        "search",
        "--out",
        tmp_path / "c.npz",
    )
    figures = cli_json(*words)
    with np.load(tmp_path / "c.npz") as file:
        assert len(file["u"]) == figures["layers"] and file["durations"].sum() == pytest.approx(1)
        assert figures["error"] <= 1e-7
        assert_allclose(replay_five(file["u"], file["durations"], x), y, atol=1e-7)
        nudged = [
            (
                replay_five(file["u"], file["durations"], x + 1e-9 * e)
                - replay_five(file["u"], file["durations"], x)
            )
            / 1e-9
            for e in np.eye(2)
        ]
    assert np.linalg.norm(np.stack(nudged, -1), 2, (1, 2)).max() == pytest.approx(
        figures["stretch"], rel=0.02
    )
    assert_allclose(
        cli_json("predict", tmp_path / "c.npz", tmp_path / "a.csv")["points"], y, atol=1e-7
    )

    before = (tmp_path / "c.npz").read_bytes()
    hurried = cli(*words, "--budget", 1e-30)
    assert hurried.exit_code == 1 and "no convergence" in hurried.stderr
    assert (tmp_path / "c.npz").read_bytes() == before
    assert load(tmp_path / "c.unconverged.npz").converged is False


def test_equal_five_fields_change_units_however_they_were_made():
    x, y = 1e4 * pairing(2) + 1e6
    first = steer(five_fields(2), x, y, key=0, method="search", attempts=3)
    assert first.ok
    assert_allclose(replay_five(first.control.u, first.control.durations, x), y, atol=1e-3)
    for fields in (
        five_fields(m=2),
        five_fields(np.int64(2), None),
        pickle.loads(pickle.dumps(first)).control.field,
        five_fields(2).subset(range(5)),
        polynomial_fields(["y, 0", "0, x", "0, 1", "y^2, 0", "x*y, y^2"]),
    ):
        assert (
            steer(fields, x, y, key=0, method="search", attempts=3).control.u == first.control.u
        ).all()


@pytest.mark.slow
def test_named_columns_may_come_in_any_order():
    x, y = (pd.DataFrame(p, columns=["u", "v"]) for p in pairing(2))
    first, second = (
        steer(five_fields(2), x, targets, key=key)
        for targets, key in ((y, 0), (y[["v", "u"]], jax.random.key(0)))
    )
    assert (first.control.u == second.control.u).all() and second.columns == ("u", "v")
    assert_allclose(second.predict(x[["v", "u"]]), y, atol=1e-7)
    assert jax.jit(lambda result: result.error)(second) == first.error


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]
)
def test_in_odd_and_mixed_units_the_search_lands(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** (rng.integers(-12, 13) + rng.integers(-3, 4, 2) * (seed % 2))
    x, y = (rng.uniform(-1, 1, (2, 2, 2)) + (seed % 3 == 2) * 10.0 ** rng.integers(10)) * units
    result = steer(five_fields(2), x, y, key=0, method="search", attempts=1)
    misses = np.abs(replay_five(result.control.u, result.control.durations, x) - y).max(0)
    assert result.converged
    assert (misses <= 1e-7 * half_ranges(y) + 64 * np.spacing(np.abs(y).max(0))).all()


@pytest.mark.parametrize("narrow", [1e-6, 1e-9, 1e-12, 1e-13])
def test_a_narrow_coordinate_is_met_in_its_own_units(narrow):
    x, y = pairing(2) * [1, narrow]
    result = steer(five_fields(2), x, y, key=0, method="search", attempts=1)
    misses = np.abs(replay_five(result.control.u, result.control.durations, x) - y).max(0)
    assert result.ok and (misses <= 1e-7 * half_ranges(y)).all()


@pytest.mark.slow
def test_targets_that_no_obstacle_rules_out_can_still_be_missed():
    # No flow of these fields crosses the line x² = 0, where both of them are horizontal.
    result = steer(polynomial_fields(["1, 0", "0, y^3"]), [[0, 1]], [[1, -1]], key=0, attempts=1)
    assert not result.converged and not result.ok and result.error >= 1


@pytest.mark.parametrize("method", ["explicit", "search"])
def test_any_units(method):
    x, y = pairing(8)
    x, y = x * [300, 0.5] + 2000, y * 0.1
    result = steer(five_fields(2), x, y, key=0, method=method)
    assert result.converged
    assert_allclose(replay_five(result.control.u, result.control.durations, x), y, atol=1e-8)


@pytest.mark.parametrize(("n", "noise"), [(2, 1e-16), (2, 1e-7), (5, 1e-16), (5, 1e-7)])
def test_points_on_a_line_but_for_rounding(n, noise):
    y = np.c_[np.linspace(-1, 1, n), noise * np.cos(np.arange(n))]
    x = np.roll(y, 1, axis=0)
    result = steer(five_fields(2), x, y, key=0, method="search")
    assert result.converged
    assert_allclose(replay_five(result.control.u, result.control.durations, x), y, atol=1e-10)


@pytest.mark.slow
def test_three_dimensions():
    x, y = pairing(8, 3)
    result = steer(five_fields(3), x, y, key=0)
    assert result.converged
    assert_allclose(by_scipy(result.control, x), y, atol=1e-7)


@pytest.mark.slow
def test_random_neural_fields_with_the_displacement_readout(tmp_path):
    x, y = pairing(10)
    y[1] = y[0]  # only this readout lets targets coincide
    result = steer(
        reluode.random_neural_fields(jax.random.key(3), 2), x, y, key=0, readout="displacement"
    )
    assert result.converged and result.gain > 0
    assert_allclose(result.gain * (by_scipy(result.control, x) - x), y, atol=1e-7)
    reluode.save(tmp_path / "c.npz", result)
    assert load(tmp_path / "c.npz").gain == result.gain


@pytest.mark.slow
def test_a_deficient_system_of_the_users_own_reaches_its_orbit():
    fields = [lambda z: jnp.array([1.0, 0]), lambda z: jnp.array([0, jnp.sin(z[0])])]
    x, y = pairing(1)
    result = steer(fields, x, y, key=0)
    assert_allclose(by_scipy(result.control, x), y, atol=1e-7)
    x = pairing(5)[0]
    assert steer(five_fields(2).subset([0, 1]), x, x @ [[2, 1], [1, 1]], key=0).converged


def test_the_euler_network():
    (x, y), fields = pairing(4), reluode.random_neural_fields(jax.random.key(0), 2)
    network, z = reluode.train_network(fields, x, y, key=0, depth=16), x
    for u in network.control.u:
        z = z + u @ jax.vmap(fields.values)(z) / 16
    assert network.converged and network.gain != 1
    assert_allclose(network.gain * (z - x), y, atol=1e-2)


X, Y = pairing(6)


@pytest.mark.parametrize(
    ("fields", "x", "y", "cause"),
    [
        (five_fields(2), X[[0, 1, 0]], Y[:3], "rows 0 and 2: equal sources"),
        (five_fields(2), X[:3], Y[[0, 1, 1]], "rows 1 and 2: different sources"),
        (polynomial_fields(["1", "x^3"]), [0, 1, 2], [0, 2, 1], "rows 1 and 2.*order"),
        (five_fields(2).subset([0, 1]), X, Y, "linear map"),
        (five_fields(2).subset([0, 1]), X, 2 * X, "determinant 4"),
        (five_fields(2).subset([0, 1, 2, 4]), X, Y, "projective map"),
        (five_fields(2).subset([0, 3]), X, Y, "coordinate 2"),
        (five_fields(2).subset([0, 1]), [[0, 0]], [[1, 0]], "cannot be reached"),
        (five_fields(2).subset([0, 1, 2]), X, X * [1, -1], "determinant -1"),
        (polynomial_fields(["1, 0", "0, y"]), [[0, 0]], [[0, 1]], "rank 1 at the sources and 2"),
        (five_fields(2), X, Y[:5], "shape"),
        (five_fields(2), *pairing(10_000), "limit"),
    ],
)
def test_refusals(fields, x, y, cause):
    with pytest.raises(ReluodeError, match=cause):
        steer(fields, x, y, key=0)


@pytest.mark.parametrize("kept", [[0, 1], [0, 1, 2], [0, 1, 2, 4]])
def test_the_rounded_image_under_a_flow_is_never_refused(kept):
    """These fields act on homogeneous coordinates as matrices, so their flows are exponentials."""
    fields, rng = five_fields(2).subset(kept), np.random.default_rng(len(kept))
    places = np.array([(0, 1), (1, 0), (1, 2), (2, 1)])[: len(kept)].T
    for case in range(40):
        generator, n = np.zeros((3, 3)), [2, 6][case % 2]
        generator[*places] = rng.normal(size=len(kept)) * [3, 3, 3, 0.01][: len(kept)]
        matrix, x = expm(generator), rng.uniform(-1, 1, (n, 2))
        if case % 4 < 2:  # The sources lie exactly on a line, which a turn then lays on an axis.
            x = np.arange(1.0, n + 1)[:, None] * [3, 4] / 32
            turn = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])
            matrix = turn if case % 8 < 2 else matrix
        x = x * 2.0 ** rng.integers(-30, 1)
        image = np.c_[x, np.ones(n)] @ matrix.T
        y = image[:, :2] / image[:, 2:]
        allowed = np.maximum(1e-7 * half_ranges(y), 1e-11 * half_ranges(y).max())
        assert obstacle(fields, x, y, allowed) is None


@pytest.mark.slow
def test_a_miss_within_the_tolerance_is_no_obstacle():
    x = np.array([[0.0, 0.3], [1, 0.6]])
    assert steer(polynomial_fields(["1, 0"]), x, [[1, 0.1 + 0.2], [2, 0.6]], key=0).converged
    assert obstacle(five_fields(2).subset([0, 1]), X, X + 1e-3 * Y, np.full(2, 1e-2)) is None
