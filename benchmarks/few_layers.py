"""The layers needed for 30 + 30 uniform points, over several draws, beside the published 4⌈30/d⌉.

`search` is bounded by generations, so the counts do not depend on the machine's speed.
"""

import math

import numpy as np
from harness import Row, timed

from reluode import certify, classify

DRAWS, GENERATIONS = 5, 30


def draw(d: int, seed: int, generations: int) -> Row:
    x, y = np.random.default_rng([2027, d, seed]).random((60, d)), np.arange(60) % 2
    seconds, found = timed(lambda: classify(x, y, "search", generations=generations))
    counts = {method: classify(x, y, method).layers for method in ("clusters", "shortest")}
    proved = certify(found, x, y).proved
    return counts | {"search": found.layers, "proved": proved, "seconds": seconds}


def over_draws(d: int, draws: int, generations: int) -> Row:
    results = [draw(d, seed, generations) for seed in range(draws)]
    row: Row = {"case": f"d={d}", "published": 4 * math.ceil(30 / d)}
    for method in ("clusters", "shortest", "search"):
        counts = [result[method] for result in results]
        row[method] = f"{min(counts)} to {max(counts)}"
    return row | {
        "proved": f"{sum(result['proved'] for result in results)} of {draws}",
        "search_s": np.median([result["seconds"] for result in results]),
    }


def run(quick: bool) -> list[Row]:
    if quick:
        return [over_draws(20, 1, 1)]
    return [over_draws(d, DRAWS, GENERATIONS) for d in (2, 3, 5, 10, 20)]
