"""The one reading of a table: its verdicts are right, and do not depend on units or copies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from reluode.fit.classifier.repeats import _vote_of_others
from reluode.tabular import copies
from reluode.tabular.outliers import tiers
from reluode.tabular.rounding import is_constant, precision_of, without_rounding
from reluode.tabular.survey import Survey

rng = np.random.default_rng


def totals(draw, n, terms=7, dtype=np.float64):
    """A column that is 1 up to rounding."""
    parts = draw.random((n, terms)).astype(dtype)
    return (parts / parts.sum(1, keepdims=True)).sum(1)


@pytest.mark.parametrize("terms", [3, 20, 500])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_totals_are_constant_and_nothing_else_is(terms, dtype):
    draw = rng(terms)
    table = pd.DataFrame(
        {"total": totals(draw, 300, terms, dtype), "tiny": draw.random(300) / 1e200}
    )
    table["late"] = 1.7e12 + draw.normal(size=300)
    table["flag"] = 1e7 + (np.arange(300) == 5)
    assert table.total.nunique() > 1
    x = table.to_numpy(float)
    assert is_constant(x, precision_of(table)).tolist() == [True, False, False, False]
    read = without_rounding(x, precision_of(table))
    assert np.ptp(read[:, 0]) == 0
    assert_array_equal(read[:, 1:], x[:, 1:])


@pytest.mark.parametrize("seed", range(6))
def test_rounding_is_removed_from_rotated_copies(seed):
    draw = rng(seed)
    levels = draw.integers(-1, 2, size=(400, 3)) * (draw.random((400, 3)) < 0.1 + seed / 6)
    turn = np.linalg.qr(draw.normal(size=(3, 3)))[0]
    shifts = draw.normal(size=(400, 3))
    x = ((levels + shifts) @ turn - shifts @ turn) @ turn.T
    assert len(np.unique(x, axis=0)) > 2 * len(np.unique(levels, axis=0))
    assert len(np.unique(without_rounding(x), axis=0)) == len(np.unique(levels, axis=0))


@pytest.mark.parametrize("signed", [False, True])
def test_small_values_of_a_wide_column_are_not_rounding(signed):
    x = 10 ** rng(0).uniform(-25, 25, (2000, 1)) * rng(1).choice([1, 1 - 2 * signed], (2000, 1))
    filled = np.where(rng(2).random((2000, 1)) < 0.3, 9.97e36, rng(3).normal(size=(2000, 1)))
    table = np.c_[x, filled]
    assert without_rounding(table) is table


@pytest.mark.parametrize("share", [0.15, 0.6])
@pytest.mark.parametrize("code", [1e15, -(2.0**63), 1e20, 9.97e36])
def test_real_values_are_not_the_rounding_of_a_code(code, share):
    x = np.where(rng(0).random((500, 1)) < share, code, rng(1).normal(size=(500, 1)) * [1, 1e3])
    assert without_rounding(x) is x


def originals(x, y=None, labelled=False):
    return copies.originals(x, x[:, :0] if y is None else y, labelled)


SOURCES = {
    "line": lambda draw: draw.normal(size=(200, 1)),
    "cloud": lambda draw: draw.normal(size=(200, 4)),
    "rounded": lambda draw: draw.normal(size=(200, 6)).round(1),
    "bits": lambda draw: 1.0 * draw.integers(2, size=(200, 1)),
    "counts": lambda draw: 1.0 * draw.poisson(3, (200, 2)),
    "skewed": lambda draw: 1.0 * (draw.random((200, 6)) < 0.1),
    "one-hot": lambda draw: np.eye(4)[draw.integers(4, size=(200, 2))].reshape(200, 8),
    "strays": lambda draw: np.r_[draw.poisson(30, (199, 1)), [[30.01]]],
    "levels": lambda draw: 1.0 * draw.integers(3, size=(200, 5)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SOURCES)
def test_independent_rows_are_no_copies_even_if_they_agree(name, seed):
    assert_array_equal(originals(SOURCES[name](rng(seed))), np.arange(200))


@pytest.mark.parametrize("name", ["line", "cloud", "rounded", "levels"])
def test_copies_are_found(name):
    x = SOURCES[name](rng(0))
    assert len(np.unique(originals(np.tile(x, (3, 1))))) == 200
    if name != "levels":
        drawn = rng(1).integers(200, size=700)
        assert_array_equal(drawn[originals(x[drawn])], drawn)
        assert len(np.unique(originals(x[drawn]))) == len(set(drawn))


def test_targets_show_which_repeated_points_are_copies():
    x = SOURCES["bits"](rng(0))
    y = rng(1).normal(size=(200, 1))
    assert len(np.unique(originals(x, y))) == 200
    assert len(np.unique(originals(x.repeat(2, 0), y.repeat(2, 0)))) == 200


def test_rows_drawn_from_a_short_list_are_no_copies():
    shop = rng(0).integers(40, size=300)
    x, y = np.split(rng(1).normal(size=(40, 5))[shop], [4], 1)
    assert len(np.unique(originals(x, y + rng(2).normal(size=y.shape)))) == 300
    assert len(np.unique(originals(x, y > 0, labelled=True))) == 300


@pytest.mark.parametrize("seed", range(6))
def test_answers_to_related_questions_are_no_copies(seed):
    x = np.clip(rng(seed).normal(size=(500, 1)) + 0.3 * rng(9).normal(size=(500, 3)), -2, 2).round()
    assert len(np.unique(originals(x, x.prod(1, keepdims=True)))) == 500


@pytest.mark.parametrize("labelled", [False, True])
def test_rows_that_are_copied_unevenly_are_found(labelled):
    x = SOURCES["cloud"](rng(0)).repeat(rng(1).integers(1, 8, 200), 0)
    assert len(np.unique(originals(x, x[:, :1] > 0, labelled))) == 200


def test_an_oversampled_class_and_inexact_copying_are_found():
    x = np.r_[rng(0).normal(size=(300, 4)), rng(1).normal(size=(10, 4))[rng(2).choice(10, 300)]]
    assert len(np.unique(originals(x, np.arange(600)[:, None] // 300, labelled=True))) == 310
    levels = np.tile(SOURCES["levels"](rng(0)), (3, 1))[:598]
    assert len(np.unique(originals(levels))) == 200


def test_coarse_float32_columns_are_not_constant():
    draw = rng(0)
    x = np.c_[20240100 + draw.integers(1, 4, 99), 48.85 + 1e-4 * draw.random(99)].astype("f4")
    assert not is_constant(x.astype(float), precision_of(x)).any()


@pytest.mark.parametrize(("value", "least"), [(0, 0), (30, 90), (150, 100)])
def test_a_wild_target_is_found_in_a_short_table(value, least):
    found = 0
    for seed in range(100):
        x = rng(seed).normal(size=(40, 2))
        y = x @ [[1], [2]]
        y[3] = value
        found += Survey.of(x, y).filled.sum()
    assert found >= least if value else found == 0


def test_several_codes_are_errors_and_one_of_them_is_held_out():
    x = rng(0).normal(size=(500, 4))
    y = x[:, :1].copy()
    y[:30] = np.resize([-999, -998], (30, 1))
    assert Survey.of(x, y).filled.sum() == 30
    y[3:30] = 0
    assert all(Survey.of(x, y).held_out(0.1, rng(seed))[:3].any() for seed in range(9))


def test_each_tier_keeps_its_order_and_a_wide_one_its_detail():
    x = np.r_[rng(0).normal(size=400), np.linspace(100, 1000, 150), [1e9] * 5, -50, 1e30][:, None]
    near = Survey.of(x, wild_points="squashed").near[:, 0]
    assert_array_equal(near[:400], x[:400, 0])
    assert_array_equal(near.argsort(stable=True), x[:, 0].argsort(stable=True))
    assert np.ptp(near[400:550]) > np.ptp(near[:400]) / 2 and np.abs(near).max() < 20


def test_a_favoured_row_is_no_copy():
    x = rng(0).normal(size=(300, 3)) * (np.arange(300) % 3 > 0)[:, None]
    assert_array_equal(originals(x), np.arange(300))


@pytest.mark.parametrize(
    ("law", "most"),
    [(stats.norm(), 0), (stats.uniform(), 0), (stats.poisson(2), 2), (stats.cauchy(), 20)],
)
def test_the_values_of_a_plain_law_are_seldom_far(law, most):
    # A power law passes the test at one gap in 30, and has about three wide gaps on each side.
    columns = law.rvs((100, 300), random_state=0)
    assert sum(any(tiers(1.0 * column)) for column in columns) <= most


@pytest.mark.parametrize("far", [[99] * 4 + [-999] * 4, [99] * 8 + [-999], [100, 1e4, 1e6]])
def test_far_values_do_not_hide_each_other(far):
    found = tiers(np.r_[rng(0).normal(size=300), far])
    assert {tier.low: tier.count for tier in found} == {value: far.count(value) for value in far}


@pytest.mark.parametrize("n", [40, 100, 300])
def test_values_over_many_decades_are_hardly_ever_replaced(n):
    tables = 10 ** rng(0).uniform(-25, 25, (100, n, 1))
    assert np.mean([Survey.of(x).filled.mean() for x in tables]) < 0.01


def spoiled_table(seed):
    """Two wild cells, a missing-value code, a flag that explains its far targets, and totals."""
    draw = rng(seed)
    x = np.c_[draw.normal(size=(300, 3)), np.arange(300) % 20 == 0, totals(draw, 300)]
    y = x[:, :1] + 1000 * x[:, 3:4]
    x[1, 0] = 10.0 ** draw.integers(2, 37)
    y[2] = -(10.0 ** draw.integers(2, 37))
    x[100:115, 1] = -999
    return x, y


@pytest.mark.parametrize("seed", range(8))
def test_the_verdicts_do_not_depend_on_units_origins_or_copies(seed):
    x, y = spoiled_table(seed)
    scale = 10.0 ** rng(seed).integers(-30, 30, 5) * rng(seed).choice([-1, 1], 5)
    origin = 10.0 ** rng(seed).integers(0, 9, 5)
    moved = Survey.of(((x + origin) * scale).repeat(2, 0), (1e9 - y).repeat(2, 0) / 7)
    for survey, times in (Survey.of(x, y), 1), (moved, 2):
        assert_array_equal(survey.original, (times * np.arange(300)).repeat(times))
        assert np.flatnonzero(survey.filled[::times]).tolist() == [1, 2]
        assert_array_equal(survey.lone, survey.filled)
        assert [squash.column for squash in survey.squashes] == [1]
        assert np.ptp(survey.x[:, 4]) == 0
        near = survey.near[:, :3]
        assert (np.ptp(near, axis=0) < 10 * np.ptp(near[120:], axis=0)).all()
    assert_allclose(moved.x[6::2, :4] / scale[:4] - origin[:4], x[3:, :4], atol=1e-6)


def test_far_targets_are_errors_unless_the_points_explain_them():
    x = rng(0).normal(size=(500, 8))
    highest, outermost = np.argsort(x[:, 3])[-5:], np.argsort(abs(x[:, 3]))[-5:]
    for rows, errors in (np.arange(5), True), (highest, False), (outermost, False):
        y = x[:, :1].copy()
        y[rows] += 500
        survey = Survey.of(x, y)
        assert set(np.flatnonzero(survey.filled)) == (set(rows) if errors else set())
        assert not survey.lone.any()


@pytest.mark.parametrize("seed", range(5))
def test_copies_are_held_out_together_and_a_lone_wild_row_never(seed):
    x, y = spoiled_table(seed)
    rows = rng(seed).permutation(np.r_[:300, :300, 50:99])
    held = Survey.of(x[rows], y[rows]).held_out(0.2, rng(seed))
    assert len(set(rows[held])) == 60
    assert not set(rows[held]) & {*rows[~held], 1, 2}


@pytest.mark.parametrize("seed", range(5))
def test_the_vote_of_the_others_is_that_of_a_recount(seed):
    point, classes = rng(seed).integers([[12], [3]], size=(2, 80))
    point[:24] = np.arange(24) // 2
    votes, sizes = _vote_of_others(point, classes), np.bincount(classes)
    for row, vote in enumerate(votes):
        others = np.bincount(np.delete(classes, row)[np.delete(point, row) == point[row]], None, 3)
        assert (others[vote], sizes[vote]) == max(zip(others, sizes, strict=True))
