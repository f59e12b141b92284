"""The rate at which a field changes volumes, and the derivative of its jumps.

The log-determinant of ReLU neurons jumps at each hyperplane s = 0. Its mean over a law therefore
has a derivative with a boundary term, the jump times E[δ(s) ds], which no single point shows. It is
estimated by giving the step function the derivative of a smooth step, while its value stays exact.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Float

from reluode._backend.products import contract
from reluode._base.floats import safe_norm, with_derivative
from reluode.fields.activations import NAMED, Activation
from reluode.fields.base import Field, Params, State
from reluode.fields.neural.momentum import Momentum
from reluode.fields.neural.neurons import RELU, Neurons
from reluode.fields.neural.relu_flow import heights, orientation, rate

# With fewer points than this, the kernel would reach from a hyperplane to points far from it.
LEAST_SAMPLE = 16
# The instant at which a path crosses a hyperplane is spread over this share of the layer's time.
CROSSING = 1e-4
# A formula without these operations on real numbers is smooth wherever it is finite.
BRANCHING = {
    "abs",
    "sign",
    "ceil",
    "floor",
    "round",
    "rem",
    "ge",
    "gt",
    "le",
    "lt",
    "clamp",
    "sort",
}
BRANCHING |= {kind + end for kind in ("", "reduce_", "arg", "cum") for end in ("max", "min")}

Heights = Float[Array, "P N"]


def half_widths(layer: Params, x: State, bandwidth: float | None) -> Float[Array, " P"]:
    """How far the kernel reaches on each side of each hyperplane, in the units of its heights.

    By default that is 1.7 N^(−1/5) times the geometric mean of |s|, which unlike a standard
    deviation is not led astray by long tails.
    """
    layer, x = jax.lax.stop_gradient((layer, x))
    if bandwidth is not None:
        return bandwidth * safe_norm(layer["a"], -1)
    sizes = jnp.abs(heights(layer, x))
    counted = (sizes > 0) & (sizes < jnp.inf)
    logs = jnp.log(jnp.where(counted, sizes, 1)).sum(1) / jnp.maximum(counted.sum(1), 1)
    return 1.7 * x.shape[1] ** -0.2 * jnp.exp(logs).astype(x.dtype)


def active(layer: Params, x: State, half_width: Heights | None) -> Heights:
    """1 where a neuron acts and else 0, with Epanechnikov's kernel as its derivative in s.

    A point on a hyperplane counts as lying on one fixed side of it. So of two neurons with opposite
    normals exactly one acts there, and a density takes one of its one-sided limits.
    """
    s = heights(layer, x)
    step = jnp.where(s == 0, orientation(layer["a"])[:, None] < 0, s > 0).astype(s.dtype)
    if half_width is None:
        return step
    near = jnp.abs(s) < half_width
    u = jnp.where(near, s, 0) / jnp.where(near, half_width, 1)
    return with_derivative(step, (3 * u - u**3) / 4)


def divergence(field: Field, layer: Params, x: State) -> Float[Array, " N"]:
    """The trace of the velocity's Jacobian. A ReLU layer must hold its "half_widths"."""
    if isinstance(field, Momentum):
        return jnp.zeros_like(x[0])
    if not isinstance(field, Neurons):
        linear = jax.linearize(lambda x: field(layer, x), x)[1]
        axes = jnp.broadcast_to(jnp.eye(len(x), dtype=x.dtype)[..., None], (len(x), *x.shape))
        return jnp.trace(jax.vmap(linear)(axes))
    if field == RELU:
        # Even one path's log-determinant depends on when it crosses, which a solver cannot see.
        travel = layer["duration"] * contract(layer["a"], field(layer, x))
        width = jnp.maximum(layer["half_widths"][:, None], CROSSING * jnp.abs(travel))
        slopes = active(layer, x, jax.lax.stop_gradient(width))
    else:
        s = heights(layer, x)
        slopes = jax.jvp(field.activation, (s,), (jnp.ones_like(s),))[1]
    return (rate(layer["a"], layer["w"])[:, None] * slopes).sum(0)


def has_unknown_kinks(field: Field, layer: Params, x: State) -> bool:
    """Whether the field's formula has branches, at which its divergence may jump. The kinks of
    named activations are known, and with momentum the divergence is 0."""
    if isinstance(field, Momentum) or field.sigma in NAMED.values():
        return False
    return _branches(jax.make_jaxpr(field.__call__)(layer, x).jaxpr)


def _branches(jaxpr: Jaxpr) -> bool:
    return any(
        (step.primitive.name in BRANCHING and step.invars[0].aval.dtype.kind == "f")  # type: ignore[attr-defined]
        or any(map(_branches, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


@dataclass(frozen=True)
class Liouville(Field):
    """A field with one more coordinate, whose velocity is the divergence. By Liouville's formula,
    that coordinate gains the log-determinant of the flow."""

    field: Field

    @property
    def amplitude(self) -> str:  # type: ignore[override]
        return self.field.amplitude

    @property
    def sigma(self) -> Activation | None:
        return self.field.sigma

    def __call__(self, params: Params, x: State) -> State:
        rates = divergence(self.field, params, x[:-1])
        return jnp.concatenate([self.field(params, x[:-1]), rates[None]])

    def dimension(self, params: Params) -> int:
        return self.field.dimension(params) + 1
