"""The one verifier: what the stored numbers of a model really do to given points.

Nothing that a construction or a search believes about its own result is reported. The result is
replayed here, by a route that shares nothing with the work that made it. Where rounding could
matter, the model's own `predict` must pass as well.
"""

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.labels import Classes
from reluode.control import Control
from reluode.flows import flow
from reluode.flows.solver import precise_solver
from reluode.models.base import Model
from reluode.models.classifier import Classifier
from reluode.models.narrow import NarrowNetwork
from reluode.models.transport import Transport
from reluode.verify.enclosure import enclose_flow
from reluode.verify.profiles import enclose

# The solver takes this many layers at a time, so that it compiles once for every depth.
PIECE = 512
# Ball arithmetic places this many rows within some seconds.
MOST_IN_DOUBT = 20_000
# A row within this many bounds of its edge is also tried in the arithmetic of `predict`.
CLOSE = 10


def solve_precisely(control: Control, x: Points) -> Points:
    """The ODE's flow by a solver of high order, which uses no closed form."""
    for first in range(0, len(control.durations), PIECE):
        x = np.asarray(flow(control[first : first + PIECE].pad(PIECE), x, precise_solver()))
    return x


@np.errstate(invalid="ignore", over="ignore")
def replay(control: Control, x: Points, replayable: bool = True) -> tuple[Points, Points]:
    """The final states, and for each coordinate a bound on their distance from the true map.

    A `replayable` bound also covers the rounding of a plain float64 replay, layer by layer. Where
    only a solver can replay the control, the bound is 0 and its tolerance goes uncounted.
    """
    if control.is_ridge_flow:
        return enclose(control.params, control.durations, x, replayable)
    if control.scheme == "euler":
        return np.asarray(flow(control, x)), np.zeros_like(x)
    if control.field.sigma is None or control.closed_form_failure():
        return solve_precisely(control, x), np.zeros_like(x)
    ends = np.asarray(flow(control, x))
    lower, upper, _ = enclose_flow(control, x, 8192)
    return ends, np.maximum(upper - ends, ends - lower)


def _as_predicted(model: Model, states: Points) -> Points:
    """The final states in the arithmetic of `predict`, which rounds otherwise than `replay`."""
    return model.replace(added_dimensions=0, columns=None).transform(states)


@np.errstate(invalid="ignore", over="ignore")
def least_margins(
    model: Classifier | NarrowNetwork, states: Points, classes: Classes, replayable: bool = True
) -> Float[np.ndarray, " N"]:
    """A lower bound on each point's margin in output space. A point with no image has −∞."""
    if isinstance(model, NarrowNetwork):
        ends, radius = model.enclose(states)
    else:
        ends, radius = replay(model.control, states, replayable)
    doubt = np.linalg.norm(radius, axis=1) if model.regions else radius[:, 0]
    least = model.margins(ends, classes) - doubt
    if isinstance(model, Classifier) and (close := (least > 0) & (least < CLOSE * doubt)).any():
        predicted = model.margins(_as_predicted(model, states[close]), classes[close])
        least[close] = np.minimum(least[close], predicted)
    return np.where(np.isfinite(ends).all(1) & ~np.isnan(least), least, -np.inf)


@np.errstate(invalid="ignore", over="ignore")
def deep_margins(model: Classifier, states: Points, classes: Classes) -> Float[np.ndarray, " N"]:
    """`least_margins` for a chain of many ridge maps, read by strips.

    A running bound grows with every map, whatever the true error does. So the rows that it leaves
    in doubt are placed in ball arithmetic, and must hold ten times their error in float64.
    """
    least = least_margins(model, states, classes)
    rows = np.flatnonzero(~(least > 0))
    if 0 < len(rows) <= MOST_IN_DOUBT:
        lower, upper, _ = enclose_flow(model.control, states[rows], 768)
        ends = _as_predicted(model, states[rows])
        error = np.maximum(upper - ends, ends - lower)[:, 0]
        least[rows] = np.nan_to_num(model.margins(ends, classes[rows]) - 10 * error, nan=-np.inf)
    return least


@np.errstate(invalid="ignore", over="ignore")
def largest_misses(
    model: Transport, states: Points, targets: Points, replayable: bool = False
) -> Float[np.ndarray, " d"]:
    """An upper bound on the readout's distance from the targets, in each coordinate."""
    ends, radius = replay(model.control, states, replayable)
    doubt = abs(model.gain or 1) * radius[:, : model.features]
    misses = np.abs(model.read(states, ends) - targets) + doubt
    if model.control.is_ridge_flow:
        predicted = model.read(states, _as_predicted(model, states))
        misses = np.maximum(misses, np.abs(predicted - targets))
    return np.where(np.isnan(misses), np.inf, misses).max(0)
