"""One loss and gradient of the Euler network, beside scan, diffrax, torchdiffeq and NumPy."""

import importlib.util
import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import numpy_adjoint
import peers
from harness import Row, interleave, isolated, timed

import reluode

SHAPES = [(72, 2, 8, 20), (4096, 2, 8, 20), (131072, 2, 8, 20), (4096, 64, 64, 16)]
H = 0.1


def problem(shape: tuple, dtype: str, activation: str) -> tuple:
    (n, d, width, depth), rng = shape, np.random.default_rng(shape)
    w, a = rng.normal(size=(2, depth, width, d))
    arrays = (
        w / width**0.5,
        a / d**0.5,
        rng.normal(size=(depth, width)),
        rng.normal(size=(n, d)),
        rng.integers(2, size=n),
    )
    *theta, x, y = (v.astype(dtype) for v in arrays)
    return reluode.Control.neurons(*theta, H, activation=activation, scheme="euler"), theta, x, y


def compare(shape: tuple, dtype: str, activation: str) -> Row:
    control, theta, x, y = problem(shape, dtype, activation)
    on_device = jax.device_put((tuple(theta), x, y))
    scan, solver = (peers.jax_gradient(f, H, activation) for f in (peers.by_scan, peers.by_diffrax))
    adjoint_grad = reluode.adjoint_grad
    functions = {
        "reluode": lambda: adjoint_grad(control, *on_device[1:]),
        "scan": lambda: scan(*on_device),
        "diffrax": lambda: solver(*on_device),
        "numpy": lambda: numpy_adjoint.value_and_grad(theta, H, x, y, activation),
    }
    if importlib.util.find_spec("torchdiffeq"):
        import torch

        tensors, data = (
            [torch.tensor(v, requires_grad=True) for v in theta],
            [torch.tensor(v) for v in (x, y)],
        )

        def by_torch() -> tuple:
            loss = peers.torch_loss(tensors, H, *data, activation)
            return loss.item(), [g.numpy() for g in torch.autograd.grad(loss, tensors)]

        functions["torchdiffeq"] = by_torch
    times = interleave(functions, 3 if shape[0] > 10**5 else 5)
    ours = times.pop("reluode")
    for peer in times.values():
        for mine, theirs in zip(
            (ours.value[1].w, ours.value[1].a, ours.value[1].b), peer.value[1], strict=True
        ):
            assert np.linalg.norm(mine - theirs) <= (
                5e-3 if dtype == "float32" else 1e-11
            ) * np.linalg.norm(theirs)
    fastest = min(times, key=lambda name: times[name].seconds)
    row = {
        "case": f"{shape} {dtype} {activation}",
        "first_s": ours.first,
        "reluode_s": ours.seconds,
    }
    row |= {f"{name}_s": timing.seconds for name, timing in times.items()}
    row |= {
        "diffrax_first_s": times["diffrax"].first,
        "fastest_peer": fastest,
        "speedup": times[fastest].seconds / ours.seconds,
    }
    if shape[1] >= 64:  # six products of N × d × P a layer, against the best large matmul
        square, product = np.ones((1536, 1536), dtype), jax.jit(jnp.matmul)
        big = jnp.asarray(square)
        best = min(
            t.seconds
            for t in interleave(
                {"jax": lambda: product(big, big), "numpy": lambda: square @ square}, 3
            ).values()
        )
        row["share_of_matmul_ceiling"] = (6 * np.prod(shape) / ours.seconds) / (1536**3 / best)
    return row


def large(n: int) -> Row:
    control, _, x, y = problem((n, 2, 8, 100), "float64", "relu")
    first, seconds = (timed(lambda: reluode.adjoint_grad(control, x, y))[0] for _ in range(2))
    return {"case": f"({n}, 2, 8, 100) float64 relu", "first_s": first, "reluode_s": seconds}


def run(quick: bool) -> list[Row]:
    if quick:
        return [compare((16, 2, 4, 3), "float64", "relu")]
    rows = [
        compare(*case)
        for case in itertools.product(SHAPES, ("float32", "float64"), ("relu", "tanh"))
    ]
    speedups = [row["speedup"] for row in rows]
    summary = {
        "case": "all",
        "geometric_mean": statistics.geometric_mean(speedups),
        "least": min(speedups),
    }
    return [*rows, summary, isolated(large, 10**6)]
