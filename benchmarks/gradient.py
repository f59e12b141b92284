"""One loss and gradient of the Euler network, beside the fastest of six ways to use `jax.grad`.

reluode is timed twice: called directly, and inside the caller's own `jax.jit`.
"""

import statistics

import jax
import numpy as np
import peers
from harness import Row, interleave, isolated, timed

import reluode

Shape = tuple[int, int, int, int]  # These are the points, the dimension, the width and the depth.

CPU_SHAPES = [
    (72, 2, 8, 20),
    (4096, 2, 8, 20),
    (131072, 2, 8, 20),
    (1000, 3, 32, 10),
    (2000, 8, 24, 16),
    (20000, 13, 32, 8),
    (150, 16, 32, 8),
    (700, 21, 40, 6),
    (4096, 48, 96, 8),
    (4096, 64, 64, 16),
]
# No constant of the library was chosen by timing these.
UNTUNED_SHAPES = [(9000, 5, 14, 12), (1200, 27, 52, 7), (30000, 32, 20, 5)]
GPU_SHAPES = [
    (72, 2, 8, 20),
    (4096, 2, 8, 20),
    (2**17, 2, 8, 20),
    (2**22, 2, 8, 20),
    (20000, 13, 32, 8),
    (4096, 64, 64, 16),
    (65536, 64, 256, 8),
]
KINDS = [("float32", "relu"), ("float64", "tanh")]
# In float32, rounding puts a few points on the other side of a ReLU's kink.
TOLERANCE = {"float32": 5e-3, "float64": 1e-11}
H = 0.1


def problem(shape: Shape, dtype: str, activation: str) -> tuple:
    (n, d, width, depth), rng = shape, np.random.default_rng(shape)
    w, a = rng.normal(size=(2, depth, width, d))
    arrays = (
        w / width**0.5,
        a / d**0.5,
        rng.normal(size=(depth, width)),
        rng.normal(size=(n, d)),
        rng.integers(2, size=n),
    )
    *theta, x, y = jax.device_put([v.astype(dtype) for v in arrays])
    control = reluode.Control.neurons(*theta, H, activation=activation, scheme="euler")
    return jax.device_put(control), tuple(theta), x, y


def compare(shape: Shape, dtype: str, activation: str) -> Row:
    control, theta, x, y = problem(shape, dtype, activation)

    def objective(theta: peers.Theta, x: jax.Array, y: jax.Array) -> jax.Array:
        network = control.replace(params=dict(zip("wab", theta, strict=True)))
        return reluode.Objective()(network, x, y)

    networks = peers.SCANS | {"diffrax": peers.by_diffrax}
    losses = {name: peers.loss(network, H, activation) for name, network in networks.items()}
    inside = jax.jit(reluode.adjoint_grad)
    calls = {
        "reluode": lambda: reluode.adjoint_grad(control, x, y),
        "in_jit": lambda: inside(control, x, y),
    }
    for name, loss in (losses | {"objective": objective}).items():
        gradient = jax.jit(jax.value_and_grad(loss))
        calls[name] = lambda gradient=gradient: gradient(theta, x, y)
    times = interleave(calls, 5, contenders=("reluode", "in_jit"))
    ours, in_jit = times.pop("reluode"), times.pop("in_jit")
    for value, gradient in (ours.value, in_jit.value):
        for peer in times.values():
            mine = value, gradient.w, gradient.a, gradient.b
            for got, expected in zip(mine, jax.tree.leaves(peer.value), strict=True):
                error = np.linalg.norm(np.subtract(got, expected))
                assert error <= TOLERANCE[dtype] * np.linalg.norm(expected)
    fastest = min(times, key=lambda name: times[name].seconds)
    return {
        "case": f"{shape} {dtype} {activation}",
        "speedup": times[fastest].seconds / ours.seconds,
        "speedup_in_jit": times[fastest].seconds / in_jit.seconds,
        "fastest_peer": fastest,
        "reluode_s": ours.seconds,
        "in_jit_s": in_jit.seconds,
        **{f"{name}_s": timing.seconds for name, timing in times.items()},
        "first_s": ours.first,
        "in_jit_first_s": in_jit.first,
        "peer_first_s": times[fastest].first,
    }


def summary(case: str, rows: list[Row]) -> Row:
    row: Row = {"case": case}
    for key in ("speedup", "speedup_in_jit"):
        ratios = [row[key] for row in rows]
        row |= {key: statistics.geometric_mean(ratios), f"least_{key}": min(ratios)}
    return row


def large(n: int) -> Row:
    control, _, x, y = problem((n, 2, 8, 100), "float64", "relu")
    first, seconds = (timed(lambda: reluode.adjoint_grad(control, x, y))[0] for _ in range(2))
    return {"case": f"({n}, 2, 8, 100) float64 relu", "first_s": first, "reluode_s": seconds}


def run(quick: bool) -> list[Row]:
    if quick:
        return [compare((16, 2, 4, 3), "float64", "relu")]
    cpu = jax.default_backend() == "cpu"
    shapes = sorted(CPU_SHAPES + UNTUNED_SHAPES, key=lambda s: s[1]) if cpu else GPU_SHAPES
    cases = [(shape, compare(shape, *kind)) for shape in shapes for kind in KINDS]
    groups = {
        "all": shapes,
        "d ≤ 4": [shape for shape in shapes if shape[1] <= 4],
        "untuned": UNTUNED_SHAPES,
    }
    rows = [row for _, row in cases]
    for name, members in groups.items():
        if chosen := [row for shape, row in cases if shape in members]:
            rows.append(summary(f"geometric mean, {name}", chosen))
    # A second process would find a GPU's memory taken by this one.
    return [*rows, isolated(large, 10**6)] if cpu else rows
