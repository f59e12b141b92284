"""Running a JAX function on balls, by interpreting the operations that it traces to.

The interpreter works on NumPy arrays of Python objects, so another `Arithmetic` may stand in for
that of FLINT's balls.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from reluode._base import balls
from reluode._base.balls import Balls
from reluode._base.checks import require_size
from reluode._base.errors import ReluodeError


def _decided(true: bool, false: bool) -> Any:
    """A comparison as the ball 1 or 0, or NaN if the balls overlap too much to tell."""
    return balls.exactly(1.0 if true else 0.0 if false else np.nan)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{
        name: operator.methodcaller(name)
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "atan")
    },
    **{name: operator.methodcaller(name) for name in ("sinh", "cosh", "tanh", "asinh")},
    "div": operator.truediv,
    "square": lambda x: x * x,
    "logistic": lambda x: 1 / (1 + (-x).exp()),
    "max": lambda x, y: x.max(y),
    "min": lambda x, y: x.min(y),
    "lt": lambda x, y: _decided(x < y, x >= y),
    "le": lambda x, y: _decided(x <= y, x > y),
    "gt": lambda x, y: _decided(x > y, x <= y),
    "ge": lambda x, y: _decided(x >= y, x < y),
    "select_n": lambda which, *cases: cases[int(float(which))] if which.is_exact() else which,
}
# Only these may give integers or truth values, since balls neither round down nor overflow.
DISCRETE = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "select_n"})
LOGICAL = frozenset({"and", "or", "not"})
# These are built from the sums and products of any arithmetic.
COMPOSITE = frozenset({"integer_pow", "reduce_sum", "dot_general", "convert_element_type"})
_MOVES = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape
    rev scatter slice split squeeze stack transpose unstack"""
MOVES = frozenset(_MOVES.split())
# NumPy makes the commonest moves itself, since JAX would compile each one.
HOST_MOVES: dict[str, Callable[..., Balls]] = {
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "slice": lambda x, start_indices, limit_indices, strides, **_: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [k for k in range(len(shape)) if k not in broadcast_dimensions]), shape
    ).copy(),
}


class Arithmetic(NamedTuple):
    """A kind of number. `constants` converts an array of floats, and `rules` has a function for
    each elementwise operation of JAX. The numbers must also support `+`, `*` and `/`."""

    constants: Callable[[Any], Balls]
    rules: dict[str, Callable[..., Any]]

    def lifted(self, value: Any) -> Balls:
        return value if _is_balls(value) else np.asarray(self.constants(value), object)


BALLS = Arithmetic(balls.exactly, ELEMENTWISE)


def on_balls(
    function: Callable[..., Any],
    *shapes: tuple[int, ...],
    arithmetic: Arithmetic = BALLS,
    max_entries: float = math.inf,
) -> Callable[..., Balls]:
    """A function of float64 arrays of these shapes, as one of balls. It is refused if its
    operations read more than `max_entries` numbers in all."""
    closed = jax.make_jaxpr(function)(*(np.zeros(shape) for shape in shapes))
    require_size(_entries(closed), "following the function number by number", max_entries)
    return lambda *args: arithmetic.lifted(
        _run(closed, [np.asarray(v, object) for v in args], arithmetic)[0]
    )


def _inner(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    return equation.params.get("jaxpr" if equation.primitive.name == "jit" else "call_jaxpr")


def _entries(closed: core.ClosedJaxpr) -> int:
    return sum(
        _entries(inner) if (inner := _inner(e)) else sum(np.size(v.aval) for v in e.invars)  # type: ignore[arg-type]
        for e in closed.jaxpr.eqns
        if e.primitive.name not in MOVES
    )


def _is_balls(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _is_real(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.floating)


def _run(closed: core.ClosedJaxpr, args: Sequence[Any], arithmetic: Arithmetic) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in (e for e in jaxpr.eqns if e.outvars):  # Printing, say, has no result.
        results = _apply(equation, read(equation.invars), arithmetic)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, args: list[Any], arithmetic: Arithmetic) -> list[Any]:
    primitive = equation.primitive
    params = equation.params
    lifted = arithmetic.lifted
    real = list(map(_is_real, equation.invars))

    def bind(*values: Any) -> list[Any]:
        out = primitive.bind(*values, **primitive.get_bind_params(params))
        return list(out) if primitive.multiple_results else [out]

    if inner := _inner(equation):
        return _run(inner, args, arithmetic)
    # Arithmetic on constants is enclosed too, since JAX would round it.
    if not any(real) and not any(map(_is_balls, args)):
        return bind(*args)
    if primitive.name in HOST_MOVES:
        return [np.asarray(HOST_MOVES[primitive.name](*map(lifted, args), **params), object)]
    if primitive.name in MOVES or primitive.name == "scatter-add":
        if len(args) > 1 and any(_is_balls(v) and not r for v, r in zip(args, real, strict=True)):
            raise ReluodeError("an index that depends on the point has no counterpart on balls")
        if primitive.name == "scatter" and params["update_jaxpr"]:
            raise ReluodeError("applying a function through `at` has no counterpart on balls")
        return _rearranged(bind, args, real, primitive.name == "scatter-add", lifted)
    if primitive.name not in {*arithmetic.rules, *COMPOSITE}:
        raise ReluodeError(f"JAX's operation {primitive.name} has no counterpart on balls")
    logical = primitive.name in LOGICAL and equation.outvars[0].aval.dtype == bool  # type: ignore[attr-defined]
    if not (primitive.name in DISCRETE or logical or _is_real(equation.outvars[0])):
        raise ReluodeError(f"JAX's {primitive.name} gives integers here, which balls cannot follow")
    values = list(map(lifted, args))
    if primitive.name in arithmetic.rules:
        result = balls.each(arithmetic.rules[primitive.name], *values)
    elif primitive.name == "integer_pow":
        one = lifted(1.0).item()
        n = params["y"]
        power = balls.each(lambda x: math.prod([x] * abs(n), start=one), values[0])
        result = power if n >= 0 else balls.each(lambda x: one / x, power)
    elif primitive.name == "reduce_sum":
        result = values[0].sum(params["axes"], initial=lifted(0.0).item())
    elif primitive.name == "dot_general" and not params["dimension_numbers"][1][0]:
        result = np.tensordot(values[0], values[1], params["dimension_numbers"][0])
    elif primitive.name == "convert_element_type" and params["new_dtype"] == np.float64:
        result = values[0]
    else:
        raise ReluodeError(f"JAX's operation {primitive.name} has no counterpart on balls")
    return [np.asarray(result, object)]


def _rearranged(
    bind: Callable[..., list[Any]],
    args: list[Any],
    real: list[bool],
    adds: bool,
    lifted: Callable[[Any], Balls],
) -> list[Balls]:
    """An operation that only moves entries about is run on their numbers in a list of them all."""
    entries = [lifted(0.0).ravel()]
    numbered = list(args)
    for i in (i for i, arg in enumerate(args) if real[i] or _is_balls(arg)):
        first = sum(map(len, entries))
        entries.append(lifted(args[i]).ravel())
        places = np.arange(first, first + len(entries[-1]), dtype=float)
        numbered[i] = places.reshape(np.shape(args[i]))
    take = functools.partial(np.take, np.concatenate(entries))
    if not adds:
        blank = (v if v is arg else 0 * v for v, arg in zip(numbered, args, strict=True))
        if any(map(np.any, bind(*blank))):
            raise ReluodeError("reading outside an array has no counterpart on balls")
        return [np.asarray(take(np.asarray(out).astype(int)), object) for out in bind(*numbered)]
    zeros = 0 * numbered[0]
    indices = args[1]
    updates = numbered[2]
    if np.max(bind(zeros, indices, np.ones_like(updates))[0]) > 1:
        raise ReluodeError("adding twice to one entry in one operation has no counterpart on balls")
    return [lifted(args[0]) + take(np.asarray(bind(zeros, indices, updates)[0]).astype(int))]
