"""The layers that `search` finds for 30 + 30 uniform points, beside the published 4⌈30/d⌉."""

import math

import numpy as np
from harness import Row

from reluode import certify, classify


def run(quick: bool) -> list[Row]:
    rows = []
    for d in [20] if quick else [2, 3, 5, 10, 20]:
        x, y = np.random.default_rng([2027, d]).random((60, d)), np.arange(60) % 2
        found = classify(x, y, "search", budget=1 if quick else 30)
        counts = {method: classify(x, y, method).layers for method in ("auto", "clusters")}
        proved = certify(found, x, y).proved
        rows.append(
            {
                "case": f"d={d}",
                "published": 4 * math.ceil(30 / d),
                **counts,
                "search": found.layers,
                "proved": proved,
            }
        )
    return rows
