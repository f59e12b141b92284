"""Activations. All that the library knows about a named one is its record in `NAMED`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from reluode._base.checks import require_choice


class Smooth(NamedTuple):
    """An increasing σ as a NumPy function, and a bound on |σ″|. A proof of a radius needs both."""

    function: Callable[[np.ndarray], np.ndarray]
    curvature: float


@dataclass(frozen=True)
class Activation:
    """An elementwise function σ, together with what is known about it.

    Args:
        function: σ itself, as a JAX function that acts on each entry of an array.
        name: The name by which it is printed. The default is the function's own name.
        slope: A function that gives σ′(s) from the value σ(s), which spares the adjoint a stored
            array. Without it, σ is differentiated automatically.
        ball: σ as a function of one of FLINT's balls, which is a number with a bound on its error.
            Certificates need it.
        power: The exponent k if σ is ReLUᵏ, and otherwise None.
        smooth: If σ increases and has a bounded curvature, a record with σ as a NumPy `function`
            and a bound `curvature` on |σ″|. A proof of a radius needs it for such a σ.
    """

    function: Callable[[Array], Array]
    name: str | None = None
    slope: Callable[[Array], Array] | None = None
    ball: Callable[[Any], Any] | None = None
    power: int | None = None
    smooth: Smooth | None = None

    def __call__(self, s: Array) -> Array:
        """σ of each entry.

        Args:
            s: An array of any shape.
        """
        return self.function(s)

    def __str__(self) -> str:
        return self.name or getattr(self.function, "__name__", str(self.function))

    def __reduce__(self) -> tuple[Any, ...]:
        if NAMED.get(str(self)) is self:  # Its lambdas cannot be pickled, but its name can.
            return as_activation, (self.name,)
        return Activation, tuple(vars(self).values())


def _relu_power(k: int) -> Activation:
    return Activation(
        lambda s: jax.nn.relu(s) ** k,
        f"relu^{k}",
        ball=lambda s: math.prod([s.max(0)] * k),
        power=k,
    )


NAMED = {
    str(activation): activation
    for activation in (
        # `jax.nn.relu` has slope 0 at 0, so a point on the hyperplane is frozen to first order.
        Activation(
            jax.nn.relu, "relu", lambda z: (z > 0).astype(z.dtype), lambda s: s.max(0), power=1
        ),
        Activation(
            jnp.tanh,
            "tanh",
            lambda z: (1 - z) * (1 + z),
            lambda s: s.tanh(),
            smooth=Smooth(np.tanh, 0.77),
        ),
        Activation(
            jax.nn.sigmoid,
            "sigmoid",
            lambda z: z * (1 - z),
            lambda s: 1 / (1 + (-s).exp()),
            smooth=Smooth(lambda s: 1 / (1 + np.exp(-s)), 0.097),
        ),
        Activation(
            jax.nn.softplus,
            "softplus",
            ball=lambda s: s.exp().log1p(),
            smooth=Smooth(lambda s: np.logaddexp(0, s), 0.25),
        ),
        *map(_relu_power, range(2, 10)),
    )
}

ActivationLike = str | Activation | Callable[[Array], Array]


def as_activation(activation: ActivationLike) -> Activation:
    """The record of a name or of an elementwise function."""
    if isinstance(activation, Activation):
        return activation
    if callable(activation):
        named = (known for known in NAMED.values() if known.function is activation)
        return next(named, Activation(activation))
    name = "relu" if activation == "relu^1" else activation
    require_choice(name, "a named activation", NAMED)
    return NAMED[name]
