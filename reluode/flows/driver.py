"""`flow`: scan an integrator over the layers of a control."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._backend.kernels import compiled
from reluode._base.errors import ReluodeError
from reluode._base.floats import as_array, is_traced
from reluode.control import Control
from reluode.fields import RELU, THIN, Momentum, Params, State
from reluode.fields.commutation import shear_run_starts
from reluode.flows import powers, ridges
from reluode.flows.euler import Euler
from reluode.flows.exact import Exact, obstacle
from reluode.flows.solver import Diffrax

Integrator = Exact | Euler | Diffrax
LONG_RUN = 16  # mean neurons in a run from which searching for the piece beats a scan
NARROW = 64  # neurons, up to which one core does a layer best
FEW_NUMBERS = 2**13  # in a state, likewise


def default_integrator(control: Control) -> Integrator:
    """Euler for a ResNet; else the closed form where it is known to hold; else a solver."""
    if control.scheme == "euler":
        return Euler()
    hidden = (control.width > 1 or isinstance(control.field, Momentum)) and is_traced(control)
    return Diffrax() if hidden or obstacle(control) else Exact(checked=True)


def flow(
    control: Control, x: Any, integrator: Integrator | None = None, *, trajectory: bool = False
) -> Float[Array, "... d"]:
    """Where the control takes the points x [..., d].

    Pure: it works under jit, vmap, grad and jvp, in the points, parameters and durations.
    With `trajectory`, a leading axis holds the K + 1 states at the switching times; refine the
    control for more. The inverse map is `flow(control.reverse(), y)`.
    """
    x = _as_states(control, x)
    integrator = default_integrator(control) if integrator is None else _vetted(integrator, control)
    if isinstance(integrator, Exact) and not trajectory and _mostly_runs(control, x):
        for run in ridges.runs(control):
            x = _displace(ridges.ridge(run), x)
        return x
    if isinstance(integrator, Euler) and is_small(control) and x.size <= FEW_NUMBERS:
        return compiled(_scan, integrator, trajectory, small=True)(control, x)
    return _scan(integrator, trajectory, control, x)


def is_small(control: Control) -> bool:
    """Whether a layer's products are all thin, so that a pass is fastest as one kernel."""
    return control.dimension <= THIN and control.width <= NARROW


def flow_and_log_det(control: Control, x: Any) -> tuple[Float[Array, "... d"], Array]:
    """The closed-form flow, and the logarithm of its Jacobian determinant at each point."""
    if control.scheme == "euler" or control.field != RELU:
        raise ReluodeError("the closed-form log-determinant is that of the ODE of ReLU neurons")
    return _scan_log_det(control, _as_states(control, x), _vetted(Exact(), control))


def blow_up_time(control: Control, x: Any) -> Array:
    """When the flow of ReLU powers takes each point to infinity; ∞ if it does not. From that
    time on, `flow` gives NaN for the point."""
    x, power = jnp.asarray(_as_states(control, x)), getattr(control.field, "power", None) or 0
    if power < 2 or control.scheme == "euler":
        raise ReluodeError('only the ODE of an activation such as "relu^2" has a blow-up time')
    control, state = _points_last(control, x)
    return powers.blow_up(power, _vetted(Exact(), control).prepare(control), state).reshape(
        x.shape[:-1]
    )


def _as_states(control: Control, x: Any) -> Any:
    if control.durations.ndim != 1:
        raise ReluodeError("this is a batch of controls; map over it with jax.vmap")
    x = as_array(x)
    if x.shape[-1:] != (control.dimension,):
        raise ReluodeError(
            f"the control has dimension {control.dimension}, but the points have shape {x.shape}"
        )
    return x


def require_integrator(integrator: Any) -> None:
    if not isinstance(integrator, Integrator):
        raise ReluodeError(
            f"the integrator must be Exact(), Euler() or Diffrax(), not {integrator!r}"
        )


def _vetted(integrator: Any, control: Control) -> Any:
    require_integrator(integrator)
    if not isinstance(integrator, Exact):
        return integrator
    if reason := obstacle(control):
        raise ReluodeError(f"{reason}; use Diffrax() or Euler()")
    return Exact(checked=integrator.checked or not is_traced(control))


def _mostly_runs(control: Control, x: Any) -> bool:
    """Whether to take the ridge maps. They hide the parameters, so never under their trace."""
    if control.field != RELU or is_traced(control) or control.b.size < LONG_RUN:
        return False
    normals = np.asarray(control.a)[:, 0]
    if LONG_RUN * np.count_nonzero((normals[1:] != normals[:-1]).any(1)) > 4 * control.b.size:
        return False  # the usual case, settled in microseconds
    if jnp.result_type(control.w, x) != np.float64:
        return False
    w, a, _, _ = control.moving_neurons()
    return 0 < LONG_RUN * len(shear_run_starts(w, a)) <= len(w)


@jax.jit
def _displace(ridge: ridges.Ridge, x: Array) -> Array:
    return ridges.displace(ridge, x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _points_last(control: Control, x: Array) -> tuple[Control, State]:
    dtype = jnp.result_type(x, *jax.tree.leaves(control))
    state = x.reshape(-1, x.shape[-1]).T.astype(dtype)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), control), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scan(integrator: Integrator, trajectory: bool, control: Control, x: Array) -> Array:
    control, start = _points_last(control, x)

    def advance(state: State, layer: Params) -> tuple[State, State | None]:
        return integrator.step(control.field, layer, state), state if trajectory else None

    end, path = jax.lax.scan(advance, start, integrator.prepare(control))
    if path is None:
        return end.T.reshape(x.shape)
    return jnp.concatenate([path, end[None]]).mT.reshape(len(path) + 1, *x.shape)


@functools.partial(jax.jit, static_argnums=2)
def _scan_log_det(control: Control, x: Array, exact: Exact) -> tuple[Array, Array]:
    control, start = _points_last(control, x)

    def advance(carry: tuple[State, Array], layer: Params) -> tuple[tuple[State, Array], None]:
        state, total = carry
        return (exact.step(control.field, layer, state), total + exact.log_det(layer, state)), None

    (end, total), _ = jax.lax.scan(advance, (start, 0 * start[0]), exact.prepare(control))
    return end.T.reshape(x.shape), total.reshape(x.shape[:-1])
