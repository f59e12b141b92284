"""One block of steps, fitted by Levenberg–Marquardt with geodesic acceleration."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg.lapack import dpotrf, dpotrs

from reluode._backend.kernels import small_program
from reluode._base.checks import Points
from reluode.fields import State
from reluode.steering.discretisation import OFFSET, Discretisation, Jacobians, Steps, TracedSteps


class Probe(NamedTuple):
    """What a block acts on: the points, followed by m neighbours of each.

    The neighbours outline how earlier blocks have strained space there. Asking this block, with the
    given `weights`, to undo that strain keeps the flow's stretch from growing block by block.
    """

    states: Float[np.ndarray, "m (m+1)*N"]
    weights: Float[np.ndarray, " N"]
    scale: Float[np.ndarray, " m"]

    @classmethod
    def of(cls, x: Points, jacobians: Jacobians, weight: float, scale: np.ndarray) -> "Probe":
        axes, stretch, _ = np.linalg.svd(jacobians)
        outline = axes * np.clip(stretch, 1 / 3, 3)[:, None, :]
        states = np.vstack([x, *(x + OFFSET * scale * outline.transpose(2, 0, 1))]).T
        worst = np.maximum(stretch[:, 0], 1 / np.maximum(stretch[:, -1], 1e-12))
        return cls(states, weight * np.minimum(worst, 1e4) ** (1 / 3), scale)

    def observe(self, ends: State) -> Float[Array, " outputs"]:
        """The end points over `scale`, and then the weighted strain (FᵀF − I)/|F| at each."""
        ends = (ends / self.scale[:, None]).reshape(len(ends), len(ends) + 1, -1)
        f, (i, j) = (ends[:, 1:] - ends[:, :1]) / OFFSET, np.triu_indices(len(ends))
        strain = ((f[:, i] * f[:, j]).sum(0) - (i == j)[:, None]) * self.weights[None]
        return jnp.append(ends[:, 0].T, strain / jnp.sqrt((f * f).sum((0, 1)))[None])


@small_program
def _outputs(model: Discretisation, steps: TracedSteps, probe: Probe) -> Float[Array, " outputs"]:
    return probe.observe(model.end(steps, probe.states))


@small_program
def _slopes(
    model: Discretisation, steps: TracedSteps, probe: Probe, units: Array
) -> Float[Array, "parameters outputs"]:
    linear = jax.linearize(probe.observe, model.end(steps, probe.states))[1]
    rows = jax.vmap(linear)(model.sensitivity(steps, jnp.asarray(probe.states)))
    return rows * jnp.tile(units, len(steps))[:, None]


@dataclass(frozen=True)
class Block:
    """A least-squares problem. Changes to the parameters of a step are measured in `units`."""

    model: Discretisation
    probe: Probe
    units: Float[np.ndarray, " p"]
    deadline: float = math.inf

    @np.errstate(all="ignore")
    def fit(
        self, steps: Steps, goal: Points, tolerance: float, damping: float, iterations: int
    ) -> tuple[Steps, float, float]:
        """Steps that take the points to `goal`, the largest scaled miss, and the damping reached.

        There are far more parameters than outputs, so each update is the least change that serves,
        found from the small Gram matrix.
        """

        def residual(steps: Steps) -> np.ndarray:
            outputs = np.array(_outputs(self.model, steps, self.probe))
            outputs[: goal.size] -= (goal / self.probe.scale).ravel()
            return outputs

        def moved(dual: np.ndarray) -> Steps:
            return steps + (slopes @ dual).reshape(steps.shape) * self.units

        r = residual(steps)
        for _ in range(iterations):
            slopes = np.asarray(_slopes(self.model, steps, self.probe, self.units))
            gram = slopes.T @ slopes
            for _ in range(24):
                factor, failed = dpotrf(gram + damping * np.eye(len(gram)))
                if not failed:
                    v = -dpotrs(factor, r)[0]
                    curvature = 20 * (10 * (residual(moved(v / 10)) - r) - gram @ v)
                    # Near the solution that difference is rounding, and the update is linear.
                    a = -dpotrs(factor, curvature)[0] if np.abs(r).max() > 1e-6 else 0 * v
                    if a @ gram @ a <= 2.25 * (v @ gram @ v):
                        trial = residual(candidate := moved(v + a / 2))
                        if trial @ trial < r @ r:
                            steps, r, damping = candidate, trial, damping / 3
                            break
                damping *= 2.5
            else:
                break
            if np.abs(r[: goal.size]).max() < tolerance or time.monotonic() > self.deadline:
                break
        return steps, float(np.nan_to_num(np.abs(r[: goal.size]).max(), nan=np.inf)), damping
