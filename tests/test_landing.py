"""One meaning of landing for `steer` and `certify`, against closed forms, mpmath and SciPy."""

import itertools
import time
from fractions import Fraction

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json
from scipy.integrate import quad, solve_ivp
from scipy.optimize import brentq

import reluode
from reluode import (
    Control,
    ReluodeError,
    Transport,
    VectorFields,
    certify,
    five_fields,
    polynomial_fields,
    steer,
    systems,
)
from reluode.fields.affine import five
from reluode.steering.explicit import construction as explicit
from reluode.steering.explicit import dealing
from reluode.steering.optimal import energy as optimal
from reluode.verify.misses import measure_landing
from reluode.verify.tracking import track

slow = pytest.mark.slow
MASS = systems.double_integrator()
UNICYCLE = systems.unicycle()
PENDULUM = VectorFields(
    [lambda x: jnp.array([0.0, 1.0])], 2, drift=lambda x: jnp.array([x[1], -9.81 * jnp.sin(x[0])])
)


def by_scipy(velocity, control, x):
    for u, t in zip(np.asarray(control.u), np.asarray(control.durations), strict=True):
        solved = solve_ivp(
            lambda _, x, u=u: velocity(x, u), (0, t), x, "DOP853", rtol=1e-13, atol=1e-15
        )
        x = solved.y[:, -1]
    return x


def proofs(result, x, y, path):
    """What `certify` says of the result, of its bare control and of its file."""
    reluode.save(path / "c.npz", result)
    return [certify(m, x, y) for m in (result, result.control, reluode.load(path / "c.npz"))]


@slow
def test_a_long_drive_does_not_excuse_a_heading_that_never_turns():
    bounds = [None, 0], [None, 0]
    result = steer(UNICYCLE, [0, 0, 0], [1e6, 0, 0.09], key=0, bounds=bounds, starts=1)
    assert not result.ok and not result.converged and result.error == pytest.approx(0.09)
    assert result.tolerance[2] == pytest.approx(9e-9)


@slow
def test_an_orbit_in_metres_does_not_excuse_an_angle_that_no_field_moves():
    gravity, low, high = 3.986e14, 7e6, 1.2e7

    def drift(x):
        radius, climb, speed, _ = x
        return jnp.array(
            [climb, speed**2 / radius - gravity / radius**2, -climb * speed / radius, 0]
        )

    thrusts = [lambda x: jnp.eye(4)[1], lambda x: jnp.eye(4)[2]]
    fields = VectorFields(thrusts, 4, drift=drift)
    x, y = ([r, 0, np.sqrt(gravity / r), 0] for r in (low, high))
    options = {"key": 0, "horizon": 4000, "starts": 1}
    assert steer(fields, x, y, **options).ok
    result = steer(fields, x, [*y[:3], 0.497], **options)
    assert not result.converged and result.error == pytest.approx(0.497)


@pytest.mark.parametrize(("origin", "move"), [(1e12, 5), (1.7e9, 0.01)])
def test_a_distant_origin_does_not_excuse_a_move(origin, move):
    fields, x, y = polynomial_fields(["0, 1"]), [[origin, 0]], [[origin + move, 1]]
    with pytest.raises(ReluodeError, match="no field moves coordinate 1"):
        steer(fields, x, y, key=0)
    control = Control.affine(fields, [[1.0]])
    assert certify(control, x, y).wrong == (0,)
    assert certify(control, x, [[origin, 1]]).proved


@slow
@pytest.mark.parametrize(("origin", "move"), [(1e12, 5), (1.7e9, 0.01)])
def test_nor_does_it_where_the_fields_are_not_known_to_be_polynomials(origin, move):
    fields = PENDULUM.with_drift(None)
    assert not steer(
        fields, [origin, 0], [origin + move, 1], key=0, method="optimal", starts=1
    ).converged


def test_a_coordinate_that_is_never_moved_is_proved_to_stay_at_zero():
    control = Control.affine(polynomial_fields(["0, 1"]), [[1.0]])
    assert certify(control, [[0, 0]], [[0, 1]]).proved
    assert certify(control, [[0, 0]], [[1e-30, 1]]).wrong == (0,)


def swung(control, x):
    """The pendulum's end in 40 digits, by the Taylor series of its angle, sine and cosine."""
    order, longest = 30, 0.05
    with mpmath.workdps(40):
        angle, rate = map(mpmath.mpf, x)
        for (u,), t in zip(control.u.tolist(), control.durations.tolist(), strict=True):
            steps = int(t / longest) + 1
            for _ in range(steps):
                a, sines, cosines = [angle, rate], [mpmath.sin(angle)], [mpmath.cos(angle)]
                for n in range(1, order):
                    a.append((u * (n == 1) - 9.81 * sines[-1]) / (n * (n + 1)))
                    slopes = [k * a[k] / n for k in range(n, 0, -1)]
                    sine, cosine = mpmath.fdot(slopes, cosines), -mpmath.fdot(slopes, sines)
                    sines.append(sine)
                    cosines.append(cosine)
                h = mpmath.mpf(t) / steps
                angle = sum(c * h**k for k, c in enumerate(a))
                rate = sum(k * c * h ** (k - 1) for k, c in enumerate(a))
        return angle, rate


@slow
@pytest.mark.parametrize("horizon", [1, 6, 12])
def test_the_error_of_a_balanced_pendulum_covers_its_true_fall(horizon):
    top = [np.pi, 0.0]
    result = steer(PENDULUM, top, top, key=0, horizon=horizon, starts=1)
    misses = np.array(
        [float(abs(v - t)) for v, t in zip(swung(result.control, top), top, strict=True)]
    )
    assert misses.max() <= result.error
    assert result.ok == (horizon == 1) == (misses <= result.tolerance).all()


@slow
def test_the_doubt_covers_the_true_error_and_follows_each_unit():
    rng = np.random.default_rng(0)
    u, x = rng.normal(size=(4, 1)), rng.uniform(-3, 3, (1, 2))
    control = Control.affine(PENDULUM, u, 0.5)
    ends = track(control, x)
    true = swung(control, x[0])
    errors = [abs(t - a - b) for t, a, b in zip(true, ends.high[0], ends.low[0], strict=True)]
    assert (errors <= ends.doubt[0]).all() and ends.doubt.max() < 1e-11
    units = np.array([2.0**-70, 2.0**50])
    rescaled = VectorFields(
        [lambda z: units * PENDULUM[0](z)], 2, drift=lambda z: units * PENDULUM.drift(z / units)
    )
    other = track(Control.affine(rescaled, u, 0.5), x * units)
    assert_allclose(other.doubt / units, ends.doubt, rtol=0.5)


def test_error_and_certify_agree_far_from_the_origin(tmp_path):
    x, y = [[1e12, 0]], [[1e12 + 1, 0]]
    result = steer(MASS, x, y, key=0)
    position, speed = Fraction(0), Fraction(0)
    for (force,) in result.control.u.tolist():
        position += speed / 64 + Fraction(force) / 64**2 / 2
        speed += Fraction(force) / 64
    assert result.ok and result.error == pytest.approx(abs(position - 1), abs=1e-11)
    for proof in proofs(result, x, y, tmp_path):
        assert proof.proved and proof.error == pytest.approx(result.error, abs=1e-11)


@pytest.mark.parametrize("seed", range(8))
def test_no_unit_or_origin_changes_a_verdict(seed, tmp_path):
    """From rest to rest in unit time, inputs within ±a cover a distance of at most a/4. The unit
    of time sets that of the speed."""
    rng = np.random.default_rng(seed)
    length, duration = 10.0 ** rng.uniform(-9, 9), 10.0 ** rng.uniform(-4, 4)
    origin = length * rng.choice([-1, 1]) * 10.0 ** rng.uniform(0, 10)
    x, y = [[origin, 0]], [[origin + length, 0]]
    for force, reachable in (4.5, True), (3.9, False):
        bounds = np.array([-force, force]) * length / duration**2
        result = steer(MASS, x, y, key=seed, horizon=duration, bounds=tuple(bounds), starts=2)
        assert result.ok == result.converged == reachable
        for proof in proofs(result, x, y, tmp_path):
            assert proof.proved == reachable and bool(proof.wrong) != reachable


@pytest.mark.parametrize("seed", range(20))
def test_a_coordinate_is_judged_by_itself_alone(seed):
    """Each coordinate has an input of its own, so a planted miss is known exactly."""
    rng, fields = np.random.default_rng(seed), polynomial_fields(["1, 0", "0, 1"])
    units = 10.0 ** rng.uniform(-15, 15, 2)
    origins = units * rng.choice([0, 1e3, -1e6], 2)
    x = origins + units * rng.uniform(-1, 1, (1 + seed % 3, 2))
    control = Control.affine(fields, [units])
    lengths = units if len(x) == 1 else np.ptp(x, axis=0) / 2
    for miss in itertools.product([0, 1e-8, 1e-5], repeat=2):
        y = x + units + lengths * miss
        lands = max(miss) < 1e-7
        assert measure_landing(Transport(control), x, y, None).landed == lands
        assert certify(control, x, y).proved == lands


@pytest.mark.parametrize("origin", [pytest.param(0, marks=slow), 1.7e9, 1e12])
def test_the_origin_of_other_coordinates_excuses_no_miss(origin):
    fields = polynomial_fields(["0, 0, 0, 1"], drift="0, 0, x1 - x2, 0")
    control = Control.affine(fields, np.full((10, 1), 0.01), 10.0)
    x = np.array([[origin, origin, 0, 0.0]])
    for move in (0, 1):
        y = x + [0, 0, move, 1]
        landed = measure_landing(Transport(control), x, y, None).landed
        assert landed == certify(control, x, y).proved == (move == 0)


@pytest.mark.parametrize(("detour", "miss"), [(10, 2e-7), (100, 2e-7), (1e4, 2e-5), (1e6, 2e-3)])
def test_a_wild_path_excuses_only_a_billionth_of_itself(detour, miss):
    fields, x = polynomial_fields(["1, 0", "0, 1"]), np.zeros((1, 2))
    control = Control.affine(fields, [[detour, 1], [1 - detour, 0]], 1.0)
    assert certify(control, x, [[1, 1]]).proved
    assert certify(control, x, [[1 + miss, 1]]).wrong == (0,)


@slow
@pytest.mark.parametrize("speed", [1e-12, 1e-9, 1e-6])
def test_a_tiny_first_speed_is_no_harder_than_none(speed):
    fields = polynomial_fields(["0, 1"], drift="x2, x1")
    assert steer(fields, [0, speed], [1, 0], key=0, starts=1, horizon=5).ok


@slow
@pytest.mark.parametrize("origin", [0, 1])
def test_an_exact_unstable_balance_is_held_at_any_origin(origin):
    fields = polynomial_fields(["0, 1"], drift=f"x2, x1 - {origin}")
    assert steer(fields, [origin, 0], [origin, 0], key=0, starts=1, horizon=8).ok


@slow
@pytest.mark.parametrize("method", ["explicit", "search"])
@pytest.mark.parametrize("noise", [1e-17, 1e-12, 1e-9])
def test_noise_in_a_source_does_not_upset_the_five_fields(noise, method):
    x, y = np.array([[0.5, noise, 0.2]]), [[1, 0, 0.7]]
    result = steer(five_fields(3), x, y, method=method, key=0)
    assert result.ok and np.abs(result.predict(x) - y).max() < 1e-7


@pytest.mark.parametrize("place", [0.3, 0.4])
def test_a_narrow_patch_of_friction_is_not_stepped_over(place):
    fields = polynomial_fields(["0, 1"]).with_drift(
        lambda x: jnp.array([x[1], -jnp.where(abs(x[0] - place) < 1e-3, 2.0, 0.0)])
    )
    ends = track(Control.affine(fields, np.zeros((64, 1)), 1 / 64), np.array([[0.0, 1]]))
    # The patch takes 2 × 0.002 from the kinetic energy.
    assert ends.high[0, 1] == pytest.approx(np.sqrt(1 - 0.008), abs=1e-9)


@slow
def test_each_leg_may_start_where_the_last_was_predicted_to_end():
    fields = polynomial_fields(["0, 1"]).with_drift(
        lambda x: jnp.array([x[1], -9.81 * jnp.sin(x[0])])
    )
    x = np.zeros((1, 2))
    for angle in (1, 2, -1, 0, 0.5, 0.5):
        result = steer(fields, x, [[angle, 0]], key=0, starts=2, horizon=2)
        end = by_scipy(lambda x, u: [x[1], u[0] - 9.81 * np.sin(x[0])], result.control, x[0])
        assert result.ok and np.abs(end - [angle, 0]).max() < 1e-7
        x = result.predict(x)


@slow
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([0, 0, 0], [1, 0, 0]),
        ([0, 0, 0], [0, 0, 1]),
        ([0, 0, np.pi / 2], [0, 1, np.pi / 2]),
        ([0, 0, np.pi / 4], [1, 1, np.pi / 4]),
        ([0, 0, 0], [np.cos(np.pi / 2), 1, 0]),
        ([1e-12, 0, 0], [0, 1, 0]),
        ([1e-9, 0, 0], [0, 1, 0]),
    ],
)
def test_a_coordinate_that_hardly_moves_still_lands(x, y):
    result = steer(UNICYCLE, x, y, key=0, method="optimal")
    end = by_scipy(lambda x, u: [u[0] * np.cos(x[2]), u[0] * np.sin(x[2]), u[1]], result.control, x)
    assert result.ok and np.abs(end - y).max() <= result.error + 1e-13


@pytest.mark.parametrize(("unit", "origin"), [(1e-20, 0), (1e12, 0), (1, 1e6)])
@pytest.mark.slow
def test_the_five_fields_change_of_units_is_no_part_of_a_path(unit, origin):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 8, 2)) * [unit, 0] + [0, origin]
    result = steer(five_fields(2), x, y)
    assert result.ok and 1e-8 < result.tolerance[1] / unit < 1e-6
    assert certify(result.control, x, y).proved


def test_a_batch_gives_the_verdicts_of_single_calls():
    goals = [[[1e-9, 0]], [[1, 0]], [[1.2, 0]], [[1e9, 0]], [[0, 1e-6]], [[0, 0]]]
    options = {"key": 0, "bounds": (-4.5, 4.5), "starts": 2}
    batch = steer(MASS, [0, 0], goals, **options)
    singles = [steer(MASS, [0, 0], goal, **options) for goal in goals]
    assert (
        [r.ok for r in batch] == [r.ok for r in singles] == [True, True, False, False, True, True]
    )
    assert [r.tolerance[0] for r in batch[:4]] == [r.tolerance[0] for r in singles[:4]]


def test_predict_is_held_to_each_coordinates_own_tolerance(monkeypatch):
    exact = Transport.transform
    monkeypatch.setattr(Transport, "transform", lambda *args: exact(*args) + np.array([1e-4, 0]))
    for tolerance, ok in ([1e-6, 1], False), ([1, 1e-6], True):
        result = steer(MASS, [0, 0], [1, 0], key=0, tolerance=tolerance)
        assert result.converged and result.ok == ok


def test_a_tolerance_for_each_coordinate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, row in {"a": "0,0", "b": "1,0", "off": "1.01,0"}.items():
        (tmp_path / f"{name}.csv").write_text(f"x,v\n{row}\n")
    files = "a.csv", "b.csv", "--out", "c.npz", "--tolerance", "1e-3,1e-6"
    for command in ("interpolate",), ("steer", "--fields", "double_integrator"):
        cli_json(*command, *files)
        assert reluode.load("c.npz").tolerance == (1e-3, 1e-6)
    proof = "certify", "c.npz", "a.csv", "off.csv", "--tolerance"
    assert cli_json(*proof, "0.1,1e-6")["proved"] and cli_json(*proof, "0.1")["proved"]
    assert cli(*proof, "1e-6,0.1").exit_code == 1
    for words, cause in ("1,2,3", "each of the 2"), ("1,wide", "numbers"), ("1,nan", "positive"):
        assert cause in cli(*proof, words).stderr


def test_a_flat_coordinate_of_an_interpolation_has_its_own_tolerance():
    x = np.array([[0.0, 1e12], [1e9, 1e12]])
    result = reluode.interpolate(x, x + [5, 3])
    assert result.tolerance[1] < 0.01
    assert certify(result, x, x + [5, 4]).wrong == (0, 1)


@slow
def test_a_trained_map_is_ok_only_if_it_lands_in_any_units():
    x, y = 1e-4 * np.random.default_rng(0).uniform(-1, 1, (2, 4, 2))
    assert not reluode.train_network(five_fields(2), x, y, key=0, depth=2, steps=2).ok
    assert not reluode.steer_autonomous(x, y, 4, key=0, steps=9).ok
    assert reluode.steer_autonomous(x, y, 4, key=0, steps=9, tolerance=1).ok


@slow
def test_quadratic_drag_is_steered_from_rest():
    def drift(x):
        return jnp.concatenate([x[2:], -0.3 * jnp.linalg.norm(x[2:]) * x[2:]])

    def velocity(x, u):
        return [*x[2:], *(u - 0.3 * np.hypot(*x[2:]) * x[2:])]

    fields = VectorFields([lambda x: jnp.eye(4)[2], lambda x: jnp.eye(4)[3]], 4, drift=drift)
    result = steer(fields, np.zeros(4), [1, 0.5, 0, 0], key=0)
    nearby = steer(fields, [0, 0, 1e-9, 0], [1, 0.5, 0, 0], key=0, tolerance=1e-7)
    assert result.ok and result.energy == pytest.approx(nearby.energy, rel=1e-6)
    assert result.stretch == pytest.approx(nearby.stretch, rel=1e-6)
    assert_allclose(by_scipy(velocity, result.control, np.zeros(4)), [1, 0.5, 0, 0], atol=1e-8)
    assert steer(fields, np.zeros(4), np.zeros(4), key=0).ok


def outflow(x):
    return -jnp.sqrt(x) / 2


@slow
@pytest.mark.parametrize("bounds", [None, (0, 2)])
def test_a_tank_is_filled_from_empty(bounds):
    fields = VectorFields([jnp.ones_like], 1, drift=outflow)
    result = steer(fields, [0.0], [1.0], key=0, bounds=bounds)
    end = by_scipy(lambda x, u: u - np.sqrt(np.abs(x)) / 2, result.control, [0.0])
    assert result.ok and abs(end[0] - 1) <= result.error + 1e-11 and result.stretch < 2
    # In continuous time the rate is x′ = √(c + x/4), for the c that fills the tank in unit time.
    c = brentq(lambda c: 8 * (np.sqrt(c + 1 / 4) - np.sqrt(c)) - 1, 0, 2)
    least = quad(lambda x: (np.sqrt(c + x / 4) + np.sqrt(x) / 2) ** 2 / np.sqrt(c + x / 4), 0, 1)
    assert result.energy == pytest.approx(least[0], rel=1e-4)
    for u in 0.0, -1.0:
        control = Control.affine(fields, [[u]])
        assert_array_equal(track(control, np.zeros((1, 1))).high, np.nan if u else 0)
        assert_array_equal(reluode.flow(control, np.zeros((1, 1))), np.nan if u else 0)


class Clock:
    """A clock that stands still, but for the `seconds` that each call of a method takes."""

    def __init__(self, monkeypatch, owner, name, seconds):
        self.calls, method = 0, getattr(owner, name)

        def counted(*args, **options):
            self.calls += 1
            return method(*args, **options)

        monkeypatch.setattr(owner, name, counted)
        monkeypatch.setattr(time, "monotonic", lambda: self.calls * seconds)


def test_the_dealing_of_many_points_stops_at_the_budget(monkeypatch):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 2000, 2))
    clock = Clock(monkeypatch, dealing, "move", 0.01)
    with pytest.raises(ReluodeError, match="budget ended before .* 2000 points was built"):
        steer(five_fields(2), x, y, budget=2)
    assert clock.calls <= 202


def test_an_unfinished_proof_is_refused(monkeypatch):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 20, 2))
    clock = Clock(monkeypatch, five, "_shear", 1)
    with pytest.raises(ReluodeError, match="budget ended before .* was verified"):
        steer(five_fields(2), x, y, budget=2)
    assert clock.calls <= 3 + explicit.GRACE
    assert [r.ok for r in steer(five_fields(2), x, [y, y], budget=2)] == [False, False]


def test_a_batch_stops_at_the_budget(monkeypatch):
    goals = np.random.default_rng(0).uniform(-1, 1, (500, 1, 2))
    clock = Clock(monkeypatch, optimal.Minimisation, "best", 0.5)
    monkeypatch.setattr("reluode.steering.steer.idle_cores", lambda _: 1)
    results = steer(MASS, [0, 0], goals, key=0, starts=1, budget=2)
    assert clock.calls == 5 and len(results) == 500 and all(r.ok for r in results[:3])
    assert not any(r.ok or r.converged or r.error < np.inf for r in results[5:])
