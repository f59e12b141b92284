"""Newton's method on the verifier's own misses, for a control that nearly lands.

A descent cannot know the tolerance of a coordinate that has no move, and its Runge–Kutta steps
round and err where the verifier's do not. The least change of the inputs closes what is left.
"""

import numpy as np

from reluode.control import Control
from reluode.models.landing import Landing
from reluode.models.transport import Transport
from reluode.steering.goals import Goal
from reluode.steering.optimal.energy import Bounds, Optimum
from reluode.verify.misses import settled, tracked_landing
from reluode.verify.tracking import track

STEPS = 6  # Each step gains several digits, so more would not help.
# A greater relative change of the inputs would leave the minimum that the figures describe.
GREATEST_CHANGE = 1e-3
# The inputs are taken not to move the ends along a direction this much weaker than the strongest.
WEAKEST = 1e-9


@np.errstate(all="ignore")
def corrected(optimum: Optimum, goal: Goal, bounds: Bounds) -> tuple[Control, Landing]:
    """The control or a nearby one that lands, with its verified misses."""
    control, first = optimum.control, None
    u = start = np.asarray(control.u)
    free = ((bounds[0] < u) & (u < bounds[1])).ravel()
    slopes = (optimum.slopes * optimum.weights).reshape(u.size, -1)[free].T
    for _ in range(STEPS + 1):
        ends = track(control, goal.x)
        landing = tracked_landing(Transport(control), goal.x, goal.y, goal.tolerance, ends)
        if first is None:
            landing = settled(Transport(control), goal.x, goal.y, landing, ends)
        if landing.landed:
            return control, landing
        first = first or landing
        # A coordinate that has landed is held, as the rounding of its miss could swamp the rest.
        misses = ends.offsets(goal.y) * (landing.misses > landing.allowed)
        if not (free.any() and np.isfinite(slopes).all() and np.isfinite(misses).all()):
            break
        change = np.zeros(u.size)
        change[free] = np.linalg.lstsq(slopes, (misses.T * optimum.weights).ravel(), WEAKEST)[0]
        u = np.clip(u - change.reshape(u.shape), *bounds)
        if not 0 < np.abs(u - start).max() <= GREATEST_CHANGE * np.abs(start).max():
            break
        control = control.replace(params={"u": u})
    assert first is not None
    return optimum.control, first
