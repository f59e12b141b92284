"""Adaptive integration by diffrax, with error control for derivatives as well as for values."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from reluode._backend.processor import on_cpu
from reluode._base.checks import require_count, require_positive
from reluode._base.errors import ReluodeError
from reluode.fields import Field, Params, State
from reluode.flows.derivatives import partial_jvp
from reluode.flows.integrator import Cost, Integrator

if TYPE_CHECKING:  # diffrax is slow to import, and most work needs no solver.
    import diffrax

Velocity = Callable[[PyTree, PyTree], PyTree]

# A step covers at most this share of a layer, so that the field is sampled all along the path.
LONGEST = 0.25
# A CPU solves for this many points at once. More would leave the cache, and wait for the slowest.
CHUNK = 512


@dataclass(frozen=True)
class Diffrax(Integrator):
    """A numerical ODE solver from the diffrax library, run for each layer and point.

    A point that blows up, or needs more than `max_steps`, comes back as NaN and spoils no other.

    Args:
        solver: Any diffrax solver. The default is `Tsit5`, a Runge–Kutta method of order 5.
        adjoint: How diffrax differentiates the solve. The default is `DirectAdjoint`, which allows
            both forward and reverse mode.
        rtol: The error allowed in a step, as a share of each coordinate's own size and speed,
            whatever its unit. The default is 1e-10 in float64 and 1e-5 in float32, or what a solver
            of low order can afford.
        atol: An absolute error to allow as well, in the units of the state. With it, the tolerance
            is the usual atol + rtol·size.
        max_steps: The most steps that one point may take in one layer.
        steps: A number of equal steps to take in each layer. By default the steps adapt to the
            error.
        first_step: The share of a layer to try as the first adaptive step. The default is 0.1, or
            0.001 when the solve carries a derivative.
    """

    solver: "diffrax.AbstractSolver | None" = None
    adjoint: "diffrax.AbstractAdjoint | None" = None
    rtol: float | None = None
    atol: float | None = None
    max_steps: int = 16**4
    steps: int | None = None
    first_step: float | None = None

    def __post_init__(self) -> None:
        require_count(self.max_steps, "max_steps")
        require_count(1 if self.steps is None else self.steps, "the number of steps")
        require_positive(1 if self.first_step is None else self.first_step, "the first step")
        if not all(0 <= (tol or 0) < np.inf for tol in (self.rtol, self.atol)):
            raise ReluodeError(f"tolerances cannot be negative, not {self.rtol} and {self.atol}")
        if self.solver is not None:
            import diffrax

            if not isinstance(self.solver, diffrax.AbstractSolver):
                raise ReluodeError(f"give a solver such as diffrax.Tsit5(), not {self.solver!r}")
            adaptive = isinstance(self.solver, diffrax.AbstractAdaptiveSolver)
            if self.steps is None and not adaptive:
                raise ReluodeError(f"{self.solver} has no error estimate, so it needs steps=")

    def __hash__(self) -> int:
        # `flow` keys its compilations on the integrator, and some adjoints hold a dict.
        return hash((type(self.solver), type(self.adjoint), self.rtol, self.atol, self.steps))

    def step(self, field: Field, layer: Params, x: State) -> State:
        return self._advance(field, layer, x, None, None)[0]

    def accumulate(
        self, field: Field, layer: Params, x: State, y: Array, cost: Cost
    ) -> tuple[State, Float[Array, " N"]]:
        """`step`, and the integral of the running cost over the layer."""
        return self._advance(field, layer, x, y, cost)

    def _advance(
        self, field: Field, layer: Params, x: State, y: Array | None, cost: Cost | None
    ) -> tuple[State, Array]:
        # Each layer is its own problem, so no step straddles a switch. It runs on unit time,
        # which makes the duration an argument that every adjoint can differentiate, even at 0.
        def velocity(state: tuple[Array, ...], args: tuple[Params, Array]) -> PyTree:
            point = state[0][:, None]
            layer, target = args
            h = args[0]["duration"]
            rate = cost and jnp.abs(h) * cost(point, target[..., None])[0]
            return (
                h * field(layer, point)[:, 0],
                rate,
                watch(*jax.lax.stop_gradient((layer, point))),
            )

        def varied(layer: Params) -> Params:
            return layer | {field.amplitude: _generic(layer[field.amplitude])}

        # Neurons can cancel outside a thin band, which a long step would cross unawares. With
        # other amplitudes they do not, so the integral of that velocity is controlled as well.
        def watch(layer: Params, point: State) -> Array | None:
            return layer["duration"] * field(varied(layer), point).sum() if watched else None

        watched = field.sigma is not None and len(layer["w"]) > 1 and self.steps is None

        def one(point: Array, target: Array | None) -> PyTree:
            zero = jnp.zeros((), x.dtype)
            start = point, cost and zero, zero if watched else None
            # A neuron with w = 0 does not move the point, but it has a derivative all the same.
            return self.solve(velocity, start, (layer, target), (varied(layer), target))[:2]

        # A point that has failed would spoil the gradients of the rest, so a live one stands in
        # for it. If there is none, no time passes.
        alive = jnp.isfinite(x).all(0)
        stand_in = jnp.nan_to_num(x[:, alive.argmax(), None], nan=1, posinf=1, neginf=1)
        layer = layer | {"duration": layer["duration"] * alive.any()}
        end, total = _each_point(one, jnp.where(alive[None], x, stand_in), y)
        return jnp.where(alive[None], end, jnp.nan), total

    def solve(
        self, velocity: Velocity, start: PyTree, args: PyTree, varied: PyTree = None
    ) -> PyTree:
        """The pytree y(1), where y′ = velocity(y, args) and y(0) = start. It is NaN on failure.

        Args:
            velocity: The right-hand side, as a function of y and `args`.
            start: The value of y at time 0, which is any pytree of arrays.
            args: What `velocity` takes beside y.
            varied: Other arguments under which the steps must also resolve the velocity when a
                derivative is taken. The default is `args`.
        """
        import diffrax

        if self.steps is not None or isinstance(self.adjoint, diffrax.BacksolveAdjoint):
            return self._integrate(velocity, start, args, self.adjoint or diffrax.DirectAdjoint())
        varied = args if varied is None else varied
        if not isinstance(self.adjoint, diffrax.DirectAdjoint | diffrax.ForwardMode | None):
            # A reverse-only adjoint cannot serve inside a rule, so every solve takes the probes.
            return self._with_probes(velocity, start, args, varied, [])
        # A rule for derivatives must see every traced value that the velocity closes over.
        pure, constants = jax.closure_convert(lambda y, args: velocity(y, args), start, args)
        return _solve(self, pure, start, args, varied, constants)

    def _with_probes(self, velocity: Callable[..., PyTree], start: PyTree, *args: PyTree) -> PyTree:
        """A solve that can be differentiated.

        Steps that suit the state may be far too long for its derivative: at a rest point, any step
        is exact. So two probes go along under error control. One solves the linearised equation,
        and the other integrates the velocity under the varied arguments.
        """
        import diffrax

        def rates(state: PyTree, args: PyTree) -> PyTree:
            y, probe, _ = state
            given, _, constants = args
            at, direction, (same, varied, known) = jax.lax.stop_gradient((y, probe, args))
            linearised = jax.jvp(lambda y: velocity(y, same, *known), (at,), (direction,))[1]
            return velocity(y, given, *constants), linearised, velocity(at, varied, *known)

        state = start, jax.tree.map(_generic, start), jax.tree.map(jnp.zeros_like, start)
        adjoint = self.adjoint or diffrax.DirectAdjoint()
        return self._integrate(rates, state, args, adjoint, 2 * len(jax.tree.leaves(start)))[0]

    def _integrate(
        self, velocity: Velocity, start: PyTree, args: PyTree, adjoint: Any, probes: int = 0
    ) -> PyTree:
        """The solve itself. The last `probes` leaves of the state have no absolute tolerance."""
        import diffrax

        from reluode.flows.step_control import RelativeControl

        leaves = jax.tree.leaves(start)
        solver = self.solver or diffrax.Tsit5()
        term = diffrax.ODETerm(lambda _, y, args: velocity(y, args))
        dtype = leaves[0].dtype
        controller: Any = diffrax.ConstantStepSize()
        if self.steps is None:
            affordable = 3000.0 ** -float(solver.error_order(term) or 1)
            rtol = max(1e-10 if dtype == jnp.float64 else 1e-5, affordable)
            rtol = rtol if self.rtol is None else self.rtol
            absolute = 0 if self.atol is None else len(leaves) - probes
            controller = RelativeControl(
                rtol,
                rtol if self.atol is None else self.atol,
                absolute,
                max(self.first_step or 0, LONGEST),
            )
        # A first step that overflows is rejected, but would still put NaN into a gradient.
        first = self.first_step or (1e-3 if probes else 0.1)
        solution = diffrax.diffeqsolve(
            term,
            solver,
            t0=jnp.zeros((), dtype),
            t1=jnp.ones((), dtype),
            dt0=jnp.asarray(first if self.steps is None else 1 / self.steps, dtype),
            y0=start,
            args=args,
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=self.steps or self.max_steps,
            throw=False,
        )
        solved = solution.result == diffrax.RESULTS.successful
        return jax.tree.map(lambda y: jnp.where(solved, y[0], jnp.nan), solution.ys)


@functools.cache
def precise_solver() -> Diffrax:
    """A solver of high order that works to about the precision of float64."""
    import diffrax

    # A layer is often a straight line, so a solve first tries to cross it in one step.
    return Diffrax(diffrax.Dopri8(), rtol=1e-14, first_step=1.0)


def _each_point(one: Callable[..., PyTree], x: State, y: Array | None) -> PyTree:
    """`one(point, target)` for all the points, whose axis is the last in every array."""
    n = x.shape[1]
    together = jax.vmap(one, -1, -1)
    if n <= 2 * CHUNK or not on_cpu():
        return together(x, y)
    # The last point fills up the last chunk.
    rows = np.arange(-(-n // CHUNK) * CHUNK).clip(max=n - 1).reshape(-1, CHUNK)
    chunks = jax.tree.map(lambda v: jnp.moveaxis(v[..., rows], -2, 0), (x, y))
    ends = jax.lax.map(lambda chunk: together(*chunk), chunks)
    return jax.tree.map(lambda v: jnp.moveaxis(v, 0, -2).reshape(*v.shape[1:-1], -1)[..., :n], ends)


def _generic(like: Array) -> Array:
    """Fixed numbers near 1, with no pattern that a field could cancel."""
    return jnp.asarray(np.random.default_rng(0).uniform(0.5, 1.5, like.shape), like.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve(
    solver: Diffrax,
    velocity: Callable[..., PyTree],
    start: PyTree,
    args: PyTree,
    varied: PyTree,
    constants: list[Array],
) -> PyTree:
    import diffrax

    # Nothing differentiates this solve, so it can be a plain loop.
    loop = diffrax.ForwardMode()
    return solver._integrate(lambda y, args: velocity(y, args, *constants), start, args, loop)


@functools.partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    solver: Diffrax, velocity: Callable[..., PyTree], primals: tuple, tangents: tuple
) -> tuple[PyTree, PyTree]:
    """The value stays that of the plain solve, and only a derivative pays for the probes."""
    probed = functools.partial(solver._with_probes, velocity)
    return _solve(solver, velocity, *primals), partial_jvp(probed, primals, tangents)[1]
