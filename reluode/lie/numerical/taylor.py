"""The multivariate Taylor series of any JAX function, by running its jaxpr on power series.

Nested `jacfwd` multiplies the work at every order, and `jax.experimental.jet` takes one
direction and lacks many primitives. Here only linear and bilinear primitives need rules. Any
other is integrated from its own derivative rule, which is needed to one order less.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet
from jax.extend import core
from jaxtyping import Array, Float

from reluode.lie import series

# These primitives are linear, or linear on each side of a kink.
_LINEAR = """
    abs add add_any broadcast_in_dim clamp concatenate convert_element_type copy cumsum
    dynamic_slice dynamic_update_slice gather max min neg pad reduce_max reduce_min reduce_sum
    reshape rev scatter scatter-add select_n slice split squeeze stack sub transpose unstack
"""
LINEAR = frozenset(_LINEAR.split())
BILINEAR = frozenset({"mul", "dot_general"})
# These functions of one variable are expanded sooner by `jet`.
ONE_VARIABLE = frozenset({"cos", "exp", "log", "logistic", "sin", "tanh"})


class Series(NamedTuple):
    """A value that depends on x. The others stay plain arrays."""

    coefficients: Float[Array, "n ..."]


Value = Series | Array


def taylor(
    function: Callable[[Array], Array], x: Float[Array, " m"], order: int
) -> Float[Array, "n ..."]:
    """The coefficients of function(x + δ) in δ, in the order of `series.exponents`."""
    m = len(x)
    seed = jnp.concatenate([x[None], np.eye(series.size(m, order) - 1, m, dtype=x.dtype)])
    return _evaluate(lambda z: [function(z)], [Series(seed)], m, order)[0]


def _evaluate(f: Callable[..., list], inputs: Sequence[Value], m: int, order: int) -> list[Array]:
    closed = jax.make_jaxpr(f)(*(x.coefficients[0] if isinstance(x, Series) else x for x in inputs))
    return [_coefficients(out, m, order) for out in _interpret(closed, inputs, m, order)]


def _coefficients(x: Value, m: int, order: int) -> Array:
    if isinstance(x, Series):
        return x.coefficients
    x = jnp.asarray(x)
    return jnp.concatenate([x[None], jnp.zeros((series.size(m, order) - 1, *x.shape), x.dtype)])


def _interpret(
    closed: core.ClosedJaxpr, inputs: Sequence[Value], m: int, order: int
) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> list[Value]:
        return [a.val if isinstance(a, core.Literal) else known[a] for a in atoms]

    # Dead equations are dropped, or a derivative rule's unused primal would recurse for nothing.
    needed = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            live.append(equation)
            needed.update(v for v in equation.invars if isinstance(v, core.Var))
    for equation in reversed(live):
        results = _apply(equation, read(equation.invars), m, order)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, args: list[Value], m: int, order: int) -> Sequence[Value]:
    name = equation.primitive.name
    moving = [i for i, a in enumerate(args) if isinstance(a, Series)]
    inputs = [a.coefficients for a in args if isinstance(a, Series)]
    smooth = [jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.outvars]  # type: ignore[attr-defined]

    def f(*values: Array) -> list[Array]:
        """The primitive as a function of its moving arguments."""
        given = dict(zip(moving, values, strict=True))
        params = equation.primitive.get_bind_params(equation.params)
        outs = equation.primitive.bind(*(given.get(i, a) for i, a in enumerate(args)), **params)
        return list(outs) if equation.primitive.multiple_results else [outs]

    base = [c[0] for c in inputs]
    if not moving or not any(smooth):
        return f(*base)
    if name == "jit":
        return _interpret(equation.params["jaxpr"], args, m, order)

    def derivative(*both: Array) -> list[Array]:
        tangents = jax.jvp(f, both[: len(base)], both[len(base) :])[1]
        return [t for t, real in zip(tangents, smooth, strict=True) if real]

    def values() -> list[Array]:
        return [out for out, real in zip(f(*base), smooth, strict=True) if real]

    scales = (name in BILINEAR and len(moving) == 1) or (name == "div" and moving == [0])
    if order == 0:
        outs = [value[None] for value in values()]
    elif name in LINEAR or scales:
        rests = jax.vmap(functools.partial(derivative, *base))(*(c[1:] for c in inputs))
        outs = [jnp.concatenate([v[None], rest]) for v, rest in zip(values(), rests, strict=True)]
    elif name in BILINEAR:
        outs = [series.product(inputs[0], inputs[1], m, order, jax.vmap(lambda p, q: f(p, q)[0]))]
    elif name == "div":
        outs = _evaluate(lambda p, q: [p * q**-1], args, m, order)
    elif name == "square" or (name == "integer_pow" and equation.params["y"] > 0):
        outs = _evaluate(lambda z: [_power(z, equation.params.get("y", 2))], args, m, order)
    elif name in ONE_VARIABLE:
        outs = [_compose(lambda z: f(z)[0], inputs[0], m, order)]
    else:
        lower = [Series(c[: series.size(m, order - 1)]) for c in inputs]

        def chain_rule(*tangents: Array) -> list[Array]:
            return _evaluate(derivative, [*lower, *map(Series, tangents)], m, order - 1)

        partials = jax.vmap(chain_rule)(*(series.gradient(c, m, order) for c in inputs))
        outs = [series.integrate(v, p, m, order) for v, p in zip(values(), partials, strict=True)]
    # Results that are integers or truth values stay plain arrays.
    plain = outs.copy() if all(smooth) else f(*base)
    return [Series(outs.pop(0)) if real else out for out, real in zip(plain, smooth, strict=True)]


def _power(z: Array, n: int) -> Array:
    if n == 1:
        return z
    half = _power(z, n // 2)
    return half * (half * z if n % 2 else half + 0)  # Adding 0 keeps it a product of two series.


def _compose(f: Callable[[Array], Array], x: Array, m: int, order: int) -> Array:
    """Σ f⁽ᵏ⁾(x₀) δᵏ/k! by Horner's rule, for an elementwise f and x = x₀ + δ."""
    line = [jnp.ones_like(x[0])] + [jnp.zeros_like(x[0])] * (order - 1)
    value, rest = jet.jet(f, (x[0],), (line,), factorial_scaled=False)
    delta = x.at[0].set(0)

    def step(total: Array, coefficient: Array) -> tuple[Array, None]:
        return series.product(total, delta, m, order).at[0].set(coefficient), None

    return jax.lax.scan(step, jnp.zeros_like(x), jnp.stack([value, *rest]), reverse=True)[0]
