"""Error on fresh points of constructions from 72 points of the cloud's law."""

import jax
import numpy as np
from harness import Row

from reluode import classify, datasets


def run(quick: bool) -> list[Row]:
    test_key, train_key = jax.random.split(jax.random.key(2027))
    fresh = jax.device_get(datasets.two_gaussians(test_key, 100_000))
    draws = [
        datasets.two_gaussians(key, 72) for key in jax.random.split(train_key, 3 if quick else 1000)
    ]
    rows = []
    for name, options in {
        "default": {},
        "midpoint shear, 60°": {"knots": "midpoint", "angle": 60},
    }.items():
        results = [classify(*draw, **options) for draw in draws]
        errors = np.array([1 - result.accuracy(*fresh) for result in results])
        rows.append(
            {
                "case": name,
                "mean_error": errors.mean(),
                "standard_error": errors.std(ddof=1) / np.sqrt(len(errors)),
                "worst_error": errors.max(),
                "mean_layers": np.mean([result.layers for result in results]),
            }
        )
    return rows
