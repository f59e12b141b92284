"""`reluode steer` as a whole command, with nothing compiled, on uniform random pairings."""

import numpy as np
from harness import Row, whole_command

CASES = [  # fields, m, N, seeds, budget in seconds, more options
    ("five", 2, 8, 10, 10, ()),
    ("five", 2, 12, 10, 45, ()),
    ("five", 3, 8, 3, 60, ()),
    ("neural", 2, 10, 3, 60, ("--readout", "displacement")),
]


def pairing(seed: int, n: int, m: int) -> np.ndarray:
    return np.random.default_rng([2027, seed, n, m]).uniform(-1, 1, (2, n, m))


def measure(fields: str, m: int, n: int, seeds: int, budget: float, more: tuple = ()) -> Row:
    runs = []
    for seed in range(seeds):
        tables = dict(zip(("sources", "targets"), pairing(seed, n, m), strict=True))
        runs.append(
            whole_command(
                "steer",
                tables,
                "--fields",
                fields,
                "--seed",
                seed,
                "--budget",
                budget,
                "--out",
                "c.npz",
                *more,
            )
        )
    solved = [figures for _, figures in runs if figures["converged"] and figures["error"] <= 1e-7]
    times = [seconds for seconds, _ in runs]
    row = {
        "case": f"{fields}, m={m}, N={n}",
        "solved": f"{len(solved)} of {seeds}",
        "median_s": np.median(times),
        "slowest_s": max(times),
    }
    row["worst_error"] = max(
        np.inf if figures["error"] is None else figures["error"] for _, figures in runs
    )
    if solved:
        row["median_layers"] = np.median([figures["layers"] for figures in solved])
    return row


def run(quick: bool) -> list[Row]:
    return [measure(*case) for case in ([("five", 2, 2, 1, 60)] if quick else CASES)]
