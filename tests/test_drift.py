"""Systems with a drift, and the classical systems, against closed forms and SciPy."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import cli, cli_json
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

import reluode
from reluode import Control, Euler, ReluodeError, VectorFields, five_fields, flow, systems
from reluode.flows.solver import precise_solver

MASS, U, H = systems.double_integrator(), np.array([[2.0], [0.0], [-1.0]]), np.array([0.5, 1, 0.25])
PUSH, X = Control.affine(MASS, U, H), np.array([[0.0, 1.0], [2.0, -3.0]])


def coasted(u, h, x):
    """The double integrator's closed form."""
    position, speed = x.T
    for (force,), t in zip(u, h, strict=True):
        position, speed = position + speed * t + force * t**2 / 2, speed + force * t
    return jnp.stack([position, speed], 1)


def towing(x, v, w):
    bend = x[2] - x[3]
    first, second = np.sin(bend), np.cos(bend) * np.sin(x[3] - x[4])
    return [v * np.cos(x[2]), v * np.sin(x[2]), w, v * first / 2, v * second / 2]


def driving(x, v, w):
    rear = v * np.cos(x[3])
    return [rear * np.cos(x[2]), rear * np.sin(x[2]), rear * np.tan(x[3]) / 2.5, w]


EQUATIONS = {
    "unicycle": ((), lambda x, v, w: [v * np.cos(x[2]), v * np.sin(x[2]), w]),
    "car": ((2.5,), driving),
    "trailers": ((2, 2), towing),
    "brockett": ((), lambda x, u, v: [u, v, x[0] * v - x[1] * u]),
    "chained": ((5,), lambda x, u, v: [u, v, x[1] * u, x[2] * u, x[3] * u]),
    "double_integrator": ((), lambda x, u: [x[1], u]),
    "bloch": ((), lambda x, u, v: [*np.cross([x[4] * u, x[4] * v, x[3]], x[:3]), 0, 0]),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_a_system_has_its_equations_and_is_saved_by_name(name, tmp_path):
    (arguments, velocity), rng = EQUATIONS[name], np.random.default_rng(0)
    system, again = (getattr(systems, name)(*arguments) for _ in range(2))
    x, u = rng.uniform(-1, 1, (system.m, 1)), rng.normal(size=len(system))
    assert_allclose(system({"u": u}, jnp.asarray(x))[:, 0], velocity(x[:, 0], *u), atol=1e-15)
    reluode.save(tmp_path / "c.npz", Control.affine(system, [u]))
    loaded = reluode.load(tmp_path / "c.npz").field
    assert len({system, again, loaded, pickle.loads(pickle.dumps(system))}) == 1
    assert (system.polynomials is None) == (name in ("unicycle", "car", "trailers"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUATIONS)
def test_a_system_flows_as_scipy_says(name):
    (arguments, velocity), rng = EQUATIONS[name], np.random.default_rng(1)
    system = getattr(systems, name)(*arguments)
    start, u = rng.uniform(-0.5, 0.5, system.m), rng.uniform(-1, 1, (4, len(system)))
    x = start
    for row in u:
        solved = solve_ivp(
            lambda _, x, *u: velocity(x, *u),
            (0, 0.25),
            x,
            "DOP853",
            args=tuple(row),
            rtol=1e-12,
            atol=1e-14,
        )
        x = solved.y[:, -1]
    assert_allclose(flow(Control.affine(system, u), start), x, atol=1e-9)


def test_different_systems_differ():
    five = five_fields(2)
    drifts = [five.with_drift(drift) for drift in (None, "1, 0", "0, 1", jnp.sin, jnp.cos)]
    sizes = [systems.car(1), systems.car(2), systems.trailers(1), systems.trailers(1, 2)]
    assert len({*drifts, *sizes, MASS, MASS.with_drift(None)}) == 11
    assert drifts[1].with_drift(None) == five and drifts[1].subset([2]).drift == drifts[1].drift


def test_the_flow_and_what_keeps_it():
    ends = coasted(U, H, X)
    for same in (PUSH, PUSH[:1].concatenate(PUSH[1:]), PUSH.pad(5), PUSH.refine(2)[:]):
        assert_allclose(flow(same.pad(6), X), ends, atol=1e-12)
    assert (PUSH.pad(5).layers, PUSH.refine(2).switches, PUSH.horizon) == (3, 2, 1.75)
    assert (PUSH.sup_cost, PUSH.l1_cost, PUSH.l2_cost) == (2, 1.25, 2.25)


def test_known_flows_do_not_hide_the_drift():
    # V₁ = (y, 0) acts alone, so without the drift this layer would have a closed form.
    control = Control.affine(five_fields(2).with_drift("0, -x1"), [[1.0, 0, 0, 0, 0]])
    ends = X @ expm(np.array([[0, 1], [-1, 0]])).T
    assert_allclose(flow(control, X), ends, atol=1e-9)
    assert reluode.certify(control, X, ends).proved
    assert reluode.certify(control, X, X @ [[1, 0], [1, 1]]).wrong == (0, 1)
    other = control.replace(field=control.field.with_drift(jnp.sin))
    for call in (lambda: flow(control, X, reluode.Exact()), lambda: reluode.certify(other, X, X)):
        with pytest.raises(ReluodeError, match="drift"):
            call()


def test_fields_that_are_evaluated_together_keep_the_drift():
    fields, params = reluode.random_tanh_fields(0, 2), {"u": jnp.ones(5)}
    difference = fields.with_drift(jnp.sin)(params, X) - fields(params, X)
    assert_allclose(difference, np.sin(X), atol=1e-14)


@pytest.mark.slow
def test_spins_rotate():
    points, (u, v) = systems.spins([[-1], [2]], [0.5, 1, 1.5], (0.6, 0, 0.8)), (0.7, -1.1)
    assert points[:, 3:].tolist() == [[o, g] for o in (-1, 2) for g in (0.5, 1, 1.5)]
    turns = Rotation.from_rotvec(3 * np.c_[points[:, 4] * u, points[:, 4] * v, points[:, 3]])
    ends = jax.jit(flow)(Control.affine(systems.bloch(), [[u, v]], 3.0), points)
    assert_allclose(ends, np.c_[turns.apply(points[:, :3]), points[:, 3:]], atol=1e-8)


def squared(x, y):
    return ((x - y) ** 2).sum()


def euler_steps(u, h, x):
    for (force,), t in zip(u, h, strict=True):
        x = x + t * jnp.stack([x[:, 1], force + 0 * x[:, 1]], 1)
    return x


@pytest.mark.parametrize(
    ("integrator", "formula"),
    [(Euler(), euler_steps), pytest.param(None, coasted, marks=pytest.mark.slow)],
)
def test_the_adjoint(integrator, formula):
    value, gradient = reluode.adjoint_grad(PUSH, X, -X, squared, integrator)
    cost = jax.jit(jax.value_and_grad(lambda u, h: squared(formula(u, h, X), -X) / 2, (0, 1)))
    expected, (to_u, to_h) = cost(U, H)
    assert_allclose([value, *gradient.u[:, 0], *gradient.durations], [expected, *to_u[:, 0], *to_h])


@pytest.mark.slow
def test_the_first_variation():
    variation = reluode.lie.first_variation(PUSH, X[0])
    assert_allclose(variation.jacobian, [[1, 1.75], [0, 1]], atol=1e-10)


@pytest.mark.slow
def test_training_reaches_what_only_the_drift_can():
    """No input moves the position, so these fits are impossible without the drift."""
    x, y, start = X[:1], np.array([[1.0, 0.0]]), PUSH.replace(scheme="euler")
    control, _ = reluode.optimise(start, x, y, squared, optimiser=optax.adam(0.05), steps=600)
    assert_allclose(euler_steps(control.u, H, x), y, atol=1e-4)
    trained = reluode.train(x, y, start=start, loss=reluode.Squared(), steps=600, key=0)
    assert_allclose(euler_steps(trained.control.u, H, x), y, atol=1e-2)
    network = reluode.train_network(MASS, x, y, key=0, depth=8, steps=1000)
    moved = euler_steps(network.control.u, np.full(8, 1 / 8), x) - x
    assert_allclose(network.gain * moved, y, atol=1e-2)


def test_files_keep_the_drift(tmp_path):
    def saved(fields):
        reluode.save(tmp_path / "c.npz", Control.affine(fields, np.ones((1, len(fields)))))
        with np.load(tmp_path / "c.npz") as file:
            return tmp_path / "c.npz", json.loads(str(file["meta"]))["format_version"]

    five, written = five_fields(2), reluode.polynomial_fields(["0, 1"], drift="x2/3, -x1")
    for fields in (
        five,
        five.with_drift("1, x1"),
        written,
        MASS.with_drift(None),
        MASS.subset([0]),
    ):
        path, version = saved(fields)
        loaded = reluode.load(path).field
        assert (loaded.drift, loaded.polynomials) == (fields.drift, fields.polynomials)
        assert version == (1 if fields is five else 2)

    path, version = saved(own := five.with_drift(jnp.sin))
    assert version == 2 and reluode.load(path, own).field == own
    for fields, cause in ((None, "written in Python"), (five, "saved with a drift")):
        with pytest.raises(ReluodeError, match=cause):
            reluode.load(path, fields)
    plain = VectorFields([jnp.cos], 2)
    with pytest.raises(ReluodeError, match="without a drift"):
        reluode.load(saved(plain)[0], plain.with_drift(jnp.sin))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (PUSH.reverse, "drift"),
        (PUSH.prune, "drift"),
        (lambda: PUSH.rescale(2), "drift"),
        (lambda: PUSH.regroup(2), "neurons"),
        (lambda: PUSH.concatenate(PUSH.replace(field=MASS.with_drift("0, 1"))), "one field"),
        (lambda: Control.affine(MASS, [[1.0, 1.0]]), r"shape \[K, 1\]"),
        (lambda: MASS.with_drift("1, 2, 3"), "the drift has shape"),
        (lambda: MASS.with_drift(jnp.sum), "the drift has shape"),
        (lambda: MASS.with_drift(np.ones(2)), "the drift must be a function"),
        (lambda: VectorFields([jnp.sin], 2, coordinates=["x"]), "2 names"),
        (lambda: systems.car(0), "wheelbase"),
        (lambda: systems.trailers(1.5), "number of trailers"),
        (lambda: systems.trailers(10**9), "limit"),
        (lambda: systems.chained(1), "at least 2"),
        (lambda: systems.spins([1, 2], [1, 2, 3]), "do not fit"),
        (lambda: systems.spins([1, 2], 1, (0, 1)), "do not fit"),
        (lambda: systems.spins([1, np.nan]), "nan"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ReluodeError, match=cause):
        call()


def test_the_command_line_names_systems_and_drifts(tmp_path):
    np.save(points := tmp_path / "x.npy", np.zeros((1, 4)))
    assert cli_json("rank", points, "--fields", "chained")["growth"] == [2, 3, 4]
    assert "dimension 3" in cli("rank", points, "--fields", "unicycle").stderr
    assert "the drift has shape" in cli("rank", points, "--drift", "x2, 0").stderr


@pytest.mark.slow
def test_the_verifier_follows_a_faint_push_from_the_top_of_a_pendulum():
    fields = reluode.VectorFields(
        [lambda x: jnp.array([0.0, 1.0])], 2, drift=lambda x: jnp.array([x[1], -jnp.sin(x[0])])
    )
    for push in (1e-10, 1e-9, 1e-8):
        control = reluode.Control.affine(fields, np.full((8, 1), push), durations=0.5)
        end = reluode.flow(control, np.array([np.pi, 0]), precise_solver())
        # So near the top, the motion is that of x″ = x + u.
        linear = push * np.array([np.cosh(4) - 1, np.sinh(4)])
        np.testing.assert_allclose(end - np.array([np.pi, 0]), linear, rtol=0, atol=1e-11)


def test_a_pole_is_met_at_one_precision_only():
    # Under x′ = x² + 1, a point at tan θ is at tan(θ + t) until it blows up.
    fields = reluode.polynomial_fields(["x1^2"], drift="1")
    control = Control.affine(fields, [[1.0], [1.0]], 0.5)
    proof = reluode.certify(
        reluode.Transport(control), np.tan([[1.2], [-0.5]]), np.tan([[2.2], [0.5]])
    )
    assert (proof.in_doubt, proof.wrong, proof.error) == ((0,), (), np.inf)
    assert proof.bits == 384
