"""The field of a layer of neurons, with its derivatives by hand."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from reluode._backend.products import contract, over_points
from reluode._base import balls
from reluode._base.errors import ReluodeError
from reluode.fields.activations import NAMED, Activation, ActivationLike, as_activation
from reluode.fields.base import ClosedForm, Field, Params, Pullback, State
from reluode.fields.neural.commutation import scale_parallel
from reluode.fields.neural.power_flow import PowerFlow
from reluode.fields.neural.relu_flow import ReluFlow, heights


@dataclass(frozen=True, init=False)
class Neurons(Field):
    """x′ = Σ_p w_p σ(a_p·x + b_p), where σ is a name such as "tanh" or an elementwise function."""

    activation: Activation
    amplitude: ClassVar[str] = "w"
    driftless: ClassVar[bool] = True

    def __init__(self, activation: ActivationLike = "relu") -> None:
        object.__setattr__(self, "activation", as_activation(activation))

    def __call__(self, params: Params, x: State) -> State:
        return contract(params["w"].T, self.activation(heights(params, x)))

    def dimension(self, params: Params) -> int:
        return params["w"].shape[-1]

    @property
    def sigma(self) -> Activation:
        return self.activation

    @property
    def closed_form(self) -> ClosedForm | None:
        power = self.activation.power
        return None if power is None else ReluFlow() if power == 1 else PowerFlow(power)

    def require_shapes(self, params: Params) -> None:
        w, a, b = (params[name].shape for name in "wab")
        if len(w) != 3 or a != w or b != w[:2] or 0 in w:
            raise ReluodeError(
                "w and a must have shape [K, P, d] and b shape [K, P], with K, P, d ≥ 1, "
                f"not {w}, {a} and {b}"
            )

    def forward(self, params: Params, x: State) -> tuple[State, PyTree]:
        s = heights(params, x)
        if self.activation.slope is None:
            z, slope = jax.jvp(self.activation, (s,), (jnp.ones_like(s),))
        else:
            z = self.activation(s)
            slope = None
        return contract(params["w"].T, z), (x, z, slope)

    def backward(self, params: Params, saved: PyTree, p: State) -> Pullback:
        x, z, slope = saved
        q = contract(params["w"], p) * (
            self.activation.slope(z) if self.activation.slope else slope
        )
        to_b = jnp.matmul(q, jnp.ones_like(x[0]), precision="highest")
        to_params = {"w": over_points(z, p), "a": over_points(q, x), "b": to_b}
        # The field is linear in w, so Σ p·f is w times its own gradient.
        return contract(params["a"].T, q), to_params, (params["w"] * to_params["w"]).sum()

    def scaled(self, params: Params, factor: Array) -> Params:
        return {**params, "w": scale_parallel(params["w"], params["a"], factor)}

    def on_balls(self, params: Params) -> balls.BallMap | None:
        if (sigma := self.activation.ball) is None:
            return None
        times_a = balls.multiplier(np.transpose(params["a"]))
        times_w = balls.multiplier(params["w"])
        b = balls.exactly(params["b"])
        return lambda x: times_w(balls.each(sigma, times_a(x) + b))

    def describe(self) -> dict[str, Any]:
        if NAMED.get(str(self)) != self.activation:
            raise ReluodeError(
                f"{self} is Python code, which a control file cannot hold; use a named activation"
            )
        return {"field": "neurons", "activation": str(self)}

    def __str__(self) -> str:
        return str(self.activation)


RELU = Neurons("relu")
