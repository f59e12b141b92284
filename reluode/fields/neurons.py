"""Fields: maps from one layer's parameters and a state to a velocity.

States are stored with the points last, x[d, N], which keeps the long axis contiguous.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.checks import require_choice

Params = dict[str, Array]
State = Float[Array, "d N"]
Activation = Callable[[Array], Array]

# jax.nn.relu has slope 0 at 0, as the closed side of the hyperplane is frozen.
ACTIVATIONS: dict[str, Activation] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
}
UNROLLED = 8  # a contraction this short is faster as fused multiply-adds than as a matmul
MANY = 256  # points, from which only a thin one is
THIN = 4  # rows, up to which matrix-vector products beat a matmul


class Field(Protocol):
    """A hashable velocity field, affine in the parameter that `amplitude` names."""

    amplitude: ClassVar[str]

    def __call__(self, params: Params, x: State) -> State: ...

    def dimension(self, params: Params) -> int: ...


def contract(matrix: Float[Array, "m n"], x: Float[Array, "n N"]) -> Float[Array, "m N"]:
    """matrix @ x at full precision; GPUs would otherwise round the factors to TF32."""
    if len(x) <= (UNROLLED if x.shape[1] < MANY else THIN):
        return sum((matrix[:, i, None] * x[i] for i in range(1, len(x))), matrix[:, 0, None] * x[0])
    if len(matrix) <= THIN:
        return jnp.stack([jnp.matmul(row, x, precision="highest") for row in matrix])
    return jnp.matmul(matrix, x, precision="highest")


@dataclass(frozen=True)
class Neurons:
    """x′ = Σ_p w_p σ(a_p·x + b_p). σ is a name, such as "tanh" or "relu^2", or elementwise."""

    activation: str | Activation = "relu"
    amplitude: ClassVar[str] = "w"

    def __post_init__(self) -> None:
        for name, sigma in ACTIVATIONS.items():
            if self.activation is sigma:
                object.__setattr__(self, "activation", name)
        if self.activation == "relu^1":
            object.__setattr__(self, "activation", "relu")
        if not callable(self.activation) and self.power is None:
            require_choice(
                self.activation, "a named activation", [*ACTIVATIONS, "relu^2 to relu^9"]
            )

    @property
    def power(self) -> int | None:
        """k, if the activation is ReLUᵏ."""
        match = (
            re.fullmatch(r"relu(?:\^([1-9]))?", self.activation)
            if isinstance(self.activation, str)
            else None
        )
        return int(match[1] or 1) if match else None

    @property
    def sigma(self) -> Activation:
        if (power := self.power or 1) > 1:
            return lambda s: jax.nn.relu(s) ** power
        return self.activation if callable(self.activation) else ACTIVATIONS[self.activation]

    def __call__(self, params: Params, x: State) -> State:
        return contract(params["w"].T, self.sigma(contract(params["a"], x) + params["b"][:, None]))

    def dimension(self, params: Params) -> int:
        return params["w"].shape[-1]

    def __str__(self) -> str:
        return str(getattr(self.activation, "__name__", self.activation))


RELU = Neurons("relu")


@dataclass(frozen=True)
class Momentum:
    """x″ = Σ_p w_p σ(a_p·x + b_p), on the state (x, x′) of twice the neurons' dimension."""

    force: Neurons = RELU
    amplitude: ClassVar[str] = "w"

    def __call__(self, params: Params, x: State) -> State:
        position, velocity = jnp.split(x, 2)
        return jnp.concatenate([velocity, self.force(params, position)])

    def dimension(self, params: Params) -> int:
        return 2 * self.force.dimension(params)

    def __str__(self) -> str:
        return f"{self.force} with momentum"
