"""Closed-form flows: of ReLU neurons and their relatives, and of one vector field at a time."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from reluode._base.errors import ReluodeError
from reluode._base.floats import accurate_dot, is_traced
from reluode.control import Control
from reluode.fields import Field, Momentum, Neurons, Params, State, contract
from reluode.fields.commutation import layers_commute, orthogonal
from reluode.fields.systems import VectorFields
from reluode.flows import momentum, powers
from reluode.flows.special import exprel


@jax.custom_jvp
def rate(a: Array, w: Array) -> Array:
    """c = a·w. In a large oblique neuron a plain dot product would be all rounding."""
    return accurate_dot(a, w)[0]


@rate.defjvp
def _rate_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, w), (da, dw) = primals, tangents
    return rate(a, w), (da * w + a * dw).sum(-1)


@jax.custom_jvp
def _commuting(*params: Array) -> tuple[Array, ...]:
    """The identity, refusing derivatives that would leave the set where the formula holds."""
    return params


def _commuting_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents):
        raise ReluodeError(
            "a wide layer has a closed form only while its terms commute, so that form has no "
            "derivative in w, a or u; use Diffrax(), or regroup neurons to width 1"
        )
    return primals, tangents


_commuting.defjvp(_commuting_jvp, symbolic_zeros=True)


def obstacle(control: Control) -> str | None:
    """Why the closed form does not hold, as far as the control's values are known."""
    if isinstance(control.field, VectorFields) and control.field.flows:
        mixed = (
            not is_traced(control.u) and (np.count_nonzero(np.asarray(control.u), axis=1) > 1).any()
        )
        return "a layer that mixes fields has no closed form" if mixed else None
    if control.field == Momentum():
        w, a = control.w, control.a
        if is_traced(w, a) or all(
            orthogonal(np.asarray(a)[:, i, None], np.asarray(w)).all() for i in range(control.width)
        ):
            return None
        return "with momentum, only layers in which every a_i·w_j is 0 have a closed form"
    if not isinstance(control.field, Neurons) or control.field.power is None:
        return f"the field {control.field} has no closed-form flow"
    if not is_traced(control.w, control.a, control.durations):
        layer = control.coupled_layer()
        if layer is not None:
            return f"layer {layer} has no closed form, as its neurons do not commute (a_i·w_j ≠ 0)"
    return None


@dataclass(frozen=True)
class Exact:
    """x ↦ x + Σ_p w_p σ(s_p) t exprel(t a_p·w_p), for ReLU layers whose neurons commute.

    A layer in which one vector field acts takes that field's own flow, if it has one.
    On any other layer `flow` raises, or, where a trace hides the values, returns NaN.
    `checked` says that the caller has established commutation.
    """

    checked: bool = False

    def prepare(self, control: Control) -> Params:
        if isinstance(control.field, VectorFields):
            (u,) = _commuting(control.u) if control.width > 1 else (control.u,)
            time = jnp.where((u != 0).sum(1) > 1, jnp.nan, u.sum(1) * control.durations)
            return {"index": jnp.abs(u).argmax(1), "time": time}
        w, a, t = control.w, control.a, control.durations[:, None]
        holds: Any = True
        second_order = isinstance(control.field, Momentum)
        if control.width > 1 or second_order:
            w, a = _commuting(w, a)
            if not self.checked:
                holds = layers_commute(*jax.lax.stop_gradient((w, a)), shears=second_order)[
                    :, None
                ] | (t == 0)
        z = rate(a, w) * t
        if getattr(control.field, "power", None) != 1:
            return {
                "w": w,
                "a": a,
                "b": control.b,
                "z": z,
                "time": jnp.where(holds, t + 0 * z, jnp.nan),
            }
        # An overflowing gain must not reach frozen points, nor their gradients, as 0·∞.
        overflow = z > math.log(jnp.finfo(z.dtype).max) - 1
        gain = jnp.where(holds, t * exprel(jnp.where(overflow, 0, z)), jnp.nan)
        return {"w": w, "a": a, "b": control.b, "z": z, "gain": gain, "overflow": overflow}

    def step(self, field: Field, layer: Params, x: State) -> State:
        if isinstance(field, VectorFields) and field.flows:
            moved = jax.lax.switch(layer["index"], field.flows, layer["time"], x)
            return jnp.where(jnp.isnan(layer["time"]), jnp.nan, moved)
        if isinstance(field, Momentum):
            return momentum.step(layer, x)
        if isinstance(field, Neurons) and field.power and field.power > 1:
            return powers.step(field.power, layer, x)
        s = contract(layer["a"], x) + layer["b"][:, None]
        reach = layer["gain"][:, None] * jax.nn.relu(s)
        return x + contract(
            layer["w"].T, jnp.where(layer["overflow"][:, None] & (s > 0), jnp.inf, reach)
        )

    def log_det(self, layer: Params, x: State) -> Array:
        s = contract(layer["a"], x) + layer["b"][:, None]
        return jnp.where(s > 0, layer["z"][:, None], 0 * layer["gain"][:, None]).sum(0)
