"""How every comparison is timed."""

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

Row = dict[str, Any]


class Timing(NamedTuple):
    """The time of the first call, which compiles, the median of the later ones, and the result."""

    first: float
    seconds: float
    value: Any


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = jax.block_until_ready(function())
    return time.perf_counter() - start, value


def interleave(
    functions: dict[str, Callable[[], Any]], rounds: int = 7, contenders: tuple[str, ...] = ()
) -> dict[str, Timing]:
    """Time the functions in turn, round after round, so that drift hits them all alike.

    If `contenders` are named, the others are their peers. A peer that has never come within a
    factor of 2 of the fastest one after two rounds is timed no further.
    """
    first = {name: timed(function) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for done in range(rounds):
        if contenders and done == 2:
            best = {name: min(samples[name]) for name in functions if name not in contenders}
            slow = [name for name in best if best[name] > 2 * min(best.values())]
            functions = {name: functions[name] for name in functions if name not in slow}
        for name, function in functions.items():
            burst = [timed(function)[0]]
            while sum(burst) < 0.05:  # Short calls are repeated, as they would be in use.
                burst.append(timed(function)[0])
            samples[name].append(statistics.median(burst))
    return {name: Timing(t, statistics.median(samples[name]), v) for name, (t, v) in first.items()}


def _measured(function: Callable[..., Row], *args: Any) -> Row:
    jax.config.update("jax_enable_x64", True)
    row = function(*args)
    try:  # On Linux, ru_maxrss would include the parent's peak.
        with open("/proc/self/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    except FileNotFoundError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return row | {"peak_gb": peak / 1e9}


def isolated(function: Callable[..., Row], *args: Any) -> Row:
    """Run in a fresh process, with nothing compiled, and add that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *args).result()


def whole_command(
    name: str, tables: dict[str, Any], *options: Any, control: tuple = ()
) -> tuple[float, Row]:
    """Time `reluode NAME [CONTROL] TABLES… OPTIONS… --json` in a new process, with no cache."""
    with tempfile.TemporaryDirectory() as folder:
        for file, table in tables.items():
            np.savetxt(f"{folder}/{file}.csv", table, delimiter=",")
        words = [name, *control, *(f"{file}.csv" for file in tables), *map(str, options), "--json"]
        settings = {"cwd": folder, "env": os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}}
        seconds, done = timed(
            lambda: subprocess.run(
                [sys.executable, "-m", "reluode", *words], capture_output=True, **settings
            )
        )
    return seconds, json.loads(done.stdout)
