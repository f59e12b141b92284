"""Proved radii, against closed forms, linear programs, exact fractions and sampling."""

import itertools
import json
from fractions import Fraction

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from typer.testing import CliRunner

import reluode
from reluode import Classifier, Control, ReluodeError, certify, classify, robust_radius
from reluode.cli import app
from reluode.fields.activations import NAMED
from reluode.verify import relaxation
from reluode.verify.radius import is_planar


def tilted(normal):
    """x¹ ↦ x¹ + normal·(x², …) near the origin, so the boundary is x¹ + normal·(x², …) = 1."""
    d = len(normal) + 1
    w, a = np.eye(1, d) * [[1], [-64]], np.array([[0, *normal], [0] * d], float)
    return Classifier(Control.neurons(w, a, np.array([64.0, 1]), 1.0), (0, 1))


def random_model(seed, layers, d, width=1, activation="relu", scheme="ode", labels=3):
    rng = np.random.default_rng(seed)
    w, a = rng.normal(size=(2, layers, width, d)) / np.sqrt(d)
    b = rng.normal(size=(layers, width)) / 2
    control = Control.neurons(w / width**0.5, a, b, 0.5, activation=activation, scheme=scheme)
    return Classifier(control, range(labels)), rng.normal(size=(12, d))


def assert_no_change(model, x, radii, scale=1.0, samples=400):
    """Half of the samples are corners, and the others lie on faces or inside."""
    steps = np.random.default_rng(0).uniform(-1, 1, (samples, *x.shape))
    steps = np.vstack([np.sign(steps), np.clip(1.5 * steps, -1, 1)])
    assert (model.classes(x + steps * radii[:, None] * scale) == model.classes(x)).all()


def true_distance(model, x):
    """The least distance from an edge, by one linear program for each pattern of active neurons."""
    control, d = model.control, len(x)
    w, a, b, t = (np.asarray(v) for v in (control.w, control.a, control.b, control.durations))
    best = np.inf
    for pattern in itertools.product((0, 1), repeat=len(b)):
        state, rows = np.column_stack([np.eye(d), x]), []
        for k, on in enumerate(pattern):
            height = a[k, 0] @ state + np.eye(d + 1)[-1] * b[k, 0]
            rows.append(-height if on else height)
            c = a[k, 0] @ w[k, 0]
            gain = t[k] if control.scheme == "euler" else np.expm1(c * t[k]) / c
            state = state + on * gain * np.outer(w[k, 0], height)
        rows, box = (
            np.array(rows),
            np.column_stack([np.vstack([np.eye(d), -np.eye(d)]), -np.ones(2 * d)]),
        )
        found = linprog(
            np.eye(d + 1)[-1],
            np.vstack([rows * np.append(np.ones(d), 0), box]),
            np.append(-rows[:, -1], np.zeros(2 * d)),
            [np.append(state[0, :-1], 0)],
            [1 - state[0, -1]],
            (None, None),
        )
        best = min(best, found.fun) if found.status == 0 else best
    return best


@pytest.mark.parametrize("normal", [[0.5], [0.5, -2, 0.25]])
def test_the_distance_from_a_hyperplane(normal):
    n, rng = np.array([1, *normal]), np.random.default_rng(0)
    x, scale = rng.normal(size=(9, len(n))), np.arange(len(n)) / 2
    for lengths in (None, scale):
        exact = np.abs(x @ n - 1) / (np.abs(n) * (1 if lengths is None else lengths)).sum()
        ratio = robust_radius(tilted(normal), x, scale=lengths) / exact
        assert (ratio < 1).all() and (ratio > (1 - 1e-9 if len(n) == 2 else 0.98)).all()


@pytest.mark.parametrize("normal", [[0.1], [0.1, 0.7]])
def test_rounding_never_counts_in_favour(normal):
    model, n = tilted(normal), [Fraction(v) for v in (1, *normal)]
    x = np.random.default_rng(1).normal(size=(40, len(n)))
    x[:, 0] = 1 - x[:, 1:] @ normal + np.geomspace(1e-17, 1e-8, 40)
    radii = robust_radius(model, x, splits=0)
    for point, radius in zip(x, radii, strict=True):
        assert Fraction(radius) * sum(n) <= abs(np.dot(n, list(map(Fraction, point))) - 1)
    assert radii[0] == 0 < radii[-1]


@pytest.mark.parametrize(
    ("d", "scheme", "share"), [(2, "ode", 0.9999), (3, "ode", 0.9), (2, "euler", 0.9)]
)
def test_against_linear_programs(d, scheme, share):
    model, x = random_model(d, 4, d, scheme=scheme, labels=2)
    exact = np.array([true_distance(model, point) for point in x[:5]])
    radii = robust_radius(model, x[:5])
    assert (radii <= exact * (1 + 1e-7)).all() and (radii >= share * exact).all()


@pytest.mark.parametrize("method", ["shear", "runs", "clusters"])
@pytest.mark.parametrize("unit", [1e-2, 1e6])
def test_the_plane_is_exact_for_every_construction(method, unit):
    rng = np.random.default_rng(0)
    x, y = unit * (rng.normal(size=(16, 2)) + 3), np.arange(16) % 2
    model = classify(x, y, method)
    radii = robust_radius(model, x)
    assert_no_change(model, x, radii)
    assert certify(model, x, y, radius=radii).proved
    beyond = certify(model, x, y, radius=1.01 * radii)
    assert beyond.wrong == tuple(range(16)) and not beyond.proved
    assert (np.abs(beyond.counterexamples - x).max(1) <= 1.01 * radii).all()
    assert (model.predict(beyond.counterexamples) != y).all()


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "softplus", "relu^3"])
def test_resnets_keep_their_labels_and_are_nearly_tight(activation):
    model, x = random_model(0, 3, 2, 4, activation, "euler")
    radii = robust_radius(model, x)
    assert_no_change(model, x, radii)
    assert len(certify(model, x, model.predict(x), radius=1.25 * radii, splits=32).wrong) >= 10


@pytest.mark.parametrize("layers", [12, 100])
def test_shallow_and_deep_flows_keep_their_labels(layers):
    model, x = random_model(1, layers, 3)
    radii = robust_radius(model, x, splits=2 * (layers < 50))
    assert (radii > 0).all()
    assert_no_change(model, x, radii)


def test_a_thin_bump_is_not_overlooked():
    """The bump moves two coordinates in different ways, and is too thin for sampling to find."""
    knots = 0.25 + 2.0**-30 * np.array([0, 1, 2, 8, 9, 10])
    w = 2.0**30 * np.kron([[2, 1, 0], [-1, 3, 0]], [[1], [-2], [1]])
    model = Classifier(Control.neurons(w, np.tile([0.0, 0, 1], (6, 1)), -knots, 1.0), (0, 1))
    assert model.predict([0, 0, knots[1]]) == 1
    assert 0.245 < robust_radius(model, np.zeros(3)).item() <= knots[1]
    assert certify(model, np.zeros(3), [0], radius=0.3, splits=4).wrong == (0,)


def test_splitting_proves_more_behind_a_running_maximum():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 5
    x = (2 * rng.normal(size=(5, 8))[y] + rng.normal(size=(120, 8))) * np.geomspace(1e-3, 1e3, 8)
    model, scale = classify(x, y), x.std(0)
    plain, split = (robust_radius(model, x[:20], scale=scale, splits=k) for k in (0, 16))
    assert_no_change(model, x[:20], split, scale)
    assert (split / plain).max() > 1.1
    assert len(certify(model, x[:20], y[:20], radius=1.3 * split, scale=scale).wrong) >= 16


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_trained_models_with_unit_layers_and_added_dimensions(activation):
    x, y = map(np.asarray, reluode.datasets.moons(0, 64))
    x = x * [1e3, 1e-3] + [5e3, 0]
    model = reluode.train(x, y, key=0, activation=activation, added_dimensions=1, steps=300)
    radii = robust_radius(model, x[:16], scale=x.std(0))
    assert_no_change(model, x[:16], radii, x.std(0))
    beyond = certify(model, x[:16], model.predict(x[:16]), radius=1.5 * radii, scale=x.std(0))
    assert len(beyond.wrong) >= 12


@pytest.mark.slow
def test_the_default_classifier_in_the_plane():
    x, y = map(np.asarray, reluode.datasets.spirals(0, 400, noise=0.05, classes=3))
    model = classify(x, y)
    radii = robust_radius(model, x)
    assert_no_change(model, x, radii)
    assert len(certify(model, x, y, radius=1.01 * radii).wrong) == len(x)


def test_regions_the_line_and_added_dimensions():
    idle = Control.neurons(np.zeros((1, 2)), np.ones((1, 2)), np.zeros(1))
    balls = [reluode.Ball([-1, 0], 0.5), reluode.Ball([1, 0], 0.5)]
    assert 0.6 < robust_radius(Classifier(idle, "ab", regions=balls), [1, 0], splits=64).item() < 1
    # The added coordinate is 0 throughout the ball, so the boundary is at x = 1.
    lifted = tilted([8.0]).replace(added_dimensions=1)
    assert is_planar(lifted)
    np.testing.assert_allclose(robust_radius(lifted, [0.5, 3, -1e4]), [0.5, 2, 10001], 1e-9)
    line = Classifier(Control.neurons([[np.log(2)]], [[1.0]], [0.0]), (0, 1))
    np.testing.assert_allclose(robust_radius(line, [-1.0, 2.0]), 1.5, 0.02)


def test_frames_and_scales_match_by_name():
    model = tilted([2.0]).replace(columns=["u", "v"])
    frame = pd.DataFrame({"v": [1.0], "note": "text", "u": [3.0]})
    for scale in ({"v": 0.5, "u": 3}, pd.Series({"v": 0.5, "other": 9, "u": 3}), [3, 0.5]):
        assert robust_radius(model, frame, scale=scale) == pytest.approx([1])
    assert robust_radius(classify(np.eye(2), ["a", "a"]), np.eye(2)).tolist() == [np.inf] * 2


def test_a_row_with_a_wrong_label_is_its_own_counterexample():
    x = np.array([[0.0, 0], [3, 0], [0.9, 0]])
    proof = certify(tilted([1.0]), x, [0, 0, 0], radius=0.1)
    assert proof.wrong == (1, 2) and not proof.in_doubt
    assert (proof.counterexamples[0] == x[1]).all() and proof.counterexamples[1].sum() > 1


def test_refusals_name_their_cause():
    model, x = tilted([1.0]), np.zeros((1, 2))
    for call, cause in [
        (lambda: robust_radius(model.control, x), "takes a classifier"),
        (lambda: robust_radius(random_model(0, 2, 2, 2)[0], x), "do not commute"),
        (lambda: robust_radius(random_model(0, 2, 2, 1, "relu^2")[0], x), "piecewise linear"),
        (lambda: robust_radius(random_model(0, 2, 2, 1, jax.nn.gelu, "euler")[0], x), "Python"),
        (lambda: robust_radius(model, x, scale=[1, 2, 3]), "each of the 2"),
        (lambda: robust_radius(model, x, scale=[1, -1]), "not negative"),
        (lambda: robust_radius(model, x, scale={"u": 1}), "no names"),
        (lambda: robust_radius(model.replace(columns="uv"), x, scale={"u": 1}), "'v'"),
        (lambda: robust_radius(model, [[2**53 + 1, 0]]), "cannot hold"),
        (lambda: jax.jit(lambda v: robust_radius(model, v))(x), "trace"),
        (lambda: certify(model, x, [0], radius=np.nan), "finite"),
        (lambda: certify(model, x, [0], radius=[1, 2]), "each of the 1"),
        (lambda: certify(model.control, x, x, radius=1), "belongs to a classifier"),
    ]:
        with pytest.raises(ReluodeError, match=cause):
            call()


def test_what_is_assumed_of_the_smooth_activations():
    exact = {
        "tanh": mpmath.tanh,
        "sigmoid": mpmath.sigmoid,
        "softplus": lambda s: mpmath.log1p(mpmath.exp(s)),
    }
    smooth = {name: sigma.smooth for name, sigma in NAMED.items() if sigma.power is None}
    for name, (function, curvature) in smooth.items():
        with mpmath.workdps(40):
            for s in np.concatenate([np.linspace(-3, 3, 120), [-300, -30, 1e-9, 30]]):
                assert abs(float(function(s)) / exact[name](s) - 1) <= relaxation.ELEMENTARY
                assert abs(mpmath.diff(exact[name], s, 2)) <= curvature


def test_the_figure_holds_the_boundary_and_the_boxes():
    x = np.array([[0.0, 0], [2, 2]])
    ax = reluode.plot.robustness(tilted([1.0]), x, ax=reluode.plot.panels()[1][0])
    lines, boxes = ax.collections[-2:]
    np.testing.assert_allclose(np.vstack(lines.get_segments()).sum(1), 1)
    np.testing.assert_allclose([p.vertices.max() for p in boxes.get_paths()], [0.5, 3.5])


def test_the_commands(tmp_path, monkeypatch):
    def run(words):
        return CliRunner().invoke(app, words.split())

    monkeypatch.chdir(tmp_path)
    reluode.save("c.npz", tilted([1.0]))
    np.savetxt("t.csv", [[0, 0, 0], [2, 1, 1], [4, 3, 1]], "%g", ",")
    plain = json.loads(run("certify c.npz t.csv --json").stdout)
    assert (plain["least_radius"], plain["median_radius"]) == pytest.approx((0.5, 1))
    assert run("certify c.npz t.csv --radius 0.9 --scale 1,0").exit_code == 0
    failed = run("certify c.npz t.csv --radius 0.9 --no-radii --json")
    figures = json.loads(failed.stdout)
    assert failed.exit_code == 1 and figures["rows_wrong"] == [1] and "least_radius" not in figures
    assert sum(figures["counterexample"]) > 1
    assert "--scale takes" in run("certify c.npz t.csv --scale wide").stderr
    assert run("plot c.npz t.csv --kind robustness --scale deviation --out f.png").exit_code == 0


def test_regions_give_one_label_to_predictions_radii_and_certificates():
    regions = {0: reluode.Ball([-1, 0], 0.3), 1: reluode.Ball([1, 0], 0.3)}
    model = reluode.classify_into(*reluode.datasets.moons(0, 6), regions)
    x = np.random.default_rng(0).normal(size=(100, 2))
    y, radii = model.predict(x), robust_radius(model, x, splits=0)
    ends = model.transform(x)
    assert (model.margins(ends, y) < 0).mean() > 0.5 and radii.all()
    assert certify(model, x, y, radius=radii / 2).proved
    # Equal balls share the plane along the line x¹ = 0.
    assert 0 < certify(model, x, y).margin <= np.abs(ends[:, 0]).min()
    assert certify(model, x, 1 - y).missed == tuple(range(100))
    wide = certify(model, x, y, radius=0.5, splits=4)
    assert wide.wrong and (model.predict(wide.counterexamples) != y[list(wide.wrong)]).all()


def test_a_row_that_is_not_robust_is_told_from_a_wrong_one(tmp_path):
    # The boundary is x + y/2 = 1, at the distances 2/3, 1/15 and 2/3 from these rows.
    model, x, y = tilted([0.5]), np.array([[0, 0], [0.9, 0], [2, 0]]), [0, 0, 0]
    proof = certify(model, x, y, radius=0.1)
    assert (proof.wrong, proof.not_robust, proof.missed) == ((1, 2), (1,), (2,))
    assert "wrong=2 (1 missed, 1 not robust)" in repr(proof)
    reluode.save(tmp_path / "c.npz", model)
    pd.DataFrame(x, columns=["u", "v"]).assign(kind=y).to_csv(tmp_path / "t.csv", index=False)
    paths = [str(tmp_path / name) for name in ("c.npz", "t.csv")]
    result = CliRunner().invoke(app, ["certify", *paths, "--radius", "0.1", "--json"])
    figures = json.loads(result.stdout)
    assert [figures[f"rows_{k}"] for k in ("wrong", "not_robust", "missed")] == [[3, 4], [3], [4]]
    assert "1 rows are wrong, 1 right but not robust, and 0 in doubt" in result.stderr


def exact_class(model, point):
    """The class that a flow of shears gives, in fractions."""
    control, state = model.control, np.array(list(map(Fraction, point)))
    parts = (control.w[:, 0], control.a[:, 0], control.b[:, 0], control.durations)
    for w, a, b, t in zip(
        *(np.frompyfunc(Fraction, 1, 1)(np.asarray(v)) for v in parts), strict=True
    ):
        assert a @ w == 0
        state = state + w * t * max(a @ state + b, 0)
    return int(state[0] > 1)


@pytest.mark.parametrize("seed", range(3))
def test_planar_radii_do_not_depend_on_origin_or_units(seed):
    x, y = map(np.asarray, reluode.datasets.moons(seed, 60))
    plain = robust_radius(classify(x, y, "shortest"), x)
    for unit in 1e-6, 1e-12:
        small = robust_radius(classify(unit * x, y, "shortest"), unit * x)
        assert small / unit == pytest.approx(plain, abs=1e-3)
    for offset in 1e4, 1e6, -1e6:
        model = classify(x + offset, y, "shortest")
        radii = robust_radius(model, x + offset)
        # The construction's own knots move a little with the offset.
        assert radii.all() and radii == pytest.approx(plain, abs=1e-3)
        for point, label, radius in zip(x[::6] + offset, y[::6], radii[::6], strict=True):
            centre = np.array(list(map(Fraction, point)))
            corners = np.array(list(itertools.product((-1, 1), repeat=2)))
            inner = centre + corners * Fraction(radius)
            assert {exact_class(model, corner) for corner in inner} == {label}
