"""The closed-form ReLU flow by tables, at one search for each run of parallel neurons."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from reluode._base.floats import is_traced
from reluode.control import Control
from reluode.fields.neural import parallel
from reluode.flows.integrator import Points, points_last

# Final states, and the logarithm of the flow's Jacobian determinant at each point.
WithLogDet = tuple[Points, Float[Array, "..."]]


def by_tables(control: Control) -> "functools.partial[WithLogDet] | None":
    """The flow of a control whose values are known, as a function of the points, if tables pay."""
    found = None if is_traced(control) else parallel.tabulate(control.params, control.durations)
    return found and functools.partial(_through, *found, control.amplitudes.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _through(tables: parallel.Tables, depth: int, dtype: jnp.dtype, x: Points) -> WithLogDet:
    dtype = jnp.result_type(dtype, x)
    tables = jax.tree.map(lambda v: v.astype(dtype) if v.dtype.kind == "f" else v, tables)
    start = x.astype(dtype).reshape(-1, x.shape[-1]).T
    return shaped_like(x, *parallel.through(tables, depth, start))


def traced_tables_pay(control: Control, x: Points) -> Bool[Array, ""] | None:
    """Whether `by_traced_tables` pays, or None if the shapes alone rule it out."""
    many = x.size >= parallel.LEAST_POINTS_TRACED * control.dimension
    deep = control.width == 1 and len(control.durations) >= parallel.LEAST_NEURONS
    if not (many and deep and is_traced(control)):
        return None
    arrays = jax.tree.map(jnp.asarray, (control.params, control.durations))
    return parallel.pay_when_traced(*jax.lax.stop_gradient(arrays))


def by_traced_tables(_: Hashable, control: Control, x: Points) -> WithLogDet:
    control, start = points_last(control, x)
    return shaped_like(x, *parallel.through_traced(control.params, control.durations, start))


def shaped_like(x: Points, end: Float[Array, "d N"], log_det: Float[Array, " N"]) -> WithLogDet:
    return end.T.reshape(x.shape), log_det.reshape(x.shape[:-1])
