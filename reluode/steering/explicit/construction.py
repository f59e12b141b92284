"""The explicit control of the five fields: both ends are dealt onto one stack, and meet there.

The sources are dealt in one order, each below the last. The targets are dealt in another, under
another height. The stack holds each point at the depths of both its turns, so the second dealing,
run backwards, takes it on to the targets.
"""

import math
import time
from collections.abc import Callable, Iterator

import numpy as np
from scipy.spatial import KDTree

from reluode._base.checks import Points, require_size
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import EPS
from reluode._base.scales import Units, half_ranges
from reluode.control import Control
from reluode.fields.affine.families import five_fields
from reluode.fields.affine.systems import VectorFields
from reluode.flows import flow
from reluode.models.landing import Landing, Lengths, own_lengths
from reluode.models.transport import Transport
from reluode.steering import words
from reluode.steering.budget import GRACE, OutOfTime, watching
from reluode.steering.discretisation import flow_jacobians, stretch
from reluode.steering.explicit import dealing
from reluode.steering.goals import Goal
from reluode.steering.outcomes import Outcome
from reluode.steering.projective import turns, units
from reluode.steering.words import V2, Letter, Word
from reluode.verify.enclosure import enclose_flow
from reluode.verify.misses import measure_landing, tolerance_of

# Rounding is hard to foresee, so these multiples of the estimate are tried in turn.
CAUTION = (0.3, 30, 0.003)
# Near its poles a path goes far out. Under a cutoff, the points are first shrunk by this factor.
SHRINK = 2.0**-42
# The paths then stay within this many times the largest norm of a source or a target.
CLEARANCE = 4
# Beyond this dimension, the turns are so long and so distorting that few points can be steered.
RELIABLE_DIMENSION = 12
# A failure is put down to two points if they are closer than this share of the half range.
CLOSE = 1e-5
# Such points are also refused if float64 misses by this many tolerances, though the flow lands.
USELESS = 1e3
# No further candidate is built once float64 misses by only this share of the tolerance.
AMPLE = 0.1
# A range below this share of its distance from the origin has too few digits to be magnified.
RESOLVED = 1e-13
NARROWEST = 1e-5  # A coordinate below this share of the widest always gets a unit of its own.
# These limit N·m and m. Near the first, the proof takes many minutes.
MAX_STATE = 10_000
MAX_DIMENSION = 20


def _box(x: Points, lengths: Lengths | float | None = 0.0) -> Units:
    """A box around the points, as thin in each coordinate as rounding lets a word magnify. Where
    they have no range, a coordinate has its entry of `lengths`, or else the widest one's. With
    None for the lengths, a very thin coordinate is taken for noise, and has no unit of its own."""
    centre = x.max(0) / 2 + x.min(0) / 2
    half = half_ranges(x)
    if lengths is None:
        return Units(centre, np.where(half < units.FLAT * half.max(), half.max(), half))
    least = RESOLVED * np.abs(centre)
    stand_in = np.where(lengths > least, np.minimum(lengths, half.max()), half.max())
    half = np.where(np.ptp(x, axis=0) / 2 > least, half, stand_in)
    # In a shared unit, rounding would take the digits that so thin a coordinate must keep.
    if len(half) == 2 or half.min() < NARROWEST * half.max():
        return Units(centre, half)
    # Beyond the plane, a change of units is long and mixes the coordinates, so it has to pay.
    thin = np.maximum(half, units.FLAT * half.max())
    even = np.full_like(half, half.max())
    pays = _closest(x / thin)[0] > 10 * _closest(x / even)[0]
    return Units(centre, thin if pays else even)


def _closest(x: Points) -> tuple[float, list[int]]:
    """The least distance between two of the points, and their rows."""
    distances, rows = KDTree(x).query(x, [2])
    i = int(distances.argmin())
    return distances[i, 0], sorted([i, rows[i, 0]])


class End:
    """The sources or the targets, brought by `word` to where a dealing starts.

    `x` is where that word really takes them, in units of `size`, and `noise` is how far a float64
    replay of it strays.
    """

    def __init__(self, points: Points, size: float, lengths: Lengths | None) -> None:
        m = points.shape[1]
        route = dealing.route(points.shape[1])
        self.points = points
        self.size = size
        self.word = []
        if size != 1:
            reach = np.full(m, np.abs(points).max() or size)
            self.word = units.scaling(size / reach, reach) if reach[0] != size else []
            lengths = None if lengths is None else lengths / reach
        self._append(units.normalising(_box(self._replay(), lengths)))
        cloud = _box(self._replay())
        lift = dealing.distance(route, cloud.scale.max()) * route.up
        self._append(units.translation(lift - cloud.centre, np.ones(m)))
        lower, upper, _ = enclose_flow(words.control(five_fields(m), self.word), points, 8192)
        self.x = (lower + upper) / (2 * size)
        self.noise = np.abs(self._replay() - self.x).max()
        self.order = dealing.peel(self.x, route)

    def _replay(self) -> Points:
        return words.moved(self.word, self.points) / self.size

    def _append(self, word: Word) -> None:
        self.word += words.in_units(word, self.size)


def controls(
    fields: VectorFields, x: Points, y: Points, watch: Callable[[], None], own_units: bool = True
) -> Iterator[Control]:
    """Controls that take the distinct points x to y in exact arithmetic, the likeliest to survive
    rounding first. They are not yet verified."""
    n, m = x.shape
    route = dealing.route(x.shape[1])
    if (x == y).all():
        yield words.control(fields, [])
        return
    size = (
        1.0 if fields.radius == math.inf else SHRINK * 2.0 ** math.floor(math.log2(fields.radius))
    )
    lengths = own_lengths(x, y) if own_units else None
    sources = End(x, size, lengths)
    targets = End(y, size, lengths)

    # The turn between the two dealings makes the second height a new one, far from xᵐ.
    walk = route.walk if m > 2 else turns.Walk.of([Letter(V2, 1.0)], m)
    normals = walk.maps[:, -1] / np.linalg.norm(walk.maps[:, -1], axis=1, keepdims=True)
    place = int(np.abs(normals[:, -1]).argmin())
    turn = walk.maps[place]
    depths = [
        np.linspace(1, -1, n)[np.argsort(end.order.rows)] * (n > 1) for end in (sources, targets)
    ]
    stack = np.transpose(depths) @ np.linalg.pinv([np.eye(m)[-1], turn[-1]]).T
    near, far = (
        -dealing.distance(route, np.abs(s).max()) * route.up for s in (stack, stack @ turn.T)
    )
    shift = units.translation(far - turn @ near, np.ones(m))
    middle = walk.between(0, place) + shift

    room = 2 / max(n - 1, 2)
    extent = np.abs(np.vstack([sources.x, targets.x])).max()
    rounding = EPS * extent * math.sqrt(4 * n * (8 * m + len(route.walk.word)))
    for caution in CAUTION:
        # With little caution, only the true flow is meant to land.
        noise = caution * rounding + 3 * sources.noise * (caution > 0.1)
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                second = dealing.Dealer(
                    targets.x, stack @ turn.T + far, targets.order, room, noise, watch
                )
                outwards, meeting = second.solve(room / 20)
                goals = words.moved(words.inverse(middle), meeting)
                first = dealing.Dealer(sources.x, goals, sources.order, room, noise, watch)
                inwards, _ = first.solve(0)
        except (FloatingPointError, ZeroDivisionError):
            continue
        dealt = words.in_units(inwards + middle + words.inverse(outwards), size)
        yield words.control(fields, sources.word + dealt + words.inverse(targets.word))


def applies(fields: VectorFields) -> bool:
    """Whether these are the five fields, with or without a cutoff."""
    cutoff = None if fields.radius == math.inf else fields.radius
    return fields.m >= 2 and len(fields) == 5 and fields == five_fields(fields.m, cutoff)


def suits(fields: VectorFields, x: Points, y: Points) -> bool:
    """Whether the construction is known to be quick and reliable for such data."""
    reach = np.linalg.norm(np.vstack([x, y]), axis=1).max()
    return fields.m <= RELIABLE_DIMENSION and CLEARANCE * reach <= fields.radius


def solve(fields: VectorFields, goal: Goal, deadline: float) -> Outcome:
    """The first control that lands, truly and in float64 too, or else the nearest. Half a dealing
    is of no use, so a budget that ends too soon is a refusal."""
    x = goal.x
    y = goal.y
    require_size(x.size, "the explicit control's stacked state", MAX_STATE)
    require_size(fields.m, "a point of the explicit control", MAX_DIMENSION, "coordinates")
    work = f"the explicit control of {len(x)} points"
    found = []
    try:
        building = watching(deadline, f"{work} was built")
        for control in controls(fields, x, y, building, goal.own_units):
            # The closed form is quick, so it picks the candidates that are worth verifying first.
            misses = np.abs(np.asarray(flow(_uncut(control), x)) - y).max(0)
            found.append((np.nan_to_num(misses, nan=np.inf, posinf=np.inf), control))
            if (found[-1][0] <= AMPLE * goal.aim).all():
                break
    except OutOfTime:
        if not found:
            raise
    best = None
    watch = watching(max(deadline, time.monotonic()) + GRACE, f"{work} was verified")
    for rounded, control in sorted(found, key=lambda entry: Landing(entry[0], goal.aim).excess):
        verified = (
            measure_landing(Transport(control), x, y, goal.tolerance, watch),
            control,
            rounded,
        )
        best = min(best or verified, verified, key=lambda entry: entry[0].excess)
        if best[0].landed or time.monotonic() > deadline:
            break
    if best is None or _is_useless(*best, goal):
        _refuse_close_pair(x, y)
    if best is None or not np.isfinite(best[0].misses).all():
        raise ReluodeError(
            f"no explicit control for these {len(x)} points in dimension {fields.m} survives "
            "rounding in float64" + ", inside the cutoff" * (fields.radius < math.inf)
        )
    return Transport(best[1]), best[0], stretch(flow_jacobians(_uncut(best[1]), x))


def _uncut(control: Control) -> Control:
    return control.replace(field=five_fields(control.dimension))


def _is_useless(landing: Landing, control: Control, rounded: Lengths, goal: Goal) -> bool:
    """Whether the true flow misses, or float64 misses by far."""
    allowed = landing.allowed
    if goal.tolerance is not None:
        # A tolerance below the usual one can be missed without any fault of the points.
        usual = tolerance_of(Transport(_uncut(control)), goal.x, goal.y, None)
        allowed = np.maximum(allowed, usual)
    return bool((landing.misses > allowed).any() or (rounded > USELESS * allowed).any())


def _refuse_close_pair(x: Points, y: Points) -> None:
    for name, points in ("sources", x), ("targets", y):
        distance, rows = _closest(_box(points).standard(points))
        if distance < CLOSE:
            raise RowError(
                rows,
                f"these {name} are only {distance:.2g} of their half range apart, which is "
                "too close for float64; drop one of them, or any outlier that widens the range",
            )
