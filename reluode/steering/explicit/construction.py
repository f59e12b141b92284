"""The explicit control of the five fields: both ends are dealt onto one stack, and meet there.

The sources are dealt in one order, each below the last. The targets are dealt in another, under
another height. The stack holds each point at the depths of both its turns, so the second dealing,
run backwards, takes it on to the targets.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from reluode._base.checks import Points, require_size
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import EPS
from reluode._base.scales import Units, half_ranges
from reluode.control import Control
from reluode.fields.affine.families import five_fields
from reluode.fields.affine.five import V2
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
from reluode.steering.words import Letter, Word
from reluode.verify.enclosure import enclose_flow
from reluode.verify.misses import measure_landing, tolerance_of

# Rounding is hard to foresee, so these multiples of the estimate are tried in turn.
CAUTION = (0.3, 30, 0.003)
# With less caution than this, only the true flow is meant to land, and not its float64 replay.
RECKLESS = 0.1
# A replay of the whole control may stray by this many times what that of the sources' word does.
STRAYING = 3
# For the estimate of rounding, a point has a deal in each of the two dealings, and a deal goes
# along the walk and back. Its moves take about this many letters for each dimension and way.
WALKS_PER_POINT = 4
LETTERS_PER_MOVE = 8
# The targets' dealing may miss the stack by the room divided by this, as the sources follow it.
STACK_ACCURACY = 20
# The words that prepare the ends are enclosed with up to this many bits, to float64's accuracy.
MOST_BITS = 8192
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
WORTHWHILE = 10  # Own units must part the two closest points by this factor more than one does.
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
    pays = _closest(x / thin)[0] > WORTHWHILE * _closest(x / even)[0]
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
        route = dealing.route(m)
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
        lower, upper, _ = enclose_flow(words.control(five_fields(m), self.word), points, MOST_BITS)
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
    route = dealing.route(m)
    if (x == y).all():
        yield words.control(fields, [])
        return
    size = 1.0
    if fields.radius < math.inf:
        size = SHRINK * 2.0 ** math.floor(math.log2(fields.radius))
    lengths = own_lengths(x, y) if own_units else None
    sources = End(x, size, lengths)
    targets = End(y, size, lengths)
    stack, middle = _meeting(sources.order, targets.order, route)

    room = 2 / max(n - 1, 2)  # The depths in the stack are spread over a length of 2.
    extent = np.abs(np.vstack([sources.x, targets.x])).max()
    letters = WALKS_PER_POINT * n * (LETTERS_PER_MOVE * m + len(route.walk.word))
    rounding = EPS * extent * math.sqrt(letters)
    for caution in CAUTION:
        noise = caution * rounding
        if caution > RECKLESS:
            noise += STRAYING * sources.noise
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                second = dealing.Dealer(targets.x, stack, targets.order, room, noise, watch)
                outwards, stacked = second.solve(room / STACK_ACCURACY)
                goals = words.moved(words.inverse(middle), stacked)
                first = dealing.Dealer(sources.x, goals, sources.order, room, noise, watch)
                inwards, _ = first.solve(0)
        except (FloatingPointError, ZeroDivisionError):
            continue
        dealt = words.in_units(inwards + middle + words.inverse(outwards), size)
        yield words.control(fields, sources.word + dealt + words.inverse(targets.word))


def _meeting(
    first: dealing.Order, second: dealing.Order, route: dealing.Route
) -> tuple[Points, Word]:
    """The stack as the second dealing lays it, and the word that takes it there from the first."""
    n = len(first.rows)
    m = len(route.up)
    # The turn between the two dealings makes the second height a new one, far from xᵐ.
    walk = route.walk if m > 2 else turns.Walk.of([Letter(V2, 1.0)], m)
    normals = walk.maps[:, -1] / np.linalg.norm(walk.maps[:, -1], axis=1, keepdims=True)
    place = int(np.abs(normals[:, -1]).argmin())
    turn = walk.maps[place]
    # Each point lies where its two heights are the depths at which the two dealings lay it.
    levels = np.linspace(1, -1, n) if n > 1 else np.zeros(1)
    depths = [levels[np.argsort(order.rows)] for order in (first, second)]
    stack = np.transpose(depths) @ np.linalg.pinv([np.eye(m)[-1], turn[-1]]).T
    turned = stack @ turn.T
    first_centre = -dealing.distance(route, np.abs(stack).max()) * route.up
    second_centre = -dealing.distance(route, np.abs(turned).max()) * route.up
    shift = units.translation(second_centre - turn @ first_centre, np.ones(m))
    return turned + second_centre, walk.between(0, place) + shift


def applies(fields: VectorFields) -> bool:
    """Whether these are the five fields, with or without a cutoff."""
    cutoff = None if fields.radius == math.inf else fields.radius
    return fields.m >= 2 and len(fields) == 5 and fields == five_fields(fields.m, cutoff)


def suits(fields: VectorFields, x: Points, y: Points) -> bool:
    """Whether the construction is known to be quick and reliable for such data."""
    reach = np.linalg.norm(np.vstack([x, y]), axis=1).max()
    return fields.m <= RELIABLE_DIMENSION and CLEARANCE * reach <= fields.radius


class Candidate(NamedTuple):
    """A control, and the largest miss in each coordinate of its float64 replay."""

    control: Control
    replayed: Lengths


def solve(fields: VectorFields, goal: Goal, deadline: float) -> Outcome:
    """The first control that lands, truly and in float64 too, or else the nearest. Half a dealing
    is of no use, so a budget that ends too soon is a refusal."""
    x = goal.x
    y = goal.y
    require_size(x.size, "the explicit control's stacked state", MAX_STATE)
    require_size(fields.m, "a point of the explicit control", MAX_DIMENSION, "coordinates")
    work = f"the explicit control of {len(x)} points"
    candidates = _candidates(fields, goal, watching(deadline, f"{work} was built"))
    watch = watching(max(deadline, time.monotonic()) + GRACE, f"{work} was verified")
    verified = []
    for candidate in candidates:
        landing = measure_landing(Transport(candidate.control), x, y, goal.tolerance, watch)
        verified.append((landing, candidate))
        landing, best = min(verified, key=lambda entry: entry[0].excess)
        if landing.landed or time.monotonic() > deadline:
            break
    if not verified or _is_useless(landing, best, goal):
        _refuse_close_pair(x, y)
    if not verified or not np.isfinite(landing.misses).all():
        where = ", inside the cutoff" if fields.radius < math.inf else ""
        raise ReluodeError(
            f"no explicit control for these {len(x)} points in dimension {fields.m} survives "
            f"rounding in float64{where}"
        )
    return Transport(best.control), landing, stretch(flow_jacobians(_uncut(best.control), x))


def _candidates(fields: VectorFields, goal: Goal, watch: Callable[[], None]) -> list[Candidate]:
    """The controls that were built in time, best first by their closed form, which is quick."""
    found = []
    try:
        for control in controls(fields, goal.x, goal.y, watch, goal.own_units):
            misses = np.abs(np.asarray(flow(_uncut(control), goal.x)) - goal.y).max(0)
            misses = np.nan_to_num(misses, nan=np.inf, posinf=np.inf)
            found.append(Candidate(control, misses))
            if (misses <= AMPLE * goal.aim).all():
                break
    except OutOfTime:
        if not found:
            raise
    return sorted(found, key=lambda candidate: Landing(candidate.replayed, goal.aim).excess)


def _uncut(control: Control) -> Control:
    return control.replace(field=five_fields(control.dimension))


def _is_useless(landing: Landing, candidate: Candidate, goal: Goal) -> bool:
    """Whether the true flow misses, or float64 misses by far."""
    allowed = landing.allowed
    if goal.tolerance is not None:
        # A tolerance below the usual one can be missed without any fault of the points.
        usual = tolerance_of(Transport(_uncut(candidate.control)), goal.x, goal.y, None)
        allowed = np.maximum(allowed, usual)
    return bool((landing.misses > allowed).any() or (candidate.replayed > USELESS * allowed).any())


def _refuse_close_pair(x: Points, y: Points) -> None:
    for name, points in ("sources", x), ("targets", y):
        distance, rows = _closest(_box(points).standard(points))
        if distance < CLOSE:
            raise RowError(
                rows,
                f"these {name} are only {distance:.2g} of their half range apart, which is "
                "too close for float64; drop one of them, or any outlier that widens the range",
            )
