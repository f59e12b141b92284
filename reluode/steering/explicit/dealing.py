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
from reluode.steering import words
from reluode.steering.projective import turns
from reluode.steering.words import V2, V4, V5, Letter, Word

Heights = Float[np.ndarray, " N"]
Vectors = Float[np.ndarray, "n m"]

# A deal's first move may follow any of these flows along V₂. They are irregular, to part ties.
SLANTS = np.sqrt(np.linspace(0.17, 0.97, 16)) * np.resize([1, -1], 16)
# A move may stir the other points by this share of the gap that must stay open.
STIRRING = 0.03
# A point counts as distant beyond this many such gaps.
DISTANT = 5
MAX_POLES = 6
MAX_ROUNDS = 40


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
    for steps in m * np.array([1, 2, 3, 4, 6, 8, 12, 16, 24]):
        best = _route(turns.walk(m, int(steps)), SLANTS / m)
        end = 2 * steps
        best = best._replace(places=np.linspace(end, 0, m + 1)[1:].astype(int).tolist())
        least = _effort(best)
        for j in rng.integers(m - 1, size=30 * m):
            limits = [end, *best.places]
            place = int(rng.integers(limits[j + 2] + 1, limits[j]))
            trial = best._replace(places=[*best.places[:j], place, *best.places[j + 1 :]])
            if (effort := _effort(trial)) < least:
                best = trial
                least = effort
        found.append((least, best))
        if least < m**4:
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
    return float((size + 0.5) * (np.abs(normals).sum(1) / (normals @ route.up)).max())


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
    deals = []
    for _ in range(len(x) - 1):
        for ranking in rankings:
            while dealt[ranking[-1]]:
                ranking.pop()
            while dealt[ranking[-2]]:
                del ranking[-2]
        gaps = [h[r[-1]] - h[r[-2]] for h, r in zip(heights, rankings, strict=True)]
        slant = int(np.argmax(gaps))
        deals.append((rankings[slant][-1], gaps[slant]))
        dealt[deals[-1][0]] = True
    return Order(*map(np.array, zip(*deals, (dealt.argmin(), 1.0), strict=True)))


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
        factor = math.factorial(count) * sum(1 / j for j in range(1, count + 1))
        reach = (weights / below ** (count - 1)).max(initial=0)
        spacing = (allowed / (length * factor * reach + 1e-300)) ** (1 / (count - 1))
        spacing = min(spacing, nearest / (2 * count))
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
    word = []
    before = 0.0
    for t, e in zip(times, distances, strict=True):
        residue = (b - a * e) / math.prod(other - e for other in distances if other != e)
        word += [Letter(V5, t - before), Letter(V4, abs(t) * residue)]
        before = t
    depth = side * (top - h)
    shifts = h * h * (a * depth + b) / math.prod(depth + e for e in distances)
    return [*word, Letter(V5, -before)], shifts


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
        best: tuple[float, Word, Points] | None = None
        for _ in range(MAX_ROUNDS):
            word, ends = self._round()
            miss = np.abs(ends - self.goals).max()
            if best is not None and not miss < 0.9 * best[0]:
                break
            best = miss, word, ends
            if miss <= tolerance:
                break
            self.aims -= ends - self.goals
        assert best is not None
        return best[1:]

    def _round(self) -> tuple[Word, Points]:
        x = self.start.T.copy()
        route = self.route
        word = []
        places = [len(route.walk.word), *route.places]
        for k, row in enumerate(self.order.rows):
            self.watch()
            if k not in self.slants:
                self._adapt(k, x)
            slant = self.slants[k]
            normals = np.vstack([route.slant_normals[slant], route.normals])
            directions = np.vstack([route.slant_directions[slant], route.directions])
            lengths = self._lengths(k, x, row, normals, directions)
            scale = np.abs(directions).max(1) * np.abs(normals).sum(1)
            noise = self.noise + EPS * np.abs(lengths * scale).max() * len(route.walk.word) ** 0.5
            turn = Letter(V2, route.slants[slant])
            word += [*route.walk.word, turn]
            for j, length in enumerate(lengths.tolist()):
                h = normals[j] @ x
                if (k, j) not in self.poles:
                    # The first move must also keep open the gaps that later deals rely on.
                    gap = self.order.gaps[k:].min() if j == 0 else np.inf
                    room = np.clip(gap, self.room / 10, self.room) / np.abs(directions[j]).max()
                    self.poles[k, j] = choose_poles(h, row, length, room, noise * scale[j])
                layers, shifts = move(h, row, length, self.poles[k, j])
                x += directions[j, :, None] * shifts
                word += layers + words.inverse([turn] * (j == 0))
                word += route.walk.between(places[j], places[min(j + 1, len(lengths) - 1)])
        return word, x.T

    def _adapt(self, k: int, x: Float[np.ndarray, "m N"]) -> None:
        """Choose a deal's slant and its depth for the points as earlier deals have stirred them."""
        row = self.order.rows[k]
        last = self.order.rows[k - 1]
        normals = self.route.slant_normals
        heights = normals @ x / np.linalg.norm(normals, axis=1, keepdims=True)
        self.slants[k] = int(
            (heights[:, row] - np.delete(heights, row, 1).max(1, initial=0)).argmax()
        )
        self.aims[row, -1] += (x[-1, last] - self.goals[last, -1]) * (k > 0)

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
            widths = np.outer(1.3 ** np.arange(60), [1, -1]).ravel()
            lengths = direct + widths[:, None] * loop
            corners = x[:, row] + np.cumsum(lengths[:, :-2, None] * directions[:-2], 1)
            heights = (corners * normals[1:-1]).sum(-1)
            rest = normals[1:-1] @ x
            clear = (np.abs(heights) > 1.5 * np.abs(rest).max(1)).all(1)
            self.loops[k] = widths[np.where(clear, np.abs(lengths).max(1), np.inf).argmin()]
        return direct + self.loops[k] * loop
