"""The default classifier on held-out rows, beside standardised scikit-learn models."""

import warnings
from collections.abc import Callable

import numpy as np
from harness import Row, isolated, timed
from sklearn import datasets as tables
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from reluode import certify, classify, datasets

SEEDS = range(2027, 2032)
DATA: dict[str, Callable[[int], tuple]] = {
    "wine": lambda _: tables.load_wine(return_X_y=True),
    "iris": lambda _: tables.load_iris(return_X_y=True),
    "breast cancer": lambda _: tables.load_breast_cancer(return_X_y=True),
    "digits": lambda _: tables.load_digits(return_X_y=True),
    "moons": lambda seed: datasets.moons(seed, 1000),
    "nested spheres": lambda seed: datasets.spheres(seed, 1000, dimension=3),
    "spirals": lambda seed: datasets.spirals(seed, 1000),
    "chessboard": lambda seed: datasets.chessboard(seed, 1000),
}


def split(name: str, seed: int) -> Row:
    points, labels = map(np.asarray, DATA[name](seed))
    x, new, y, truth = train_test_split(points, labels, stratify=labels, random_state=seed)
    seconds, result = timed(lambda: classify(x, y))
    assert certify(result, x, y).proved
    peers = {
        "logistic": LogisticRegression(max_iter=1000),
        "nearest": KNeighborsClassifier(1),
        "mlp": MLPClassifier((100, 100), max_iter=1000, random_state=seed),
    }
    row = {"reluode": result.accuracy(new, truth), "estimate": result.estimate.accuracy}
    for peer, model in peers.items():
        row[peer] = make_pipeline(StandardScaler(), model).fit(x, y).score(new, truth)
    return row | {"layers": result.layers, "seconds": seconds}


def table(name: str, seeds: range) -> Row:
    """The first split compiles, as each table has a process of its own."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = [split(name, seed) for seed in seeds]
    means = {key: np.mean([row[key] for row in rows]) for key in rows[0] if key != "seconds"}
    times = [row["seconds"] for row in rows]
    return {"case": name, **means, "first_s": times[0], "slowest_s": max(times)}


def run(quick: bool) -> list[Row]:
    return [table("wine", SEEDS[:1])] if quick else [isolated(table, name, SEEDS) for name in DATA]
