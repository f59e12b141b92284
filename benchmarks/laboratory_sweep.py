"""The laboratory's 12-member sweep beside a NumPy adjoint-and-Adam loop."""

import runpy
from pathlib import Path

import numpy as np
import numpy_adjoint
from harness import Row, interleave, isolated

from reluode import datasets, sweep  # noqa: F401  (imported now, so that no timing includes it)


def compare(steps: int) -> Row:
    lab = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "laboratory.py"))
    data, validation = datasets.cloud("train"), datasets.cloud("validation")

    def loop() -> list[float]:
        losses = []
        for depth in lab["DEPTHS"]:
            start = lab["initial"](depth)
            for alpha in lab["PENALTIES"]:
                theta = numpy_adjoint.adam(
                    [start.w, start.a, start.b], 2 / depth, *data, alpha, steps
                )
                losses.append(
                    numpy_adjoint.value_and_grad(theta, 2 / depth, *validation, "tanh")[0]
                )
        return losses

    ours, peer = interleave({"reluode": lambda: lab["sweep_a"](steps), "numpy": loop}, 3).values()
    np.testing.assert_allclose(
        [r.validation_loss for r in ours.value.results], peer.value, rtol=5e-2
    )
    return {
        "case": f"12 members, {steps} steps",
        "first_s": ours.first,
        "reluode_s": ours.seconds,
        "numpy_s": peer.seconds,
        "speedup": peer.seconds / ours.seconds,
        "speedup_with_compilation": peer.seconds / ours.first,
    }


def run(quick: bool) -> list[Row]:
    return [isolated(compare, 10 if quick else 1000)]
