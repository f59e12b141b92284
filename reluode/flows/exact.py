"""Closed-form flows, with their log-determinant, their blow-up time and their adjoint."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from reluode._base.errors import ReluodeError
from reluode._base.floats import is_traced
from reluode._base.special import exprel, exprel_slope
from reluode.control import Control
from reluode.fields import RELU, ClosedForm, Field, Params, State
from reluode.fields.base import Pullback, Scalar
from reluode.fields.neural.power_flow import PowerFlow
from reluode.fields.neural.relu_flow import rate
from reluode.flows import ridges
from reluode.flows.derivatives import refusing
from reluode.flows.euler import Euler
from reluode.flows.integrator import Integrator, Points, as_states, points_last, scan_layers

WIDE = (
    "a wide layer has a closed form only while its terms commute, so that form has no "
    "derivative in w, a or u; use the default integrator, or regroup neurons to width 1"
)


@dataclass(frozen=True)
class Exact(Integrator):
    """The field's closed form, which is a formula for its flow and has no error but rounding.

    A ReLU layer whose neurons commute takes x in time t to x + Σ_p w_p σ(s_p) t exprel(t a_p·w_p),
    where s_p = a_p·x + b_p and exprel(z) = (eᶻ − 1)/z. Where no formula holds, `flow` raises an
    error, or under a trace returns NaN.
    """

    has_adjoint: ClassVar[bool] = True

    def prepare(self, control: Control) -> Params:
        layers = _form(control.field).prepare(control.params, control.durations)
        return layers | {"duration": control.durations}

    def step(self, field: Field, layer: Params, x: State) -> State:
        return _form(field).step(layer, x)

    def flow(self, control: Control, x: Points, trajectory: bool = False) -> Points:
        control, valid = vetted(control)
        return where_valid(valid, closed_flow(trajectory, control, x))

    def single_steps(self, control: Control) -> tuple[Control, Integrator]:
        control, valid = vetted(control)
        return control.replace(durations=where_valid(valid, control.durations)), self

    def require_trainable(self, control: Control) -> None:
        if control.field != RELU or control.width > 1:
            raise ReluodeError(
                "the closed form has an adjoint only for ReLU layers of width 1, since wider ones "
                "stop commuting when their parameters move; regroup(1), or use Euler() or Diffrax()"
            )

    def forward(self, field: Field, params: Params, h: Scalar, x: State) -> tuple[State, PyTree]:
        """One ReLU neuron takes an Euler step whose length is g = h·exprel(ch), with c = a·w."""
        velocity, saved = field.forward(params, x)
        # Where every point is frozen the gain does not matter, and it may have overflowed.
        z = jnp.where((saved[1] > 0).any(), rate(params["a"][0], params["w"][0]) * h, 0)
        return x + h * exprel(z) * velocity, (z, saved)

    def backward(
        self, field: Field, params: Params, h: Scalar, saved: PyTree, p: State
    ) -> Pullback:
        """Euler's pullback at step g, and then ∂g/∂c = h² exprel′(ch) and ∂g/∂h = e^{ch}."""
        z, saved = saved
        p, to_params, to_gain = Euler().backward(field, params, h * exprel(z), saved, p)
        to_c = to_gain * h**2 * exprel_slope(z)
        to_params["w"] += to_c * params["a"]
        to_params["a"] += to_c * params["w"]
        return p, to_params, to_gain * jnp.exp(z)


def _form(field: Field) -> ClosedForm:
    if (form := field.closed_form) is None:
        raise ReluodeError(f"the field {field} has no closed-form flow; use Diffrax() or Euler()")
    return form


def holds(control: Control) -> Bool[Array, ""] | bool:
    """Whether the field's closed form holds for every layer."""
    form = _form(control.field)
    if not form.constrained(control.params):
        return True
    return form.first_failure(*_values(control)) == len(control.durations)


def _values(control: Control) -> tuple[Params, Float[Array, " K"]]:
    """The arrays from which a route is chosen, which is no part of any derivative."""
    arrays = control.params, control.durations
    return jax.lax.stop_gradient(arrays) if is_traced(arrays) else arrays


def vetted(control: Control) -> tuple[Control, Bool[Array, ""] | bool]:
    """The control, which refuses derivatives that would leave the set where its closed form
    holds, and whether that form holds."""
    valid = holds(control)
    if not is_traced(valid) and not valid:
        reason = Control(*_values(control), control.field).closed_form_failure()
        raise ReluodeError(f"{reason}; use Diffrax() or Euler()")
    names = _form(control.field).constrained(control.params)
    if is_traced(delicate := {name: control.params[name] for name in names}):
        control = control.replace(params=control.params | refusing(WIDE, delicate))
    return control, valid


def where_valid(valid: Bool[Array, ""] | bool, values: Array) -> Array:
    return jnp.where(valid, values, jnp.nan) if is_traced(valid) else values


def closed_flow(trajectory: bool, control: Control, x: Points) -> Points:
    """The closed form, unchecked: by ridge maps where they pay, and else layer by layer."""
    if trajectory:
        return _by_layers(trajectory, control, x)
    return ridges.by_neurons(ridges.Request(_by_layers, trajectory), control, x)


def _by_layers(trajectory: bool, control: Control, x: Points) -> Points:
    return scan_layers(Exact(), trajectory, control, x)


def blow_up_time(control: Control, x: Any) -> Float[Array, "..."]:
    """When the flow of ReLU powers takes each point to infinity.

    From that time on, `flow` gives NaN for the point.

    Args:
        control: The control of an ODE with an activation such as "relu^2", whose flow has a closed
            form.
        x: The points, of shape [..., d].

    Returns:
        One time for each point, which is ∞ if the point stays finite to the end of the control.
    """
    x = as_states(control, x)
    form = control.field.closed_form
    if not isinstance(form, PowerFlow) or control.scheme == "euler":
        raise ReluodeError('only the ODE of an activation such as "relu^2" has a blow-up time')
    control, valid = vetted(control)
    control, state = points_last(control, x)
    times = form.blow_up_time(Exact().prepare(control), state)
    return where_valid(valid, times.reshape(x.shape[:-1]))
