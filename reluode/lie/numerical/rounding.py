"""An estimate of the rounding in any JAX function, from shaking each of its intermediate values.

A function's value and slope do not show its rounding if its terms cancel, as in sin² + cos² − 1, or
if its constants are float32. Its derivative in the size of the shake does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from reluode._base.ball_functions import MOVES
from reluode._base.floats import EPS, is_traced
from reluode.lie.readings.constants import as_floats, origin

# A shake near 0 would hide a number's rounding. With these two, its mean size is about 1.
LEAST_NOISE = 0.4
NOISE_SPREAD = 0.7


def noise(shape: tuple[int, ...], rng: np.random.Generator | None = None) -> np.ndarray:
    """Fixed random numbers of about size 1, none of them near 0."""
    normal = (rng or np.random.default_rng(0)).normal(size=shape)
    return NOISE_SPREAD * normal + LEAST_NOISE * np.sign(normal)


def jacobian_and_value(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """Both from one trace of the function."""
    return jax.jacfwd(lambda z: (function(z),) * 2, has_aux=True)(x)


def _rounding(function: Callable[[Array], Array], x: Array) -> Array:
    """A typical rounding error of function(x), in units of float64's precision."""
    closed = jax.make_jaxpr(function)(x)

    def shaken(size: Array) -> Array:
        return _run(closed, [x], size, np.random.default_rng(0))[0]

    return jax.jvp(shaken, (0.0,), (1.0,))[1]


def rounding_size(function: Callable[[Array], Array], x: Array, reach: Array) -> Array:
    """The largest such error in each entry, at x or to first order within a reach of it."""
    slopes, errors = jacobian_and_value(lambda z: _rounding(function, z), x)
    return jnp.abs(errors) + reach * jnp.abs(slopes).max(-1)


def _run(
    closed: core.ClosedJaxpr, args: Sequence[Any], size: Array, rng: np.random.Generator
) -> list[Any]:
    def shake(value: Any, eps: float) -> Any:
        if not eps:
            return value
        factor = 1 + size * (eps / EPS * noise(np.shape(value), rng))
        return value * factor.astype(jnp.result_type(value))

    def read(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return shake(atom.val, _constant_eps(atom.val))
        return known[atom]

    jaxpr = closed.jaxpr
    constants = [shake(value, _constant_eps(value)) for value in closed.consts]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        primitive = equation.primitive
        if primitive.name == "jit":
            results = _run(equation.params["jaxpr"], inputs, size, rng)
        else:
            bound = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = bound if primitive.multiple_results else [bound]
            if primitive.name not in MOVES:
                results = [shake(value, _format_eps(value)) for value in results]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _format_eps(value: Any) -> float:
    dtype = jax.typeof(value).dtype
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _constant_eps(value: Any) -> float:
    if is_traced(value) or not _format_eps(value):
        return _format_eps(value)
    return max((origin(entry).eps for entry in as_floats(value).flat), default=0.0)
