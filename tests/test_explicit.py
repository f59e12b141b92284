"""The explicit control of the five fields, and the proof of any steering."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import cli, cli_json
from scipy.integrate import solve_ivp

import reluode
from reluode import (
    Control,
    ReluodeError,
    Transport,
    VectorFields,
    certify,
    five_fields,
    flow,
    steer,
)
from reluode.steering.optimal import energy


def pairing(n, m=2, seed=0):
    return np.random.default_rng([n, m, seed]).uniform(-1, 1, (2, n, m))


def true_flow(control, x):
    """The five fields from their definitions, in 60 digits. No point may meet V₅'s pole."""
    with mpmath.workdps(60):
        lift = np.frompyfunc(mpmath.mpf, 1, 1)
        x, m = lift(np.asarray(x, float)), x.shape[1]
        generators = np.eye(m, k=1, dtype=int), np.diag(np.arange(1, m), -1)
        for u, duration in zip(np.asarray(control.u), np.asarray(control.durations), strict=True):
            assert np.count_nonzero(u) <= 1
            field, t = np.abs(u).argmax(), mpmath.mpf(u.sum()) * mpmath.mpf(duration)
            if field < 2:
                term = x
                for k in range(1, m):
                    term = term @ generators[field].T * (t / k)
                    x = x + term
            elif field == 2:
                x[:, -1] += t
            elif field == 3:
                x[:, 0] += x[:, -1] ** 2 * t
            else:
                assert (x[:, -1] * t < 1).all()
                x = x / (1 - x[:, -1:] * t)
        return x


def steered(x, y, checked=3, **options):
    """Steer, and confirm the reported errors by an independent replay of some of the points."""
    result = steer(five_fields(x.shape[1]), x, y, method="explicit", **options)
    assert result.ok and result.control.horizon == 1
    assert np.abs(true_flow(result.control, x[:checked]) - y[:checked]).max() <= result.error
    assert np.abs(result.predict(x) - y).max() == result.predict_error
    return result


def test_a_key_has_no_say_in_the_method(monkeypatch):
    """Seven points suit both the optimal method and the explicit one."""

    def minimisation(*args, **options):
        raise LookupError("the optimal method")

    monkeypatch.setattr(energy, "Minimisation", minimisation)
    for key in ({}, {"key": 0}, {"key": jax.random.key(5)}):
        with pytest.raises(LookupError, match="the optimal method"):
            steer(five_fields(2), *pairing(7), **key)
        assert steer(five_fields(2), *pairing(20), **key).method == "explicit"


@pytest.mark.slow
def test_seven_points_land_without_a_key():
    x, y = pairing(7)
    result = steer(five_fields(2), x, y)
    assert result.ok and certify(result, x, y).proved


def test_goals_that_a_batch_misses_are_constructed(monkeypatch):
    def give_up(job, goals, key, report):
        return [job._unfinished(goal, "optimal") for goal in goals]

    monkeypatch.setattr("reluode.steering.steer._Job._minimise_all", give_up)
    x, y = pairing(7)
    results = steer(five_fields(2), x, [y, y[::-1]])
    assert [(result.ok, result.method) for result in results] == [(True, "explicit")] * 2
    assert not steer(five_fields(2), x, [y], method="optimal")[0].ok


def test_a_hundred_points_by_default_and_without_a_key():
    x, y = pairing(100)
    result = steered(x, y)
    assert result.layers <= 35 * 100 and max(result.error, result.predict_error) < 1e-7
    assert_array_equal(steer(five_fields(2), x, y).control.u, result.control.u)
    assert_allclose(jax.jit(lambda model: model.predict(x))(result), y, atol=1e-7)


@pytest.mark.slow
def test_a_thousand_points():
    result = steered(*pairing(1000), checked=1)
    assert result.layers <= 35 * 1000 and max(result.error, result.predict_error) < 1e-7


def test_an_ode_solver_agrees():
    (x, y), z = pairing(3), pairing(3)[0].T.ravel()
    control = steered(x, y).control

    def velocity(_, z, u):
        p, q = z.reshape(2, -1)
        return np.append(u[0] * q + u[3] * q * q + u[4] * p * q, u[1] * p + u[2] + u[4] * q * q)

    for u in np.asarray(control.u) * np.asarray(control.durations)[:, None]:
        z = solve_ivp(velocity, (0, 1), z, "DOP853", args=(u,), rtol=1e-13, atol=1e-13).y[:, -1]
    assert_allclose(z.reshape(2, -1).T, y, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "m"), [(1, 2), (2, 2), (1, 3), (9, 3), (4, 5), pytest.param(3, 8, marks=pytest.mark.slow)]
)
def test_any_dimension(n, m):
    assert steered(*pairing(n, m), checked=1).predict_error < 1e-7


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))]
)
def test_ties_lines_and_permutations_in_any_units(seed):
    rng, m = np.random.default_rng(seed), 2 + (seed % 8 == 7)
    grid = np.indices((3, 4, 2)[:m]).reshape(m, -1).T * 1.0
    line = np.arange(len(grid))[:, None] * [rng.choice([0, 1, -0.7]), 1, 0][:m]
    shapes = [grid, line, line[:, ::-1], rng.normal(size=grid.shape).round(2)]
    spread = 6 if m == 2 else 1

    def in_some_units(points):
        units = 10.0 ** (rng.integers(-6, 7) + rng.integers(-spread, spread + 1, m))
        return (points + rng.choice([0, 1e3], m)) * units

    x = in_some_units(shapes[seed % 4])
    y = rng.permutation(x if seed % 3 == 0 else in_some_units(shapes[rng.integers(4)]))
    result = steered(x, y, checked=1)
    assert (np.abs(result.predict(x) - y) <= result.tolerance).all()


def test_points_that_stay_put_need_no_layers():
    x = pairing(20)[0]
    assert steer(five_fields(2), x, x).control.l1_cost == 0


def test_close_points_land_or_are_named():
    x, y = pairing(20)
    x[7] = x[3] + 1e-6
    assert steered(x, y).predict_error < 1e-7
    x[7] = x[3] + 1e-13
    repeat = [0, *range(20)]  # A repeated pair must not shift the numbers of the rows.
    with pytest.raises(ReluodeError, match="rows 4 and 8: these targets .* too close"):
        steer(five_fields(2), y[repeat], x[repeat])


@pytest.mark.parametrize("gap", [2e-7, 1e-7, 3e-8, 1e-8])
def test_a_result_says_by_how_much_float64_misses(gap):
    """At these gaps a replay in float64 begins to fail, and the true flow does not yet."""
    x, y = pairing(20)
    x[7] = x[3] + gap
    try:
        result = steer(five_fields(2), x, y)
    except ReluodeError as error:
        assert str(error).startswith("rows 3 and 7")
        return
    miss = np.abs(result.predict(x) - y).max()
    assert result.converged and result.predict_error == miss < 1e-4
    assert result.ok == (np.abs(result.predict(x) - y) <= result.tolerance).all()
    assert np.abs(true_flow(result.control, x[[3, 7]]) - y[[3, 7]]).max() <= result.error


def test_an_impossible_tolerance_is_not_blamed_on_the_points():
    x, y = pairing(20)
    x[7] = x[3] + 5e-6
    assert not steer(five_fields(2), x, y, tolerance=1e-18).converged


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e10), (1e-200, 0)])
def test_a_miss_is_bounded_below_the_rounding_of_the_targets(scale, offset):
    x, y = pairing(20) * scale + offset
    result = steer(five_fields(2), x, y)
    assert result.converged and result.error < 1e-7 * scale and certify(result, x, y).proved


def test_named_targets_are_matched_in_a_proof():
    x, y = (pd.DataFrame(points, columns=["a", "b"]) for points in pairing(20))
    result, turned = steer(five_fields(2), x, y), y[["b", "a"]]
    assert certify(result, x.iloc[0], turned.iloc[0]).proved
    assert certify(result.control, x, turned).proved


def test_a_new_point_at_a_pole_is_named():
    x, y = pairing(20)
    result = steer(five_fields(2), x, y)
    new = np.vstack([x[:2], [[0, 5]], x[2:4], [[0, 7]]])
    with pytest.raises(ReluodeError, match="rows 2 and 5: .* pole"):
        result.predict(new)
    proof = certify(result, new, np.vstack([y[:2], [[0, 0]], y[2:4], [[0, 1]]]), max_bits=512)
    assert (proof.proved, proof.in_doubt, proof.wrong, proof.error) == (False, (2, 5), (), np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("m", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_paths_stay_inside_a_cutoff(m):
    x, y = pairing(3 * m + 1, m)
    cutoff = 4 * np.linalg.norm(np.vstack([x, y]), axis=1).max()
    result = steer(five_fields(m, cutoff), x, y, method="explicit")
    assert result.ok and result.method == "explicit"
    uncut = result.control.replace(field=five_fields(m))
    assert np.linalg.norm(flow(uncut.refine(4), x, trajectory=True), axis=-1).max() < cutoff
    assert certify(uncut, x, y).proved


@pytest.mark.parametrize("bits", [20, 60, 8192])
@pytest.mark.parametrize("m", [2, 3])
def test_boxes_contain_the_true_flow(m, bits):
    rng = np.random.default_rng([m, bits])
    u = np.eye(5)[rng.integers(5, size=40)] * rng.normal(size=(40, 1))
    there = Control.affine(five_fields(m), u, rng.uniform(0, 0.1, 40))
    x, control = pairing(4, m)[0], there.concatenate(there[:25].reverse(), there.reverse())
    proof, truth = certify(control, x, x, max_bits=bits), true_flow(control, x)
    assert ((proof.lower <= truth) & (truth <= proof.upper)).all()
    assert np.abs(truth - x).max() <= proof.error
    assert bits < 100 or np.allclose(proof.lower, proof.upper, rtol=1e-13, atol=1e-15)


def test_planted_faults_are_never_proved():
    x, y = pairing(20)
    result = steer(five_fields(2), x, y)
    assert certify(result, x, y).proved and certify(result, x, y).error <= 2 * result.error
    off = y + 1e-6 * (np.arange(20) == 5)[:, None]
    assert certify(result, x, off).wrong == (5,) and certify(result, x, off, tolerance=1e-5).ok
    # This control passes a pole and comes back, so its formulas alone give the identity.
    through = Control.affine(five_fields(2), [[0, 0, 0, 0, 4.0], [0, 0, 0, 0, -4.0]])
    assert certify(through, [[0, 0.4], [0, 0.6]], [[0, 0.4], [0, 0.6]]).in_doubt == (1,)


def test_a_users_own_flows_are_proved_too():
    def drive(t, x):
        return x.at[0].add(t * jnp.cos(x[2])).at[1].add(t * jnp.sin(x[2]))

    fields = VectorFields(
        [lambda x: jnp.array([jnp.cos(x[2]), jnp.sin(x[2]), 0]), lambda x: jnp.eye(3)[2]],
        3,
        [drive, lambda t, x: x + t * jnp.eye(3)[:, 2:]],
    )
    control, x = Control.affine(fields, [[0, 0.5], [2, 0], [0, -0.5]], 1.0), np.zeros((1, 3))
    proof = certify(control, x, [[2 * np.cos(0.5), 2 * np.sin(0.5), 0]])
    assert proof.proved and proof.error < 1e-15
    rising = VectorFields([jnp.square], 1, [lambda t, x: x / (1 - t * x)])
    proof = certify(Transport(Control.affine(rising, [[1.0]])), [0.5, 2], [1, -2])
    assert (proof.in_doubt, proof.wrong) == ((1,), ())


def one_layer(formula):
    return Control.affine(VectorFields([jnp.ones_like], 2, [formula]), [[1.0]])


@pytest.mark.parametrize(
    "formula",
    [
        lambda t, x: jax.lax.select_n(jnp.int32(2), x, x + 5 * t, x + t),
        lambda t, x: jnp.select([np.arange(2)[:, None] == k for k in (0, 1)], [x + t, x + 2 * t]),
        lambda t, x: x.at[0].set(x[0] + t * jnp.where(x[1] > 0.5, 3, 1)),
        lambda t, x: x[jnp.array([1, 0])] * jnp.exp(t),
    ],
)
def test_formulas_on_balls_agree_with_jax(formula):
    x = jnp.array([[0.5, 0.2], [0.1, 0.7]])
    assert certify(one_layer(formula), x, formula(1.0, x.T).T).error < 1e-15


@pytest.mark.parametrize(
    "formula",
    [
        lambda t, x: x + t * jax.lax.div(jnp.where(x[1] > 0, 3, 1), 2),
        lambda t, x: x + t * jax.lax.dynamic_index_in_dim(x, jnp.where(x[0, 0] > 0, 1, 0)),
        lambda t, x: x + t * x.at[jnp.array([5])].get(mode="fill", fill_value=2.0),
        lambda t, x: x.at[0].apply(jnp.square),
    ],
)
def test_formulas_that_balls_cannot_follow_are_refused(formula):
    with pytest.raises(ReluodeError, match="balls"):
        certify(one_layer(formula), [[0.5, 0.2]], [[0, 0]])


def test_other_maps_are_proved_too():
    x, y = pairing(3)
    searched = steer(five_fields(2), x, y, key=0, readout="displacement")
    assert certify(searched, x, y).proved and not certify(searched, x, -y).proved
    assert certify(reluode.interpolate(x, y), x, y).proved


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (pd.DataFrame(points, columns=["u", "v"]) for points in pairing(20))
    x.to_csv("a.csv", index=False), x[["v", "u"]].to_csv("turned.csv", index=False)
    y[["v", "u"]].to_csv("b.csv", index=False)
    made = cli_json("steer", "a.csv", "b.csv", "--out", "c.npz", "--tolerance", 1e-9)
    assert made["method"] == "explicit" and made["predict_error"] < 1e-9
    assert reluode.load("c.npz").tolerance == (1e-9, 1e-9)
    for sources in ("a.csv", "turned.csv"):
        proof = cli_json("certify", "c.npz", sources, "b.csv")
        assert proof["proved"] and proof["error"] == pytest.approx(made["error"], rel=1e-3)
    wrong = cli("certify", "c.npz", "a.csv", "a.csv")
    assert wrong.exit_code == 1 and "20 rows are wrong" in wrong.stderr
    assert "then the targets" in cli("certify", "c.npz", "a.csv").stderr


@pytest.mark.parametrize(
    ("fields", "shape", "options", "cause"),
    [
        (reluode.two_fields(2), (3, 2), {}, "needs the five fields"),
        (five_fields(2), (3, 2), {"readout": "displacement"}, "identity readout"),
        (five_fields(2), (5001, 2), {}, "limit"),
        (five_fields(21), (2, 21), {}, "limit"),
    ],
)
def test_refusals(fields, shape, options, cause):
    with pytest.raises(ReluodeError, match=cause):
        steer(fields, *pairing(*shape), method="explicit", **options)
