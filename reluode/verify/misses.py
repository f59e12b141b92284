"""How far a map of points misses its targets, and whether that is a landing.

`steer` and `certify` both ask here, so one control gets one tolerance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS
from reluode.control import Control
from reluode.fields.affine.five import FiveFlow
from reluode.fields.affine.systems import VectorFields
from reluode.flows import flow
from reluode.models.landing import (
    SHARE,
    Landing,
    Lengths,
    Tolerance,
    Way,
    allowed_misses,
    own_lengths,
)
from reluode.models.transport import Transport
from reluode.verify.enclosure import enclose_flow
from reluode.verify.tracking import Track, track

Watch = Callable[[], None]

# The balls of a steering control widen by some hundreds of bits, so a map starts with this many.
FIRST_BITS = 384
MAX_BITS = 4096  # The proof within `steer` goes no higher, since each step up takes far longer.
TIGHTNESS = 1e-7  # A box may be this share of the tolerance wide, so it hardly adds to the miss.
WAY_POINTS = 16  # The way of a closed form is read from this many points, as it has many layers.


class MissBounds(NamedTuple):
    """Each point misses its target by between `least` and `most`, and ends within its box."""

    least: Points
    most: Points
    lower: Points
    upper: Points
    bits: int


@np.errstate(invalid="ignore", over="ignore")
def bound_misses(
    model: Transport,
    states: Points,
    targets: Points,
    allowed: Lengths,
    max_bits: int,
    watch: Watch = lambda: None,
) -> MissBounds:
    # Subtracting in balls keeps a miss that is smaller than the rounding of the final state.
    gain, left = (1.0, 0 * targets) if model.gain is None else (model.gain, targets)
    origins = np.zeros(states.shape)
    width = np.full(states.shape[1], np.inf)
    origins[:, : model.features] = targets if model.gain is None else states[:, : model.features]
    width[: model.features] = TIGHTNESS * allowed / abs(gain)
    lower, upper, bits = enclose_flow(
        model.control, states, max_bits, FIRST_BITS, origins, width, watch
    )
    ends = np.sort([gain * end[:, : model.features] for end in (lower, upper)], 0)
    # This covers the rounding of the readout, and of the subtraction that follows.
    slack = 4 * EPS * (np.abs(ends).max(0) + np.abs(left))
    return MissBounds(
        np.maximum(ends[0] - left, left - ends[1]) - slack,
        np.nan_to_num(np.abs(ends - left).max(0) + slack, nan=np.inf, posinf=np.inf),
        np.nextafter(origins + lower, -np.inf),
        np.nextafter(origins + upper, np.inf),
        bits,
    )


def judge_map(
    model: Transport, states: Points, targets: Points, tolerance: Tolerance, max_bits: int
) -> tuple[Lengths, MissBounds]:
    """The misses that are allowed, and proved bounds on the true ones."""
    tolerance = model.tolerance if tolerance is None else tolerance
    allowed = tolerance_of(model, states, targets, tolerance)
    return allowed, bound_misses(model, states, targets, allowed, max_bits)


def measure_landing(
    model: Transport, x: Points, y: Points, tolerance: Tolerance, watch: Watch = lambda: None
) -> Landing:
    """The true flow's misses under a control of fixed fields. They are proved for the closed forms
    of the five fields, and otherwise come from a solve that counts its own error. `watch` is called
    now and then, and may raise to end the work."""
    if _is_tracked(model.control):
        return tracked_landing(model, x, y, tolerance, track(model.control, x, watch))
    allowed = tolerance_of(model, x, y, tolerance)
    return Landing(bound_misses(model, x, y, allowed, MAX_BITS, watch).most.max(0), allowed)


@np.errstate(invalid="ignore", over="ignore")
def tracked_landing(
    model: Transport, x: Points, y: Points, tolerance: Tolerance, ends: Track
) -> Landing:
    """`measure_landing` for points that have been tracked already."""
    if model.gain is None:
        misses = np.abs(ends.offsets(y)) + ends.doubt
    else:
        misses = np.abs(model.gain * ends.offsets(x) - y) + abs(model.gain) * ends.doubt
    allowed = _allowed(model, x, y, tolerance, lambda: ends.way, SHARE)
    return Landing(np.where(np.isnan(misses), np.inf, misses).max(0), allowed)


def settled(model: Transport, x: Points, y: Points, landing: Landing, ends: Track) -> Landing:
    """The tracked landing of a direct readout, or a proved one if only the solve's own doubt stood
    in its way. That happens at an unstable rest point, where no rounding really occurs."""
    if landing.landed or not (np.abs(ends.offsets(y)) <= landing.allowed).all():
        return landing
    try:
        proved = bound_misses(model, x, y, landing.allowed, FIRST_BITS).most.max(0)
    except ReluodeError:  # Only polynomial systems of a moderate size have a proof.
        return landing
    return Landing(np.minimum(landing.misses, proved), landing.allowed)


def tolerance_of(
    model: Transport, states: Points, targets: Points, tolerance: Tolerance, share: float = SHARE
) -> Lengths:
    """The miss that this map is allowed in each coordinate."""
    x = states[:, : model.features]

    def way() -> Way:
        if _is_tracked(model.control):
            return track(model.control, states).way
        # A closed form can magnify the points and shrink them again, and round no more for that.
        # So its way is no measure of rounding, and matters only where the targets have no range.
        none = np.zeros(states.shape[1])
        flat = np.pad(own_lengths(targets, targets) == 0, (0, model.added_dimensions))
        return Way(
            _usual_distance(model.control, states) * flat if flat.any() else none, none, none
        )

    return _allowed(model, x, targets, tolerance, way, share)


def _allowed(
    model: Transport,
    x: Points,
    y: Points,
    tolerance: Tolerance,
    way: Callable[[], Way],
    share: float,
) -> Lengths:
    """`allowed_misses` in the terms of the readout, in which a displacement starts from 0."""

    def read_way() -> Way:
        return Way._make(abs(model.gain or 1) * part[: model.features] for part in way())

    return allowed_misses(x if model.gain is None else 0 * x, y, tolerance, read_way, share)


def _is_tracked(control: Control) -> bool:
    """Whether this is an ODE of fixed fields, without a closed form that is known to be right."""
    if not isinstance(control.field, VectorFields) or control.scheme == "euler":
        return False
    known = all(isinstance(formula, FiveFlow) for formula in control.field.flows or [None])
    return not known or bool(control.closed_form_failure())


@np.errstate(all="ignore")
def _usual_distance(control: Control, x: Points) -> Lengths:
    """How far each coordinate usually strays on its way, at the scale of the end. Medians ignore
    a shift to another origin, and the moments in which a point passes near a pole."""
    x = np.unique(x, axis=0)
    x = x[:: -(-len(x) // WAY_POINTS)]
    path = np.asarray(flow(control, x, trajectory=True))
    distances = np.abs(path - np.median(path, 0)) * _magnification(control, path)
    away = np.ma.masked_where(~np.isfinite(distances) | (distances == 0), distances)
    return np.ma.median(away, 0).filled(0).max(0)


def _magnification(control: Control, path: np.ndarray) -> np.ndarray | float:
    """The factor by which the rest of a flow of the five fields scales lengths, on average over
    the directions. Only V₅ changes volumes, by (1 − t·xᵐ) to the power −(m + 1)."""
    if not isinstance(control.field, VectorFields) or control.scheme == "euler":
        return 1.0
    is_fifth = [formula == FiveFlow(4) for formula in control.field.flows or ()]
    times = (np.asarray(control.u) @ is_fifth) * np.asarray(control.durations)
    m = path.shape[-1]
    logs = -(m + 1) / m * np.log1p(-times[:, None, None] * path[:-1, :, -1:])
    later = np.cumsum(logs[::-1], 0)[::-1]
    return np.exp(np.concatenate([later, 0 * later[:1]]))
