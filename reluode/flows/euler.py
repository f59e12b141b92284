"""The explicit Euler scheme, which is a residual network, and its adjoint."""

from dataclasses import dataclass
from typing import ClassVar

import jax
from jaxtyping import PyTree

from reluode._backend.kernels import compiled, is_small
from reluode._base.checks import require_count
from reluode.control import Control
from reluode.control.layers import Scheme
from reluode.fields import Field, Params, State
from reluode.fields.base import Pullback, Scalar
from reluode.flows.integrator import Integrator, Points, scan_layers

# One core advances a state of up to this many numbers best.
FEW_NUMBERS = 2**13


@dataclass(frozen=True)
class Euler(Integrator):
    """The explicit Euler scheme x ↦ x + h·f(x), where f is the field and h the length of a step.

    Args:
        steps: The number of equal steps in each layer. With one, the map is a residual network.
            With more, it comes closer to the true flow.
    """

    steps: int = 1
    scheme: ClassVar[Scheme] = "euler"
    has_adjoint: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count(self.steps, "the number of Euler steps")

    def step(self, field: Field, layer: Params, x: State) -> State:
        h = layer["duration"] / self.steps
        if self.steps == 1:
            return x + h * field(layer, x)
        return jax.lax.fori_loop(0, self.steps, lambda _, x: x + h * field(layer, x), x)

    def flow(self, control: Control, x: Points, trajectory: bool = False) -> Points:
        d = control.dimension
        if is_small(d, control.width, x.size // d) and x.size <= FEW_NUMBERS:
            return compiled(scan_layers, self, trajectory, small=True)(control, x)
        return scan_layers(self, trajectory, control, x)

    def single_steps(self, control: Control) -> tuple[Control, Integrator]:
        return (control, self) if self.steps == 1 else (control.refine(self.steps), Euler())

    def forward(self, field: Field, params: Params, h: Scalar, x: State) -> tuple[State, PyTree]:
        velocity, saved = field.forward(params, x)
        return x + h * velocity, saved

    def backward(
        self, field: Field, params: Params, h: Scalar, saved: PyTree, p: State
    ) -> Pullback:
        """p_k = p_{k+1} + h (D_x f)ᵀp_{k+1}."""
        to_state, to_params, to_h = field.backward(params, saved, p)
        return p + h * to_state, {name: h * g for name, g in to_params.items()}, to_h
