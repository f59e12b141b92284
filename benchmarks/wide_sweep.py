"""A 256-member sweep beside torchdiffeq, whose time is that of a sample of the runs, scaled up."""

import importlib.util

import numpy as np
import optax
import peers
from harness import Row, timed

from reluode import datasets, sweep, train


def run(quick: bool) -> list[Row]:
    seeds, steps = (2, 5) if quick else (64, 500)
    x, y = datasets.cloud()
    shared = {
        "layers": 20,
        "width": 8,
        "activation": "tanh",
        "optimiser": optax.adam,
        "standardise": False,
    }
    grid = {"key": range(seeds), "learning_rate": [0.003, 0.01, 0.02, 0.03]}
    (first, _), (seconds, result) = (
        timed(lambda: sweep(x, y, grid=grid, steps=steps, **shared)) for _ in range(2)
    )
    row = {"case": f"{4 * seeds} members, {steps} steps", "first_s": first, "reluode_s": seconds}
    if not importlib.util.find_spec("torchdiffeq"):
        return [row]
    import torch

    torch.set_num_threads(1)  # faster than two for tensors this small

    def one(member: int) -> float:
        start = train(x, y, steps=0, **result.points[member], **shared).control
        theta = [torch.tensor(np.array(v), requires_grad=True) for v in (start.w, start.a, start.b)]
        adam, data = (
            torch.optim.Adam(theta, result.points[member]["learning_rate"]),
            (torch.tensor(x), torch.tensor(y)),
        )

        def descend() -> None:
            for _ in range(steps):
                adam.zero_grad()
                peers.torch_loss(theta, 0.1, *data, "tanh").backward()
                adam.step()

        elapsed = timed(descend)[0]
        np.testing.assert_allclose(
            peers.torch_loss(theta, 0.1, *data, "tanh").item(),
            result.results[member].loss,
            rtol=1e-3,
        )
        return elapsed

    peer = np.median([one(member) for member in (0, 1, 6, 7)]) * len(result.points)
    return [
        row
        | {
            "torchdiffeq_s": peer,
            "runs_timed": 4,
            "speedup": peer / seconds,
            "speedup_with_compilation": peer / first,
        }
    ]
