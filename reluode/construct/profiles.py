"""Displacement profiles D(h) = Σ c_j σ(h − β_j), and the layers that realise them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._base.floats import round_bits
from reluode.construct.frames import Frame
from reluode.control import Control
from reluode.fields import RELU
from reluode.flows import exprel

REACH = 2  # first knots sit this many data ranges outside the data, so that new points are moved


class Draft(NamedTuple):
    """What a kernel returns: a control padded with layers of zero duration, not yet verified.

    `ok` is false if the data defeat the construction: tied heights, or an overflow.
    """

    control: Control
    ok: Bool[Array, ""]


class Opening(NamedTuple):
    """The preliminary layer x ↦ x + gain·σ(x¹ − pivot), in which a·w·t = `exponent`."""

    gain: Float[Array, " d"]
    pivot: Float[Array, ""]
    exponent: Float[Array, ""]


def extent(values: Array) -> Array:
    """The range of the values, or a usable length if they have none."""
    length = jnp.ptp(values)
    return jnp.where(length > 0, length, jnp.maximum(jnp.abs(values[0]), 1))


def heights(x: Float[Array, "N d"], frame: Frame) -> Float[Array, " N"]:
    return jnp.matmul(x, frame.a, precision="highest")


def open_with(x: Array, frame: Frame, squeeze: float | None = None) -> tuple[Opening | None, Array]:
    """The one layer that lifts the frame and squeezes x¹ to that range, and the points after it."""
    if frame.lift is None and squeeze is None:
        return None, x
    length = extent(x[:, 0])
    pivot = x[:, 0].min() - REACH * length
    exponent = jnp.zeros(()) if squeeze is None else jnp.minimum(jnp.log(squeeze / length), -1)
    gain = jnp.zeros_like(x[0]) if frame.lift is None else jnp.asarray(frame.lift)
    gain = gain.at[0].set(jnp.expm1(exponent))
    return Opening(gain, pivot, exponent), x + gain * (x[:, :1] - pivot)


def pack(keep: Bool[Array, " n"], *arrays: Array) -> tuple[Int[Array, ""], list[Array]]:
    """How many entries are kept, and the arrays with those entries first and zeros after."""
    place = jnp.where(keep, jnp.cumsum(keep) - 1, len(keep))
    return keep.sum(), [jnp.zeros_like(x).at[place].set(x, mode="drop") for x in arrays]


def layer_duration(count: Array, width: int, horizon: Any, opening: Opening | None) -> Array:
    return horizon / (jnp.maximum(-(-count // width), 1) + (opening is not None))


def shorten(v: Any, bits: Any) -> Array:
    """v rounded to the frame's bits, with the derivative of v."""
    value = jax.lax.stop_gradient(v)
    return v + (round_bits(value, bits) - value)


def solve_profile(
    h: Array, knots: Array, goals: Array, count: Array, bits: Any
) -> tuple[Array, Array]:
    """(v, β) with Σ_j v_j σ(h_i − β_j) = goal_i for the first `count`, given h_{j−1} ≤ β_j < h_j.

    Forward substitution in O(N). Each speed is solved from the *rounded* earlier ones, whose sum
    is kept in two floats, so that the next neuron cancels a rounding error before it can grow.
    A speed shortened to `bits` is rounded up, and its knot moves up a hair to make up for it.
    """

    def substitute(carry: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[Any, Any]:
        (value, slope, tail), (step, height, knot, goal, live) = carry, row
        value = value + (slope + tail) * step
        v = jnp.where(live, (goal - value) / jnp.where(live, height - knot, 1), 0)
        short = (bits < 53) & (v != 0)
        v = jnp.where(short, shorten(v * (1 + 2.0 ** (1 - bits)), bits), v)
        knot = jnp.where(short, height - (goal - value) / jnp.where(short, v, 1), knot)
        total = slope + v
        lost = (slope - (total - (total - slope))) + (v - (total - slope))
        return (value + v * (height - knot), total, tail + lost), (v, knot)

    rows = (jnp.diff(h, prepend=h[:1]), h, knots, goals, jnp.arange(len(h)) < count)
    return jax.lax.scan(substitute, (jnp.zeros_like(goals[0]),) * 3, rows)[1]


def assemble(
    w: Float[Array, "n d"],
    a: Float[Array, " d"],
    knots: Float[Array, " n"],
    count: Array,
    width: int,
    duration: Array,
    opening: Opening | None = None,
) -> Control:
    """The first `count` shears w_j σ(a·x − β_j), `width` to a layer, after the opening."""
    layers = -(-len(w) // width)

    def grouped(values: Array) -> Array:
        live = jnp.expand_dims(jnp.arange(len(w)) < count, range(1, values.ndim))
        padding = [(0, layers * width - len(w))] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(jnp.where(live, values, 0), padding).reshape(
            layers, width, *values.shape[1:]
        )

    params = {"w": grouped(w), "a": grouped(jnp.broadcast_to(a, w.shape)), "b": grouped(-knots)}
    durations = jnp.where(jnp.arange(layers) * width < jnp.maximum(count, 1), duration, 0)
    return opened(opening, Control(params, durations, RELU), duration)


def layered(
    w: np.ndarray, a: np.ndarray, knots: np.ndarray, width: int, duration: float
) -> Control:
    """All the shears, `width` to a layer, on the host."""
    blocks = (w, np.broadcast_to(a, w.shape), -knots[:, None])
    w, a, b = (
        np.pad(v, ((0, -len(v) % width), (0, 0))).reshape(-1, width, v.shape[1]) for v in blocks
    )
    return Control.neurons(w, a, b[..., 0], duration)


def opened(opening: Opening | None, shears: Control, duration: Any) -> Control:
    if opening is None:
        return shears
    speed, e1 = opening.gain / (duration * exprel(opening.exponent)), np.eye(1, shears.dimension)
    return Control.neurons(speed[None], e1, -opening.pivot[None], duration).concatenate(shears)


def rescaling(
    x: np.ndarray, gains: np.ndarray, centre: np.ndarray, width: int, horizon: float
) -> Control:
    """Layers that scale each coordinate of the points by its gain, and then centre them there."""
    low, axes = x.min(0), np.eye(x.shape[1])[gains != 1]
    duration = horizon / (-(-len(axes) // width) + 1)
    shift = centre - low - gains * (x.mean(0) - low)
    last = Control.neurons([shift / duration], [0 * shift], [1.0], duration).pad(width=width)
    if not len(axes):
        return last
    w = axes * np.log(gains) / duration
    return layered(w, axes, axes @ low, width, duration).concatenate(last)


def draft(control: Control, ok: Array) -> Draft:
    return Draft(control, ok & jnp.isfinite(control.w).all() & jnp.isfinite(control.b).all())
