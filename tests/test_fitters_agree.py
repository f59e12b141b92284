"""Every fitter reads a table in the same way.

A constant column, copied rows or one spoiled cell change no fit beyond its noise, and a held-out
score agrees with the score on new rows.
"""

import functools
import warnings

import jax
import numpy as np
import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import classified, cli, replay
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from test_survey import totals

import reluode
from reluode import ReluodeError, classify, fit_density, regress, sweep, train, transport_law
from reluode.estimators import ConstructedClassifier, TrainedRegressor
from reluode.tabular.survey import Survey

rng = np.random.default_rng
slow = pytest.mark.slow
SEEDS = [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)]


def blobs(seed, n, classes=3, d=5):
    y = np.arange(n) % classes
    return rng(seed).normal(size=(n, d)) + 3 * np.eye(classes, d)[y], y


def wave(seed, n):
    x = rng(seed).normal(size=(n, 2))
    return x, x[:, 0] + np.sin(2 * x[:, 1]) + 0.3 * rng([seed, 1]).normal(size=n)


def with_totals(x, place):
    return np.insert(x, place, totals(rng(0), len(x)), 1)


def spoiled(values, where, value):
    values = values.copy()
    values[where] = value
    return values


def changes(seed):
    """Ways to change a table, each with what it does to new points."""
    draw = rng(seed)
    place, cell = draw.integers(2), tuple(draw.integers([100, 2]))
    size = draw.choice([-1, 1]) * 10.0 ** draw.integers(2, 30)

    def some_copies(x, y):
        rows = np.r_[: len(x), draw.integers(len(x), size=len(x))]
        return x[rows], y[rows]

    return {
        "totals": (
            lambda x, y: (with_totals(x, place), y),
            lambda x: np.insert(x, place, 1 + 1e-6, 1),
        ),
        "three times": (lambda x, y: (x.repeat(3, 0), y.repeat(3)), None),
        "some copies": (some_copies, None),
        "one cell": (lambda x, y: (spoiled(x, cell, size), y), None),
        "fill value": (lambda x, y: (spoiled(x, cell, 9.97e36), y), None),
        "one row": (lambda x, y: (spoiled(x, cell[0], 1e9), y), None),
        "codes": (lambda x, y: (spoiled(x, (slice(0, 60, 7), place), -999), y), None),
    }


CHANGES = list(changes(0))
QUICK = ("totals", "fill value")


def changed(name, seed, table, new):
    change, for_new = changes(seed)[name]
    return *change(*table), for_new(new) if for_new else new


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CHANGES)
def test_classify(name, seed):
    new, truth = blobs(99, 4000)
    x, y, new = changed(name, seed, blobs(seed, 240), new)
    model = classified(x, y)
    accuracy = model.accuracy(new, truth)
    assert accuracy > 0.945  # The Bayes rate is 0.969.
    assert model.estimate.rows == 240
    assert abs(model.estimate.accuracy - accuracy) < 3 * np.sqrt(0.04 * 0.96 / 240)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", [n if n == "codes" else pytest.param(n, marks=slow) for n in CHANGES]
)
def test_train(name, seed):
    new, truth = blobs(99, 4000, classes=2)
    x, y, new = changed(name, seed, blobs(seed, 240, classes=2), new)
    model = train(x, y, key=seed, steps=300, validation=0.25, patience=100)
    assert model.ok and model.accuracy(new, truth) > 0.96  # The Bayes rate is 0.983.
    assert model.validation_accuracy > 0.9


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slow) for n in CHANGES]
)
def test_regress(name, seed):
    new, truth = wave(99, 6000)
    x, y, new = changed(name, seed, wave(seed, 400), new)
    model = regress(x, y, key=seed)
    score = model.score(new, truth)
    assert score > clean_score(seed) - 0.03
    # This is how much R² varies between sets of 60 rows, as many as are held out.
    pairs = zip(model.predict(new).reshape(-1, 60), truth.reshape(-1, 60), strict=True)
    noise = np.std([r2_score(true, predicted) for predicted, true in pairs])
    # The rows with a code have lost a coordinate, which the new ones have not.
    assert name == "codes" or abs(model.r2 - score) < 3 * noise


@functools.cache
def clean_score(seed):
    return regress(*wave(seed, 400), key=seed).score(*wave(99, 6000))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [n for n in CHANGES if n not in ("totals", "codes")])
def test_fit_density(name, seed):
    new = rng(99).normal(size=(4000, 3))
    x, _, new = changed(name, seed, (rng(seed).normal(size=(200, 3)), np.zeros(200)), new)
    fit = fit_density(x, key=seed, refine=False)
    scores = fit.log_prob(new)
    assert scores.mean() > stats.norm.logpdf(new).sum(1).mean() - 0.2
    assert abs(fit.held_out - scores.mean()) < 3 * scores.std() / np.sqrt(30)
    assert not np.isnan(fit.log_prob(x)).any()


@slow
@pytest.mark.parametrize("d", [1, 5])
def test_a_trained_density_of_rows_that_are_each_given_ten_times(d):
    fit = fit_density(rng(0).normal(size=(200, d)).repeat(10, 0))
    new = rng(1).normal(size=(4000, d))
    scores = fit.log_prob(new)
    assert scores.mean() > stats.norm.logpdf(new).sum(1).mean() - 0.05 * d - 0.05
    assert abs(fit.held_out - scores.mean()) < 3 * scores.std() / np.sqrt(40)


def test_a_column_of_totals_has_no_density():
    with pytest.raises(ReluodeError, match="constant column.*: 1$"):
        fit_density(with_totals(rng(0).normal(size=(100, 5)), 1))


def test_rows_that_differ_only_in_their_totals_are_one_point():
    x = np.array([[0, 1, 1], [0, 1, 1 + 2e-16], [2, 0, 1]])
    with pytest.raises(ReluodeError, match="rows 0 and 1: the same point, up to rounding,"):
        classify(x, [0, 1, 1])
    assert reluode.certify(classify(x, [0, 0, 1], "shear"), x, [0, 0, 1]).proved


def flagged(seed, n, share):
    x = np.c_[rng(seed).normal(size=n), np.arange(n) < share * n]
    return x, x[:, 0] + 100 * x[:, 1]


@pytest.mark.parametrize("share", [0.05, pytest.param(0.002, marks=slow)])
def test_a_rare_flag_is_signal(share):
    with warnings.catch_warnings(action="error"):
        model = regress(*flagged(0, 1000, share), key=0)
    assert min(model.r2, model.score(*flagged(1, 5000, share))) > 0.99
    assert not len(model.outliers)


@slow
def test_regress_and_sweep_keep_a_rare_flag():
    table, new = flagged(0, 1000, 0.05), flagged(1, 5000, 0.05)
    assert regress(*table, key=0).score(*new) > 0.99
    assert sweep(*table, loss="regression", grid={"key": [0]}).results[0].score(*new) > 0.99


def hinge(seed, n):
    x = rng(seed).normal(size=(n, 1))
    return x, 100 * np.maximum(x[:, 0] - 1.5, 0)


def test_no_row_of_a_hinge_is_taken_for_an_error():
    for seed in range(200):
        x, y = hinge(seed, 200)
        assert not Survey.of(x, y[:, None]).filled.any()


@slow
def test_a_hinge_is_learned_from_every_draw():
    for seed in range(20):
        assert regress(*hinge(seed, 200), key=0).score(*hinge(999, 5000)) > 0.95


@slow
@pytest.mark.parametrize("seed", range(3))
def test_copies_of_noise_teach_nothing(seed):
    x, new = rng(seed).normal(size=(2, 200, 5))
    y, truth = rng(seed + 9).normal(size=(2, 200))
    for model in (
        regress(x.repeat(3, 0), y.repeat(3), key=0),
        TrainedRegressor().fit(np.tile(x, (3, 1)), np.tile(y, 3)).model_,
    ):
        assert model.r2 < 0.1 and model.score(new, truth) > -0.1


@slow
@pytest.mark.parametrize("value", [50, -1e30])
def test_wild_targets_spoil_no_other_row_and_are_scored_if_they_recur(value):
    x, y = wave(0, 400)
    with pytest.warns(UserWarning, match="row 7: a cell lies far beyond") as caught:
        one = regress(x, spoiled(y, 7, value), key=0)
    assert caught[0].filename == __file__ and one.outliers.tolist() == [7]
    codes = regress(x, spoiled(y, slice(20), value), key=0)
    # Which rows are held out moves a fit's score by some points, so medians are compared.
    orders = [rng(k).permutation(400) for k in range(7)]
    clean, *others = (
        np.median([regress(x[k], targets[k], key=0).score(*wave(1, 4000)) for k in orders])
        for targets in (y, spoiled(y, 7, value), spoiled(y, slice(20), value))
    )
    assert min(others) > clean - 0.02 and one.r2 > one.linear_r2 > 0.5
    assert codes.outliers.tolist() == list(range(20)) and codes.r2 < 0.2


@slow
@pytest.mark.parametrize("settings", [{}, {"integrator": reluode.Exact()}], ids=["euler", "exact"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_code_in_the_points_is_learned_by_the_stored_control(settings, dtype, tmp_path):
    def table(seed, n):
        x, y = wave(seed, n)
        missing = np.arange(n) % 10 == 0
        return spoiled(x, (missing, 0), -9e9).astype(dtype), np.where(missing, 4, y)

    model = regress(*table(0, 600), key=0, **settings)
    reluode.save(tmp_path / "model.npz", model)
    score = reluode.load(tmp_path / "model.npz").score(*table(1, 4000))
    assert score > 0.9 and model.r2 == pytest.approx(score, abs=0.04)


@slow
def test_the_command_names_the_lines_with_a_wild_cell(tmp_path):
    x, y = blobs(0, 100, classes=2)
    table = pd.DataFrame(spoiled(x, (4, 1), 1e6), columns=list("abcde")).assign(kind=y)
    table.to_csv(tmp_path / "t.csv", index=False)
    run = cli("regress", tmp_path / "t.csv", "--out", tmp_path / "c.npz", "--steps", 25)
    assert "t.csv, row 6: a cell lies far beyond" in run.stderr


@slow
def test_signal_among_far_values_is_learned():
    def table(seed, n):
        x = rng(seed).normal(size=(n, 4))
        far = np.arange(n) % 10 < 3
        x[far, 2] = rng(seed).uniform(100, 1000, far.sum())
        return x, np.where(far, x[:, 2] > 500, x[:, 0] > 0)

    assert classify(*table(0, 600)).accuracy(*table(1, 4000)) > 0.96


def levels(seed, n, columns):
    x = rng(seed).integers(3, size=(n, columns))
    return x, x.sum(1) % 3


@pytest.mark.parametrize(
    ("n", "columns", "times"),
    [(600, 3, 1), pytest.param(200, 5, 1, marks=slow), pytest.param(200, 5, 3, marks=slow)],
)
def test_the_estimate_counts_the_new_rows_that_repeat_old_ones(n, columns, times):
    x, y = levels(0, n, columns)
    model = classify(x.repeat(times, 0), y.repeat(times))
    new, truth = levels(1, 4000, columns)
    accuracy = model.accuracy(new, truth)
    assert model.estimate.rows == n
    estimate = model.estimate.accuracy
    assert abs(estimate - accuracy) <= 3 * np.sqrt(estimate * (1 - estimate) / n)
    assert model.predict_proba(new).max(1).mean() == pytest.approx(accuracy, abs=0.1)


def noisy_bits(seed, n):
    x = 1.0 * rng(seed).integers(2, size=(n, 5))
    return x, (x[:, :3].sum(1) > 1) ^ (rng(seed + 9).random(n) < 0.15)


def test_copies_that_rounding_has_parted_vote():
    x, y = noisy_bits(0, 1000)
    pipeline = make_pipeline(PCA(5), ConstructedClassifier()).fit(x, y)
    new, truth = noisy_bits(1, 4000)
    assert_array_equal(pipeline.predict(new), new[:, :3].sum(1) > 1)
    # Whether a PCA parts equal rows depends on the machine, so this parts them for certain.
    parted = pipeline[0].transform(x) + 1e-15 * rng(2).normal(size=x.shape)
    estimator = ConstructedClassifier().fit(parted, y)
    assert_array_equal(estimator.predict(parted), x[:, :3].sum(1) > 1)


def test_the_estimate_counts_outvoted_rows():
    estimate = ConstructedClassifier().fit(*noisy_bits(0, 1000)).model_.estimate
    assert estimate.rows == 1000 and estimate.low < 0.85 < estimate.high


@pytest.mark.parametrize(("d", "classes"), [(5, 3), (12, 8), pytest.param(2, 3, marks=slow)])
def test_far_points_get_the_label_of_their_greatest_score_or_a_refusal(d, classes):
    model = classify(*blobs(0, 400, classes, d))
    layer, readout = model.calibration.layer, model.calibration.readout
    directions, answered = rng(1).normal(size=(200, d)), []
    for size in 10.0 ** np.array([3, 5, 6, 8, 11, 20, 37]):
        x = size * directions
        scores = replay(model.control[:layer], x) @ readout[:, :-1].T + readout[:, -1]
        classes = np.asarray(jax.jit(model.classes)(x))
        assert ((classes == scores.argmax(1)) | (classes == -1)).all()
        answered.append((classes >= 0).all())
        if answered[-1]:
            assert_array_equal(model.predict(x), classes)
        else:
            with pytest.raises(ReluodeError, match="so far from the fitted rows"):
                model.predict(x)
    assert answered[:2] == [True, True]


def test_far_points_stay_refused_after_calibrating_and_saving(tmp_path):
    model = classify(*blobs(0, 400)).calibrate(*blobs(1, 6))
    reluode.save(tmp_path / "c.npz", model)
    with pytest.raises(ReluodeError, match="so far from the fitted rows"):
        reluode.load(tmp_path / "c.npz").predict(1e12 * blobs(2, 5)[0])


@slow
def test_given_validation_rows_are_judged_with_the_table_and_scored_as_they_are():
    x, y = flagged(0, 600, 0.03)
    new, truth = flagged(1, 40, 0.01)
    assert regress(x, y, key=0, validation=(new, truth)).validation_loss < 1e-3
    truth = spoiled(truth, 9, 1e6)
    model = regress(x, y, key=0, validation=(new, truth))
    assert model.r2 == pytest.approx(model.score(new, truth)) and model.train_r2 > 0.99


@slow
def test_a_far_target_of_a_map_of_points_is_met():
    x = np.r_[rng(0).uniform(-1, 1, (11, 2)), [[1.5, 0]]]
    y = spoiled(x, (11, 0), 50)
    assert_allclose(train(x, y, loss="squared", key=0).predict(x), y, atol=0.1)


def test_a_table_of_arrow_is_read():
    x, y = blobs(0, 30)
    table = pyarrow.table(dict(zip("abcde", x.T, strict=True)))
    assert classify(table, y, "shortest").accuracy(x, y) == 1


def test_a_density_at_the_edge_of_float64_and_one_with_a_filled_cell():
    x = rng(0).standard_cauchy((200, 2))
    assert np.isfinite(fit_density(1e295 * x, refine=False).held_out)
    assert fit_density(spoiled(rng(0).normal(size=200), 0, 1e6)).resolution == (0,)


def test_zeros_and_ones_keep_their_step_beside_a_wild_value():
    fit = fit_density(np.r_[rng(0).integers(2, size=2000), 999])
    assert fit.resolution == (1,)
    assert_allclose(np.exp(fit.log_prob([0, 1])), 0.5, atol=0.1)
    assert_allclose((np.round(fit.sample(0, 5000)) == [0, 1]).mean(0), 0.5, atol=0.04)


def test_one_imputed_mean_does_not_narrow_a_count():
    counts = 1.0 * rng(0).poisson(3, 1000)
    fit = fit_density(spoiled(counts, 0, 3.01))
    assert_allclose(np.exp(fit.log_prob([2, 3, 4])), stats.poisson(3).pmf([2, 3, 4]), atol=0.05)


def test_each_dose_is_spread_over_its_own_gap():
    doses = np.array([0, 1, 2, 5, 10, 50, 100, 500])
    gaps = np.array([1, 1, 1, 3, 5, 40, 50, 400])
    fit = fit_density(rng(0).choice(doses, 2000))
    near = np.abs(fit.sample(0, 20_000) - doses) <= gaps / 2
    assert near.any(1).mean() > 0.9
    assert_allclose(near.mean(0), 1 / 8, atol=0.04)
    assert_allclose(np.exp(fit.log_prob(doses)) * gaps, 1 / 8, atol=0.04)


@pytest.mark.parametrize("d", [1, 2])
def test_a_density_over_fifty_decades(d):
    law = stats.loguniform(1e-25, 1e25)
    x, new = law.rvs((2, 2000, d), random_state=0)
    fit = fit_density(x, refine=False)
    drawn = fit.sample(0, 3000)
    assert len(np.unique(drawn)) == drawn.size
    assert stats.ks_2samp(drawn[:, -1], x[:, -1]).pvalue > 1e-3
    assert np.mean(law.logpdf(new).sum(1) - fit.log_prob(new)) < 0.7 * d
    assert_allclose(jax.jit(fit.log_prob)(new), fit.log_prob(new), atol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(100, 1), (2000, 1), (200, 3)])
@pytest.mark.parametrize(
    "law", [stats.t(3), stats.cauchy(), stats.lognorm(2)], ids=["t", "cauchy", "log"]
)
def test_the_tails_follow_the_data(law, n, d):
    fit = fit_density(law.rvs((n, d), random_state=0), refine=False)
    new = law.rvs((20_000, d), random_state=1)
    losses = law.logpdf(new).sum(1) - fit.log_prob(new)
    assert losses.mean() < 0.25 * d and losses.max() < 15


def test_transport_matches_a_fitted_density_by_name():
    source = pd.DataFrame(rng(0).normal(size=(300, 2)), columns=["a", "b"])
    target = pd.DataFrame(rng(1).normal([100, -5], [10, 1], (300, 2)), columns=["B", "A"])
    fitted = fit_density(target, refine=False)
    for other in (fitted, target):
        moved = transport_law(source, other, refine=False).predict(source)
        assert_allclose((moved.mean(0) - [-5, 100]) / [1, 10], 0, atol=0.2)
    with pytest.raises(ReluodeError, match="neither by name nor by position"):
        transport_law(source, fitted.replace(columns=("b", "c")), refine=False)
