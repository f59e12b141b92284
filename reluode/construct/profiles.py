"""Displacement profiles D(h) = Σ c_j σ(h − β_j), and the layers that realise them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._base.checks import Points
from reluode._base.floats import Numbers, round_bits, with_derivative
from reluode._base.special import exprel
from reluode.construct.frames import Frame, Vector
from reluode.control import Control
from reluode.control.packing import pack
from reluode.models.transport import Transport
from reluode.ridges import stages

REACH = 2  # First knots lie this many data ranges outside the data, so that new points move too.

Table = Float[Numbers, "N d"]
Values = Float[Array, " n"]
Scalar = Float[Array, ""] | float
Count = Int[Array, ""] | int


class Draft(NamedTuple):
    """What a kernel returns: a control padded with layers of zero duration, not yet verified.

    Attributes:
        control: The control.
        built: False if the data defeat the construction, by tied heights or an overflow.
    """

    control: Control
    built: Bool[Array, ""]


def padded(*arrays: Numbers) -> list[Numbers]:
    """The last row repeated up to a standard size, so that kernels compile for few shapes."""
    n = len(arrays[0])
    size = max(256, 1 << (n - 1).bit_length())
    if n > 2**14:
        size = -(-n // (size // 16)) * (size // 16)
    return [array[np.minimum(np.arange(size), n - 1)] for array in arrays]


def extent(values: Values) -> Float[Array, ""]:
    """The range of the values, or a usable length if they have none."""
    length = jnp.ptp(values)
    return jnp.where(length > 0, length, jnp.maximum(jnp.abs(values[0]), 1))


def open_with(x: Table, frame: Frame, squeeze: float = 0) -> tuple[Control | None, Values, Values]:
    """The layer of unit duration, if one is needed, that lifts the frame and squeezes x¹ to that
    range. With it come the points' heights and first coordinates after that layer."""
    x = jnp.asarray(x, float)
    opening = None
    if frame.lift is not None or squeeze:
        length = extent(x[:, 0])
        e1 = np.eye(1, x.shape[1])
        pivot = x[:, 0].min() - REACH * length
        exponent = jnp.minimum(jnp.log(squeeze / length), -1) if squeeze else jnp.zeros(())
        gain = jnp.expm1(exponent) * e1 + (0 if frame.lift is None else frame.lift[None])
        opening = pack(gain / exprel(exponent), e1, -pivot[None], 1, 1.0)
        x = x + gain * (x[:, :1] - pivot)
    return opening, jnp.matmul(x, frame.a, precision="highest"), x[:, 0]


def compact(keep: Bool[Array, " n"], *arrays: Values) -> tuple[Count, list[Values]]:
    """How many entries are kept, and the arrays with those entries first and zeros after."""
    place = jnp.where(keep, jnp.cumsum(keep) - 1, len(keep))
    return keep.sum(), [jnp.zeros_like(x).at[place].set(x, mode="drop") for x in arrays]


def layer_duration(count: Count, width: int, horizon: Scalar, opening: Control | None) -> Scalar:
    return horizon / (jnp.maximum(-(-count // width), 1) + (opening is not None))


def shorten(v: Float[Array, "..."], bits: int) -> Float[Array, "..."]:
    """v rounded to the frame's bits, with the derivative of v."""
    return with_derivative(round_bits(v, bits), v)


def solve_profile(
    h: Values, knots: Values, goals: Values, count: Count, bits: int
) -> tuple[Values, Values]:
    """(v, β) with Σ_j v_j σ(h_i − β_j) = goal_i for the first `count`, given h_{j−1} ≤ β_j < h_j.

    Forward substitution in O(N). Each speed is solved from the *rounded* earlier ones, whose sum
    is kept in two floats, so that the next neuron cancels a rounding error before it can grow.
    A speed shortened to `bits` is rounded up, and its knot moves up slightly to make up for it.
    """

    def substitute(carry: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        value, slope, tail = carry
        step, height, knot, goal, live = row
        value = value + (slope + tail) * step
        v = jnp.where(live, (goal - value) / jnp.where(live, height - knot, 1), 0)
        short = (bits < 53) & (v != 0)
        v = jnp.where(short, shorten(v * (1 + 2.0 ** (1 - bits)), bits), v)
        knot = jnp.where(short, height - (goal - value) / jnp.where(short, v, 1), knot)
        total = slope + v
        lost = (slope - (total - (total - slope))) + (v - (total - slope))
        return (value + v * (height - knot), total, tail + lost), (v, jax.lax.stop_gradient(knot))

    rows = (jnp.diff(h, prepend=h[:1]), h, knots, goals, jnp.arange(len(h)) < count)
    v, raised = jax.lax.scan(substitute, (jnp.zeros_like(goals[0]),) * 3, rows)[1]
    return v, with_derivative(raised, knots)


def draft(opening: Control | None, control: Control, built: Bool[Array, ""]) -> Draft:
    """The control after its opening layer, which is made to last as long as each of the others."""
    if opening is not None:
        time = control.durations[0]
        first = pack(opening.w[0] / time, opening.a[0], opening.b[0], 1, time)
        control = first.concatenate(control)
    return Draft(control, built & jnp.isfinite(control.w).all() & jnp.isfinite(control.b).all())


def moved(x: Points, *controls: Control) -> Points:
    """Where the stored numbers of these controls, one after another, really take the points."""
    return Transport(Control.concatenate(*controls)).transform(x) if controls else x


def rescaling(x: Points, gains: Vector, centre: Vector, width: int, horizon: float) -> Control:
    """Layers that scale each coordinate by its gain, and then move the points' mean to `centre`."""
    low = x.min(0)
    scaled = gains != 1
    scaling = stages.scaling(np.eye(x.shape[1])[scaled], low[scaled], gains[scaled])
    translation = stages.translation(centre - low - gains * (x.mean(0) - low))
    return stages.control_of([scaling, translation], width, horizon)
