"""A chain of ridge maps x ↦ x + D(a·x), in which each profile D is piecewise linear.

A map reads one number of a point, its height h = a·x. So one search among the knots finds the
piece of D that applies, however many neurons the map stands for. The new height is an increasing
function of the old one, and its slope is the Jacobian determinant of the map.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._backend.products import contract
from reluode._base.floats import Numbers, backend, is_traced

# Below this log-determinant, adding a displacement to a coordinate cancels its leading digits.
CANCELLING = -math.log(2)
# On the host, a search among more knots than this stays in the cache only with sorted queries.
CACHED_KNOTS = 4096

Vector = Float[np.ndarray, " n"]
# The images [d, N] of some points, and the logarithm of the Jacobian determinant at each.
Moved = tuple[Float[Numbers, "d N"], Float[Numbers, " N"]]


class Pieces(NamedTuple):
    """The linear pieces of all the profiles of a chain, map after map, from low to high.

    A piece holds the heights h up to its `top`, and a map's last piece holds all the rest. On it
    D(h) = `value` + `slope`·(h − `anchor`), where the anchor is one of its ends. Where a piece
    `overwrites` a coordinate, that formula gives the new coordinate itself and not its change.
    The images are the new heights of the top and of the anchor.
    """

    top: Float[Numbers, " pieces"]
    top_image: Float[Numbers, " pieces"]
    anchor: Float[Numbers, " pieces"]
    anchor_image: Float[Numbers, " pieces"]
    log_det: Float[Numbers, " pieces"]
    value: Float[Numbers, "pieces d"]
    slope: Float[Numbers, "pieces d"]


def along_axis(normals: Float[Numbers, "... d"]) -> Bool[Numbers, "... d"]:
    """The coordinate that a normal reads, if it reads only one."""
    read = normals != 0
    return read & (read.sum(-1, keepdims=True) == 1)


def overwrites(normals: Float[Numbers, "*n d"], log_det: Float[Numbers, " n"]) -> Numbers:
    """Which coordinate each piece replaces, as [n, d]: the one that it contracts strongly."""
    return along_axis(normals).reshape(-1, normals.shape[-1]) & (log_det < CANCELLING)[:, None]


def with_overwriting(pieces: Pieces, normals: Float[Numbers, "*pieces d"]) -> Pieces:
    """Pieces whose `value` and `slope` are all displacements, in the form that a chain holds."""
    xp, normals = backend(normals, *pieces)[:2]
    if xp is np and not (pieces.log_det < CANCELLING).any():
        return pieces
    normals = normals.reshape(-1, normals.shape[-1])
    replaced = overwrites(normals, pieces.log_det)
    entries = xp.where(replaced, normals, 1)
    return pieces._replace(
        value=xp.where(replaced, pieces.anchor_image[:, None] / entries, pieces.value),
        slope=xp.where(replaced, xp.exp(pieces.log_det)[:, None] / entries, pieces.slope),
    )


class RidgeChain(NamedTuple):
    """Ridge maps, one after another. Map k has the normal `normals[k]`, and `sizes[k]` pieces.

    The sizes are floats, since JAX can differentiate only a model whose arrays all are.
    """

    normals: Float[Numbers, "maps d"]
    sizes: Float[Numbers, " maps"]
    pieces: Pieces

    @classmethod
    def of_knots(
        cls,
        a: Vector,
        knots: Vector,
        images: Vector,
        across: Float[np.ndarray, "n d"] | None = None,
    ) -> "RidgeChain":
        """One map, which moves points along a so that the rising `knots` go to the `images`.

        The end pieces continue outwards. At each knot the map may also move points `across`, by a
        vector normal to a. That move is constant outside the knots.
        """
        across = np.zeros((len(knots), len(a))) if across is None else across
        lengths = np.diff(knots)
        stretch = np.pad(np.diff(images) / lengths, 1, "edge")
        tilt = np.pad(np.diff(across, axis=0) / lengths[:, None], [(1, 1), (0, 0)])
        ends = np.r_[0, np.arange(len(knots))]
        unit = a / (a @ a)
        pieces = Pieces(
            top=np.r_[knots, 0],
            top_image=np.r_[images, 0],
            anchor=knots[ends],
            anchor_image=images[ends],
            log_det=np.log(stretch),
            value=np.outer((images - knots)[ends], unit) + across[ends],
            slope=np.outer(stretch - 1, unit) + tilt,
        )
        return cls(a[None], np.array([len(ends)], float), with_overwriting(pieces, a))

    @classmethod
    def joined(cls, *chains: "RidgeChain") -> "RidgeChain":
        """The chains one after another, on the host."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *chains)

    def maps(self) -> list[tuple[Vector, Pieces]]:
        """The normal and the pieces of each map, on the host."""
        ends = np.cumsum(np.asarray(self.sizes, int)).tolist()
        tables = [np.asarray(table) for table in self.pieces]
        return [
            (normal, Pieces(*(table[begin:end] for table in tables)))
            for normal, begin, end in zip(np.asarray(self.normals), [0, *ends], ends, strict=False)
        ]

    def __call__(self, x: Float[Numbers, "d N"], count: Int[Array, ""] | None = None) -> Moved:
        """The points after all the maps, or after a traced `count` of them.

        Known arrays are moved by NumPy, which compiles nothing.
        """
        xp, x = backend(x, *jax.tree.leaves(self))[:2]
        chain = jax.tree.map(xp.asarray, self)
        sizes = chain.sizes.astype(np.int32)
        ends = xp.cumsum(sizes, dtype=np.int32)

        def advance(k: Numbers, moved: Moved) -> Moved:
            return _advance(chain.pieces, chain.normals[k], ends[k] - sizes[k], ends[k] - 1, moved)

        moved = (x, xp.zeros_like(x[0]))
        if xp is not np:
            return jax.lax.fori_loop(0, len(sizes) if count is None else count, advance, moved)
        with np.errstate(over="ignore", invalid="ignore"):
            for k in range(len(sizes)):
                moved = advance(k, moved)
        return moved

    @np.errstate(over="ignore", invalid="ignore")
    def inverse(self) -> "RidgeChain":
        """The chain that undoes this one. Heights and their images change places."""
        xp, normals, sizes, *tables = backend(self.normals, self.sizes, *self.pieces)
        ends = xp.cumsum(sizes.astype(np.int32))
        index = xp.arange(len(tables[0]))
        owner = xp.searchsorted(ends, index, side="right")
        old = Pieces(*tables)
        normal = normals[owner]
        replaced = overwrites(normal, old.log_det)
        entries = xp.where(replaced, normal, 1)
        value = xp.where(replaced, (old.anchor_image - old.anchor)[:, None] / entries, old.value)
        slope = xp.where(replaced, xp.expm1(old.log_det)[:, None] / entries, old.slope)
        new = Pieces(
            top=old.top_image,
            top_image=old.top,
            anchor=old.anchor_image,
            anchor_image=old.anchor,
            log_det=-old.log_det,
            value=-value,
            slope=-slope * xp.exp(-old.log_det)[:, None],
        )
        # The maps come in the opposite order, but the pieces of each still rise.
        order = (2 * ends[owner] - sizes.astype(np.int32)[owner] - 1 - index)[::-1]
        pieces = Pieces(*(table[order] for table in with_overwriting(new, normal)))
        return RidgeChain(normals[::-1], sizes[::-1], pieces)


def _advance(pieces: Pieces, normal: Numbers, first: Numbers, last: Numbers, moved: Moved) -> Moved:
    """One ridge map, whose pieces are those from `first` to `last`."""
    x, total = moved
    xp = jnp if is_traced(pieces, moved, first) else np
    if xp is np:
        h = x.T @ normal
        piece = first + pieces_of(pieces.top[first:last], h)
    else:
        h = contract(normal[None], x)[0]
        piece = _bisected(pieces.top, first, last, h)
    log_det = _at(pieces.log_det, piece)
    rise = h - _at(pieces.anchor, piece)
    change = _at(pieces.value, piece).T + _at(pieces.slope, piece).T * rise[None]
    if xp is not np or (pieces.log_det[first : last + 1] < CANCELLING).any():
        x = xp.where(overwrites(normal, log_det).T, 0, x)
    return x + change, total + log_det


def _at(table: Numbers, piece: Int[Numbers, " N"]) -> Numbers:
    if isinstance(table, np.ndarray):
        return table.take(piece, 0)
    return table.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pieces_of(knots: Vector, h: Vector) -> Int[np.ndarray, " N"]:
    """How many of the rising knots lie below each height, on the host."""
    if len(knots) <= CACHED_KNOTS:
        return np.searchsorted(knots, h)
    order = np.argsort(h)
    piece = np.empty(len(h), int)
    piece[order] = np.searchsorted(knots, h[order])
    return piece


def _bisected(tops: Array, first: Array, last: Array, h: Array) -> Int[Array, " N"]:
    """The piece of each height, under a trace, by steps that halve."""
    tops, h = jax.lax.stop_gradient((tops, h))

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, piece = state
        further = jnp.minimum(piece + step, last)
        return step // 2, jnp.where(_at(tops, further - 1) < h, further, piece)

    longest_step = 1 << (31 - jax.lax.clz(last - first))
    start = (longest_step, jnp.full(h.shape, first))
    return jax.lax.while_loop(lambda state: state[0] > 0, halve, start)[1]
