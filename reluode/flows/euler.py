"""The explicit Euler scheme: a residual network."""

from dataclasses import dataclass

import jax

from reluode._base.checks import require_count
from reluode.control import Control
from reluode.fields import Field, Params, State


@dataclass(frozen=True)
class Euler:
    """`steps` equal Euler steps in each layer."""

    steps: int = 1

    def __post_init__(self) -> None:
        require_count(self.steps, "the number of Euler steps")

    def prepare(self, control: Control) -> Params:
        return {**control.params, "duration": control.durations}

    def step(self, field: Field, layer: Params, x: State) -> State:
        h = layer["duration"] / self.steps
        if self.steps == 1:
            return x + h * field(layer, x)
        return jax.lax.fori_loop(0, self.steps, lambda _, x: x + h * field(layer, x), x)
