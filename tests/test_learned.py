"""The default classifier: exact on its rows, good on new ones, and honest about that."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import classified, cli_json, precise, strips
from scipy.stats import norm
from sklearn import datasets as tables
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from reluode import Classifier, certify, classify, datasets
from reluode._base.scales import Units
from reluode.construct import Problem
from reluode.fit.classifier.evidence import Sample, pattern_in
from reluode.fit.classifier.realisation import realise
from reluode.fit.classifier.scores import Scores, summary_size
from reluode.fit.ridges.smooth import SmoothChain


def best_peer(x, y, new, truth):
    peers = LogisticRegression(max_iter=1000), KNeighborsClassifier(1)
    return max(make_pipeline(StandardScaler(), p).fit(x, y).score(new, truth) for p in peers)


def blobs(seed, n, d=6, classes=3):
    """Unit Gaussians, whose centres lie 3 apart along the first axes."""
    y = np.arange(n) % classes
    return np.random.default_rng(seed).normal(size=(n, d)) + 3 * np.eye(classes, d)[y] / 2**0.5, y


def random_scores(rng, d, count, depth):
    a, u = rng.normal(size=(2, depth, d))
    a /= np.linalg.norm(a, axis=1, keepdims=True)
    u -= a * (a * u).sum(1, keepdims=True)
    profiles = 0.1 * rng.normal(size=(depth, 16))
    shears = SmoothChain(a, u, profiles, None, None, 2.5) if depth else None
    size = summary_size(d, count)
    prototypes = None if size == count - 1 else rng.normal(size=(count, size))
    return Scores(shears, rng.normal(size=(size, d + 1)), prototypes)


@pytest.mark.parametrize("seed", range(24))
def test_any_scores_are_realised_and_mended(seed):
    rng = np.random.default_rng(seed)
    d, count = [(2, 2), (2, 4), (3, 3), (4, 3), (5, 6), (9, 5)][seed % 6]
    scores = random_scores(rng, d, count, depth=3 * (seed % 4 > 1))
    scale = 10.0 ** rng.integers(-9, 10, d)
    units = Units(scale * rng.choice([0, -3, 1e6], d), scale)
    # Rounded coordinates tie, and the rows from 300 on are new.
    z = np.r_[np.unique(rng.normal(size=(300, d)).round(1), axis=0), rng.normal(size=(2000, d))]
    x, y, old = units.centre + scale * z, scores(z).argmax(1), slice(-2000)
    labels = y[old].copy()
    labels[rng.choice(len(labels), count, replace=False)] = np.arange(count)
    problem = Problem.of(x[old], labels, seed, width=1 + seed % 3, horizon=0.7)
    control, layer, readout, _ = realise(scores, problem, units)
    model = Classifier(control, range(count))
    assert certify(model, x[old], labels).proved
    assert (control.width, control.horizon) == (1 + seed % 3, pytest.approx(0.7))
    assert model.accuracy(x[-2000:], y[-2000:]) > 0.98
    states = Classifier(control[:layer], range(count)).transform(x[old])
    assert_array_equal((states @ readout[:, :-1].T + readout[:, -1]).argmax(1), labels)


@pytest.mark.parametrize("summary", [[-1, 0, 0], [0, -1, 0], [0, 0, 1], [1e-9, 0, -1]])
def test_scores_that_ignore_or_reverse_the_first_coordinate(summary):
    x = np.random.default_rng(0).normal(size=(50, 3))
    y = x @ summary > 0
    control = realise(
        Scores(None, np.array([[*summary, 0.0]])), Problem.of(x, y, 0), Units.identity(3)
    )[0]
    assert_array_equal(strips(precise(control, x)[:, 0], 2), y)


def test_no_pattern_is_found_in_noise_and_one_is_in_an_interaction():
    found = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        sample = Sample(rng.normal(size=(200, 5)), rng.integers(2, size=200), 2)
        found.append(pattern_in(sample.one_hot - sample.one_hot.mean(0), sample))
    assert np.mean(np.array(found) > 3) <= 0.05
    sample = Sample(sample.z, (sample.z[:, 0] * sample.z[:, 3] > 0) * 1, 2)
    assert pattern_in(sample.one_hot - sample.one_hot.mean(0), sample) > 5


def test_moons_are_learned():
    x, y = datasets.moons(1, 300)
    new = datasets.moons(2, 4000)
    result = classified(x, y)
    assert result.method == "chain"
    assert result.accuracy(*new) >= best_peer(x, y, *new) - 0.02
    assert abs(result.estimate.accuracy - result.accuracy(*new)) < 0.03


def test_overlapping_classes_reach_the_bayes_rate_and_say_so():
    (x, y), new = blobs(0, 900, d=50, classes=2), blobs(1, 20_000, d=50, classes=2)
    result = classified(x, y)
    accuracy = result.accuracy(*new)
    assert result.mended > 20 and accuracy > norm.cdf(1.5) - 0.02
    assert result.estimate.accuracy == pytest.approx(accuracy, abs=0.025)
    assert result.estimate.majority_rate == 0.5


def test_units_constant_columns_and_outliers_do_not_matter():
    (x, y), (new, truth) = blobs(2, 100), blobs(3, 4000)
    plain = classified(x, y)
    assert plain.method == "linear"
    scale, shift = 10.0 ** np.array([12, -9, 0, 3, -3, 6]), np.array([5e12, 0, 1e6, 0, 1, -1e9])
    moved = classified(x * scale + shift, y)
    assert np.mean(moved.predict(new * scale + shift) == plain.predict(new)) > 0.99
    wider = classified(np.c_[np.full(len(x), 7), x], y)
    assert (
        wider.accuracy(np.c_[np.full(len(new), 7), new], truth) > plain.accuracy(new, truth) - 0.02
    )
    x[5, 0], x[6, 4] = -1e9, 99999
    assert classified(x, y).accuracy(new, truth) > plain.accuracy(new, truth) - 0.05


def test_the_same_call_gives_the_same_control():
    first, second = (classify(*blobs(4, 100)) for _ in range(2))
    assert jax.tree.all(jax.tree.map(np.array_equal, first.control, second.control))


def test_nothing_to_learn_gives_the_shortest_and_an_estimate_at_chance():
    x, y = datasets.random_labels(5, 250)
    result = classify(x, y)
    assert result.layers == classify(x, y, "shortest").layers
    assert result.estimate.low < 0.5 < result.estimate.high
    assert_allclose(result.predict_proba(x), 0.5, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "slack"),
    [
        (lambda: tables.load_iris(return_X_y=True), 0.03),
        (lambda: tables.load_wine(return_X_y=True), 0.03),
        (lambda: tables.load_breast_cancer(return_X_y=True), 0.02),
        (lambda: tables.load_digits(return_X_y=True), 0.02),
        (lambda: datasets.spirals(7, 1200), 0.02),
        (lambda: datasets.spheres(7, 1200, 5), 0.02),
        (lambda: datasets.chessboard(7, 1200), 0.05),
        (lambda: datasets.spirals(7, 1200, turns=1, classes=3), 0.02),
    ],
    ids=["iris", "wine", "cancer", "digits", "spirals", "spheres", "chessboard", "three_spirals"],
)
def test_held_out_accuracy_is_near_the_best_peer(make, slack):
    # On the two smallest tables, one held-out row is worth more than two points.
    x, new, y, truth = train_test_split(*map(np.asarray, make()), random_state=0)
    assert classified(x, y).accuracy(new, truth) >= best_peer(x, y, new, truth) - slack


@pytest.mark.slow
def test_a_near_twin_with_another_label_does_not_spoil_the_fit():
    x, y = map(np.asarray, datasets.spirals(1, 600))
    result = classified(np.r_[x, x[:1] + 1e-9] * [1e9, 1e-7], np.r_[y, 1 - y[:1]], width=8)
    new, truth = datasets.spirals(2, 4000)
    assert result.accuracy(new * np.array([1e9, 1e-7]), truth) > 0.97


def test_the_commands_report_the_estimate_the_accuracy_and_probabilities(tmp_path):
    (x, y), (new, truth) = blobs(5, 90), blobs(6, 60)
    names = np.array(["ash", "elm", "oak"])
    old, fresh, out = (tmp_path / name for name in ("old.csv", "new.csv", "control.npz"))
    table = pd.DataFrame(new, columns=list("uvwxyz")).assign(tree=names[truth])
    pd.DataFrame(x, columns=list("uvwxyz")).assign(tree=names[y]).to_csv(old, index=False)
    table[table.columns[::-1]].to_csv(fresh, index=False)
    model, built = classify(x, y), cli_json("classify", old, "--out", out)
    assert built["estimated_accuracy"] == model.estimate.accuracy
    assert built["majority_rate"] == pytest.approx(1 / 3)
    found = cli_json("predict", out, fresh, "--probabilities")
    assert found["accuracy"] == np.mean(found["labels"] == names[truth])
    assert_allclose(found["probabilities"], model.predict_proba(new), atol=1e-9)
    # Labels that are partly unknown do not stop the prediction.
    table.assign(tree=["", *names[truth][1:]]).to_csv(fresh, index=False)
    again = cli_json("predict", out, fresh)
    assert again["labels"] == found["labels"] and "accuracy" not in again


@pytest.mark.slow
def test_linear_classes_without_room_for_their_scores_are_imitated():
    (x, y), new = blobs(7, 240, d=3), blobs(8, 4000, d=3)
    assert classified(x, y).accuracy(*new) > best_peer(x, y, *new) - 0.02


def test_classes_of_one_or_two_rows_are_learned():
    rng, y = np.random.default_rng(0), np.arange(214) % 8
    x = rng.normal(size=(8, 12))[y] + 0.3 * rng.normal(size=(214, 12))
    assert classify(x[:14], y[:14]).accuracy(x[14:], y[14:]) > 0.95


@pytest.mark.parametrize("classes", [2, 4])
def test_points_far_from_the_rows_get_the_label_of_their_greatest_score(classes):
    rng = np.random.default_rng(classes)
    scores, x = random_scores(rng, 6, classes, depth=0), rng.normal(size=(400, 6))
    problem = Problem.of(x, scores(x).argmax(1), 0)
    model = Classifier(realise(scores, problem, Units.identity(6)).control, problem.labels)
    far = 9999 * rng.normal(size=(500, 6))
    assert_array_equal(model.predict(far), scores(far).argmax(1))
