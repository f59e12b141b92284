"""One layer forwards, and its transposed derivative backwards, derived by hand.

Each `*_forward` returns a value and what its `*_backward` needs. Each `*_backward` takes the
costate p and returns its pullbacks to the state and to the layer's parameters.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode.fields import THIN, Field, Neurons, Params, State, contract
from reluode.flows.exact import rate
from reluode.flows.special import exprel, exprel_slope

# σ′ as a function of σ, which spares storing or recomputing the pre-activation.
SLOPES: dict[Any, Callable[[Array], Array]] = {
    "relu": lambda z: (z > 0).astype(z.dtype),
    "tanh": lambda z: (1 - z) * (1 + z),
    "sigmoid": lambda z: z * (1 - z),
}


def over_points(left: Float[Array, "m N"], right: Float[Array, "n N"]) -> Float[Array, "m n"]:
    """left @ right.T. A few matrix-vector products beat a thin matmul."""
    if len(right) > THIN:
        return jnp.matmul(left, right.T, precision="highest")
    return jnp.stack([jnp.matmul(left, row, precision="highest") for row in right], 1)


def field_forward(field: Field, params: Params, x: State) -> tuple[State, Any]:
    if not isinstance(field, Neurons):
        return field(params, x), (x,)
    s = contract(params["a"], x) + params["b"][:, None]
    if field.activation in SLOPES:
        z, slope = field.sigma(s), None
    else:
        z, slope = jax.jvp(field.sigma, (s,), (jnp.ones_like(s),))
    return contract(params["w"].T, z), (x, z, slope)


def field_backward(field: Field, params: Params, saved: Any, p: State) -> tuple[State, Params]:
    """(D_x f)ᵀp, and Σ_n (D_θ f)ᵀp."""
    if not isinstance(field, Neurons):
        # A user's fields are black boxes: only their own derivatives come from autodiff.
        to_params, to_state = jax.vjp(field, params, *saved)[1](p)
        return to_state, to_params
    x, z, slope = saved
    q = contract(params["w"], p) * (SLOPES[field.activation](z) if slope is None else slope)
    to_b = jnp.matmul(q, jnp.ones_like(x[0]), precision="highest")
    return contract(params["a"].T, q), {"w": over_points(z, p), "a": over_points(q, x), "b": to_b}


def euler_forward(field: Field, params: Params, h: Array, x: State) -> tuple[State, Any]:
    velocity, saved = field_forward(field, params, x)
    return x + h * velocity, saved


def euler_backward(
    field: Field, params: Params, h: Array, saved: Any, p: State
) -> tuple[State, Params, Array]:
    """p_k = p_{k+1} + h (D_x f)ᵀp_{k+1}, with the gradients in θ_k and in h."""
    to_state, to_params = field_backward(field, params, saved, p)
    if isinstance(field, Neurons):  # f is linear in w, so Σ p·f is w times its own gradient
        to_h = (params["w"] * to_params["w"]).sum()
    else:
        to_h = (p * field(params, *saved)).sum()
    return p + h * to_state, {name: h * g for name, g in to_params.items()}, to_h


def exact_forward(field: Field, params: Params, t: Array, x: State) -> tuple[State, Any]:
    """One ReLU neuron: an Euler step whose length is the gain g = t·exprel(ct), c = a·w."""
    z = rate(params["a"][0], params["w"][0]) * t
    velocity, saved = field_forward(field, params, x)
    # Where every point is frozen the gain is irrelevant, and may have overflowed.
    z = jnp.where((saved[1] > 0).any(), z, 0)
    return x + t * exprel(z) * velocity, (z, saved)


def exact_backward(
    field: Field, params: Params, t: Array, saved: Any, p: State
) -> tuple[State, Params, Array]:
    """Euler's pullback at step g, then the chain rule: ∂g/∂c = t² exprel′(ct), ∂g/∂t = e^{ct}."""
    z, saved = saved
    p, to_params, to_gain = euler_backward(field, params, t * exprel(z), saved, p)
    to_c = to_gain * t**2 * exprel_slope(z)
    to_params["w"] += to_c * params["a"]
    to_params["a"] += to_c * params["w"]
    return p, to_params, to_gain * jnp.exp(z)
