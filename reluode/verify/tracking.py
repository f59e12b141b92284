"""The flow of a control-affine system, with an estimate of that solve's own error.

The steps are those of Prince and Dormand's method of order 8. The state is a sum of two floats, so
a distant origin costs no digits. Each step may still be wrong by its embedded error estimate, and
by the rounding of its velocity. A second pass, backwards, carries these errors to the end through
the absolute values of the flow's Jacobians. That is a running error bound to first order, and it is
made entry by entry, so it depends on no coordinate's unit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._backend.kernels import small_program
from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode.control import Control
from reluode.fields.affine.systems import VectorFields
from reluode.fields.neural.divergence import has_unknown_kinks
from reluode.flows.derivatives import sided_velocity
from reluode.models.landing import Way

Scalar = Float[Array, ""]
Vector = Float[Array, " m"]
Matrix = Float[Array, "m m"]

RTOL = 1e-14  # A step may err by this share of its move, which is about what it rounds.
JACOBIAN_TOLERANCE = 1e-6  # A Jacobian only weighs errors, and needs few digits.
# A shorter share of a layer is not cut for the Jacobian's sake, since that of √x has no bound.
JACOBIAN_STEP = 2.0**-10
SHORTEST = 16 * EPS  # A shorter share of a layer would be lost in the rounding of the time.
# A velocity such as exp(x) − 1 is mostly rounding. After this many tries in one layer, steps need
# only meet the square root of the tolerance. Their errors are counted all the same.
PATIENCE = 2**10
MAX_TRIES = 2**16  # After this many tries in one layer, the point is taken to meet a pole.
# The next step is a safe share of the longest that the error allows, and changes within limits.
ORDER = 8
SAFETY = 0.9
LEAST_FACTOR = 0.2
GREATEST_FACTOR = 10.0
# A branch in a field's formula can hide a narrow patch, which no error estimate sees unless a stage
# falls in it. So such a field is followed in at least this many steps.
BRANCHED_STEPS = 1024
CHUNK = 96  # One call makes this many tries, which is enough for most controls of 64 layers.
PADDING = 64  # Controls are padded to a power of this many layers, so few programs are compiled.


class Track(NamedTuple):
    """The points end within `doubt` of `high` + `low`. One that has no image ends at NaN."""

    high: Points
    low: Points
    doubt: Points
    way: Way

    def offsets(self, origins: Points) -> Points:
        """The ends less these points, with the digits that one float would lose."""
        return (self.high - origins) + self.low


class _Layers(NamedTuple):
    u: Float[Array, "K q"]
    durations: Float[Array, " K"]
    used: Int[Array, ""]
    longest: Float[Array, " K"]  # This is the share of each layer that a step may take.


class _Place(NamedTuple):
    """Where one point's solve stands. `time` and `step` are shares of the layer."""

    high: Vector
    low: Vector
    layer: Int[Array, ""]
    time: Scalar
    step: Scalar
    tries: Int[Array, ""]
    distance: Vector
    traffic: Vector
    inherited: Vector


def track(control: Control, x: Points, watch: Callable[[], None] = lambda: None) -> Track:
    """Follow the points. `watch` is called now and then, and may raise to end the work."""
    n, m = x.shape
    count = len(control.durations)
    size = PADDING
    while size < count:
        size *= PADDING
    layers = _Layers(
        np.pad(np.asarray(control.u, float), [(0, size - count), (0, 0)]),  # type: ignore[arg-type]
        np.pad(np.asarray(control.durations, float), (0, size - count)),  # type: ignore[arg-type]
        np.asarray(count),  # type: ignore[arg-type]
        np.pad(_longest_steps(control), (0, size - count)),  # type: ignore[arg-type]
    )
    zeros, none = np.zeros((n, m)), np.zeros(n, int)
    start = x, zeros, none, np.zeros(n), np.ones(n), none, zeros, zeros, zeros
    identity = np.tile(np.eye(m), (n, 1, 1))

    def advance(place: _Place, to_end: np.ndarray) -> tuple[_Place, np.ndarray, np.ndarray]:
        watch()
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, _chunks(control.field, layers, x, place, to_end))

    # Only the start of each chunk is kept, and the backward pass solves the chunk again.
    starts = [_Place._make(start)]
    end, to_end, doubt = advance(starts[0], identity)
    while (end.layer < count).any():
        starts.append(end)
        end, to_end, doubt = advance(end, identity)
    for place in reversed(starts[:-1]):
        _, to_end, earlier = advance(place, to_end)
        doubt = doubt + earlier
    arrived = np.isfinite(end.high).all(1, keepdims=True)
    parts = end.distance, np.abs(end.traffic - end.inherited), end.inherited
    way = Way(*(np.where(arrived, v, 0).max(0) for v in parts))
    return Track(np.asarray(end.high), np.asarray(end.low), doubt, way)


def _longest_steps(control: Control) -> Float[np.ndarray, " K"]:
    durations = np.abs(np.asarray(control.durations, float))
    if not _has_branches(control.field):
        return np.ones_like(durations)
    return 1 / np.ceil(BRANCHED_STEPS * durations / (durations.sum() or 1)).clip(1)


@functools.lru_cache(64)
def _has_branches(fields: VectorFields) -> bool:
    layer = {"u": jnp.zeros(len(fields))}
    return has_unknown_kinks(fields, layer, jnp.zeros((fields.m, 1)))


@functools.cache
def _tableau() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights of the stages, of the solution and of its error estimate."""
    import diffrax

    tableau = diffrax.Dopri8.tableau
    stages = np.zeros((tableau.num_stages, tableau.num_stages))
    for i, row in enumerate(tableau.a_lower, 1):
        stages[i, :i] = row
    return stages, np.asarray(tableau.b_sol), np.asarray(tableau.b_error)


def _step(
    velocity: Callable[[Vector], Vector], high: Vector, low: Vector, h: Scalar
) -> tuple[tuple[Vector, Vector], Float[Array, "stages m"]]:
    """A step's move and its error estimate, and then the moves to its stages."""
    stages, solution, error = map(jnp.asarray, _tableau())

    def stage(i: Array, slopes: Array) -> Array:
        slope = h * velocity(high + (low + (stages[i][:, None] * slopes).sum(0)))
        return jnp.where(jnp.arange(len(stages))[:, None] == i, slope[None], slopes)

    slopes = jax.lax.fori_loop(0, len(stages), stage, jnp.zeros((len(stages), len(high))))
    # Weights apply to differences, so a constant velocity is followed without their rounding.
    changes = slopes - slopes[:1]
    move = slopes[0] + (solution[:, None] * changes).sum(0)
    return (move, (error[:, None] * changes).sum(0)), (stages[..., None] * slopes[None]).sum(1)


def _try(
    fields: VectorFields, layers: _Layers, source: Vector, now: _Place
) -> tuple[_Place, tuple[Matrix, Vector]]:
    """One try at a step. It comes with the step's Jacobian, and with the error that it adds."""
    index = jnp.minimum(now.layer, layers.used - 1)
    u = layers.u[index]
    time = jnp.minimum(now.time + jnp.minimum(now.step, layers.longest[index]), 1)
    share = time - now.time
    h = share * layers.durations[index]

    def velocity(x: Vector) -> Vector:
        return sided_velocity(fields, u, x[:, None])[:, 0]

    def stepped(low: Vector) -> tuple[tuple[Vector, Vector], tuple]:
        outcome, stages = _step(velocity, now.high, low, h)
        return outcome, (*outcome, stages)

    (slopes, slope_errors), (move, error, stages) = jax.jacfwd(stepped, has_aux=True)(now.low)
    identity = jnp.eye(len(move))
    # Rounding the state by a share changes each term of the velocity by that share of this size.
    middle = now.high + move / 2
    inherited = jnp.abs(h) * _times(jnp.abs(jax.jacfwd(velocity)(middle)), jnp.abs(middle))
    own = jnp.abs(h) * jnp.abs(u[:, None] * fields.values(middle)).sum(0) + jnp.abs(move)
    traffic = inherited + own

    lenient = now.tries > PATIENCE
    allowed = RTOL * jnp.abs(move) + EPS * traffic + EPS * jnp.minimum(now.traffic, abs(now.high))
    allowed += lenient * (RTOL**0.5 * jnp.abs(move) + EPS * jnp.abs(now.high).max())
    ratio = (jnp.abs(error) / (allowed + np.finfo(float).tiny)).max()
    # At a rest point any step is exact, but its Jacobian is not. The diagonal has no unit.
    unsteady = jnp.abs(jnp.where(identity > 0, slope_errors, 0)).max() / JACOBIAN_TOLERANCE
    unsteady = jnp.where(jnp.isnan(unsteady), jnp.inf, unsteady)
    ratio = jnp.maximum(ratio, jnp.where(share > JACOBIAN_STEP, unsteady, 0))

    finite = jnp.isfinite(move + error + traffic).all()
    shortest = now.step <= SHORTEST
    running = now.layer < layers.used
    kept = running & finite & ((ratio <= 1) | shortest)
    failed = running & ((shortest & ~finite) | (now.tries > MAX_TRIES))
    crossed = kept & (time == 1)
    factor = jnp.clip(SAFETY * ratio ** (-1 / ORDER), LEAST_FACTOR, GREATEST_FACTOR)
    step = share * jnp.where(finite, factor, LEAST_FACTOR)
    # The last step of a layer is cut short, which says nothing against a longer one.
    step = jnp.where(crossed, jnp.maximum(step, now.step), step)

    high, low = _two_sum(now.high, now.low + move)
    distance = jnp.abs((now.high - source + now.low)[None] + stages).max(0)
    after = _Place(
        jnp.where(failed, jnp.nan, jnp.where(kept, high, now.high)),
        jnp.where(kept, low, now.low),
        jnp.where(failed, layers.used, now.layer + crossed),
        jnp.where(crossed, 0, jnp.where(kept, time, now.time)),
        jnp.clip(step, SHORTEST, 1),
        jnp.where(crossed, 0, now.tries + 1),
        jnp.where(kept, jnp.maximum(now.distance, distance), now.distance),
        now.traffic + jnp.where(kept, traffic, 0),
        now.inherited + jnp.where(kept, inherited, 0),
    )
    added = jnp.abs(error) + EPS * traffic
    return after, (identity + jnp.where(kept, slopes, 0), jnp.where(kept, added, 0))


def _two_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Knuth's sum of two floats, and what it rounds away."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _times(matrix: Matrix, vector: Vector) -> Vector:
    """A product in which even an infinite slope makes nothing of an exact 0."""
    return jnp.where(vector[None] == 0, 0, matrix * vector[None]).sum(1)


@small_program
def _chunks(
    fields: VectorFields, layers: _Layers, sources: Array, places: _Place, to_ends: Array
) -> tuple[_Place, Array, Array]:
    """For each point: its place after a chunk of tries, the Jacobian from the chunk's start to the
    end of the flow, and the chunk's errors as they arrive there."""

    def retreat(to_end: Matrix, step: tuple[Matrix, Vector]) -> tuple[Matrix, Vector]:
        jacobian, added = step
        return (to_end[:, :, None] * jacobian[None]).sum(1), _times(jnp.abs(to_end), added)

    def chunk(source: Vector, place: _Place, to_end: Matrix) -> tuple[_Place, Matrix, Vector]:
        place, steps = jax.lax.scan(
            lambda now, _: _try(fields, layers, source, now), place, length=CHUNK
        )
        to_end, errors = jax.lax.scan(retreat, to_end, steps, reverse=True)
        return place, to_end, errors.sum(0)

    return jax.lax.map(lambda point: chunk(*point), (sources, places, to_ends))
