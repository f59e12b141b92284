"""A run of ReLU neurons with parallel hyperplanes, as one table.

Neurons whose normals are a or −a read only the height h = a·x, and change it by an increasing,
piecewise-linear map. So whatever their order and their w, together they move a point by a
piecewise-linear function of its first height, and one search finds the piece. Unlike the shears of
`ridges`, they do not commute, and they change volumes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._backend.products import contract
from reluode._base.floats import Numbers, accurate_dot, backend, is_traced, safe_norm, while_loop
from reluode._base.special import exprel
from reluode.fields.base import Durations, Params, State
from reluode.fields.neural.ridges import moving_neurons

# Tables pay for a control of at least so many neurons, whose runs have this mean length.
LEAST_NEURONS = 32
LEAST_MEAN_RUN = 4
# A table takes time quadratic in its length, so longer runs are cut. Under a trace every table has
# the greatest length, and is built at each call, which pays only for so many points.
LONGEST = 1023
LONGEST_TRACED = 127
LEAST_POINTS_TRACED = 1024
Moved = tuple[State, Float[Array, " N"]]


class Oriented(NamedTuple):
    """Neurons that act on one `side` (±1) of a `threshold` of the height normal·x.

    There, each multiplies the distance from the threshold by exp(`exponent`), and moves the point
    along the hyperplane by that distance times `across`. A step of `unit` adds 1 to the height.
    """

    normal: Float[Numbers, "n d"]
    unit: Float[Numbers, "n d"]
    side: Float[Numbers, " n"]
    threshold: Float[Numbers, " n"]
    exponent: Float[Numbers, " n"]
    across: Float[Numbers, "n d"]


class Pieces(NamedTuple):
    """A piece holds the heights h up to its `top`. It takes a point to its projection on the
    hyperplane h = 0, plus value + slope·(h − anchor)."""

    top: Float[Numbers, " pieces"]
    anchor: Float[Numbers, " pieces"]
    log_det: Float[Numbers, " pieces"]
    value: Float[Numbers, "pieces d"]
    slope: Float[Numbers, "pieces d"]


class Tables(NamedTuple):
    """The pieces of all the runs in one list, and for each run its first and last piece."""

    pieces: Pieces
    normal: Float[Numbers, "runs d"]
    unit: Float[Numbers, "runs d"]
    first: Int[Numbers, " runs"]
    last: Int[Numbers, " runs"]


def orientation(a: Float[Numbers, "... d"]) -> Float[Numbers, "..."]:
    """The sign of each normal's first nonzero entry, which tells a from −a."""
    xp, a = backend(a)
    leading = xp.take_along_axis(a, (a != 0).argmax(-1)[..., None], -1)[..., 0]
    return xp.where(leading < 0, -1, 1).astype(a.dtype)


def _oriented(w: Numbers, a: Numbers, b: Numbers, times: Numbers) -> Oriented:
    xp, side = backend(orientation(a), w, b, times)[:2]
    normal = side[:, None] * a
    exponent = accurate_dot(a, w)[0] * times
    length = xp.where(a.any(1), safe_norm(a, -1), 1)[:, None]
    unit = normal / length / length
    move = w * (times * exprel(exponent))[:, None]
    across = move - (move * normal).sum(1, keepdims=True) * unit
    return Oriented(normal, unit, side, -side * b, exponent, across)


def _starts(w: Numbers, a: Numbers, longest: int) -> Bool[Numbers, " n"]:
    """Which of the neurons that move something begin a run."""
    xp, w, normal = backend(w, orientation(a)[:, None] * a)
    index = xp.arange(len(w))
    turns = xp.append(True, (normal[1:] != normal[:-1]).any(1))
    return ((index - _running_max(index * turns)) % longest == 0) & w.any(1)


def _running_max(values: Numbers) -> Numbers:
    return jax.lax.cummax(values) if is_traced(values) else np.maximum.accumulate(values)


def _pay(starts: Bool[Numbers, " n"], exponent: Float[Numbers, " n"]) -> Bool[Numbers, ""]:
    """Whether the runs are long, change the height, and have slopes that cannot overflow."""
    xp, starts, sizes = backend(starts, abs(exponent))
    total = xp.cumsum(sizes)
    before = xp.where(starts, total - sizes, 0)
    within = total - _running_max(before)
    finite = within.max() < 0.8 * np.log(xp.finfo(sizes.dtype).max)
    return finite & starts.any() & (LEAST_MEAN_RUN * starts.sum() <= (sizes != 0).sum())


def _pieces(run: Oriented, count: Int[Numbers, ""] | int) -> Pieces:
    """The table of one run. Neurons after the first `count` must move nothing."""
    xp, _, unit, side, threshold, exponent, across = backend(*run)
    index = xp.arange(len(side))

    def scaled(j: Numbers, heights: Numbers, sign: int) -> Numbers:
        """The heights after neuron j, or with the sign −1 before it."""
        beyond = heights - threshold[j]
        return xp.where(
            side[j] * beyond > 0, threshold[j] + beyond * xp.exp(sign * exponent[j]), heights
        )

    # A neuron's knot is the first height that the earlier neurons take to its threshold.
    def undo(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        j, knots = state
        return j - 1, xp.where(index > j, scaled(j, knots, -1), knots)

    knots = while_loop(xp, lambda state: state[0] >= 0, undo, (count - 1, threshold))[1]
    ordered = xp.sort(knots)
    bottom = xp.append(-xp.inf, ordered)
    top = xp.append(ordered, xp.inf)
    active = (bottom[:, None] >= knots[None]) == (side[None] > 0)  # It is [pieces, neurons].
    exponents = xp.where(active, exponent[None], 0)
    log_det = exponents.sum(1)
    # These are the slopes of each neuron's σ(s) in the first height.
    rates = active * side[None] * xp.exp(xp.cumsum(exponents, 1) - exponents)
    product = functools.partial(xp.matmul, **({} if xp is np else {"precision": "highest"}))
    slope = product(rates, across) + xp.exp(log_det)[:, None] * unit[:1]

    # Values are summed outwards from near 0, so that far knots cost the near pieces no digits.
    origin = xp.clip(0, ordered[0], ordered[-1])
    anchor = xp.clip(origin, bottom, top)

    def lengths(heights: Numbers) -> Numbers:
        """How much of each piece lies between the origin and each height, with a sign."""
        return xp.clip(heights[:, None], bottom[None], top[None]) - anchor[None]

    reach = -(lengths(knots) * rates.T).sum(1)
    # Summing the neurons' changes to the height would lose a strong contraction to cancellation.
    start: tuple[Numbers, Numbers] = 0 * count, origin
    height = while_loop(xp, lambda s: s[0] < count, lambda s: (s[0] + 1, scaled(*s, 1)), start)[1]
    value = (height * unit[0] + product(reach, across))[None] + product(lengths(anchor), slope)
    return Pieces(top, anchor, log_det, value, slope)


def _advance(tables: Tables, depth: int, k: Int[Array, ""] | int, moved: Moved) -> Moved:
    """Run k, which has at most 2 to the `depth` pieces."""
    x, total = moved
    pieces = tables.pieces
    h = contract(tables.normal[k][None], x)[0]

    def at(table: Array, piece: Array) -> Array:
        return table.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def halve(i: Array, piece: Array) -> Array:
        step = (2 ** (depth - 1) >> i).astype(piece.dtype)
        probe = jnp.minimum(piece + step - 1, tables.last[k])
        return jnp.where(at(pieces.top, probe) < jax.lax.stop_gradient(h), piece + step, piece)

    piece = jax.lax.fori_loop(0, depth, halve, jnp.full(h.shape, tables.first[k]))
    image = (
        at(pieces.value, piece).T + at(pieces.slope, piece).T * (h - at(pieces.anchor, piece))[None]
    )
    # Adding a displacement would lose a strong contraction to cancellation. The height is taken
    # anew so that reverse mode, too, cancels the old one before it adds the new.
    projection = x - tables.unit[k][:, None] * contract(tables.normal[k][None], x)
    return projection + image, total + at(pieces.log_det, piece)


def through(tables: Tables, depth: int, x: State) -> Moved:
    """The points after all the runs, and the log-determinant at each."""
    tables = jax.tree.map(jnp.asarray, tables)
    step = functools.partial(_advance, tables, depth)
    return jax.lax.fori_loop(0, len(tables.first), step, (x, 0 * x[0]))


def tabulate(params: Params, durations: Durations) -> tuple[Tables, int] | None:
    """The tables of layers that have a closed form and the depth of their search, if they pay.

    The last few answers are kept under the layers' values, so no edit can leave one stale.
    """
    if params["b"].size < LEAST_NEURONS:
        return None
    arrays = [np.asarray(v) for v in (params["w"], params["a"], params["b"], durations)]
    heads = np.abs(arrays[1]).reshape(params["b"].size, -1)[:, 0]
    # This settles the usual case at once, in which every neuron has a normal of its own.
    if 2 * np.count_nonzero(heads[1:] != heads[:-1]) > len(heads):
        return None
    return _tabulate(*((v.tobytes(), v.dtype, v.shape) for v in arrays))


@functools.lru_cache(8)
@np.errstate(over="ignore", invalid="ignore")
def _tabulate(*stored: tuple[bytes, np.dtype, tuple[int, ...]]) -> tuple[Tables, int] | None:
    w, a, b, times = (np.frombuffer(v, dtype).reshape(shape) for v, dtype, shape in stored)
    dtype = w.dtype
    moving = moving_neurons({"w": w, "a": a, "b": b}, times)  # type: ignore[dict-item, arg-type]
    w, a, b, times = (v.astype(np.float64) for v in moving)
    if not len(w):
        return None
    neurons = _oriented(w, a, b, times)
    starts = _starts(w, a, LONGEST)
    if not _pay(starts, neurons.exponent.astype(dtype)):
        return None
    begins = np.flatnonzero(starts)
    counts = np.diff(begins, append=len(w))
    each = [
        _pieces(Oriented(*(v[begin : begin + count] for v in neurons)), count)
        for begin, count in zip(begins, counts, strict=True)
    ]
    first = (begins + np.arange(len(begins))).astype(np.int32)
    pieces = Pieces(*map(np.concatenate, zip(*each, strict=True)))
    last = first + counts.astype(np.int32)
    depth = int(counts.max()).bit_length()
    return Tables(pieces, neurons.normal[begins], neurons.unit[begins], first, last), depth


def pay_when_traced(params: Params, durations: Durations) -> Bool[Array, ""]:
    """Whether `through_traced` beats a scan over these layers."""
    w, a, _, times = moving_neurons(params, durations)
    return _pay(_starts(w, a, LONGEST_TRACED), accurate_dot(a, w)[0] * times)


def through_traced(params: Params, durations: Durations, x: State) -> Moved:
    """`through` for traced layers, whose tables the program builds. It has no derivative."""
    w, a, b, times = moving_neurons(params, durations)
    neurons = _oriented(w, a, b, times)
    starts = _starts(w, a, LONGEST_TRACED)
    begins = jnp.flatnonzero(starts, size=len(w) + 1, fill_value=w.any(1).sum())
    index = jnp.arange(LONGEST_TRACED)
    ends = jnp.array([[0], [LONGEST_TRACED]], jnp.int32)

    def advance(k: Int[Array, ""], moved: Moved) -> Moved:
        # Shapes are fixed, so idle copies of its first neuron fill up the run.
        count = begins[k + 1] - begins[k]
        inside = index < count
        run = Oriented(*(v[begins[k] + inside * index] for v in neurons))
        run = run._replace(exponent=inside * run.exponent, across=inside[:, None] * run.across)
        tables = Tables(_pieces(run, count), run.normal, run.unit, *ends)
        return _advance(tables, LONGEST_TRACED.bit_length(), 0, moved)

    return jax.lax.fori_loop(0, starts.sum(), advance, (x, 0 * x[0]))
