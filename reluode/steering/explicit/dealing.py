"""Dealing: taking points one at a time off a cloud, and laying them at their goals in a stack.

V₅ for time t, V₄ for time s and V₅ for time −t together are the shear x¹ ↦ x¹ + s h²/(1 − th),
where h = xᵐ is the height. A few such shears, with poles just beyond the highest or lowest point,
add up to a *move*: that point goes any distance along e₁, and the others hardly stir. A turn before
the move, undone after it, gives other heights and another direction. The manual has the proof.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode.fields.affine.five import V2, V4, V5
from reluode.steering import words
from reluode.steering.projective import turns
from reluode.steering.words import Letter, Word

Heights = Float[np.ndarray, " N"]
Vectors = Float[np.ndarray, "n m"]

# A deal's first move may follow any of these flows along V₂. They are irregular, to part ties.
SLANTS = np.sqrt(np.linspace(0.17, 0.97, 16)) * np.resize([1, -1], 16)
# A move may stir the other points by this share of the gap that must stay open.
STIRRING = 0.03
# A point counts as distant beyond this many such gaps.
DISTANT = 5
MAX_POLES = 6  # Each pole costs two layers, and more of them cancel each other's digits.
TINY = 1e-300  # This keeps a move that stirs no other point from dividing by 0.
LEAST_ROOM = 10  # A narrow gap cuts a first move's room by at most this factor.
CLEARANCE = 0.5  # The origin, where no shear moves anything, is this far outside a cloud.

# Rounds go on while each leaves less than this share of the last one's miss, up to a limit.
PROGRESS = 0.9
MAX_ROUNDS = 40

# Walks of these many steps for each dimension are tried in turn, since a longer one costs layers.
WALK_STEPS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24])
TRIALS = 30  # So many random changes for each dimension improve the places on a walk.
GOOD_EFFORT_POWER = 4  # A route whose effort is below this power of the dimension is good enough.

# A loop's width is chosen among these, which run in both senses from 1 to about 5·10⁶.
LOOP_WIDTHS = np.outer(1.3 ** np.arange(60), [1, -1]).ravel()
HEADROOM = 1.5  # At a loop's corners, its point is this many times as high or low as any other.


class Route(NamedTuple):
    """The frames of a deal's moves. The first is a slant from the end of the walk. The others
    stand at `places` on the walk, the last at its start. In each frame, `normals` measure the
    heights and a move follows `directions`. The cloud lies along `up` from the origin."""

    walk: turns.Walk
    places: list[int]
    slants: Float[np.ndarray, " n"]
    slant_normals: Vectors
    slant_directions: Vectors
    up: Float[np.ndarray, " m"]

    @property
    def normals(self) -> Vectors:
        return self.walk.maps[self.places, -1]

    @property
    def directions(self) -> Vectors:
        return self.walk.backs[self.places, :, 0]


@functools.cache
def route(m: int) -> Route:
    """The plane needs no walk. Beyond it, walks get longer until one has good places for frames."""
    if m == 2:
        return _route(turns.Walk.of([], m), SLANTS)
    rng = np.random.default_rng(m)
    found = []
    for steps in m * WALK_STEPS:
        walk = turns.walk(m, int(steps))
        end = len(walk.word)
        evenly = np.linspace(end, 0, m + 1)[1:].astype(int).tolist()
        best = _route(walk, SLANTS / m)._replace(places=evenly)
        least = _effort(best)
        for j in rng.integers(m - 1, size=TRIALS * m):
            # Frame j moves to a random place between its neighbours.
            limits = [end, *best.places]
            places = best.places.copy()
            places[j] = int(rng.integers(limits[j + 2] + 1, limits[j]))
            trial = best._replace(places=places)
            effort = _effort(trial)
            if effort < least:
                best = trial
                least = effort
        found.append((least, best))
        if least < m**GOOD_EFFORT_POWER:
            break
    return min(found, key=lambda entry: entry[0])[1]


def _route(walk: turns.Walk, slants: Float[np.ndarray, " n"]) -> Route:
    m = walk.maps.shape[-1]
    normals = np.array([words.matrix(Letter(V2, t), m)[-1] for t in slants]) @ walk.maps[-1]
    directions = np.array([words.matrix(Letter(V2, -t), m)[:, 0] for t in slants])
    up = walk.maps[-1, -1] / np.linalg.norm(walk.maps[-1, -1]) + np.eye(m)[-1]
    return Route(walk, [0], slants, normals, directions @ walk.backs[-1].T, up / up[-1])


@np.errstate(divide="ignore")
def _effort(route: Route) -> float:
    """Roughly how far, in units of the data, a deal along this route has to carry its point."""
    normals = route.normals[:-1]
    directions = route.directions
    # After a slanted move of length 1, the other moves close a loop with these lengths.
    lengths = -route.slant_directions @ np.linalg.pinv(directions)
    moves = np.hstack([route.slant_directions[:, None], (lengths[..., None] * directions)[:, :-1]])
    corners = np.cumsum(moves, 1)
    heights = np.abs((corners[:, :-1] * normals).sum(-1)) / np.abs(normals).sum(-1)
    rise = (route.slant_normals @ route.up / np.abs(route.slant_normals).sum(1)).min().clip(0)
    lever = (np.abs(corners).max((1, 2)) / heights.min(1)).max()
    return float(lever * np.linalg.cond(directions) / rise)


def distance(route: Route, size: float) -> float:
    """How far along `up` a cloud of this half width must lie, and a stack as far the other way,
    for the origin to part them in every first and last move."""
    normals = np.vstack([route.slant_normals, route.normals[-1]])
    return float((size + CLEARANCE) * (np.abs(normals).sum(1) / (normals @ route.up)).max())


class Order(NamedTuple):
    """Deal k takes the point `rows[k]`, the highest by `gaps[k]` under some slant."""

    rows: Int[np.ndarray, " N"]
    gaps: Float[np.ndarray, " N"]


def peel(x: Points, route: Route) -> Order:
    """An order for the deals. Each takes the slant under which its point stands out most."""
    sizes = np.linalg.norm(route.slant_normals, axis=1)
    heights = route.slant_normals @ x.T / sizes[:, None]
    # Each slant ranks the points once, and then only drops those that have been dealt.
    rankings = np.argsort(heights, 1).tolist()
    dealt = np.zeros(len(x), bool)
    rows = []
    leads = []
    for _ in range(len(x) - 1):
        for ranking in rankings:
            while dealt[ranking[-1]]:
                ranking.pop()
            while dealt[ranking[-2]]:
                del ranking[-2]
        gaps = [h[r[-1]] - h[r[-2]] for h, r in zip(heights, rankings, strict=True)]
        slant = int(np.argmax(gaps))
        rows.append(rankings[slant][-1])
        leads.append(gaps[slant])
        dealt[rows[-1]] = True
    # The last point has none below it, so any gap will do.
    return Order(np.array([*rows, dealt.argmin()]), np.array([*leads, 1.0]))


class Poles(NamedTuple):
    """`number` poles, at 1, 2, … times `spacing` beyond a point. `side` is 1 above and −1 below."""

    side: int
    number: int
    spacing: float


def choose_poles(h: Heights, row: int, length: float, room: float, noise: float) -> Poles:
    """The fewest poles that move one point this far, and stir the rest by a share of `room`.

    A height that is off by `noise` changes the move by length·(noise/spacing)²/2. That must stay
    below the noise, or it would grow from move to move. Each further pole allows a wider spacing.
    """
    side = 1 if h[row] > 0 else -1
    others = np.delete(h, row)
    below = side * (h[row] - others)
    if not (below > 0).all():
        raise FloatingPointError("the point is no longer the highest or the lowest")
    nearest = min(below.min(initial=np.inf), abs(h[row]))
    length = max(abs(length), room)
    allowed = STIRRING * min(room, nearest)
    # Every move stirs the distant points alike, and that adds up, so they count for more.
    weights = (others / h[row]) ** 2 * np.maximum(below / (DISTANT * room), 1)
    for count in range(2, MAX_POLES + 1):
        # With poles at e, 2e, … ke, a point at the depth d moves by about k!·H_k·(e/d)ᵏ⁻¹ of the
        # length, where H_k is the harmonic number.
        factor = math.factorial(count) * sum(1 / j for j in range(1, count + 1))
        reach = (weights / below ** (count - 1)).max(initial=0)
        spacing = (allowed / (length * factor * reach + TINY)) ** (1 / (count - 1))
        spacing = min(spacing, nearest / (2 * count))  # The last pole stays within half the gap.
        if spacing >= math.sqrt(length * noise):
            break
    return Poles(side, count, spacing)


def move(h: Heights, row: int, length: float, poles: Poles) -> tuple[Word, Heights]:
    """The word of a move, and how far it takes each point.

    With d the depth below the point and e_j the poles' distances from it, the displacement is
    h²(A·d + B)/Π(d + e_j). A and B give it the value `length` and the slope 0 at the point.
    """
    top = float(h[row])
    side = poles.side
    times = [1 / (top + side * poles.spacing * j) for j in range(1, poles.number + 1)]
    # Every distance shares the rounding of the first, just as in a replay of the layers.
    first = 1 - times[0] * top
    distances = [(first - (t - times[0]) * top) / abs(t) for t in times]
    if not (distances[0] > 0 and len(set(times)) == len(times)):
        raise FloatingPointError("the poles are closer than rounding")
    b = length * math.prod(distances) / top**2
    a = b * (sum(1 / e for e in distances) + 2 * side / top)
    # Each partial fraction of the displacement is one shear.
    word = []
    before = 0.0
    for t, e in zip(times, distances, strict=True):
        residue = (b - a * e) / math.prod(other - e for other in distances if other != e)
        word += [Letter(V5, t - before), Letter(V4, abs(t) * residue)]
        before = t
    depth = side * (top - h)
    shifts = h * h * (a * depth + b) / math.prod(depth + e for e in distances)
    return [*word, Letter(V5, -before)], shifts


class Round(NamedTuple):
    """The word of all the deals, where it leaves the points, and their largest miss."""

    word: Word
    ends: Points
    miss: float


class Dealer:
    """Deals that take the points x to goals whose heights xᵐ fall, `room` apart, in this order.

    `noise` is the error that a float64 replay is taken to have in its points. `watch` is called
    before each deal, and may raise to end the work.
    """

    def __init__(
        self,
        x: Points,
        goals: Points,
        order: Order,
        room: float,
        noise: float,
        watch: Callable[[], None],
    ) -> None:
        self.start = x
        self.goals = goals
        self.order = order
        self.room = room
        self.noise = noise
        self.watch = watch
        self.route = route(x.shape[1])
        # The first round makes these choices. Later rounds keep them, so the deals vary smoothly.
        self.aims = goals.copy()
        self.slants: dict[int, int] = {}
        self.loops: dict[int, float] = {}
        self.poles: dict[tuple[int, int], Poles] = {}

    def solve(self, tolerance: float) -> tuple[Word, Points]:
        """The deals, and where they leave the points. The little that later moves stir a point is
        nearly the same in every round, so each round aims off by the last one's miss."""
        best = self._round()
        for _ in range(MAX_ROUNDS - 1):
            if best.miss <= tolerance:
                break
            self.aims -= best.ends - self.goals
            trial = self._round()
            if not trial.miss < PROGRESS * best.miss:
                break
            best = trial
        return best.word, best.ends

    def _round(self) -> Round:
        x = self.start.T.copy()
        word = []
        for k in range(len(self.order.rows)):
            self.watch()
            word += self._deal(k, x)
        return Round(word, x.T, np.abs(x.T - self.goals).max())

    def _deal(self, k: int, x: Float[np.ndarray, "m N"]) -> Word:
        """The word of deal k, which moves the points x in place. It goes out to the end of the
        walk, and makes its moves on the way back."""
        route = self.route
        walk = route.walk
        row = self.order.rows[k]
        if k not in self.slants:
            self._adapt(k, x)
        slant = self.slants[k]
        normals = np.vstack([route.slant_normals[slant], route.normals])
        directions = np.vstack([route.slant_directions[slant], route.directions])
        lengths = self._lengths(k, x, row, normals, directions)
        # A frame magnifies errors by this much, and the roundings along the walk add up at random.
        magnification = np.abs(directions).max(1) * np.abs(normals).sum(1)
        noise = self.noise + EPS * np.abs(lengths * magnification).max() * len(walk.word) ** 0.5
        turn = [Letter(V2, route.slants[slant])]
        places = [len(walk.word), *route.places, route.places[-1]]
        word = walk.word + turn
        for j, length in enumerate(lengths.tolist()):
            h = normals[j] @ x
            if (k, j) not in self.poles:
                # The first move must also keep open the gaps that later deals rely on.
                gap = self.order.gaps[k:].min() if j == 0 else np.inf
                room = np.clip(gap, self.room / LEAST_ROOM, self.room) / np.abs(directions[j]).max()
                self.poles[k, j] = choose_poles(h, row, length, room, noise * magnification[j])
            layers, shifts = move(h, row, length, self.poles[k, j])
            x += directions[j, :, None] * shifts
            word += layers
            if j == 0:
                word += words.inverse(turn)
            word += walk.between(places[j], places[j + 1])
        return word

    def _adapt(self, k: int, x: Float[np.ndarray, "m N"]) -> None:
        """Choose a deal's slant and its depth for the points as earlier deals have stirred them."""
        row = self.order.rows[k]
        normals = self.route.slant_normals
        heights = normals @ x / np.linalg.norm(normals, axis=1, keepdims=True)
        leads = heights[:, row] - np.delete(heights, row, 1).max(1, initial=0)
        self.slants[k] = int(leads.argmax())
        if k > 0:
            last = self.order.rows[k - 1]
            self.aims[row, -1] += x[-1, last] - self.goals[last, -1]

    def _lengths(
        self, k: int, x: Float[np.ndarray, "m N"], row: int, normals: Vectors, directions: Vectors
    ) -> Float[np.ndarray, " moves"]:
        """The lengths of the moves that take a point to its aim.

        Beyond the plane there is one move more than that needs. The spare one opens a loop, which
        is made just wide enough for the point to be the highest or lowest at every corner.
        """
        m = len(x)
        way = self.aims[row] - x[:, row]
        if m == 2:
            return np.linalg.solve(directions.T, way)
        direct, loop = np.linalg.solve(directions[1:].T, np.c_[way, -directions[0]]).T
        direct = np.append(0, direct)
        loop = np.append(1, loop)
        if k not in self.loops:
            lengths = direct + LOOP_WIDTHS[:, None] * loop
            corners = x[:, row] + np.cumsum(lengths[:, :-2, None] * directions[:-2], 1)
            heights = (corners * normals[1:-1]).sum(-1)
            rest = normals[1:-1] @ x
            clear = (np.abs(heights) > HEADROOM * np.abs(rest).max(1)).all(1)
            longest = np.where(clear, np.abs(lengths).max(1), np.inf)
            self.loops[k] = LOOP_WIDTHS[longest.argmin()]
        return direct + self.loops[k] * loop
