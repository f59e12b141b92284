"""The closed-form ReLU flow by ridge maps, at one search for each long run of neurons.

That is faster than a step for each layer, and never forms the huge states between the layers of a
construction. A control's chain is read from its neurons at each call. A model carries its own.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from reluode._base.floats import is_traced
from reluode.control import Control
from reluode.fields import RELU
from reluode.flows import shortcuts
from reluode.flows.integrator import Points, points_last
from reluode.ridges import RidgeChain, long_runs
from reluode.ridges.carried import Carried
from reluode.ridges.reading import GroupedNeurons

# Reading traced neurons takes a second to compile. In float64 the constructions need its accuracy,
# but in float32 only its speed counts, which pays from this many points on.
MANY_POINTS = 1024

# Final states, and the logarithm of the flow's Jacobian determinant at each point.
WithLogDet = tuple[Points, Float[Array, "..."]]


class Request(NamedTuple):
    """What is wanted of a flow, and the `general` route that gives it with this `setting`.

    The final states may come with their `log_det`, whose derivatives may have a `boundary` term.
    That needs each neuron's heights, which a chain skips. The `inverse` flow may be wanted instead.
    """

    general: shortcuts.Route
    setting: Hashable
    log_det: bool = False
    boundary: bool = False
    inverse: bool = False


def by_neurons(request: Request, control: Control, x: Points) -> PyTree:
    """By the chain that is read from the neurons, if their runs are long."""
    if control.field != RELU or not long_runs.possible(control):
        return _general(request, control, x)
    if not is_traced(control):
        return _by_known(request, long_runs.chain_of(control), control, x)
    few = x.size < MANY_POINTS * control.dimension
    if few and jnp.result_type(control.amplitudes, x) != np.float64:
        return _general(request, control, x)
    return _by_traced_neurons(request, control, x)


def by_carried(request: Request, carried: Carried | None, control: Control, x: Points) -> PyTree:
    """By the chain that a model carries, if that is still the chain of its control."""
    intact = carried is not None and carried.belongs_to(control)
    if not is_traced(intact, carried):
        return _by_known(request, carried.chain if carried and intact else None, control, x)
    if carried is None or intact is False:
        return _general(request, control, x)
    constrained = None if request.boundary else (*control.params, "durations")
    route = shortcuts.Shortcut(_by_given, _general_instead, constrained, request)
    return shortcuts.take(route, intact, control, (jax.lax.stop_gradient(carried.chain), x))


def shaped_like(x: Points, end: Float[Array, "d N"], log_det: Float[Array, " N"]) -> WithLogDet:
    return end.T.reshape(x.shape), log_det.reshape(x.shape[:-1])


def _general(request: Request, control: Control, x: Points) -> PyTree:
    return request.general(request.setting, control, x)


def _by_known(request: Request, chain: RidgeChain | None, control: Control, x: Points) -> PyTree:
    if chain is None:
        return _general(request, control, x)
    dtype = jnp.result_type(control.amplitudes, x)
    chain = chain.inverse() if request.inverse else chain
    along = functools.partial(_along, request.log_det, dtype, chain)
    if not (request.boundary and is_traced(x)):
        return along(x)
    general = functools.partial(_general, request, control)
    fast = jax.custom_jvp(lambda x: along(x))
    fast.defjvp(lambda primals, tangents: (fast(*primals), jax.jvp(general, primals, tangents)[1]))
    return fast(x)


@functools.partial(jax.jit, static_argnums=0)
def _by_traced_neurons(request: Request, control: Control, x: Points) -> PyTree:
    reading = long_runs.traced_reading(points_last(control, x)[0])
    route = shortcuts.Shortcut(_by_reading, _general_instead, None, request)
    return shortcuts.take(route, long_runs.is_long(reading), control, (reading, x))


def _by_reading(request: Request, control: Control, given: tuple[GroupedNeurons, Points]) -> PyTree:
    reading, x = given
    chain, count = long_runs.padded_chain(reading)
    return _along(request.log_det, reading.w.dtype, chain, x, count)


def _by_given(request: Request, control: Control, given: tuple[RidgeChain, Points]) -> PyTree:
    chain, x = given
    chain = chain.inverse() if request.inverse else chain
    return _along(request.log_det, control.amplitudes.dtype, chain, x)


def _general_instead(request: Request, control: Control, given: tuple[PyTree, Points]) -> PyTree:
    return _general(request, control, given[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _along(
    log_det: bool, dtype: np.dtype, chain: RidgeChain, x: Points, count: Array | None = None
) -> PyTree:
    chain = jax.tree.map(lambda table: table.astype(dtype), chain)._replace(sizes=chain.sizes)
    moved = shaped_like(x, *chain(x.astype(dtype).reshape(-1, x.shape[-1]).T, count))
    return moved if log_det else moved[0]
