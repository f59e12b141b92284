import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracles import classified, precise, python, strips
from sklearn import datasets as tables

from reluode import Diffrax, ReluodeError, classify, construct, datasets, flow

CLOUD, LABELS = datasets.cloud()
METHODS = [
    {},
    {"method": "shortest"},
    {"method": "runs"},
    {"method": "shear"},
    {"knots": "midpoint"},
]
each_method = pytest.mark.parametrize("options", METHODS, ids=str)
each_construction = pytest.mark.parametrize("options", METHODS[1:], ids=str)


@each_method
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([[0, 1], [0, 1]], [1, 1]),
        ([[0.3, 7]], [4]),
        ([[0, 0], [5, 1], [-3, 2]], ["a", "a", "a"]),
        ([[0, 0], [1, 0], [0, 0.0005]], [0, 1, 0]),
        ([[0, 0], [1e-9, 0], [100, 100]], [0, 1, 1]),
        ([[0, 3], [1, 3], [2, 3], [3, 3]], [1, 0, 2, 0]),
        (np.eye(5), [0, 1, 2, 0, 1]),
        pytest.param(
            list(itertools.product([0, 1], repeat=6)),
            [i.bit_count() % 2 for i in range(64)],
            marks=pytest.mark.slow,
        ),
        (np.indices((30, 30)).reshape(2, -1).T, np.indices((30, 30)).sum(0).ravel() % 2),
        (CLOUD * 1e6, LABELS),
        (CLOUD * 1e-6, LABELS),
        (CLOUD + 1e6, LABELS),
        (CLOUD * [1e6, 1e-6], LABELS),
        (CLOUD.astype("float32"), LABELS),
        (CLOUD, 2 * LABELS - 1),
        (CLOUD, LABELS + 1),
        (CLOUD, LABELS.astype(bool)),
        (CLOUD.tolist(), ["é" if label else "b c" for label in LABELS]),
        (CLOUD, LABELS[:, None]),
    ],
)
def test_known_traps(x, y, options):
    result = classified(x, y, **options)
    assert result.predict(x).dtype.kind == np.asarray(y).dtype.kind


@each_construction
def test_tied_heights_in_a_given_direction(options):
    classified([[0, 1], [1, 0]], [0, 1], angle=45, **options)
    classified([[0, 0], [1, 0], [0, 0.0005]], [0, 1, 0], angle=0, **options)
    grid = np.indices((30, 30)).reshape(2, -1).T
    classified(grid, grid.sum(1) % 2, angle=45, **options)


@each_construction
@pytest.mark.slow
def test_ten_thousand_overlapping_points_obliquely(options):
    x, y = datasets.two_gaussians(jax.random.key(0), 10_000, deviation=2)
    result = classified(x, y, angle=60, **options)
    assert_allclose(result.direction, [np.sin(np.pi / 3), 0.5])


@each_construction
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_tables(name, options):
    classified(*getattr(tables, f"load_{name}")(return_X_y=True), **options)


def test_separable_tables_take_at_most_two_layers():
    x, y = tables.load_iris(return_X_y=True)
    assert classified(x[:, :2], y == 0).layers <= 2
    assert classified(*tables.load_breast_cancer(return_X_y=True), method="shortest").layers <= 2


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from(METHODS),
    st.sampled_from([2, 4]),
    st.sampled_from([1, 3]),
)
def test_random_tables_in_mixed_units(seed, options, d, width):
    rng = np.random.default_rng(seed)
    x = np.unique(rng.normal(size=(rng.integers(1, 25), d)).round(rng.integers(0, 3)) + 0.0, axis=0)
    x = (x + rng.choice([0, 1e3], d)) * 10.0 ** rng.integers(-5, 6, d)
    y = rng.integers(0, rng.integers(1, 6), len(x))
    result = classified(x, y, width=width, horizon=0.3, **options)
    assert (result.control.width, result.control.horizon) == (width, pytest.approx(0.3))
    truth = strips(precise(result.control, x)[:, 0], len(result.labels))
    assert_array_equal(np.array(result.labels)[truth], y)


@pytest.mark.parametrize(("classes", "seed"), [(2, 0), (3, 1), (30, 2)])
@pytest.mark.parametrize("method", ["shortest", "auto"])
def test_random_labels_get_the_shortest(method, classes, seed):
    x, y = datasets.random_labels(jax.random.key(seed), 30, classes=classes)
    assert classify(x, y, method).layers <= min(
        classify(x, y, m).layers for m in ("runs", "shear", "clusters")
    )


def test_runs_take_a_layer_a_change():
    x, y = map(np.asarray, datasets.random_labels(jax.random.key(3), 80))
    changes = np.count_nonzero(np.diff(y[np.argsort(x[:, 1])]))
    assert changes <= classified(x, y, method="runs", angle=0).layers <= changes + 1
    assert classify(CLOUD, LABELS).layers == 1


@pytest.mark.slow
@each_method
def test_a_solver_agrees(options):
    x, y = datasets.random_labels(jax.random.key(4), 12, classes=3)
    result = classify(x, y, width=2, **options)
    assert_array_equal(strips(flow(result.control, x, Diffrax())[:, 0], 3), y)


@pytest.mark.slow
def test_default_generalises():
    fresh = datasets.two_gaussians(jax.random.key(0), 20_000)
    draws = (datasets.two_gaussians(key, 72) for key in jax.random.split(jax.random.key(1), 200))
    assert np.mean([1 - classify(*draw).accuracy(*fresh) for draw in draws]) < 0.03


def test_on_the_line():
    with pytest.raises(ReluodeError, match="rows 0 and 1.*keeps order.*added_dimensions=1"):
        classify([0.0, 1, 2], [1, 0, 1])
    classified([0.0, 1, 2], [1, 0, 1], added_dimensions=1)
    classified([[5e3], [-2], [7e3], [7000.01], [-1], [9e4]], [1, 0, 1, 2, 0, 3], width=2)
    classified([[40.0], [50]], [0, 0])


def test_targets_and_label_order():
    result = classified(CLOUD, LABELS, targets=[-3, 1.25])
    assert_allclose(result.transform(CLOUD)[:, 0], np.where(LABELS, 1.25, -3), atol=1e-9)
    assert classify(np.eye(3), ["10", "9", "-1"]).labels == ("-1", "9", "10")


def test_data_frames_are_matched_by_name():
    table = pd.DataFrame(CLOUD, columns=["u", "v"])
    result = classify(table, pd.Series(LABELS).astype("category"))
    assert_array_equal(result.predict(table[["v", "u"]].assign(extra="text")), LABELS)
    assert result.predict(CLOUD[0]).tolist() == [LABELS[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "classes"),
    [(construct.shear_kernel, 3), (construct.triangle_kernel, 2), (construct.staircase_kernel, 3)],
)
def test_kernels_vmap_over_data_sets(kernel, classes):
    keys = jax.random.split(jax.random.key(5), 6)
    x, y = jax.vmap(lambda key: datasets.random_labels(key, 21, 3, classes))(keys)
    x = x.at[0, 1].set(x[0, 0])  # one point with two labels, in the first data set only
    goals = y + 0.5 if kernel is construct.shear_kernel else y
    frame = construct.frame([1, 2, -1], lifted=kernel is construct.staircase_kernel)
    controls, ok = jax.jit(jax.vmap(lambda x, goal: kernel(x, goal, frame)))(x, goals)
    assert ok.tolist() == [False] + [True] * 5
    assert_array_equal(strips(jax.vmap(flow)(controls, x)[1:, :, 0], classes), y[1:])
    assert_allclose(controls.horizon, 1)


def test_kernels_have_gradients():
    def cost(x):
        return construct.shear_kernel(x, LABELS[:6] + 0.5, construct.frame([0, 1])).control.l1_cost

    x, v = CLOUD[:6], CLOUD[6:12]
    assert_allclose(
        np.vdot(jax.grad(cost)(x), v), (cost(x + 1e-7 * v) - cost(x - 1e-7 * v)) / 2e-7, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        ([[0, 1], [2, 2], [-0.0, 1]], ["a", "a", "b"], {}, "rows 0 and 2.*'a' and 'b'"),
        ([[1, 1], [1 + 2e-16, 1], [5, 3]], [0, 1, 1], {}, "rows 0 and 1: no control verified"),
        ([[0, 1], [np.nan, 2]], [0, 1], {}, "row 1: column 0 .* nan"),
        ([[0, 1], [1, np.inf]], [0, 1], {}, "row 1: column 1 .* inf"),
        ([[0, 1], [1]], [0, 1], {}, "real numbers"),
        (np.eye(2) * 1j, [0, 1], {}, "real numbers"),
        (np.zeros((0, 2)), [], {}, "shape"),
        (np.eye(2), [0, np.nan], {}, "row 1: the label is nan"),
        (np.eye(2), ["a", np.nan], {}, "row 1: the label is nan"),
        (np.eye(2), ["a", None], {}, "row 1: the label is None"),
        (np.eye(2), np.eye(2), {}, "2 labels"),
        (CLOUD, LABELS, {"angle": 90}, "90°"),
        (CLOUD, LABELS, {"horizon": 0}, "horizon"),
        (CLOUD, LABELS, {"horizon": np.nan}, "horizon"),
        (CLOUD, LABELS, {"width": 0}, "width"),
        (CLOUD, LABELS, {"width": 10**9}, "limit"),
        (CLOUD, LABELS, {"targets": [1.5, 0.5]}, "outside the strip of label 0"),
        (CLOUD, LABELS, {"method": "best"}, "auto, shear"),
    ],
)
def test_refusals(x, y, options, cause):
    with pytest.raises(ReluodeError, match=cause):
        classify(x, y, **options)


def test_bad_queries():
    result = classify(CLOUD, LABELS)
    for x, cause in (
        ([[0, np.nan]], "nan"),
        (np.ones((2, 3)), "2 coordinates"),
        ([[1e308, 1e308]], "not finite"),
    ):
        with pytest.raises(ReluodeError, match=cause):
            result.predict(x)


def test_without_float64_the_error_gives_the_line():
    program = """
import jax, reluode
try:
    reluode.classify([[0, 1]], [0])
except reluode.ReluodeError as error:
    print(jax.config.jax_enable_x64, error)
"""
    printed = python("-c", program)
    assert printed.startswith("False") and 'jax.config.update("jax_enable_x64", True)' in printed
