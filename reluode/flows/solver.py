"""Adaptive integration by diffrax."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from reluode.control import Control
from reluode.fields import Field, Params, State


@dataclass(frozen=True)
class Diffrax:
    """Any diffrax solver and adjoint; by default Tsit5 and `DirectAdjoint`.

    `DirectAdjoint` is the one that allows both forward and reverse mode. Tolerances default to
    1e-10 in float64 and 1e-5 in float32. `steps` asks for that many equal steps a layer in place
    of adaptive ones; `first_step` is the share of a layer to try first.
    A point whose solve fails comes back as NaN and spoils no other.
    """

    solver: Any = None
    adjoint: Any = None
    rtol: float | None = None
    atol: float | None = None
    max_steps: int = 4096
    steps: int | None = None
    first_step: float | None = None

    def __hash__(self) -> int:
        # `flow` keys its compilations on the integrator, and some adjoints hold a dict.
        return hash((type(self.solver), type(self.adjoint), self.rtol, self.atol, self.steps))

    def prepare(self, control: Control) -> Params:
        return {**control.params, "duration": control.durations}

    def step(self, field: Field, layer: Params, x: State) -> State:
        # Each layer is its own problem, so no step straddles a switch. It runs on unit time,
        # which makes the duration an argument that every adjoint can differentiate, even at 0.
        def velocity(point: Array, layer: Params) -> Array:
            return layer["duration"] * field(layer, point[:, None])[:, 0]

        # A point that has failed would spend `max_steps` in every later layer, so a live one
        # stands in for it, or else no time passes.
        alive = jnp.isfinite(x).all(0)
        start = jnp.where(
            alive, x, jnp.nan_to_num(x[:, alive.argmax(), None], nan=1, posinf=1, neginf=1)
        )
        layer = {**layer, "duration": layer["duration"] * alive.any()}
        return jnp.where(
            alive, jax.vmap(lambda point: self.solve(velocity, point, layer), 1, 1)(start), jnp.nan
        )

    def solve(self, velocity: Callable[[Any, Any], Any], start: Any, args: Any) -> Any:
        """The pytree y(1), where y′ = velocity(y, args) and y(0) = start; NaN on failure."""
        import diffrax  # slow to import, and most work needs no solver

        dtype = jnp.result_type(*jax.tree.leaves(start))
        default = 1e-10 if dtype == jnp.float64 else 1e-5
        rtol, atol = (default if tol is None else tol for tol in (self.rtol, self.atol))
        adaptive = self.steps is None
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _, y, args: velocity(y, args)),
            self.solver or diffrax.Tsit5(),
            t0=jnp.zeros((), dtype),
            t1=jnp.ones((), dtype),
            dt0=self.first_step if self.steps is None else 1 / self.steps,
            y0=start,
            args=args,
            stepsize_controller=(
                diffrax.PIDController(rtol, atol) if adaptive else diffrax.ConstantStepSize()
            ),
            adjoint=self.adjoint or diffrax.DirectAdjoint(),
            max_steps=self.steps or self.max_steps,
            throw=False,
        )
        solved = solution.result == diffrax.RESULTS.successful
        return jax.tree.map(lambda y: jnp.where(solved, y[0], jnp.nan), solution.ys)
