"""One block of sweeps, fitted by Levenberg–Marquardt with geodesic acceleration."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array

from reluode._backend.kernels import small_program
from reluode.steering.model import GHOST, Model, Sweeps, end, sensitivity


class Probe(NamedTuple):
    """What a block acts on: the points, each followed by m ghosts, as states [m, (m + 1)·N].

    The ghosts outline how earlier blocks have strained space there. Asking this block, with the
    given `weights`, to undo that strain keeps the flow's stretch from growing block by block.
    """

    states: np.ndarray
    weights: np.ndarray
    scale: np.ndarray  # the unit of each coordinate
    units: np.ndarray  # and of each parameter of a sweep

    @classmethod
    def of(
        cls,
        x: np.ndarray,
        jacobians: np.ndarray,
        weight: float,
        scale: np.ndarray,
        units: np.ndarray,
    ) -> "Probe":
        axes, stretch, _ = np.linalg.svd(jacobians)
        outline = axes * np.clip(stretch, 1 / 3, 3)[:, None, :]
        ghosts = x + GHOST * scale * outline.transpose(2, 0, 1)
        worst = np.maximum(stretch[:, 0], 1 / np.maximum(stretch[:, -1], 1e-12))
        return cls(
            np.concatenate([x[None], ghosts]).reshape(-1, x.shape[1]).T,
            weight * np.minimum(worst, 1e4) ** (1 / 3),
            scale,
            units,
        )


def _observe(ends: Array, probe: Probe) -> Array:
    """The end points, then the weighted strain (FᵀF − I)/|F| at each."""
    m = len(ends)
    ends = (ends / probe.scale[:, None]).reshape(m, m + 1, -1)
    f = (ends[:, 1:] - ends[:, :1]) / GHOST
    i, j = np.triu_indices(m)
    strain = ((f[:, i] * f[:, j]).sum(0) - (i == j)[:, None]) / jnp.sqrt((f * f).sum((0, 1)))
    return jnp.concatenate([ends[:, 0].T.ravel(), (probe.weights * strain).ravel()])


@small_program
def _outputs(model: Model, sweeps: Any, probe: Probe) -> Array:
    return _observe(end(model, sweeps, probe.states), probe)


@small_program
def _linearise(model: Model, sweeps: Any, probe: Probe) -> Array:
    """The transposed Jacobian of the outputs in the scaled parameters."""
    linear = jax.linearize(lambda ends: _observe(ends, probe), end(model, sweeps, probe.states))[1]
    rows = jax.vmap(linear)(sensitivity(model, sweeps, probe.states))
    return rows * jnp.tile(probe.units, len(sweeps))[:, None]


@dataclass(frozen=True)
class Block:
    model: Model
    probe: Probe
    deadline: float

    @np.errstate(all="ignore")
    def fit(
        self, sweeps: Sweeps, goal: np.ndarray, tolerance: float, damping: float, iterations: int
    ) -> tuple[Sweeps, float, float]:
        """Sweeps that take the points to `goal`, the largest miss, and the damping reached.

        There are far more parameters than outputs, so each step is the least change that serves,
        found from the small Gram matrix.
        """
        n = goal.size

        def residual(sweeps: Sweeps) -> np.ndarray:
            outputs = np.array(_outputs(self.model, sweeps, self.probe))
            outputs[:n] -= goal.ravel()
            return outputs

        r = residual(sweeps)
        for _ in range(iterations):
            rows = np.asarray(_linearise(self.model, sweeps, self.probe))
            gram = rows.T @ rows
            for _ in range(24):
                factor, failed = scipy.linalg.lapack.dpotrf(gram + damping * np.eye(len(gram)))

                def solve(r: np.ndarray, factor: np.ndarray = factor) -> np.ndarray:
                    return -scipy.linalg.lapack.dpotrs(factor, r)[0]

                def moved(
                    y: np.ndarray, sweeps: Sweeps = sweeps, rows: np.ndarray = rows
                ) -> Sweeps:
                    return sweeps + (rows @ y).reshape(sweeps.shape) * self.probe.units

                if not failed:
                    v = solve(r)
                    curvature = 20 * (10 * (residual(moved(v / 10)) - r) - gram @ v)
                    # Near the solution that difference is rounding, and the step is linear.
                    a = solve(curvature) if np.abs(r).max() > 1e-6 else 0 * v
                    if a @ gram @ a <= 2.25 * (v @ gram @ v):
                        trial = residual(candidate := moved(v + a / 2))
                        if trial @ trial < r @ r:
                            sweeps, r, damping = candidate, trial, damping / 3
                            break
                damping *= 2.5
            else:
                break
            if np.abs(r[:n]).max() < tolerance or time.monotonic() > self.deadline:
                break
        return sweeps, float(np.nan_to_num(np.abs(r[:n]).max(), nan=np.inf)), damping
