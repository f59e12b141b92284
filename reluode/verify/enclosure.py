"""The flow of a control's stored numbers, enclosed in ball arithmetic."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from reluode._base import balls
from reluode._base.checks import Points, require_size
from reluode._base.errors import ReluodeError
from reluode.control import Control, require_control
from reluode.fields.affine import series_flow

# This many operations on balls take about ten minutes.
MAX_OPERATIONS = 2e9
# A layer by Taylor series takes about this many operations for each coordinate of a point.
SERIES_COST = 1e4
# The balls of this many points are held at once.
CHUNK = 4096


def enclose_flow(
    control: Control,
    x: Points,
    max_bits: int,
    first_bits: int = 192,
    origins: Points | None = None,
    width: Float[np.ndarray, " d"] | float = 1e-23,
    watch: Callable[[], None] = lambda: None,
) -> tuple[Points, Points, int]:
    """Float64 boxes that contain the final states less any `origins`, and the precision that it
    took. That rises until a box is about as narrow as rounding allows, or as `width`, unless
    its point is lost."""
    require_control(control)
    if control.scheme == "ode" and control.closed_form_failure():
        max_bits = min(max_bits, series_flow.MOST_BITS)
    lost = np.zeros(len(x), bool)
    lower = np.empty(x.shape)
    upper = np.empty(x.shape)
    todo = np.arange(len(x))
    bits = min(first_bits, max_bits)
    while True:
        with balls.precision(bits):
            steps = _steps(control, len(todo))
            for rows in np.array_split(todo, -(-len(todo) // CHUNK)):
                states = balls.exactly(x[rows])
                for step in steps:
                    watch()  # A caller with a time budget raises here.
                    states = step(states)
                lost[rows] = [v is balls.lost() for v in states[:, 0]]
                if origins is not None:
                    states = states - balls.exactly(origins[rows])
                lower[rows], upper[rows] = balls.bounds(states)
            tight = upper - lower < np.maximum(1e-14 * np.abs(upper), width)
        todo = np.flatnonzero(~tight.all(1) & ~lost)
        if not len(todo) or bits == max_bits:
            return lower, upper, bits
        bits = min(4 * bits, max_bits)


def _steps(control: Control, points: int) -> list[balls.BallMap]:
    params = {k: np.asarray(v) for k, v in control.params.items()}
    form = control.field.closed_form
    if control.scheme == "euler":
        _require_affordable(points * control.amplitudes.size / 4)  # Matrix products run in C.
        layers = ({name: v[k] for name, v in params.items()} for k in range(len(control.durations)))
        velocities = list(map(control.field.on_balls, layers))  # type: ignore[arg-type]
        if None not in velocities:
            return list(map(_euler_step, velocities, control.durations.tolist()))  # type: ignore[arg-type]
    elif reason := control.closed_form_failure():
        if (series := control.field.flow_on_balls(control.params, control.durations)) is not None:
            _require_affordable(SERIES_COST * points * len(series) * control.dimension)
            return series
        raise ReluodeError(
            f"only closed-form flows, polynomial systems and ResNets can be certified, and {reason}"
        )
    elif form and (steps := form.on_balls(control.params, control.durations)) is not None:
        # A ridge map, or the flow of one field, costs about as much as one neuron.
        width = control.width if control.field.sigma and not control.is_ridge_flow else 1
        _require_affordable(4.0 * points * len(steps) * width * control.dimension)
        return steps
    raise ReluodeError(f"the field {control.field} has no counterpart in ball arithmetic")


def _euler_step(velocity: balls.BallMap, h: float) -> balls.BallMap:
    return lambda x: x + velocity(x) * h


def _require_affordable(operations: float) -> None:
    require_size(operations, "certifying all these points at once", MAX_OPERATIONS, "operations")
