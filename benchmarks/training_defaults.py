"""Held-out accuracy of `train` with its default settings, over seeds."""

import jax
import numpy as np
from harness import Row, timed
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from reluode import datasets, train


def split(name: str, seed: int) -> tuple:
    if name == "digits":
        x, new, y, truth = train_test_split(*load_digits(return_X_y=True), random_state=seed)
        return (x, y), (new, truth)
    first, second = jax.random.split(jax.random.key(seed))
    return getattr(datasets, name)(first, 1000), getattr(datasets, name)(second, 10_000)


def run(quick: bool) -> list[Row]:
    rows = []
    for name in ["spheres"] if quick else ["spheres", "spirals", "digits"]:
        times, scores = [], []
        for seed in range(100, 101 if quick else 105):
            data, held_out = split(name, seed)
            seconds, result = timed(lambda data=data, seed=seed: train(*data, key=seed))
            times.append(seconds)
            scores.append(result.accuracy(*held_out))
        figures = {"mean_percent": 100 * np.mean(scores), "worst_percent": 100 * min(scores)}
        rows.append({"case": name, **figures, "first_s": times[0], "reluode_s": np.median(times)})
    return rows
