"""Two GPU kernels for thin networks: one gradient, and many steps of an optimiser.

Each lane holds a point and each parameter is a scalar, so a layer is elementwise, and only the
parameters' gradients need sums over the lanes. A layer's neurons are taken in equal groups, each
small enough to be written out in full. The caller supplies all the mathematics.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from reluode._backend import mosaic
from reluode._backend.lanes import Entries, entries, on_lanes
from reluode._backend.mosaic import ALIGNMENT, LANES, TILE, loop
from reluode._backend.products import THIN

# A wider layer has more groups than this, and is left to matrix products.
MOST_GROUPS = 4
# Up to this many programs run at once, so the time hardly depends on their number.
FEW_PROGRAMS = 256
# The optimiser's vectors stay in registers, which hold about this many bytes of each.
VECTOR_BYTES = 2**14
# A row of the tile has a number for each point, and shared memory allows it this many bytes.
ROW_BYTES = 2**10


class Shape(NamedTuple):
    """The sizes of a network, whose layers are each cut into `groups` of `neurons`. They take
    `euler` steps, or else the costlier ones of a closed form."""

    depth: int
    dimension: int
    groups: int
    neurons: int
    dtype: np.dtype
    euler: bool

    @classmethod
    def of(
        cls, depth: int, width: int, dimension: int, dtype: DTypeLike, euler: bool
    ) -> "Shape | None":
        """The shape with the fewest groups, or None if the network is not thin."""
        dtype = np.dtype(dtype)
        # Only in an Euler step do the groups' displacements add up. In float64 the kernels' lead
        # is small, so it is assumed only for the narrowest layers.
        most = {"float32": MOST_GROUPS if euler else 1, "float64": 1}.get(dtype.name, 0)
        for groups in range(1, most + 1 if dimension <= THIN else 0):
            shape = cls(depth, dimension, groups, width // groups, dtype, euler)
            if width % groups == 0 and shape.rows <= TILE:
                return shape
        return None

    @property
    def rows(self) -> int:
        """The number of parameters in a group."""
        return self.neurons * (2 * self.dimension + 1)

    @property
    def size(self) -> int:
        """The length of a vector of all the parameters, in which each group fills a tile."""
        return _round_up(self.depth * self.groups * TILE, ALIGNMENT)

    def array(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)


class Network(NamedTuple):
    """Functions of one point x [d] with its targets y and its costate p, and of the parameters
    theta [rows] of one group in a layer of duration h. The groups' displacements must add up."""

    forward: Callable[..., Array]
    """(theta, h, x) gives the next state."""
    backward: Callable[..., tuple[Array, Array, Array]]
    """(theta, h, x, p) gives the previous costate, and the gradients in theta and in h."""
    terminal: Callable[..., tuple[Array, Array]]
    """(x, y, weight) gives the weighted loss and its gradient in x."""
    running: Callable[..., tuple[Array, Array, Array]] | None
    """(h, x, y, weight) gives a layer's running cost, and its gradients in x and in h."""


def gradient_wins(shape: Shape, points: int, members: int) -> bool:
    """Whether the gradient kernel should beat XLA on so many networks, each with these points."""
    # Once the GPU is full, only the long vectors of one large network are known to stay ahead.
    return members * -(-points // LANES) <= FEW_PROGRAMS or (members == 1 and shape.euler)


def training_wins(shape: Shape, points: int, members: int) -> bool:
    """Whether a member fits one program of the training kernel, and that should beat XLA."""
    itemsize = shape.dtype.itemsize
    if _round_up(points, LANES) * itemsize > ROW_BYTES or shape.size * itemsize > VECTOR_BYTES:
        return False
    # Once the GPU is full, the kernel loses in float64, and cannot afford lanes of padding.
    stays_ahead = shape.euler and shape.dtype == np.float32 and 2 * points >= LANES
    return members <= (mosaic.MOST_MEMBERS if stays_ahead else FEW_PROGRAMS)


def gradient_lanes(points: int) -> int:
    """The points of one program. Longer vectors need fewer sums, but leave fewer programs."""
    return LANES * 2 ** min(3, max(points // 2**14, 1).bit_length() - 1)


def gradient(
    shape: Shape,
    network: Network,
    lanes: int,
    theta: Float[Array, "K groups rows"],
    durations: Float[Array, " K"],
    table: Float[Array, "columns N"],
    running: Float[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, "K groups rows"], Float[Array, " K"]]:
    """The cost, and its gradients in theta and in the durations. Each program takes a block of
    the points. The rows of `table` are their coordinates, then their targets, then their weights.
    `running` multiplies the running cost."""
    table = _padded(table, lanes).reshape(len(table), -1, lanes)
    blocks = table.shape[1]
    layers = shape.depth * shape.groups

    def body(block: Array, inputs: PyTree, outputs: PyTree) -> None:
        theta, durations, table, running = inputs
        costs, sums, tape = outputs

        def emit(index: Array, to_theta: Entries, to_h: Array) -> None:
            for row, part in enumerate([*to_theta, to_h]):
                sums[block, index, row] = _vector(part, lanes).sum()

        columns = [table[row, block] for row in range(table.shape[0])]
        access = _Access(lambda index, row: theta[index, row], durations, tape.at[block], emit)
        costs[block] = _passes(shape, network, access, columns, running[0]).sum()

    outputs = (
        shape.array(blocks),
        shape.array(blocks, layers, shape.rows + 1),
        shape.array(blocks, shape.depth, shape.dimension, lanes),
    )
    inputs = theta.reshape(layers, shape.rows), durations, table, running[None]
    costs, sums, _ = mosaic.launch(body, blocks, inputs, outputs, (), bits=not shape.euler)
    sums = sums.sum(0).reshape(shape.depth, shape.groups, -1)
    return costs.sum(), sums[..., :-1], sums[..., -1].sum(1)


def as_vector(shape: Shape, theta: Float[Array, "K groups rows"]) -> Float[Array, " size"]:
    tiles = jnp.pad(theta, [(0, 0), (0, 0), (0, TILE - shape.rows)]).ravel()
    return jnp.pad(tiles, (0, shape.size - len(tiles)))


def from_vector(shape: Shape, vector: Float[Array, " size"]) -> Float[Array, "K groups rows"]:
    tiles = vector[: shape.depth * shape.groups * TILE].reshape(shape.depth, shape.groups, TILE)
    return tiles[..., : shape.rows]


def descend(
    shape: Shape,
    network: Network,
    parameters: Callable[[PyTree, PyTree], Array],
    update: Callable[[PyTree, PyTree, Array, Array], tuple[PyTree, Array]],
    state: PyTree,
    constants: PyTree,
    durations: Float[Array, " K"],
    tables: Float[Array, "steps columns N"],
    running: Float[Array, ""],
    count: Int[Array, ""],
    steps: int,
) -> tuple[PyTree, Float[Array, " steps"]]:
    """The state after `count` ≤ `steps` steps in one program, and the objective before each.

    `state` and `constants` hold scalars and vectors in the layout of `as_vector`. In each step,
    `parameters(state, constants)` gives the network's vector, and `update(state, constants, cost,
    gradient)` gives the next state and the objective. Each step has a table, or all share one.
    """
    lanes = _round_up(tables.shape[-1], LANES)
    tape = shape.array(shape.depth, shape.dimension, lanes)
    shared = [shape.array(shape.size), shape.array(shape.size), shape.array(TILE, lanes)]
    needed = sum(math.prod(v.shape) for v in (*shared, tape)) * shape.dtype.itemsize
    spilled = needed > mosaic.SHARED_BYTES  # The tape then goes to global memory.

    def body(_: Array, inputs: PyTree, outputs: PyTree, *shared: PyTree) -> None:
        start, constants, durations, tables, running, count = inputs
        end, values = outputs[:2]
        theta, sums, tile, tape = shared + outputs[2:]
        sums[...] = jnp.zeros(shape.size, shape.dtype)
        tile[...] = jnp.zeros(tile.shape, shape.dtype)

        def emit(index: Array, to_theta: Entries, _: Array) -> None:
            for row, part in enumerate(to_theta):
                tile[row] = _vector(part, lanes)
            mosaic.store_row_sums(tile, sums, index * TILE)

        def joined(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
            boxed = jax.tree.map(lambda v: entries([v]) if v.ndim else v, args)
            results = on_lanes(function, *boxed, joined=True)
            return jax.tree.map(
                lambda v: _vector(v[0], shape.size) if isinstance(v, np.ndarray) else v, results
            )

        def step(k: Array, state: PyTree) -> PyTree:
            theta[...] = joined(parameters, state, jax.tree.map(_read, constants))
            own = k if tables.shape[0] > 1 else 0
            columns = [tables[own, row] for row in range(tables.shape[1])]
            access = _Access(lambda index, row: theta[index * TILE + row], durations, tape, emit)
            cost = _passes(shape, network, access, columns, running[0]).sum()
            state, values[k] = joined(
                update, state, jax.tree.map(_read, constants), cost, sums[...]
            )
            return state

        jax.tree.map(_write, end, loop(count[0], step, jax.tree.map(_read, start)))

    inputs = state, constants, durations, _padded(tables, lanes), running, count
    inputs = jax.tree.map(jnp.atleast_1d, inputs)
    ends = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), inputs[0])
    outputs = ends, shape.array(steps), *[tape] * spilled
    shared += [] if spilled else [tape]
    end, values, *_ = mosaic.launch(body, 1, inputs, outputs, shared, bits=not shape.euler)
    end = jax.tree.map(lambda new, old: new.reshape(old.shape), end, state)
    return end, jnp.where(jnp.arange(steps) < count, values, 0)


class _Access(NamedTuple):
    """Where a kernel keeps things. A group's `index` counts through the layers, and `emit` takes
    its gradients before they are summed over the lanes."""

    parameter: Callable[[Array, int], Array]
    durations: PyTree
    tape: PyTree
    emit: Callable[[Array, Entries, Array], None]


def _passes(
    shape: Shape, network: Network, access: _Access, columns: list[Array], running: Array
) -> Float[Array, " lanes"]:
    """Forwards through the layers and then backwards. It returns the cost of each point."""
    d = shape.dimension
    weights = columns[-1]
    y = entries(columns[d:-1])
    lanes = len(weights)

    def through(k: Array, move: Callable[[Array, Entries], Entries], start: list) -> list[Array]:
        def moved(index: Array) -> list[Array]:
            theta = entries([access.parameter(index, row) for row in range(shape.rows)])
            return [_vector(v, lanes) for v in move(index, theta)]

        def add(group: Array, total: list[Array]) -> list[Array]:
            ends = moved(k * shape.groups + group)
            return [t + (end - v) for t, end, v in zip(total, ends, start, strict=True)]

        return moved(k) if shape.groups == 1 else loop(shape.groups, add, start)

    def advance(k: Array, x: list[Array]) -> list[Array]:
        h = access.durations[k]
        for i in range(d):
            access.tape[k, i] = x[i]
        return through(k, lambda _, theta: on_lanes(network.forward, theta, h, entries(x)), x)

    def retreat(done: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        k = shape.depth - 1 - done
        cost, p = carry
        h = access.durations[k]
        x = entries([access.tape[k, i] for i in range(d)])
        if network.running:
            own_cost, push, own_to_h = on_lanes(network.running, h, x, y, running * weights)

        def pull(index: Array, theta: Entries) -> Entries:
            before, to_theta, to_h = on_lanes(network.backward, theta, h, x, entries(p))
            access.emit(
                index, to_theta, to_h + own_to_h / shape.groups if network.running else to_h
            )
            return before

        before = through(k, pull, p)
        if not network.running:
            return cost, before
        return cost + own_cost, [v + more for v, more in zip(before, push, strict=True)]

    end = loop(shape.depth, advance, columns[:d])
    cost, p = on_lanes(network.terminal, entries(end), y, weights)
    return loop(shape.depth, retreat, (cost, [_vector(v, lanes) for v in p]))[0]


def _vector(value: Array, lanes: int) -> Array:
    return jnp.broadcast_to(value, (lanes,))


def _read(ref: PyTree) -> Array:
    return ref[0] if ref.shape == (1,) else ref[...]


def _write(ref: PyTree, value: Array) -> None:
    ref[0 if ref.shape == (1,) else ...] = value


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _padded(table: Float[Array, "... columns N"], lanes: int) -> Float[Array, "... columns M"]:
    """Padding repeats the last point, whose flow is as finite as the data's, with weight 0."""
    widths = [(0, 0)] * (table.ndim - 1) + [(0, -table.shape[-1] % lanes)]
    points = table[..., :-1, :]
    weights = table[..., -1:, :]
    return jnp.concatenate([jnp.pad(points, widths, "edge"), jnp.pad(weights, widths)], -2)
