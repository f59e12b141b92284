"""Time to 100% training accuracy on two spirals, compilation included, beside diffrax and Adam.

Both train the same network from the same start, each run in a fresh process. The peer gets the
best of several learning rates for each seed.
"""

import time

import jax
import numpy as np
import optax
import peers
from harness import Row, isolated, timed

from reluode import datasets, train


def sample(seed: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = jax.device_get(datasets.spirals(jax.random.key(seed), n))
    return x.astype("float32"), y


def ours(seed: int, n: int) -> Row:
    x, y = sample(seed, n)
    seconds, result = timed(lambda: train(x, y, key=seed, noise=0, target_accuracy=1))
    again = timed(lambda: train(x, y, key=seed, noise=0, target_accuracy=1))[0]
    start = train(x, y, key=seed, steps=0).control
    theta = jax.device_get((start.w, start.a, start.b))
    return {
        "seconds": seconds if result.train_accuracy == 1 else np.inf,
        "again": again,
        "theta": theta,
    }


def peer(seed: int, n: int, theta: tuple, rate: float, limit: float) -> Row:
    (x, y), optimiser = sample(seed, n), optax.adam(rate)
    started, compiled = time.perf_counter(), 0.0

    @jax.jit
    def step(theta: tuple, state: tuple) -> tuple:
        def loss(theta: tuple) -> tuple:
            x1 = peers.by_diffrax(theta, 0.25, x, "relu")
            return peers.logistic(x1, y.astype("float32")), ((x1 > 1) == y).all()

        gradient, done = jax.grad(loss, has_aux=True)(theta)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(theta, updates), state, done

    state = optimiser.init(theta)
    while time.perf_counter() - started < limit:
        theta, state, done = step(theta, state)
        compiled = compiled or time.perf_counter()
        if done:
            return {
                "seconds": time.perf_counter() - started,
                "again": time.perf_counter() - compiled,
            }
    return {"seconds": np.inf, "again": np.inf}


def run(quick: bool) -> list[Row]:
    rows, n = [], 10 if quick else 1000
    for seed in range(1 if quick else 2):
        mine = isolated(ours, seed, n)
        rates = {
            rate: isolated(peer, seed, n, mine["theta"], rate, 10)
            for rate in ([0.02] if quick else [0.003, 0.01, 0.03])
        }
        rate = min(rates, key=lambda rate: rates[rate]["seconds"])
        row = {
            "first_s": mine["seconds"],
            "reluode_s": mine["again"],
            "diffrax_first_s": rates[rate]["seconds"],
            "diffrax_s": rates[rate]["again"],
        }
        rows.append(
            {
                "case": f"seed {seed}",
                **row,
                "rate": rate,
                "speedup_with_compilation": row["diffrax_first_s"] / row["first_s"],
            }
        )
    return rows
