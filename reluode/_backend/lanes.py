"""Running ordinary array code inside a GPU kernel, which has only scalars and vectors of lanes.

A function is traced for one point, where all its arrays are tiny. Each array then becomes a NumPy
array of objects, and each entry is a scalar or a vector with one lane for each point. Indexing and
reshaping cost nothing, and every other operation is applied entry by entry. So a kernel runs the
library's own layers, losses and optimisers, and has no formulas of its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, PyTree, Shaped

Entries = Shaped[np.ndarray, "..."]

# Mosaic GPU has a lowering rule for each of these.
_ELEMENTWISE = """
    abs add and bitcast_convert_type clamp convert_element_type cos div eq exp ge gt le
    log logistic lt max min mul ne neg not one_minus_square or round rsqrt select_n shift_left
    shift_right_arithmetic sign sin sqrt square sub tanh
"""


def _log1p(x: Array, **_: object) -> Array:
    """Dividing by the rounded increment keeps the relative accuracy of a tiny x."""
    rounded = 1 + x
    return jnp.where(rounded == 1, x, jnp.log(rounded) * (x / (rounded - 1)))


# It has none for these, or an incomplete one. Optimisers take powers of no negative number.
_REWRITTEN: dict[str, Callable[..., Array]] = {
    "add_any": jnp.add,
    "integer_pow": lambda x, y: x if y == 1 else jax.lax.integer_pow(x, y),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "pow": lambda x, y: jnp.where(y == 0, 1, jnp.exp(y.astype(x.dtype) * jnp.log(x))),
}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_REDUCTIONS = {"reduce_sum": jnp.add, "reduce_or": jnp.bitwise_or, "reduce_and": jnp.bitwise_and}
ELEMENTWISE = frozenset(_ELEMENTWISE.split()) | set(_REWRITTEN)


def entries(values: Sequence[Array], shape: tuple[int, ...] | None = None) -> Entries:
    """The values as an array of objects. NumPy's own constructor would try to read them."""
    result = np.empty(len(values), object)
    for index, value in enumerate(values):
        result[index] = value
    return result if shape is None else result.reshape(shape)


def on_lanes(function: Callable[..., PyTree], *args: PyTree, joined: bool = False) -> PyTree:
    """The function of arrays, applied to `Entries`. A bare scalar or vector is one entry.

    Each lane is a problem of its own. If they are `joined`, an entry's lanes are instead further
    elements of its array, so that sums include them.
    """
    leaves, structure = jax.tree.flatten(args)
    leaves = [v if isinstance(v, np.ndarray) else entries([v], ()) for v in leaves]
    types = [jax.ShapeDtypeStruct(v.shape, v.flat[0].dtype) for v in leaves]
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(
        *jax.tree.unflatten(structure, types)
    )
    results = (v if v.ndim else v[()] for v in _evaluate(traced, leaves, joined))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def is_elementwise(traced: ClosedJaxpr) -> bool:
    """Whether a kernel can run the function, and no element of an array affects another."""
    known = ELEMENTWISE | set(_CALLS) | {"broadcast_in_dim", "copy", "stop_gradient"}
    constant_arrays = any(np.ndim(constant) for constant in traced.consts)
    return not constant_arrays and set(_primitives(traced.jaxpr)) <= known


def _primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)


def _evaluate(traced: ClosedJaxpr, args: Sequence[Entries], joined: bool) -> list[Entries]:
    def constant(value: PyTree, aval: PyTree) -> Entries:
        return entries(list(np.asarray(value, aval.dtype).ravel()), aval.shape)

    def read(atom: Var | Literal) -> Entries:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    jaxpr = traced.jaxpr
    known = {v: constant(c, v.aval) for v, c in zip(jaxpr.constvars, traced.consts, strict=True)}
    known.update(zip(jaxpr.invars[-len(args) :] if args else (), args, strict=True))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [read(atom) for atom in equation.invars]
        if name in _CALLS:
            results = _evaluate(equation.params[_CALLS[name]], operands, joined)
        else:
            result = _apply(equation, operands, joined)
            results = result if equation.primitive.multiple_results else [result]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[Entries], joined: bool) -> PyTree:
    name = equation.primitive.name
    params = equation.params
    shape = getattr(equation.outvars[0].aval, "shape", ())
    if name in ELEMENTWISE:
        function = functools.partial(_REWRITTEN.get(name, equation.primitive.bind), **params)
        columns = zip(*(np.broadcast_to(v, shape).flat for v in operands), strict=True)
        return entries([_entry(function, column) for column in columns], shape)
    if name in _REDUCTIONS:
        rows = _as_rows(operands[0], params["axes"])
        totals = [functools.reduce(_REDUCTIONS[name], row) for row in rows]
        across = joined and name == "reduce_sum" and params["axes"]
        return entries([v.sum() if across and v.ndim else v for v in totals], shape)
    if name == "dot_general" and not params["dimension_numbers"][1][0]:
        pairs = itertools.product(*map(_as_rows, operands, params["dimension_numbers"][0]))
        return entries([functools.reduce(jnp.add, map(jnp.multiply, *v)) for v in pairs], shape)
    return _rearranged(name, operands, params, shape)


def _entry(function: Callable[..., Array], operands: Sequence[Array]) -> PyTree:
    """Mosaic GPU neither broadcasts the operands of a `select` nor squares a constant."""
    if all(isinstance(v, np.generic) for v in operands):
        with jax.core.eval_context():
            return np.asarray(function(*operands))[()]
    shape = max(map(np.shape, operands))
    return function(*(v if v.shape == shape else jax.lax.broadcast(v, shape) for v in operands))


def _as_rows(x: Entries, axes: Sequence[int]) -> Entries:
    """A matrix whose rows run along these axes."""
    length = math.prod(x.shape[axis] for axis in axes)
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, length)


def _rearranged(name: str, operands: list[Entries], params: PyTree, shape: PyTree) -> PyTree:
    """The result of an operation that moves entries and computes nothing."""
    match name, operands:
        case "copy" | "reshape" | "squeeze" | "stop_gradient", [x] if (
            name != "reshape" or params["dimensions"] is None
        ):
            return x.reshape(shape)
        case "broadcast_in_dim", [x]:
            sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)
        case "transpose", [x]:
            return x.transpose(params["permutation"])
        case "slice", [x]:
            strides = params["strides"] or [1] * x.ndim
            parts: PyTree = map(slice, params["start_indices"], params["limit_indices"], strides)
            return x[*parts, ...]
        case "concatenate", _:
            return np.concatenate(operands, params["dimension"])
        case "stack", _:
            return np.stack(operands, params["axis"])
        case "unstack", [x]:
            return [
                np.moveaxis(x, params["axis"], 0)[i, ...] for i in range(x.shape[params["axis"]])
            ]
        case "pad", [x, filler] if all(min(p) >= 0 == p[2] for p in params["padding_config"]):
            padded = np.broadcast_to(filler, shape).copy()
            starts = (low for low, _, _ in params["padding_config"])
            padded[tuple(slice(i, i + n) for i, n in zip(starts, x.shape, strict=True))] = x
            return padded
    raise NotImplementedError(f"a kernel cannot run the operation {name}")
