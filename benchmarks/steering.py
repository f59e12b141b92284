"""`reluode steer` as a whole command, with nothing compiled, on uniform random pairings."""

import numpy as np
from harness import Row, whole_command

CASES = [  # The fields, m, N, the number of seeds, and more options.
    ("five", 2, 100, 10),
    ("five", 2, 300, 10),
    ("five", 2, 1000, 10),
    ("five", 3, 100, 3),
    ("five", 5, 30, 3),
    ("five", 10, 30, 1),
    ("five", 2, 8, 3, "--method", "search"),
    ("five", 2, 12, 3, "--method", "search"),
    ("five", 3, 8, 3, "--method", "search"),
    ("neural", 2, 10, 3, "--readout", "displacement"),
]


def pairing(seed: int, n: int, m: int) -> np.ndarray:
    return np.random.default_rng([2027, seed, n, m]).uniform(-1, 1, (2, n, m))


def measure(fields: str, m: int, n: int, seeds: int, *more: str) -> Row:
    times, solved = [], []
    for seed in range(seeds):
        tables = dict(zip(("sources", "targets"), pairing(seed, n, m), strict=True))
        options = "--fields", fields, "--seed", seed, "--out", "c.npz", *more
        seconds, figures = whole_command("steer", tables, *options)
        times.append(seconds)
        if figures.get("converged") and figures["error"] <= 1e-7:
            solved.append(figures)
    row = {
        "case": " ".join([f"{fields}, m={m}, N={n}", *more[1:]]),
        "solved": f"{len(solved)} of {seeds}",
        "median_s": np.median(times),
        "slowest_s": max(times),
    }
    # JSON has no infinity, so an endless miss arrives as None.
    return row | {
        f"worst_{key}": max(np.inf if figures[key] is None else figures[key] for figures in solved)
        for key in ("error", "predict_error", "layers")
        if solved
    }


def run(quick: bool) -> list[Row]:
    return [measure(*case) for case in ([("five", 2, 20, 1)] if quick else CASES)]
