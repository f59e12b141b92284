"""Test R² and time of `regress`, beside a linear model and two multilayer perceptrons."""

import warnings

import numpy as np
from harness import Row, timed
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from reluode import regress

# Friedman chose these deviations of the noise for his three problems.
NOISE = {1: 1.0, 2: 125.0, 3: 0.1}
CASES = [(0, 0.0, 331)] + [
    (problem, noise, rows)
    for problem in NOISE
    for noise in (0.0, NOISE[problem])
    for rows in (300, 2000)
]


def split(problem: int, noise: float, rows: int, seed: int) -> list[np.ndarray]:
    """Problem 0 is the diabetes table, and the others are Friedman's."""
    if problem:
        make = getattr(datasets, f"make_friedman{problem}")
        x, y = make(rows + 2000, noise=noise, random_state=seed)
    else:
        x, y = datasets.load_diabetes(return_X_y=True)
    return train_test_split(x, y, train_size=rows, random_state=seed)


def peers(seed: int) -> dict:
    """Adam stops on held-out rows. L-BFGS has a weight penalty, and is often better on few rows."""
    shared = {"hidden_layer_sizes": (64, 64), "random_state": seed}
    stopping = {"early_stopping": True, "n_iter_no_change": 30, "max_iter": 2000}
    networks = {
        "adam": MLPRegressor(learning_rate_init=0.005, batch_size=64, **stopping, **shared),
        "lbfgs": MLPRegressor(solver="lbfgs", alpha=1.0, max_iter=300, **shared),
    }
    return {"linear": LinearRegression()} | {
        name: TransformedTargetRegressor(
            make_pipeline(StandardScaler(), network), transformer=StandardScaler()
        )
        for name, network in networks.items()
    }


def trial(x: np.ndarray, new: np.ndarray, y: np.ndarray, truth: np.ndarray, seed: int) -> Row:
    seconds, model = timed(lambda: regress(x, y, key=seed))
    row = {"reluode": model.score(new, truth), "reluode_s": seconds}
    scales = np.geomspace(1e-4, 1e6, x.shape[1])
    moved = regress((x + 1000) * scales, 5e8 + 1e5 * y, key=seed)
    row["other_units"] = moved.score((new + 1000) * scales, 5e8 + 1e5 * truth)
    for name, peer in peers(seed).items():
        # Matrices this small are multiplied fastest by one thread.
        with (
            threadpool_limits(1),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            row[f"{name}_s"] = timed(lambda peer=peer: peer.fit(x, y))[0]
        row[name] = peer.score(new, truth)
    return row


def measure(problem: int, noise: float, rows: int, seeds: range) -> Row:
    """The mean of each R² and the median of each time. Only the first call compiles."""
    trials = [trial(*split(problem, noise, rows, seed), seed) for seed in seeds]
    row = {
        key: float((np.median if key.endswith("_s") else np.mean)([t[key] for t in trials]))
        for key in trials[0]
    }
    name = f"Friedman {problem}, noise {noise:g}" if problem else "diabetes"
    lead = row["reluode"] - max(row[peer] for peer in peers(0))
    return {"case": f"{name}, {rows} rows", **row, "lead": lead, "first_s": trials[0]["reluode_s"]}


def run(quick: bool) -> list[Row]:
    seeds = range(100, 101 if quick else 105)
    return [measure(*case, seeds) for case in (CASES[:1] if quick else CASES)]
