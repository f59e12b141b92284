"""The log-determinant of a flow, and the density that it defines."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.checks import require_positive
from reluode._base.errors import ReluodeError
from reluode._base.floats import backend, is_traced
from reluode.control import Control, own_precision, require_control
from reluode.fields import RELU, Params, State
from reluode.fields.neural.divergence import (
    LEAST_SAMPLE,
    Liouville,
    active,
    half_widths,
    has_unknown_kinks,
)
from reluode.flows import ridges, shortcuts
from reluode.flows.derivatives import refusing
from reluode.flows.driver import ExactOrSolved, default_integrator
from reluode.flows.exact import Exact, holds, vetted, where_valid
from reluode.flows.integrator import Integrator, Points, as_states, points_last
from reluode.flows.pooling import pooled
from reluode.flows.ridges import WithLogDet, shaped_like
from reluode.flows.solver import Diffrax
from reluode.ridges.carried import Carried

EULER = (
    "Euler steps can fold space onto itself, so they define no density; make the control with "
    'scheme="ode", or use control.replace(scheme="ode")'
)
FEW_POINTS = (
    "the log-determinant jumps at each hyperplane, so the gradient of its mean has a boundary "
    f"term, which fewer than {LEAST_SAMPLE} points cannot estimate; differentiate the mean over a "
    "larger batch, or give a bandwidth (0 gives the plain derivative at each point, as "
    "Density.score does)"
)
UNKNOWN_KINKS = (
    "this field's formula has branches, where the log-determinant may jump, and its gradient would "
    "then be biased; use a named activation or a smooth field, or pass bandwidth=0 if the field's "
    "first derivatives are continuous"
)

# The solver of the layers, and the bandwidth.
Setting = tuple[Diffrax, float | None]


def flow_and_log_det(
    control: Control,
    x: Any,
    integrator: Integrator | None = None,
    *,
    bandwidth: float | None = None,
) -> WithLogDet:
    """The flow, and the logarithm of its Jacobian determinant at each point.

    For ReLU neurons the log-determinant jumps at each hyperplane, so the derivative of its mean
    over a law has a boundary term. Derivatives include an estimate of that term from the points.
    Fewer than 16 points are no sample: their derivatives are refused, except that a single point
    has its plain derivative in itself.

    Args:
        control: The control of an ODE. Euler steps are refused, as they need not be invertible.
        x: The points, of shape [..., d].
        integrator: `Exact()` for ReLU neurons that commute, or a `Diffrax`. The default is the
            closed form where it holds, and else the solver.
        bandwidth: The distance from a hyperplane within which a point counts towards the boundary
            term. By default it is chosen for each hyperplane from the points. With 0, derivatives
            are the plain ones at each point. It never changes a value.

    Returns:
        The final states [..., d] and the log-determinants [...].
    """
    return _with_log_det(control, None, x, integrator, bandwidth)


def _with_log_det(
    control: Control,
    carried: Carried | None,
    x: Any,
    integrator: Integrator | None,
    bandwidth: float | None,
) -> WithLogDet:
    x = as_states(control, x)
    require_bandwidth(bandwidth)
    if integrator is None:
        integrator = default_integrator(control)
        if control.field != RELU and isinstance(integrator, Exact | ExactOrSolved):
            integrator = Diffrax()
    if getattr(integrator, "scheme", None) == "euler":
        raise ReluodeError(EULER)
    if not isinstance(integrator, Exact | Diffrax if control.field == RELU else Diffrax):
        raise ReluodeError(
            f"a log-determinant needs Diffrax(), or Exact() for ReLU neurons, not {integrator!r}"
        )
    bandwidth = None if bandwidth is None else float(bandwidth)
    route = functools.partial(_differentiable, integrator, bandwidth)
    enough = LEAST_SAMPLE if control.field == RELU else 0
    with own_precision(control):
        ends, log_det = pooled(route, (control, carried), x, enough)
    return ends, log_det


def require_bandwidth(bandwidth: float | None) -> None:
    if is_traced(bandwidth):
        raise ReluodeError("the bandwidth must be a plain number, and cannot be traced")
    if bandwidth is not None and bandwidth != 0:
        require_positive(bandwidth, "a bandwidth other than 0")


def _differentiable(
    integrator: Integrator,
    bandwidth: float | None,
    model: tuple[Control, Carried | None],
    x: Points,
) -> WithLogDet:
    """The values, which refuse any derivative that would be biased."""
    control, carried = model
    if control.field != RELU:
        if bandwidth != 0 and is_traced(control, x):
            layer = jax.tree.map(lambda v: v[0], Diffrax().prepare(control))
            if has_unknown_kinks(control.field, layer, points_last(control, x)[1]):
                control, x = refusing(UNKNOWN_KINKS, (control, x))
    elif bandwidth is None and x.size < LEAST_SAMPLE * control.dimension:
        control = refusing(FEW_POINTS, control)
        if x.size > control.dimension:  # One point stands for no law, so its derivative is plain.
            x = refusing(FEW_POINTS, x)
        bandwidth = 0.0
    request = ridges.Request(_route, (integrator, bandwidth), True, boundary=bandwidth != 0)
    return ridges.by_carried(request, carried, control, x)


def _route(asked: tuple[Integrator, float | None], control: Control, x: Points) -> WithLogDet:
    integrator, bandwidth = asked
    if not isinstance(integrator, Diffrax):
        control, valid = vetted(control)
        ends, log_det = _closed((Diffrax(), bandwidth), control, x)
        return where_valid(valid, ends), where_valid(valid, log_det)
    if not isinstance(integrator, ExactOrSolved):
        return _solved((integrator, bandwidth), control, x)
    setting = (Diffrax(), bandwidth)
    valid = holds(control)
    if not is_traced(control):
        return (_closed if valid else _solved)(setting, control, x)
    route = shortcuts.Shortcut(_closed, _solved, ("w", "a"), setting)
    return shortcuts.take(route, valid, control, x)


def _closed(setting: Setting, control: Control, x: Points) -> WithLogDet:
    request = ridges.Request(_by_layers, setting, True, boundary=setting[1] != 0)
    return ridges.by_neurons(request, control, x)


@functools.partial(jax.jit, static_argnums=0)
def _by_layers(setting: Setting, control: Control, x: Points) -> WithLogDet:
    control, start = points_last(control, x)
    bandwidth = setting[1]

    def advance(carry: tuple[State, Array], layer: Params) -> tuple[tuple[State, Array], None]:
        state, total = carry
        width = None if bandwidth == 0 else half_widths(layer, state, bandwidth)[:, None]
        gain = (layer["exponent"][:, None] * active(layer, state, width)).sum(0)
        return (Exact().step(RELU, layer, state), total + gain), None

    moved = jax.lax.scan(advance, (start, 0 * start[0]), Exact().prepare(control))[0]
    return shaped_like(x, *moved)


@functools.partial(jax.jit, static_argnums=0)
def _solved(setting: Setting, control: Control, x: Points) -> WithLogDet:
    control, start = points_last(control, x)
    solver, bandwidth = setting

    def advance(carry: tuple[State, Array], layer: Params) -> tuple[tuple[State, Array], None]:
        state, total = carry
        if control.field == RELU:
            layer = layer | {"half_widths": half_widths(layer, state, bandwidth)}
        # The solver's tolerance is relative, so the new coordinate starts from 1 and not from 0.
        state = jnp.concatenate([state, jnp.ones_like(state[:1])])
        state = solver.step(Liouville(control.field), layer, state)
        return (state[:-1], total + (state[-1] - 1)), None

    moved = jax.lax.scan(advance, (start, 0 * start[0]), solver.prepare(control))[0]
    return shaped_like(x, *moved)


def require_onto(control: Control) -> None:
    """Refuse a control whose flow is known not to reach every point of the space."""
    if (sigma := control.field.sigma) is not None and (sigma.power or 1) > 1:
        raise ReluodeError(
            f"under {sigma} some paths blow up, forwards or backwards, so there is no density"
        )


def log_density(
    control: Control,
    x: Any,
    integrator: Integrator | None,
    bandwidth: float | None,
    carried: Carried | None = None,
) -> Float[Array, "..."]:
    """log N(Φ(x)) + log det DΦ(x), which is −∞ at a point without a finite image."""
    require_control(control)
    require_onto(control)
    moved = _with_log_det(control, carried, x, integrator, bandwidth)
    xp, x, ends, log_det = backend(x, *moved)
    # NaN in the points or in the control, or a closed form that does not hold, must stay in sight.
    sound = ~xp.isnan(x).any(-1)
    for module, array in map(backend, jax.tree.leaves(control)):
        sound &= module.isfinite(array).all()
    if isinstance(integrator, Exact):
        sound &= holds(control)
    # Beyond this size the sum of squares overflows.
    d = control.dimension
    near = (abs(ends) < math.sqrt(xp.finfo(ends.dtype).max / d)).all(-1)
    ends = xp.where(near[..., None], ends, 0)
    value = log_det - (ends * ends).sum(-1) / 2 - d * math.log(2 * math.pi) / 2
    return xp.where(near, value, xp.where(sound, -xp.inf, xp.nan).astype(value.dtype))
