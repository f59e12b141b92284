"""Every construction on grids, ties, repeats and collinear points, in any units."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import arrays, precise

import reluode
from reluode import Ball, Box, HalfSpace, classify_into, classify_smoothly, interpolate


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
FEW = ("square", "row", "diagonal")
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
        result = interpolate(x, x + 1, seed=seed)
        assert result.layers <= 8 and misses(result, x, x + 1).max() <= result.error <= 5e-7


@pytest.mark.parametrize("price", [None, 1e4, np.inf])
def test_a_smooth_profile_on_a_grid(price):
    x = np.stack(np.meshgrid(*[np.linspace(0, 1, 6)] * 2), -1).reshape(-1, 2)
    y = x.sum(1) > 1.03
    assert_array_equal(precise(classify_smoothly(x, y, price=price).control, x)[:, 0] > 1, y)


@seeds
def test_interpolating_permutations_and_translations(seed):
    for x, units, rng in tables(seed):
        for y in (x, x[::-1], rng.permutation(x), x + units, x + 1e3 * units):
            result, half = interpolate(x, y, seed=seed), np.ptp(y, axis=0) / 2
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
        ends = precise(classify_into(x, y, regions, seed=seed).control, x).astype(float)
        inside = [(ends**2).sum(1) < 1, (abs(ends - 2.5) < 0.5).all(1), ends[:, 0] < -5]
        assert np.choose(y, inside).all()


@pytest.mark.parametrize("power", [2, 3])
def test_powers_move_only_the_first_coordinate_after_their_opening(power):
    """A solver then never rounds the heights, where the steep slopes would magnify it."""
    x, y = np.random.default_rng((14, 2)).random((14, 2)), np.arange(14) % 3
    result = reluode.classify_power(x, y, power, width=2)
    assert not np.asarray(result.control.w)[1:, :, 1:].any()
    assert_allclose(powers_replayed(result.control, x, power), result.transform(x), atol=1e-3)


def powers_replayed(control, x, power):
    """Shears have constant velocity. Uneven steps in long doubles round unlike the library."""
    x = np.array(x, np.longdouble)
    for w, a, b, t in zip(*arrays(control), strict=True):
        assert not (a @ w.T).any()
        for share in (0.375, 0.625):
            x = x + share * t * np.maximum(x @ a.T + b, 0) ** power @ w
    return x.astype(float)
