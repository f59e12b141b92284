"""Constructing and verifying a classifier of random labels, beside a dense triangular solve."""

import numpy as np
import scipy.linalg
from harness import Row, interleave, isolated, timed

import reluode


def sample(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n + 1)
    return rng.random((n, 2)), rng.integers(0, 2, n)


def dense(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The textbook midpoint shear: solve the N × N system, and verify by multiplying it out."""
    order = np.argsort(x[:, 1])
    h = x[order, 1]
    knots = np.append(h[0] - 1, (h[1:] + h[:-1]) / 2)
    system = np.maximum(h[:, None] - knots, 0)
    v = scipy.linalg.solve_triangular(
        system, (y + 0.5 - x[:, 0])[order], lower=True, check_finite=False
    )
    assert np.array_equal(x[order, 0] + system @ v > 1, y[order])
    return v


def alone(n: int, method: str) -> Row:
    x, y = sample(n)
    classify = reluode.classify
    first, result = timed(lambda: classify(x, y, method))
    seconds = timed(lambda: classify(x, y, method))[0]
    row = {"layers": result.layers, "first_s": first, "reluode_s": seconds}
    return {"case": f"{method}, N={n}", **row, "ns_per_n_log2_n": 1e9 * seconds / (n * np.log2(n))}


def run(quick: bool) -> list[Row]:
    sizes = [1000] if quick else [10**4, 10**5, 10**6]
    rows = [isolated(alone, n, method) for method in ("auto", "shear")[: 2 - quick] for n in sizes]
    for n in [100] if quick else [100, 3000]:
        x, y = sample(n)
        times = interleave(
            {
                "reluode": lambda x=x, y=y: reluode.classify(x, y, knots="midpoint", angle=0),
                "dense": lambda x=x, y=y: dense(x, y),
            }
        )
        ours, peer = times.values()
        np.testing.assert_allclose(ours.value.control.w[:, 0, 0] / n, peer.value, rtol=1e-2)
        row = {"first_s": ours.first, "reluode_s": ours.seconds, "dense_s": peer.seconds}
        rows.append(
            {"case": f"midpoint shear, N={n}", **row, "speedup": peer.seconds / ours.seconds}
        )
    return rows
