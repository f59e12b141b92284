"""`flow`, and the choice of an integrator where the user makes none."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax

from reluode._base.errors import ReluodeError
from reluode._base.floats import is_traced
from reluode.control import Control, own_precision
from reluode.fields import RELU
from reluode.flows import ridges, shortcuts
from reluode.flows.euler import Euler
from reluode.flows.exact import Exact, closed_flow, holds
from reluode.flows.integrator import Integrator, Points, as_states
from reluode.flows.solver import Diffrax, precise_solver
from reluode.ridges.carried import Carried


class Flows(Protocol):
    """A model, which turns a user's table into states before it moves them."""

    def flow(self, x: Any, integrator: Integrator | None, *, trajectory: bool) -> Points: ...


def flow(
    control: Control | Flows,
    x: Any,
    integrator: Integrator | None = None,
    *,
    trajectory: bool = False,
) -> Points:
    """Where a control takes the points.

    It gives the same result under jit, vmap, grad and jvp, in the points, parameters and durations.
    The inverse map is `flow(control.reverse(), y)`.

    Args:
        control: A `Control`, or a model that has one.
        x: The points, of shape [..., d]. A model also takes a data frame.
        integrator: How the points are moved. The default is the map that the control stands for:
            Euler steps for a ResNet, and for an ODE its closed form if it has one, or else
            `Diffrax`.
        trajectory: Whether to give the states at the start and after each of the K layers. For
            states in between, refine the control first.

    Returns:
        The final states, of shape [..., d], or with `trajectory` of shape [K + 1, ..., d].
    """
    if not isinstance(control, Control):
        if not hasattr(control, "flow"):
            raise ReluodeError(f"flow takes a control or a model, not {type(control).__name__}")
        return control.flow(x, integrator, trajectory=trajectory)
    integrator = default_integrator(control) if integrator is None else _required(integrator)
    with own_precision(control):
        return integrator.flow(control, as_states(control, x), trajectory)


def carried_flow(control: Control, carried: Carried | None, x: Points, inverse: bool) -> Points:
    """`flow`, or its inverse, for a model that may carry its control's chain of ridge maps."""
    with own_precision(control):
        request = ridges.Request(_uncarried, inverse, inverse=inverse)
        return ridges.by_carried(request, carried, control, as_states(control, x))


def _uncarried(inverse: bool, control: Control, x: Points) -> Points:
    if inverse:
        # Inside a trace the reverse of a known control stays known, and so is read only once.
        with jax.ensure_compile_time_eval():
            control = control.reverse()
    return flow(control, x)


def default_integrator(control: Control) -> Integrator:
    """The map that the control stands for. The choice depends on its shapes, not on its values."""
    if control.scheme == "euler":
        return Euler()
    if (form := control.field.closed_form) is None:
        precise = control.field.sensitive and control.amplitudes.dtype == "float64"
        return precise_solver() if precise else Diffrax()
    return ExactOrSolved() if form.constrained(control.params) else Exact()


def trainable(control: Control, integrator: Integrator | None = None) -> Integrator:
    """The given integrator or the default, checked to stay valid when the parameters move."""
    if integrator is not None:
        _required(integrator).require_trainable(control)
        return integrator
    if control.scheme == "euler":
        return Euler()
    return Exact() if control.field == RELU and control.width == 1 else Diffrax()


def _required(integrator: object) -> Integrator:
    if not isinstance(integrator, Integrator):
        raise ReluodeError(
            "the integrator must be Exact(), Euler(), Diffrax() or an instance of your own "
            f"subclass of Integrator, not {integrator!r}"
        )
    return integrator


@dataclass(frozen=True)
class ExactOrSolved(Diffrax):
    """The closed form if the control's values allow it, and else the default solver."""

    def flow(self, control: Control, x: Points, trajectory: bool = False) -> Points:
        form = control.field.closed_form
        valid = holds(control)
        assert form is not None
        if not is_traced(control):
            return (closed_flow if valid else _solved)(trajectory, control, x)
        route = shortcuts.Shortcut(
            closed_flow, _solved, form.constrained(control.params), trajectory
        )
        return shortcuts.take(route, valid, control, x)


def _solved(trajectory: bool, control: Control, x: Points) -> Points:
    return Diffrax().flow(control, x, trajectory)
