"""Every construction on grids, ties, repeats and collinear points, in any units."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import arrays, precise, strips

import reluode
from reluode import (
    Ball,
    Box,
    HalfSpace,
    certify,
    classify,
    classify_into,
    classify_smoothly,
    interpolate,
)


def grid(*sides):
    return np.indices(sides).reshape(len(sides), -1).T * 1.0


SHAPES = {
    "origin": np.zeros((1, 2)),
    "pair": grid(2, 1),
    "upright pair": grid(1, 2),
    "square": grid(2, 2),
    "grid": grid(4, 4) / 3,
    "row": grid(6, 1) / 10,
    "column": grid(1, 6) / 10,
    "diagonal": grid(7) * [0.1, 0.3],
    "cube": grid(2, 2, 2),
    "line in space": grid(4) * [0.1, 0.3, -0.7],
    "one-hot": np.eye(3, 5),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
seeds = pytest.mark.parametrize("seed", [0, slow(1), slow(2)])


def tables(seed, names=SHAPES):
    """Each shape as it is, and in two mixes of units and offsets, with its units."""
    rng = np.random.default_rng(seed)
    for name in names:
        x, d = SHAPES[name], SHAPES[name].shape[1]
        yield x, np.ones(d), rng
        for least, most, offset in ((-6, 6, 1e3), (-12, 5, 1e6)):
            units = 10.0 ** rng.integers(least, most + 1, d)
            yield (x + rng.choice([0, 1, offset], d)) * units, units, rng


def labelled(seed, names=SHAPES):
    """The tables with two and with three classes, and with their first row repeated."""
    for x, _, rng in tables(seed, names):
        for count in (2, 3):
            y = rng.permutation(len(x)) % count
            yield np.vstack([x, x[:1]]), np.append(y, y[0])


def misses(result, x, y):
    return abs(precise(result.control, x) - y).astype(float).max(0)


def test_reversing_four_points_in_mixed_units():
    x = np.array([[1, 2e4], [1, 5e4], [2, 2e4], [2, 5e4]])
    result = interpolate(x, x[::-1])
    assert result.layers <= 8 and (misses(result, x, x[::-1]) <= [5e-7, 1.5e-2]).all()
    balls = {0: Ball([0, 0], 1), 1: Ball([5, 5], 1)}
    ends = precise(classify_into(x, [0, 1, 1, 0], balls).control, x).astype(float)
    assert (np.hypot(*(ends - [[0], [5], [5], [0]]).T) < 1).all()


def test_moving_the_unit_square_at_every_seed():
    x = SHAPES["square"]
    for seed in range(25):
        result = interpolate(x, x + 1, key=seed)
        assert result.layers <= 8 and misses(result, x, x + 1).max() <= result.error <= 5e-7


@pytest.mark.parametrize("price", [None, 1e4, np.inf])
def test_a_smooth_profile_on_a_grid(price):
    x = np.stack(np.meshgrid(*[np.linspace(0, 1, 6)] * 2), -1).reshape(-1, 2)
    y = x.sum(1) > 1.03
    assert_array_equal(precise(classify_smoothly(x, y, price=price).control, x)[:, 0] > 1, y)


@seeds
@pytest.mark.slow
def test_interpolating_permutations_and_translations(seed):
    for x, units, rng in tables(seed):
        for y in (x, x[::-1], rng.permutation(x), x + units, x + 1e3 * units):
            result, half = interpolate(x, y, key=seed), np.ptp(y, axis=0) / 2
            missed = misses(result, x, y)
            assert result.layers <= 2 * len(x) and missed.max() <= result.error
            assert (missed <= 1e-6 * half)[half > 0].all()


@pytest.mark.parametrize(
    ("before", "after"),
    [(1e-9, 1), (1, 1e9), (1e5, 1), ((1e-6, 1e5), 1), (1, (1e-5, 1e8))],
    ids=str,
)
def test_sources_and_targets_in_different_units(before, after):
    rng = np.random.default_rng(0)
    for x in (SHAPES["grid"] * before, rng.random((8, 2)) * before):
        y = rng.random(x.shape) * after
        assert (misses(interpolate(x, y), x, y) <= 5e-7 * np.ptp(y, axis=0)).all()


@seeds
def test_classifying_into_regions(seed):
    for x, y in labelled(seed):
        e1, ones = np.eye(x.shape[1])[0], np.ones(x.shape[1])
        regions = {0: Ball(0 * ones, 1), 1: Box(2 * ones, 3 * ones), 2: HalfSpace(-e1, 5)}
        ends = precise(classify_into(x, y, regions, key=seed).control, x).astype(float)
        inside = [(ends**2).sum(1) < 1, (abs(ends - 2.5) < 0.5).all(1), ends[:, 0] < -5]
        assert np.choose(y, inside).all()


IN_STRIPS = {
    **{m: functools.partial(classify, method=m) for m in ("auto", "runs", "shear", "clusters")},
    "smooth": functools.partial(classify_smoothly, price=np.inf),
    "smooth with slack": functools.partial(classify_smoothly, price=1e6),
}
PLANE = [name for name, x in SHAPES.items() if x.shape[1] == 2]


def in_strips(construction, x, y, **options):
    ends = precise(construction(x, y, **options).control, x)
    assert_array_equal(strips(ends[:, 0], y.max() + 1), y)


@pytest.mark.parametrize("name", [name for name in IN_STRIPS if "slack" not in name])
@pytest.mark.parametrize(("seed", "shapes"), [(0, PLANE), slow(1, SHAPES), slow(2, SHAPES)])
def test_classifying_into_strips(name, seed, shapes):
    for x, y in labelled(seed, shapes):
        in_strips(IN_STRIPS[name], x, y, key=seed)


@pytest.mark.parametrize("name", IN_STRIPS)
@pytest.mark.parametrize(("unit", "offset"), [(1e-11, 0), (1e-8, 1e-2), (100, 1e9), (1, 1e12)])
@pytest.mark.slow
def test_a_first_coordinate_far_from_the_scale_of_the_strips(name, unit, offset):
    x = grid(4, 3) * [unit, 1e4] + [offset, 0]
    for y in (np.arange(12) // 6, np.arange(12) // 4):
        in_strips(IN_STRIPS[name], x, y)


def test_a_price_is_chosen_for_any_table():
    for name in ("origin", "pair", "cube", "one-hot"):
        x, y = SHAPES[name] + 0.3, np.arange(len(SHAPES[name])) % 3
        result = classify_smoothly(x, y)
        ends = precise(result.control, x)[:, 0]
        assert result.train_accuracy == np.mean(strips(ends, y.max() + 1) == y)


@pytest.mark.parametrize("exact", [False, True])
def test_narrow_networks(exact):
    for x, y in labelled(0):
        network, state = reluode.classify_narrow(x, y, exact=exact), x.astype(np.longdouble)
        for matrix, offset in zip([network.first, *network.matrices], network.offsets, strict=True):
            state = np.maximum(state @ matrix.T + offset, 0)
        assert_array_equal(strips(state[:, 0], y.max() + 1), y)


@pytest.mark.parametrize("power", [None, 2, slow(3)])
@pytest.mark.parametrize("shapes", [["square"], slow(SHAPES)])
def test_other_dynamics(power, shapes):
    for x, y in labelled(0, shapes):
        result = reluode.classify_power(x, y, power) if power else reluode.classify_momentum(x, y)
        ends = powers_replayed(result.control, x, power) if power else from_rest(result.control, x)
        assert_array_equal(strips(ends[:, 0], y.max() + 1), y)
        assert certify(result, x, y).proved


def from_rest(control, x):
    """A shear's force is constant, and moves a point by τ(T − t − τ/2) times itself."""
    w, a, b, t = arrays(control)
    levers = t.sum() - np.cumsum(t) + t / 2
    return precise(reluode.Control.neurons(w, a, b, t * levers), x)


def same(first, second):
    for p, q in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert_array_equal(p, q)


def test_the_order_of_named_columns_changes_nothing():
    rng = np.random.default_rng(0)
    x, new = (pd.DataFrame(rng.random((12, 2)) * [1, 50], columns=["u", "v"]) for _ in range(2))
    y, swapped = np.arange(12) % 2, new[["v", "u"]]
    same(interpolate(x, new), interpolate(x, swapped))
    assert_allclose(interpolate(x, swapped).predict(x[["v", "u"]]), new, atol=1e-5)
    same(*(classify_smoothly(x, y, validation=(table, y)) for table in (new, swapped)))
    same(classify(x, y, direction=[1, 3]), classify(x, y, direction=pd.Series({"v": 3, "u": 1})))
    into = classify_into(x, y, {0: Ball([0, 9], 1), 1: Ball([9, 0], 1)})
    assert (abs(into.transform(x[["v", "u"]])[:, 0] - 9 * y) < 1).all()
    for model in (into, classify(x, y), reluode.classify_narrow(x, y)):
        assert_array_equal(model.transform(swapped), model.transform(new.to_numpy()))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("power", [2, 3])
def test_powers_do_not_depend_on_the_order_of_rounding(power, classes):
    x, y = np.random.default_rng((14, 2)).random((14, 2)), np.arange(14) % classes
    result = reluode.classify_power(x, y, power, width=2)
    assert not np.asarray(result.control.w)[1:, :, 1:].any()
    assert_allclose(powers_replayed(result.control, x, power), result.transform(x), atol=1e-4)


def powers_replayed(control, x, power):
    """Shears have constant velocity. Uneven steps in long doubles round unlike the library."""
    x = np.array(x, np.longdouble)
    for w, a, b, t in zip(*arrays(control), strict=True):
        assert not (a @ w.T).any()
        for share in (0.375, 0.625):
            x = x + share * t * np.maximum(x @ a.T + b, 0) ** power @ w
    return x.astype(float)
