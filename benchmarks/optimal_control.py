"""A batch of goals for the unicycle beside CasADi with IPOPT, and one pulse for many spins."""

import functools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import ipopt
import numpy as np
from harness import Row, timed

from reluode import Control, steer, systems
from reluode.verify.replay import solve_precisely

ORIGIN = np.zeros((1, 3))
DRAWS = 3  # The time of a pulse depends much on the gains, so several sets are drawn.


@functools.cache
def shooting() -> ipopt.Shooting:
    return ipopt.Shooting(ipopt.unicycle, 3, 2, 1)


def by_ipopt(starts: int, case: tuple[int, np.ndarray]) -> np.ndarray:
    rng = np.random.default_rng(case[0])
    found = [shooting().solve(ORIGIN, case[1], rng) for _ in range(starts)]
    failed = np.full((ipopt.LAYERS, 2), np.nan)
    return min((u for u in found if u is not None), key=np.linalg.norm, default=failed)


def batch(count: int, starts: int, rounds: int, pool: ProcessPoolExecutor) -> Row:
    goals, fields = (
        np.random.default_rng([2027, 1]).uniform(-2, 2, (count, 1, 3)),
        systems.unicycle(),
    )
    calls = (
        lambda: steer(fields, ORIGIN, goals, key=0, starts=starts),
        lambda: list(pool.map(functools.partial(by_ipopt, starts), enumerate(goals), chunksize=5)),
    )
    (first, results), (_, peers) = map(timed, calls)
    times = [[timed(call)[0] for call in calls] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    ratios = np.array(
        [r.energy / (u**2).sum(1).mean() for r, u in zip(results, peers, strict=True)]
    )
    solved = [(u, goal) for u, goal in zip(peers, goals, strict=True) if np.isfinite(u).all()]
    misses = [solve_precisely(Control.affine(fields, u), ORIGIN) - goal for u, goal in solved]
    return {
        "case": f"{count} goals, {starts} starts",
        "first_s": first,
        "reluode_s": ours,
        "ipopt_setup_s": timed(shooting.__wrapped__)[0],
        "ipopt_s": theirs,
        "ratio": theirs / ours,
        "solved": sum(result.ok for result in results),
        "ipopt_solved": len(solved),
        "error": max(result.error for result in results),
        "ipopt_error": float(np.abs(misses).max()),
        "less_energy": int((ratios < 0.999).sum()),
        "more_energy": int((ratios > 1.001).sum()),
    }


def pulse(count: int, seed: int) -> Row:
    """Spins with offsets from −1 to 1 and gains within 20% of 1 are turned upside down."""
    offsets, gains = np.linspace(-1, 1, count), np.random.default_rng(seed).uniform(0.8, 1.2, count)
    up, down = (systems.spins(offsets, gains, (0, 0, z)) for z in (1, -1))
    result = steer(systems.bloch(), up, down, key=0, horizon=60, bounds=(-0.5, 0.5))
    names = "ok", "energy", "error", "optimality"
    figures = {name: getattr(result, name) for name in names}
    return {"case": f"{count} spins, draw {seed}", "first_s": result.seconds} | figures


def run(quick: bool) -> list[Row]:
    # IPOPT's linear solver is not safe in threads, so it gets a process for each core.
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        cases = [(4, 1, 1)] if quick else [(100, starts, 3) for starts in (1, 4, 12)]
        rows = [batch(*case, pool) for case in cases]
    return rows if quick else [*rows, *(pulse(20, seed) for seed in range(DRAWS))]
