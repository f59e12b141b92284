"""From one start to a local minimum of the energy, by differential dynamic programming.

The end points enter an augmented Lagrangian, which needs no Jacobian of full rank. Each iteration
is a Newton step on it. A Riccati recursion goes back through the layers with exact second
derivatives, and the new inputs are then applied with feedback, which keeps the points near the
path that the step foresaw. The Runge–Kutta steps shorten as the miss falls.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._backend.kernels import small_program
from reluode._base.floats import EPS, Numbers
from reluode.fields import State
from reluode.fields.affine.systems import VectorFields
from reluode.steering.discretisation import runge_kutta

Scalar = Float[Array, ""]
Count = Int[Array, ""]
Inputs = Float[Array, "K q"]
Path = Float[Array, "K+1 m N"]

MAX_SUBSTEPS = 256  # A layer takes at most this many Runge–Kutta steps.
MAX_PENALTY = 1e12  # A miss that this penalty cannot remove is there to stay.
MAX_DAMPING = 1e16  # If even this damping gives no descent, the start is stuck.
LEAST_CURVATURE = 0.01  # At least about this share of the second derivatives is kept.
HALVINGS = 5  # A step is halved this many times before its damping is raised.
ROUNDING = 1e-13  # A smaller relative change of the merit cannot be measured.
FENCE = 1000.0  # This weighs the cube of a path's relative distance beyond the fence.
RUNNING, SOLVED, STUCK = range(3)


class Problem(NamedTuple):
    """Inputs are measured in `unit`s, and misses are multiplied by `weights`. A coordinate that
    the inputs do not move has weight 0. A path pays for going further from its `centre` than
    the `fence`. Steps longer than `longest` would not follow the drift, and might be unstable.
    The flow's second derivatives are multiplied by `curvature`, which is 1 for Newton steps and 0
    for Gauss–Newton steps."""

    x: State
    y: State
    duration: Scalar
    unit: Scalar
    low: Float[Array, " q"]
    high: Float[Array, " q"]
    weights: Float[Array, "m 1"]
    centre: State
    fence: Float[Array, "m 1"]
    longest: Scalar
    curvature: Scalar


class Derivatives(NamedTuple):
    """The end points' `slopes` in each layer's inputs and `jacobians` in its first states, and the
    gradient of the fence's `toll` in the inputs."""

    slopes: Float[Array, "K q m N"]
    jacobians: Float[Array, "K m m N"]
    toll: Inputs


class Iterate(NamedTuple):
    """The inputs `v` in the problem's unit, and all that the next iteration needs. `curvature` is
    the share of the flow's second derivatives that the step can bear."""

    v: Inputs
    path: Path
    multipliers: State
    penalty: Scalar
    damping: Scalar
    curvature: Scalar
    substeps: Int[Array, " K"]
    derivatives: Derivatives
    status: Count
    iterations: Count

    @classmethod
    def at(cls, v: Float[Numbers, "K q"], x: State, penalty: float, substeps: int) -> "Iterate":
        (layers, q), (m, n) = v.shape, x.shape
        unknown = Derivatives._make(map(np.zeros, [(layers, q, m, n), (layers, m, m, n), v.shape]))
        path, counts = np.zeros((layers + 1, m, n)), np.full(layers, substeps)
        start = v, path, np.zeros((m, n)), penalty, 1.0, 1.0, counts, unknown, RUNNING, 0
        return jax.tree.map(np.asarray, cls._make(start))


class Policy(NamedTuple):
    """A change to each layer's inputs, and its `gains` on the states' departure from the path."""

    change: Inputs
    gains: Float[Array, "K q m*N"]


def _advance(
    fields: VectorFields, problem: Problem, v: Array, x: State, substeps: Count, taken: Count
) -> State:
    """The states after `taken` of a layer's steps."""
    u, h = v * problem.unit, problem.duration / substeps
    return jax.lax.fori_loop(0, taken, lambda _, x: runge_kutta(fields, u, x, h), x)


def _path(fields: VectorFields, problem: Problem, v: Inputs, substeps: Array) -> Path:
    def layer(x: State, row: tuple[Array, Count]) -> tuple[State, State]:
        return (x := _advance(fields, problem, row[0], x, row[1], row[1])), x

    rows = v, jnp.broadcast_to(substeps, len(v))
    return jnp.concatenate([problem.x[None], jax.lax.scan(layer, problem.x, rows)[1]])


@small_program
def paths(
    fields: VectorFields, problem: Problem, draws: Float[Array, "D K q"], substeps: Int[Array, " D"]
) -> Float[Array, "D K+1 m N"]:
    """The paths under each of several controls."""
    return jax.lax.map(lambda draw: _path(fields, problem, *draw), (draws, substeps))


def _expand(
    fields: VectorFields,
    problem: Problem,
    v: Array,
    x: State,
    costate: State,
    substeps: Count,
    wanted: Bool[Array, ""],
) -> tuple[Float[Array, "m+q m N"], Float[Array, "m+q m+q N"]]:
    """A layer's Jacobian at each point in the state and the inputs, and the Hessian of its product
    with the costate. The steps are chained by hand, as their number is traced."""
    (m, n), h = x.shape, problem.duration / substeps
    basis = jnp.broadcast_to(jnp.eye(m + len(v))[:, :, None], (m + len(v), m + len(v), n))
    inputs = jnp.broadcast_to(v[:, None], (len(v), n))

    def one(index: Count, costate: State) -> tuple[Array, Array]:
        def both(x: State, v: Array) -> tuple[State, Array]:
            end, back = jax.vjp(lambda x, v: runge_kutta(fields, v * problem.unit, x, h), x, v)
            return end, jnp.concatenate(back(costate))

        at = _advance(fields, problem, v, x, substeps, index), inputs
        return jax.vmap(lambda e: jax.jvp(both, at, (e[:m], e[m:]))[1])(basis)

    def retreat(done: Count, later: tuple[Array, Array]) -> tuple[Array, Array]:
        jacobian, hessian = later
        first, second = one(substeps - 1 - done, (jacobian[:m] * costate[None]).sum(1))
        first = jnp.concatenate([first, basis[:, m:]], 1)
        half = _product(first, hessian).swapaxes(0, 1)
        return _product(first, jacobian), second + _product(first, half)

    return jax.lax.fori_loop(0, substeps * wanted, retreat, (basis[:, :m], 0 * basis))


def _product(a: Float[Array, "i j ..."], b: Float[Array, "j k ..."]) -> Float[Array, "i k ..."]:
    """A product of small matrices, for each index of the later axes."""
    return (a[:, :, None] * b[None]).sum(1)


def _inverse(matrix: Float[Array, "q q"], free: Bool[Array, " q"]) -> tuple[Array, Array]:
    """The inverse of the free rows and columns, and whether those are positive definite.
    Gauss–Jordan elimination is written out, since a call to LAPACK would cost far more."""
    mask, eye = free[:, None] & free[None], jnp.eye(len(free))

    def eliminate(i: Count, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, definite = state
        row = table[i] / table[i, i]
        return table - (table[:, i] - eye[i])[:, None] * row[None], definite & (table[i, i] > 0)

    start = jnp.concatenate([jnp.where(mask, matrix, eye), eye], 1), jnp.array(True)
    table, definite = jax.lax.fori_loop(0, len(free), eliminate, start)
    return table[:, len(free) :] * mask, definite


def _within_bounds(
    hessian: Array, gradient: Array, low: Array, high: Array
) -> tuple[Array, Array, Array]:
    """The least of a quadratic in a box around 0, by projected Newton steps. It comes with the
    inverse Hessian of the inputs that no bound holds, and whether that is positive definite."""

    def held(change: Array) -> Array:
        slope = gradient + (hessian * change[None]).sum(1)
        return ((change <= low) & (slope >= 0)) | ((change >= high) & (slope <= 0))

    def improve(state: tuple) -> tuple:
        count, change, *_ = state
        inverse, definite = _inverse(hessian, free := ~held(change))
        slope = gradient + (hessian * change[None]).sum(1)
        change = jnp.clip(change - (inverse * slope[None]).sum(1), low, high)
        return count + 1, change, inverse, definite, definite & (held(change) == free).any()

    start = 0, 0 * gradient, 0 * hessian, jnp.array(True), jnp.array(True)
    return jax.lax.while_loop(lambda s: s[-1] & (s[0] <= len(low)), improve, start)[1:4]


def _misses(problem: Problem, end: State) -> State:
    return (end - problem.y) * problem.weights


def _trespass(problem: Problem, x: State) -> tuple[State, State, State]:
    """What each coordinate pays for lying beyond the fence, and its first two derivatives."""
    z = (x - problem.centre) / problem.fence
    beyond = jnp.maximum(jnp.abs(z) - 1, 0)
    slope = 3 * FENCE * beyond**2 * jnp.sign(z) / problem.fence
    return FENCE * beyond**3, slope, 6 * FENCE * beyond / problem.fence / problem.fence


def _sweep(
    fields: VectorFields, problem: Problem, now: Iterate
) -> tuple[Policy, Scalar, Bool[Array, ""], Derivatives]:
    """The Riccati recursion. It gives the Newton step, the fall of the merit that it promises,
    whether the damped Hessian is positive definite, and the iterate's derivatives."""
    (m, n), (layers, q) = problem.x.shape, now.v.shape

    def retreat(later: tuple, layer: tuple[Array, State, Count]) -> tuple[tuple, tuple]:
        (costate, value, to_end, toll, fall, definite), (v, x, substeps) = later, layer
        jacobian, hessian = _expand(fields, problem, v, x, costate, substeps, definite)
        hessian *= problem.curvature * now.curvature
        a, b = jacobian[:m], jacobian[m:].reshape(q, m * n)
        gradient = (jacobian * costate[None]).sum(1)
        # Points do not interact, so a layer's Jacobian in the states has one block for each.
        value_a = (value.reshape(m * n, 1, m, n) * a[None]).sum(2).reshape(m * n, m * n)
        xx = (a[..., None] * value_a.reshape(1, m, n, m * n)).sum(1).reshape(m, n, m, n)
        xx += hessian[:m, :m].swapaxes(1, 2)[..., None] * jnp.eye(n)[None, :, None]
        ux = _product(b, value_a) + hessian[m:, :m].reshape(q, m * n)
        uu = (_product(b, value)[:, None] * b[None]).sum(2) + hessian[m:, m:].sum(2)
        uu += (1 + now.damping) / layers * jnp.eye(q)
        slope = gradient[m:].sum(1) + v / layers

        change, inverse, positive = _within_bounds(uu, slope, problem.low - v, problem.high - v)
        gains = -_product(inverse, ux)
        _, push, stiffness = (term / layers for term in _trespass(problem, x))
        costate = gradient[:m] + (change[:, None] * ux).sum(0).reshape(m, n) + push
        value = xx.reshape(m * n, m * n) + _product(ux.T, gains)
        value += stiffness.reshape(-1, 1) * jnp.eye(m * n)
        fall -= (change * (slope + (uu * change[None]).sum(1) / 2)).sum()
        slopes = _product(jacobian, to_end)
        tolls = (jacobian * toll[None]).sum(1)
        value = (value + value.T) / 2
        earlier = costate, value, slopes[:m], tolls[:m] + push, fall, definite & positive
        derivatives = Derivatives(slopes[m:], slopes[:m], tolls[m:].sum(1))
        return earlier, (Policy(change, gains), derivatives)

    weights = jnp.broadcast_to(problem.weights, (m, n))
    last = (
        weights * (now.multipliers + now.penalty * _misses(problem, now.path[-1])),
        now.penalty * weights.reshape(-1, 1) ** 2 * jnp.eye(m * n),
        jnp.broadcast_to(jnp.eye(m)[:, :, None], (m, m, n)),
        jnp.zeros((m, n)),
        jnp.zeros(()),
        jnp.array(True),
    )
    rows = now.v, now.path[:-1], now.substeps
    (*_, fall, definite), (policy, derivatives) = jax.lax.scan(retreat, last, rows, reverse=True)
    return policy, fall, definite & jnp.isfinite(fall), derivatives


def _apply(
    fields: VectorFields, problem: Problem, now: Iterate, policy: Policy, share: Scalar
) -> tuple[Inputs, Path]:
    """The inputs and the path after this share of the step."""

    def layer(x: State, planned: tuple[Array, State, Count, Policy]) -> tuple[State, tuple]:
        v, before, substeps, (change, gains) = planned
        v = v + share * change + (gains * (x - before).reshape(1, -1)).sum(1)
        v = jnp.clip(v, problem.low, problem.high)
        return (x := _advance(fields, problem, v, x, substeps, substeps)), (v, x)

    v, path = jax.lax.scan(layer, problem.x, (now.v, now.path[:-1], now.substeps, policy))[1]
    return v, jnp.concatenate([problem.x[None], path])


def _needed_substeps(fields: VectorFields, problem: Problem, now: Iterate, aim: Array) -> Array:
    """Substeps whose error at the end points is well below the miss, or else below the aim.
    Halving each layer's steps shows its error, and the Jacobians carry that to the end."""

    def finer(layer: tuple[Array, State, Count]) -> State:
        return _advance(fields, problem, layer[0], layer[1], 2 * layer[2], 2 * layer[2])

    errors = jnp.abs(jax.lax.map(finer, (now.v, now.path[:-1], now.substeps)) - now.path[1:])
    errors = jnp.maximum(errors - 16 * EPS * jnp.abs(now.path[1:]), 0)
    carried = (jnp.abs(now.derivatives.jacobians[1:]) * errors[:-1, :, None]).sum(1)
    errors = jnp.maximum(errors, jnp.concatenate([carried, errors[-1:]])) * problem.weights[None]
    allowed = jnp.maximum(jnp.minimum(jnp.abs(_misses(problem, now.path[-1])).max(), 0.1), aim)
    excess = jnp.nan_to_num((errors / allowed[None]).max((1, 2)), nan=1e9)
    # The error falls as the fourth power of the step. The margin keeps the counts from dithering.
    factor = jnp.clip(jnp.sqrt(jnp.sqrt(4 * len(excess) * excess)), 0.5, 4)
    fewest = jnp.maximum(jnp.floor(problem.duration / problem.longest + 0.5), 1)
    needed = jnp.clip(jnp.ceil(now.substeps * factor), fewest, MAX_SUBSTEPS).astype(int)
    wasteful = 2 * needed.sum() <= 1.2 * now.substeps.sum()
    return jnp.where((excess.sum() > 1) | wasteful, needed, now.substeps)


def _refine(
    fields: VectorFields, problem: Problem, now: Iterate, policy: Policy, aim: Array
) -> Iterate:
    refined = now._replace(substeps=_needed_substeps(fields, problem, now, aim))
    v, path = _apply(fields, problem, refined, policy, jnp.zeros(()))
    return refined._replace(v=v, path=path)


def _iterate(
    fields: VectorFields, problem: Problem, now: Iterate, aim: Array, flat: Scalar
) -> Iterate:
    def merit(v: Inputs, path: Path) -> Scalar:
        c = _misses(problem, path[-1])
        toll = jax.vmap(lambda x: _trespass(problem, x)[0])(path[:-1])
        running = ((v * v).sum() / 2 + toll.sum()) / len(v)
        return running + (c * (now.multipliers + now.penalty / 2 * c)).sum()

    policy, fall, definite, derivatives = _sweep(fields, problem, now)
    before, energy = merit(now.v, now.path), (now.v**2).sum(1).mean()
    c = _misses(problem, now.path[-1])
    # The rounding of the end points reaches the merit through the multipliers.
    pull = jnp.abs(now.multipliers + now.penalty * c) * problem.weights
    noise = ROUNDING * (energy + (pull * jnp.abs(now.path).max(0)).sum())
    # Damping hides a part of what is left to gain.
    left = jnp.abs(fall) * (1 + now.damping)
    level = definite & (left <= flat * energy + noise / 30)
    solved = level & (jnp.abs(c) <= aim).all() & (now.curvature == 1)

    def shorten(state: tuple) -> tuple:
        v, path = _apply(fields, problem, now, policy, share := state[0] / 2)
        return share, v, path, before - merit(v, path) >= 0.1 * share * jnp.abs(fall) - noise

    share, v, path, better = jax.lax.while_loop(
        lambda state: definite & ~state[3] & (state[0] > 2.0**-HALVINGS),
        shorten,
        (jnp.array(2.0), now.v, now.path, jnp.array(False)),
    )
    v, path = jnp.where(better, v, now.v), jnp.where(better, path, now.path)
    # Little damping shows that the quadratic model is good, so everything can then move faster.
    easy = now.damping < 0.1
    factor = jnp.where(
        better, jnp.where(share == 1, 0.5 - 0.3 * easy, jnp.where(share > 0.3, 1, 2)), 3
    )
    # Leaving out second derivatives cures an indefinite Hessian, and costs less than heavy damping.
    eased = ~definite & ~easy & (problem.curvature * now.curvature > LEAST_CURVATURE)
    damping = jnp.maximum(
        now.damping * jnp.where(eased, 1.5, factor), jnp.where(better, 1e-9, 1e-2)
    )
    curvature = jnp.minimum(now.curvature * jnp.where(eased, 0.5, 1 + better * (0.2 + level)), 1)

    # The multipliers and the penalty move once little is left to gain with the present ones.
    c = _misses(problem, path[-1])
    settled = better & (level | (100 * left <= jnp.minimum(now.penalty * (c * c).sum(), energy)))
    missing = settled & (jnp.abs(c) > aim).any()
    stuck = (missing & (now.penalty >= MAX_PENALTY)) | (damping > MAX_DAMPING)
    moved = Iterate(
        v,
        path,
        now.multipliers + missing * now.penalty * c,
        now.penalty * jnp.where(missing, 3 + 5 * easy, 1),
        damping,
        curvature,
        now.substeps,
        jax.tree.map(lambda new, old: jnp.where(definite, new, old), derivatives, now.derivatives),
        now.status,
        now.iterations + 1,
    )
    # A step can exploit the error of the Runge–Kutta steps, so that is checked now and then.
    due = better & (settled | (now.iterations % 3 == 0))
    moved = jax.lax.fori_loop(
        0, 1 * due, lambda _, now: _refine(fields, problem, now, policy, aim), moved
    )
    solved &= moved.substeps.sum() <= now.substeps.sum()
    stuck |= ~jnp.isfinite(moved.path[-1]).all()
    return moved._replace(status=jnp.where(solved, SOLVED, jnp.where(stuck, STUCK, RUNNING)))


@small_program
def descend(
    fields: VectorFields,
    problem: Problem,
    now: Iterate,
    aim: Array,
    flat: Scalar,
    until: Count,
) -> Iterate:
    """Iterate until the weighted misses are within `aim` [m, 1] and no more than the share `flat`
    of the energy is left to gain, or until the count of iterations reaches `until`."""
    path = _path(fields, problem, now.v, now.substeps)
    return jax.lax.while_loop(
        lambda now: (now.status == RUNNING) & (now.iterations < until),
        lambda now: _iterate(fields, problem, now, aim, flat),
        now._replace(path=path, status=0 * now.status),
    )
