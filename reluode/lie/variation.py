"""How flows respond: the first variation, and the commutator of two flows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from reluode._base.checks import require_float64
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields import Params
from reluode.fields.affine.systems import VectorField, VectorFields
from reluode.flows import Diffrax, flow
from reluode.flows.integrator import as_states, points_last
from reluode.lie.brackets import lie_bracket

# A commutator's remainder is of third order, and shows only in flows that are solved this well.
PRECISION = 1e-13
PRECISE = Diffrax(rtol=PRECISION)


class Variation(NamedTuple):
    """The result of `first_variation`, for each point.

    Attributes:
        end: The point's final state.
        jacobian: The Jacobian J of the flow, which is the derivative of the final state in the
            point.
        bound: The bound exp ∫‖Df‖ dt on ‖J‖, where f is the field.
    """

    end: Float[Array, "... m"]
    jacobian: Float[Array, "... m m"]
    bound: Float[Array, "..."]


def first_variation(control: Control, x: ArrayLike, solver: Diffrax | None = None) -> Variation:
    """Integrate J′ = Df(X)·J from the identity along the ODE, for the points x [..., m].

    Args:
        control: The control of an ODE.
        x: The points at which the flow starts.
        solver: The ODE solver. By default it is `Diffrax()`.

    Returns:
        For each point, its `end`, the `jacobian` of the flow and a `bound` on that Jacobian's norm.
    """
    if control.scheme == "euler":
        raise ReluodeError("the first variation needs the control of an ODE, not of Euler steps")
    x = as_states(control, x)
    control, states = points_last(control, x)
    return _first_variation(control, states.T.reshape(x.shape), solver or Diffrax())


@jax.jit(static_argnums=2)
def _first_variation(control: Control, x: Array, solver: Diffrax) -> Variation:
    def rates(state: tuple[Array, ...], layer: Params) -> tuple[Array, ...]:
        def velocity(z: Array) -> Array:
            return layer["duration"] * control.field(layer, z[:, None])[:, 0]

        slope = jax.jacfwd(velocity)(state[0])
        product = jnp.matmul(slope, state[1], precision="highest")
        return velocity(state[0]), product, jnp.linalg.norm(slope, 2)

    def advance(state: tuple[Array, ...], layer: Params) -> tuple[tuple[Array, ...], None]:
        return solver.solve(rates, state, layer), None

    def one(point: Array) -> tuple[Array, ...]:
        start: tuple[Array, ...] = (
            point,
            jnp.eye(len(point), dtype=x.dtype),
            jnp.zeros((), x.dtype),
        )
        return jax.lax.scan(advance, start, solver.prepare(control))[0]

    end, jacobian, growth = jnp.vectorize(one, signature="(m)->(m),(m,m),()")(x)
    return Variation(end, jacobian, jnp.exp(growth))


def commutator(u: VectorField, v: VectorField, x: ArrayLike, t: ArrayLike) -> Float[Array, "... m"]:
    """The point reached along U, V, −U and −V, each for time t: `x + t²[U, V](x) + O(t³)`.

    Args:
        u: The field U, as a JAX function from Rᵐ to Rᵐ.
        v: The field V.
        x: The points [..., m] at which the flows start.
        t: The time of each of the four flows.

    Returns:
        The end points.
    """
    require_float64("A commutator")
    x = jnp.asarray(x, float)
    square = t * jnp.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    return flow(Control.affine(VectorFields((u, v), x.shape[-1]), square, 1.0), x, PRECISE)


def commutator_order(
    u: VectorField, v: VectorField, x: ArrayLike, times: Sequence[float] = (0.04, 0.02, 0.01, 0.005)
) -> tuple[float, Float[np.ndarray, " times"]]:
    """The fitted power of t in the commutator's distance from `x + t²[U, V](x)`, usually 3, and
    those distances. The power is infinite if the distances are all rounding.

    Args:
        u: The field U, as a JAX function from Rᵐ to Rᵐ.
        v: The field V.
        x: One point.
        times: The values of t to fit.

    Returns:
        The power, and the distance at each time.
    """
    point = jnp.asarray(x, float)
    t = np.asarray(times, float)[:, None]
    ends = np.asarray(jax.vmap(lambda time: commutator(u, v, point, time))(t[:, 0]))
    errors = np.abs(ends - np.asarray(point) - t**2 * np.asarray(lie_bracket(u, v)(point)))
    # Each coordinate is rounded in its own unit, which its size and its travel show.
    sizes = np.abs(ends) + np.abs(t) * (np.abs(u(point)) + np.abs(v(point)))
    clear = np.linalg.norm(np.where(errors <= PRECISION * sizes, 0, errors), axis=1)
    log_times = np.log(np.abs(t[clear != 0, 0]))
    log_distances = np.log(clear[clear != 0])
    order = np.polyfit(log_times, log_distances, 1)[0] if len(log_times) > 1 else np.inf
    return float(order), np.linalg.norm(errors, axis=1)
