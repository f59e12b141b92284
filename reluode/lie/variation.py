"""How flows respond: the first variation, and the commutator of two flows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.checks import require_float64
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields.systems import VectorField, VectorFields
from reluode.flows import Diffrax, flow
from reluode.lie.brackets import lie_bracket

PRECISE = Diffrax(rtol=1e-13, atol=1e-13)


class Variation(NamedTuple):
    """The end point, the Jacobian J of the flow there, and the bound exp ∫‖Df‖ dt on ‖J‖."""

    end: Float[Array, "... m"]
    jacobian: Float[Array, "... m m"]
    bound: Float[Array, "..."]


def first_variation(control: Control, x: Any, solver: Diffrax | None = None) -> Variation:
    """Integrate J′ = Df(X)·J from the identity along the ODE, for the points x [..., m]."""
    x = jnp.asarray(x, control.durations.dtype)
    if control.scheme == "euler" or x.shape[-1:] != (control.dimension,):
        raise ReluodeError(
            f"need the control of an ODE, and points of dimension {control.dimension}"
        )
    return _first_variation(control, x, solver or Diffrax())


@jax.jit(static_argnums=2)
def _first_variation(control: Control, x: Array, solver: Diffrax) -> Variation:
    def rates(state: Any, layer: Any) -> Any:
        def velocity(z: Array) -> Array:
            return layer["duration"] * control.field(layer, z[:, None])[:, 0]

        slope = jax.jacfwd(velocity)(state[0])
        return (
            velocity(state[0]),
            jnp.matmul(slope, state[1], precision="highest"),
            jnp.linalg.norm(slope, 2),
        )

    def one(point: Array) -> Any:
        start = (point, jnp.eye(len(point), dtype=x.dtype), jnp.zeros((), x.dtype))
        return jax.lax.scan(
            lambda state, layer: (solver.solve(rates, state, layer), None),
            start,
            solver.prepare(control),
        )[0]

    end, jacobian, growth = jnp.vectorize(one, signature="(m)->(m),(m,m),()")(x)
    return Variation(end, jacobian, jnp.exp(growth))


def commutator(u: VectorField, v: VectorField, x: Any, t: Any) -> Float[Array, "... m"]:
    """The point reached along U, V, −U and −V, each for time t: x + t²[U, V](x) + O(t³)."""
    require_float64("A commutator")
    x = jnp.asarray(x, float)
    square = t * jnp.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    return flow(Control.affine(VectorFields((u, v), x.shape[-1]), square, 1.0), x, PRECISE)


def commutator_order(
    u: VectorField, v: VectorField, x: Any, times: Any = (0.04, 0.02, 0.01, 0.005)
) -> tuple[float, np.ndarray]:
    """The fitted power of t in the commutator's distance from x + t²[U, V](x), usually 3, and
    those distances. The power is infinite if the distances are all rounding."""
    x, times = np.asarray(x, float), np.asarray(times, float)
    ends = jax.vmap(lambda t: commutator(u, v, x, t))(times)
    errors = np.linalg.norm(ends - x - times[:, None] ** 2 * lie_bracket(u, v)(x), axis=1)
    clear = ~(errors < 1e-13 * (1 + np.linalg.norm(x)))
    order = (
        np.polyfit(np.log(times[clear]), np.log(errors[clear]), 1)[0] if clear.sum() > 1 else np.inf
    )
    return float(order), errors
