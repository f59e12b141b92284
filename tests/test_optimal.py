import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import minimize

import reluode
from reluode import Control, ReluodeError, certify, five_fields, polynomial_fields, steer, systems
from reluode._backend.kernels import fits_one_kernel
from reluode.control.bounds import as_bounds
from reluode.models.landing import Way, allowed_misses
from reluode.models.transport import Transport
from reluode.steering.optimal import ddp

K = 64
slow = pytest.mark.slow


def replay(velocity, control, x):
    """The end of x′ = velocity(x, u), by SciPy and from equations written out in the test."""
    x = np.asarray(x, float)
    for u, t in zip(np.asarray(control.u), np.asarray(control.durations), strict=True):
        ends = solve_ivp(
            lambda _, z, u=u, shape=x.shape: np.transpose(velocity(z.reshape(shape).T, u)).ravel(),
            (0, t),
            x.ravel(),
            "DOP853",
            rtol=1e-13,
            atol=1e-13,
        )
        x = ends.y[:, -1].reshape(x.shape)
    return x


def unicycle(x, u):
    return u[0] * np.cos(x[2]), u[0] * np.sin(x[2]), u[1]


def five(x, u):
    a, b = x
    return u[0] * b + u[3] * b**2 + u[4] * a * b, u[1] * a + u[2] + u[4] * b**2


def integrator_rows(horizon):
    """The double integrator's end, from rest, is this matrix times the inputs."""
    h = horizon / K
    return np.array([h * (horizon - h * (np.arange(K) + 0.5)), np.full(K, h)])


@pytest.mark.parametrize(("length", "horizon"), [(1, 1), (1e-9, 1e-3), (1e7, 300), (-3, 1e-6)])
def test_the_double_integrator_has_its_closed_form_in_any_units(length, horizon):
    result = steer(systems.double_integrator(), [0, 0], [length, 0], key=0, horizon=horizon)
    assert result.ok and result.method == "optimal" and result.control.u.shape == (K, 1)
    assert result.control.horizon == pytest.approx(horizon) and result.optimality < 1e-6
    assert result.energy == pytest.approx(12 * length**2 / horizon**3 / (1 - K**-2), rel=1e-7)
    assert abs(integrator_rows(horizon)[0] @ result.control.u[:, 0] - length) < 1e-8 * abs(length)


@pytest.mark.parametrize("bounds", [(-4.2, 4.2), (-3.1, None), ([-9.0], [3.3])])
def test_bounds_hold_exactly_and_the_energy_is_that_of_scipy(bounds):
    result = steer(systems.double_integrator(), [0, 0], [1, 0], key=0, bounds=bounds)
    low, high = (np.inf if end is None else np.ravel(end)[0] for end in bounds)
    u, rows = np.asarray(result.control.u[:, 0]), integrator_rows(1)
    assert result.ok and result.optimality < 1e-6
    assert low <= u.min() and u.max() <= high and np.isin(u, [low, high]).any()
    ends = {"type": "eq", "fun": lambda u: rows @ u - [1, 0], "jac": lambda _: rows}
    settings = {"jac": True, "bounds": [(low, high)] * K, "constraints": ends, "tol": 1e-12}
    least = minimize(lambda u: (u @ u, 2 * u), np.zeros(K), **settings)
    assert result.energy == pytest.approx(least.fun / K, rel=1e-6)


def test_a_target_beyond_the_bounds_is_not_reached():
    # From rest to rest in unit time, inputs within ±a cover a distance of at most a/4.
    result = steer(systems.double_integrator(), [0, 0], [1, 0], key=0, bounds=(-3.99, 3.99))
    assert not result.ok and result.error > 1e-4 and np.abs(result.control.u).max() <= 3.99


@pytest.mark.parametrize(("start", "move"), [(1e8, 1.0), (1e-9, -1e-9), (1.0, 1e-9 - 1)])
def test_one_point_is_judged_by_its_move_wherever_the_origin_lies(start, move):
    fields, x, y = systems.double_integrator(), [start, 0], [start + move, 0]
    assert steer(fields, x, y, key=0).ok
    weak = steer(fields, x, y, key=0, bounds=(-abs(move), abs(move)))
    assert not weak.ok and np.isnan(weak.optimality)
    assert certify(weak.control, [x], [y]).wrong == (0,)


@slow
@pytest.mark.parametrize(("damping", "horizon"), [(0, 100), (1000, 1)])
def test_a_fast_or_stiff_drift_is_followed_from_its_rest_point(damping, horizon):
    fields = polynomial_fields(["0, 1, 0"], drift="x2, -x1 - x3*x2, 0")
    result = steer(fields, [0, 0, damping], [1, 0, damping], key=0, horizon=horizon, starts=1)
    step = expm(np.array([[0, 1, 0], [-1, -damping, 1], [0, 0, 0]]) * horizon / K)
    rows = np.transpose([np.linalg.matrix_power(step[:2, :2], k) @ step[:2, 2] for k in range(K)])
    assert result.ok
    assert_allclose(result.control.u[::-1, 0], np.linalg.pinv(rows)[:, 0], rtol=1e-4, atol=1e-6)


def test_a_large_parameter_does_not_loosen_the_tolerance():
    def way():
        return Way(*np.ones((3, 5)))

    for offsets in ([2e10], [-2e10, 2e10]):
        up, down = (systems.spins(offsets, 1, (0, 0, z)) for z in (1, -1))
        for goal in (up, down):
            assert allowed_misses(np.asarray(up), np.asarray(goal), None, way)[:3].max() < 1e-6


@slow
def test_a_detuned_spin_is_flipped_at_about_the_energy_of_a_resonant_pulse():
    up, down = (systems.spins([20], 1, (0, 0, z)) for z in (1, -1))
    result = steer(systems.bloch(), up, down, key=0, starts=2)
    # Averaging the rotating pulse over a layer weakens it by the factor sinc(20 / 2K).
    assert result.ok and result.energy == pytest.approx(
        (np.pi / np.sinc(10 / K / np.pi)) ** 2, 1e-3
    )


def test_single_limits_may_be_absent():
    assert_array_equal(as_bounds(([0, None], [None, 1]), 2), [[0, -np.inf], [np.inf, 1]])


def test_tracing_is_refused_with_its_cause():
    with pytest.raises(ReluodeError, match="leading axis"):
        jax.vmap(lambda y: steer(systems.unicycle(), [0, 0, 0], y, key=0).energy)(jnp.eye(3))
    for drift in (lambda x: np.sin(x), lambda x: x if x[0] > 0 else -x):
        with pytest.raises(ReluodeError, match="cannot trace the drift"):
            steer(systems.unicycle(), [0, 0, 0], [0, 1, 0], key=0, drift=drift)


@pytest.mark.slow
def test_a_target_that_the_drift_reaches_costs_nothing_and_staying_put_does_not():
    fields = systems.double_integrator()
    assert steer(fields, [0, 1], [1, 1], key=0).energy < 1e-20
    assert steer(fields, [2, 0], [2, 0], key=0).energy == 0
    assert steer(fields, [0, 1], [0, 1], key=0).energy == pytest.approx(12 / (1 - K**-2))


def test_a_batch_has_the_least_norm_solutions_and_compiles_once(caplog):
    rng, fields = np.random.default_rng(0), systems.double_integrator()
    x, y = rng.normal(size=(2, 19, 1, 2))
    results = steer(fields, x, y, key=0, starts=1)
    for result, ((a, v),), (goal,) in zip(results, x, y, strict=True):
        assert result.ok and result.error < 1e-8
        least = np.linalg.pinv(integrator_rows(1)) @ (goal - [a + v, v])
        assert_allclose(result.control.u[:, 0], least, atol=1e-6)
    with jax.log_compiles():
        options = {"key": 1, "bounds": (-1, 1), "horizon": 3, "starts": 2}
        again = steer(systems.double_integrator(), [0, 0], [[[1, 0]], [[9, 0]]], **options)
    assert [result.ok for result in again] == [True, False] and "Compiling" not in caplog.text


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, row in {"a": "0,0", "b": "1,0"}.items():
        (tmp_path / f"{name}.csv").write_text(f"x,v\n{row}\n")
    words = "steer", "a.csv", "b.csv", "--fields", "double_integrator", "--out", "c.npz"
    figures = cli_json(*words, "--horizon", 2, "--layers", K, "--bounds", -2, 2)
    assert figures["energy"] == pytest.approx(1.5 / (1 - K**-2)) and figures["optimality"] < 1e-6
    assert cli_json("certify", "c.npz", "a.csv", "b.csv")["proved"]
    saved, weak = (tmp_path / "c.npz").read_bytes(), cli(*words, "--bounds", -1, 1)
    assert weak.exit_code == 1 and "no convergence" in weak.stderr
    assert "numbers" in cli(*words, "--bounds", "low", 1).stderr
    assert (tmp_path / "c.npz").read_bytes() == saved


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": 1}, "pair"),
        ({"bounds": ([0, 0, 0], 1)}, "each of the 2 inputs"),
        ({"bounds": [(-1, 1), (0, 2)]}, "list of pairs"),
        ({"bounds": (1, -1)}, "no input lies"),
        ({"bounds": (np.nan, 1)}, "no input lies"),
        ({"layers": 0}, "layers"),
        ({"layers": 10**9}, "limit"),
        ({"horizon": -1}, "horizon"),
        ({"starts": 0}, "starts"),
        ({"drift": lambda x: x[:2]}, "drift has shape"),
        ({"method": "search", "bounds": (-1, 1)}, "takes no"),
        ({"readout": "displacement", "drift": "1, 0, 0"}, "identity readout"),
        ({"key": None}, "key"),
        ({"targets": [[[0, 1, 0]], [[0, np.nan, 0]]]}, "goal 1 of the batch"),
        ({"targets": np.zeros((0, 1, 3))}, "at least one"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ReluodeError, match=cause):
        steer(systems.unicycle(), [0, 0, 0], **{"targets": [0, 1, 0], "key": 0} | options)


@pytest.mark.parametrize("horizon", [3, 0.1, 4])
def test_the_explicit_control_stays_exact_in_any_horizon(horizon):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 20, 2))
    result = steer(five_fields(2), x, y, horizon=horizon)
    assert result.ok and result.control.horizon == pytest.approx(horizon)
    assert result.optimality is None and certify(result, x, y).proved


def test_series_enclose_polynomial_flows_and_doubt_a_pole():
    turning = polynomial_fields(["0, x1"]).with_drift("-x2, 0")
    proof = certify(Control.affine(turning, [[4.0]], 3.0), [[1, 0]], [[np.cos(6), 2 * np.sin(6)]])
    assert proof.proved and proof.error < 2e-15
    rising = Transport(Control.affine(polynomial_fields(["x^2"]), [[1.0]]))
    proof = certify(rising, [0.5, 2, 0.75], [1, -2, 3.001], max_bits=384)
    assert (proof.in_doubt, proof.wrong) == ((1,), (2,))
    assert proof.lower[0, 0] <= 1 <= proof.upper[0, 0] < proof.lower[0, 0] + 1e-14


@slow
@pytest.mark.parametrize(("layers", "height"), [(64, 1), (64, 1e-8), (64, 1e8), (4, 1)])
def test_brockett_from_rest_has_its_closed_form(layers, height):
    result = steer(systems.brockett(), [0, 0, 0], [0, 0, height], key=0, layers=layers)
    assert result.ok and result.error <= 1e-8 * height and result.optimality < 1e-6
    assert result.energy == pytest.approx(2 * layers * np.tan(np.pi / layers) * height, rel=1e-7)
    assert height != 1 or certify(result, [[0, 0, 0]], [[0, 0, height]]).proved


@slow
def test_the_unicycle_has_the_energy_of_ipopt_and_obeys_bounds_for_each_input():
    result = steer(systems.unicycle(), [0, 0, 0], [0, 1, 0], key=0)
    assert result.energy == pytest.approx(11.1647, rel=1e-5) and result.optimality < 1e-6
    assert_allclose(replay(unicycle, result.control, [0, 0, 0]), [0, 1, 0], atol=1e-8)
    assert steer(systems.unicycle(), [1, 2, 3], [1, 2, 3], key=0).energy == 0
    # At a fixed speed of 1, a half circle of radius 1 is the cheapest way to turn round.
    bounds = [1, -2], [1, 2]
    turn = steer(systems.unicycle(), [0, 0, 0], [0, 2, np.pi], key=0, bounds=bounds, horizon=np.pi)
    assert turn.ok and turn.energy == pytest.approx(2 * np.pi)
    assert_array_equal(turn.control.u[:, 0], 1)


@slow
def test_two_trailers_have_the_energy_of_ipopt():
    result = steer(systems.trailers(2), np.zeros(5), np.eye(5)[1], key=0)
    assert result.error <= 1e-8 and result.energy == pytest.approx(79.665, rel=1e-4)


@slow
def test_five_fields_at_four_points_have_the_energy_of_ipopt_and_a_proof():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 4, 2))
    result = steer(five_fields(2), x, y, key=0)
    assert result.ok and not result.confined and result.optimality < 1e-6
    assert result.energy == pytest.approx(20.2205, rel=1e-5)
    assert_allclose(replay(five, result.control, x), y, atol=1e-8)
    assert certify(result, x, y).error == pytest.approx(result.error, abs=1e-12)


@slow
def test_eight_points_are_steered_cheaply_and_a_confined_result_says_so():
    x, y = np.random.default_rng(2).uniform(-1, 1, (2, 8, 2))
    result = steer(five_fields(2), x, y, key=0, starts=1, budget=1e6)
    assert result.ok and result.method == "optimal" and result.energy < 5e3
    assert_allclose(replay(five, result.control, x), y, atol=1e-8)
    assert result.confined and result.confined_optimality < 1e-5 and result.optimality > 1e-2


@slow
@pytest.mark.parametrize("rate", [1, 200])
def test_a_users_own_field_on_the_line_with_a_drift(rate):
    result = steer([jnp.ones_like], [0.0], [1.0], key=0, drift=lambda x: -rate * x)
    effects = np.diff(np.exp(rate * np.linspace(-1, 0, K + 1))) / rate
    assert result.ok and result.energy == pytest.approx(1 / (effects @ effects) / K, rel=1e-7)


@slow
def test_a_drift_is_never_run_backwards():
    fields = polynomial_fields(["0, 1"])
    assert steer(fields, [0, 0], [1, 0], key=0, drift="x2^2, 0").ok
    backwards = steer(fields, [0, 0], [-1, 0], key=0, drift="x2^2, 0")
    assert not backwards.ok and backwards.error >= 1


@slow
@pytest.mark.parametrize("seed", range(3))
def test_one_bounded_pulse_flips_twenty_spins(seed, tmp_path):
    def bloch(x, u):
        field = np.stack([x[4] * u[0], x[4] * u[1], x[3]])
        return *np.cross(field, x[:3], axis=0), 0 * x[3], 0 * x[4]

    offsets, gains = np.linspace(-1, 1, 20), np.random.default_rng(seed).uniform(0.8, 1.2, 20)
    up, down = (systems.spins(offsets, gains, (0, 0, z)) for z in (1, -1))
    options = {"horizon": 60, "bounds": (-0.5, 0.5), "starts": 1, "budget": 1e6}
    result = steer(systems.bloch(), up, down, key=0, **options)
    assert result.ok and np.abs(result.control.u).max() <= 0.5 and result.optimality < 1e-6
    reluode.save(tmp_path / "pulse.npz", result)
    assert_allclose(
        replay(bloch, reluode.load(tmp_path / "pulse.npz").control, up), down, atol=1e-8
    )


def test_a_descent_can_be_compiled_as_one_kernel():
    """One primitive that a kernel cannot hold would double the time of every iteration."""
    x, ones = np.zeros((3, 1)), np.ones((3, 1))
    problem = ddp.Problem(x, ones, 0.1, 1.0, -np.ones(2), np.ones(2), ones, x, ones, 0.1, 1.0)
    start = ddp.Iterate.at(np.zeros((4, 2)), x, 1.0, 1)
    program = jax.make_jaxpr(ddp.descend.__wrapped__, static_argnums=0)
    assert fits_one_kernel(program(systems.unicycle(), problem, start, ones, 1e-4, 5).jaxpr)
