"""`steer`: a control of fixed vector fields whose ODE flow takes sources to targets."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike
from threadpoolctl import threadpool_limits

from reluode._backend.devices import idle_cores, thread_pool
from reluode._backend.processor import using_cpu
from reluode._base import checks, keys
from reluode._base.columns import Names, column_names
from reluode._base.errors import ReluodeError, RowError
from reluode._base.progress import reporting
from reluode.control import Control
from reluode.control.bounds import BoundsLike, as_bounds
from reluode.fields.affine.systems import VectorField, VectorFields, as_fields
from reluode.models.landing import Landing, Lengths, Tolerance, own_lengths
from reluode.models.transport import Approximation, Transport
from reluode.steering.budget import OutOfTime
from reluode.steering.explicit import construction as explicit
from reluode.steering.goals import Goal, read_goals
from reluode.steering.obstacles import obstacle
from reluode.steering.optimal import energy as optimal
from reluode.steering.optimal.correction import corrected
from reluode.steering.outcomes import Outcome, Report
from reluode.steering.projective.units import FLAT
from reluode.steering.search.attempts import FEW, Search

Method = Literal["auto", "optimal", "explicit", "search"]
Readout = Literal["identity", "displacement"]
MAX_STATE = 400  # This limits N·m in the search.
MAX_OPTIMAL = 200  # This limits N·m when the energy is minimised.
TRACTABLE = 16  # Without a drift, the energy is minimised by default up to this N·m.
PATIENCE = 3  # If so many starts all fail, the default turns to a method that merely lands.
QUICK_STATE = 30  # The search is quick up to this N·m.


class Steering(Approximation):
    """The result of `steer`, which is a `Transport` with the figures of its control.

    Its `error` is the true flow's largest miss in any coordinate. That is a bound from ball
    arithmetic, or else comes from a separate solve, and then includes that solve's own error and
    rounding as the flow stretches them.

    Attributes:
        method: The method that found the control.
        predict_error: The largest miss of `predict`, which rounds to float64 in every layer.
        predict_lands: Whether `predict` is within the tolerance in every coordinate.
        stretch: The largest norm of the flow's Jacobian at a source, which says how much a small
            error there can grow.
        seconds: The time that the work took.
        optimality: For the "optimal" method, the share of the energy's gradient that the end points
            and the bounds do not balance. It is 0 at a local minimum, and says nothing of a global
            one. It is NaN if the targets were missed, and None for other methods.
        confined_optimality: Where the energy kept falling as the paths ran off, they were confined
            by a penalty, and this is the same share with that penalty counted. Otherwise it is
            None.
    """

    method: str = eqx.field(static=True, kw_only=True)
    predict_error: float = eqx.field(kw_only=True)
    predict_lands: bool = eqx.field(static=True, kw_only=True)
    stretch: float = eqx.field(kw_only=True)
    seconds: float = eqx.field(kw_only=True)
    optimality: float | None = eqx.field(default=None, kw_only=True)
    confined_optimality: float | None = eqx.field(default=None, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the true flow lands within the tolerance, and `predict` does too."""
        return self.converged and self.predict_lands

    @property
    def cost(self) -> float:
        """∫ |u| dt."""
        return self.control.l1_cost

    @property
    def energy(self) -> float:
        """∫ |u|² dt."""
        return self.control.l2_cost

    @property
    def confined(self) -> bool:
        """Whether a penalty holds the paths in, so that wider ones would cost less energy."""
        return self.confined_optimality is not None

    def __repr__(self) -> str:
        gain = "" if self.gain is None else f", gain={self.gain:.4g}"
        optimality = "" if self.optimality is None else f", optimality={self.optimality:.2g}"
        return (
            f"Steering({self.method}, {'converged' if self.converged else 'NOT CONVERGED'}, "
            f"error={self.error:.2g}, predict_error={self.predict_error:.2g}, "
            f"layers={self.layers}, energy={self.energy:.6g}{optimality}"
            f"{', confined' * self.confined}, cost={self.cost:.4g}, "
            f"stretch={self.stretch:.3g}{gain})"
        )


def steer(
    fields: VectorFields | Sequence[VectorField],
    sources: ArrayLike,
    targets: ArrayLike,
    *,
    key: keys.Key = 0,
    method: Method = "auto",
    layers: int | None = None,
    horizon: float = 1.0,
    bounds: BoundsLike = None,
    drift: VectorField | str | None = None,
    starts: int | None = None,
    readout: Readout = "identity",
    tolerance: Tolerance = None,
    budget: float = 300.0,
    attempts: int | None = None,
    progress: bool | Callable[[float, float, float], None] = False,
) -> Steering | list[Steering]:
    """Steer all the sources to their targets with one control of x′ = V₀(x) + Σ uⁱ V_i(x).

    Args:
        fields: The fields V_i, as a `VectorFields` or a list of JAX functions.
        sources: The points to move, of shape [N, m].
        targets: One target for each source. A leading axis, here or on the sources, makes a
            batch of separate problems.
        key: A JAX key or an integer, for the random starts and the search.
        method: "optimal" minimises the energy ∫ |u|² dt locally. "explicit" constructs and proves
            a control of the five fields, for any N. "search" takes any fields without a drift,
            and minimises nothing. "auto" is "optimal" for N·m ≤ 16, and whenever there are
            `layers`, `bounds` or a drift.
        layers: The number of equal layers of an optimal control. The default is 64 for N·m ≤ 8,
            128 for N·m ≤ 16, and else 256.
        horizon: The total time.
        bounds: The least and the greatest input, which hold exactly. Each is one number, one for
            each input, or None.
        drift: The field V₀, as a JAX function or a polynomial such as "x2, 0". It replaces any
            drift that the fields have.
        starts: The number of random controls from which the energy is minimised. The default is
            12, 3 or 2, as the default layers are 64, 128 or 256, and as many again if none lands.
        readout: With "displacement" the targets are λ(X − x), and the search finds the gain λ too.
        tolerance: The miss allowed, as one number or one for each coordinate. A coordinate's
            default is 1e-7 of its targets' half range, or else of its move, or else of its path,
            plus some roundings of its size.
        budget: The seconds after which the work stops, with the best control so far. The goals of
            a batch that were not begun are not `ok`, and an unfinished explicit control is refused.
        attempts: The number of fresh searches after which the search stops. The default is no
            limit.
        progress: True for a progress bar, or a function of the work done, the work in all, and the
            present miss.

    Returns:
        The control with its verified error, or a list of them for a batch. Check `ok`, which is
        false if the targets were not reached.
    """
    started = time.monotonic()
    checks.require_float64("Steering")
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_choice(readout, "the readout", get_args(Readout))
    checks.require_positive(budget, "the time budget")
    checks.require_positive(horizon, "the horizon")
    checks.require_count(1 if starts is None else starts, "the number of starts")
    checks.require_count(1 if layers is None else layers, "the number of layers")
    checks.require_count(limit := 10**9 if attempts is None else attempts, "the number of attempts")
    direct = readout == "identity"
    goals, batch = read_goals(fields, sources, targets, direct, tolerance)
    system = as_fields(fields, goals[0].x.shape[1])
    system = system if drift is None else system.with_drift(drift)
    settings = optimal.Settings(layers, float(horizon), as_bounds(bounds, len(system)), starts)
    job = _Job(system, settings, direct, limit, started, started + budget, column_names(sources))
    job.require(method)

    # The factorisations are small, and idle BLAS threads would spin on the cores that XLA needs.
    with threadpool_limits(1, "blas"), reporting(progress, "steering, miss") as bar:
        report = bar or (lambda *_: None)
        if not batch:
            return job.solve(goals[0], method, key, report)
        if all(job.chosen(goal, method) == "optimal" for goal in goals):
            return job.solve_together(goals, method, key, report)
        return [job.solve_in_time(goal, method, key, report) for goal in goals]


@dataclass
class _Job:
    """What the goals of one call share."""

    fields: VectorFields
    settings: optimal.Settings
    direct: bool
    attempts: int
    started: float
    deadline: float
    columns: Names | None

    @property
    def constrained(self) -> bool:
        """Whether something is asked that only the optimal method can honour."""
        return self.settings.bounded or bool(self.settings.layers) or not self.fields.driftless

    def require(self, method: Method) -> None:
        if self.constrained and method in ("explicit", "search"):
            raise ReluodeError(f"the {method} method takes no layers, bounds or drift")
        if method == "explicit" and not (self.direct and explicit.applies(self.fields)):
            raise ReluodeError(
                "the explicit method needs the five fields, and the identity readout"
            )
        if not self.direct and (self.constrained or method == "optimal"):
            raise ReluodeError(
                "the optimal method, layers, bounds and drift need the identity readout"
            )

    def chosen(self, goal: Goal, method: Method) -> Method:
        if method != "auto":
            return method
        tractable = self.direct and goal.x.size <= TRACTABLE
        return "optimal" if self.constrained or tractable else self._without_optimising(goal)

    def _without_optimising(self, goal: Goal) -> Method:
        possible = self.direct and explicit.applies(self.fields)
        suits = possible and not _few(goal) and explicit.suits(self.fields, goal.x, goal.y)
        return "explicit" if suits else "search"

    def solve(self, goal: Goal, method: Method, key: keys.Key, report: Report) -> Steering:
        chosen = self.chosen(goal, method)
        with using_cpu():
            if chosen != "explicit":
                limit = MAX_STATE if chosen == "search" else MAX_OPTIMAL
                checks.require_size(goal.x.size, f"the {chosen} method's stacked state", limit)
                if self.direct and (reason := obstacle(self.fields, goal.x, goal.y, goal.aim)):
                    raise ReluodeError(f"the targets cannot be reached: {reason}")
        if chosen != "optimal":
            return self._reach(goal, chosen, key, report)
        if method == "optimal" or self.constrained:
            return self._minimise(goal, key, report)
        result = self._hurried()._minimise(goal, key, report, PATIENCE)
        return self._or_landing(result, goal, key, report)

    def solve_together(
        self, goals: list[Goal], method: Method, key: keys.Key, report: Report
    ) -> list[Steering]:
        """A batch for the optimal method. A goal that it misses is constructed if that can be done,
        but never searched for, since one search could take the time of all the others."""
        free = method == "auto" and not self.constrained
        constructible = [free and self._without_optimising(goal) == "explicit" for goal in goals]
        job = self._hurried() if any(constructible) else self
        results = job._minimise_all(goals, key, report)
        for k in np.flatnonzero(constructible):
            if time.monotonic() > self.deadline:
                break
            with contextlib.suppress(ReluodeError):  # A refusal must not take the others away.
                results[k] = self._or_landing(results[k], goals[k], key, report)
        return results

    def _hurried(self) -> "_Job":
        """This job with half its remaining time, so that another method can have the rest."""
        return replace(self, deadline=(time.monotonic() + self.deadline) / 2)

    def _or_landing(self, result: Steering, goal: Goal, key: keys.Key, report: Report) -> Steering:
        """The result if it is `ok`, or else the better of it and a control that merely lands."""
        if result.ok:
            return result
        try:
            other = self._reach(goal, self._without_optimising(goal), key, report)
        except OutOfTime:
            return result
        return min(result, other, key=lambda r: (not r.ok, r.error))

    def solve_in_time(self, goal: Goal, method: Method, key: keys.Key, report: Report) -> Steering:
        """One goal of a batch, whose other results a spent budget must not take away."""
        if time.monotonic() <= self.deadline:
            with contextlib.suppress(OutOfTime):
                return self.solve(goal, method, key, report)
        return self._unfinished(goal, self.chosen(goal, method))

    @functools.cached_property
    def _idle(self) -> Transport:
        """The control with the least inputs that the bounds allow."""
        u = np.clip(np.zeros((1, len(self.fields))), *self.settings.bounds)
        return Transport(Control.affine(self.fields, u, self.settings.horizon))

    def _unfinished(self, goal: Goal, method: Method) -> Steering:
        """The result of a goal that got no time. Nothing is verified, so its error has no bound."""
        unknown = np.full(self.fields.m, np.inf)
        figures = {"stretch": math.nan} | ({"optimality": math.nan} if method == "optimal" else {})
        return self._result(self._idle, method, Landing(unknown, goal.aim), unknown, figures)

    def _search(self, goal: Goal, key: keys.Key, report: Report, attempts: int) -> Outcome:
        ends = (goal.x, goal.y, self.direct, goal.tolerance, goal.aim)
        rng = keys.generator(key)
        return Search(self.fields, *ends, self.deadline, rng, report, goal.own_units).solve(
            attempts
        )

    def _reach(self, goal: Goal, method: Method, key: keys.Key, report: Report) -> Steering:
        """A control that lands, at whatever energy."""
        if not (explicit.applies(self.fields) and self.direct and _has_noise(goal)):
            return self._attempt(goal, method, key, report)
        # A tiny move may be meant, so it is tried first. But magnifying it can cost more digits
        # than float64 has, and it is more often the miss of an earlier control.
        brief = replace(self._hurried(), attempts=1)
        with contextlib.suppress(ReluodeError):
            if (result := brief._attempt(goal, method, key, report)).ok:
                return result
        return self._attempt(goal._replace(own_units=False), method, key, report)

    def _attempt(self, goal: Goal, method: Method, key: keys.Key, report: Report) -> Steering:
        with using_cpu():
            if method == "search":
                model, landing, stretch = self._search(goal, key, report, self.attempts)
            else:
                try:
                    outcome = explicit.solve(self.fields, goal, self.deadline)
                except RowError as error:
                    raise RowError(goal.rows[list(error.rows)], error.cause) from None
                model, landing, stretch = outcome
            if self.settings.horizon != 1:
                model = model.replace(control=_in_time(model.control, self.settings.horizon))
        return self._result(model, method, landing, _rounded(model, goal), {"stretch": stretch})

    def _minimise(
        self, goal: Goal, key: keys.Key, report: Report, patience: float = math.inf
    ) -> Steering:
        with using_cpu():
            rng = keys.generator(key)
            work = optimal.Minimisation(
                self.fields, goal, self.settings, self.deadline, rng, report
            )
            work.start_at_random(patience)
            # The search ignores bounds, so it is no help where they keep every start from landing.
            if self.fields.driftless and _few(goal) and (work.landed or not self.settings.bounded):
                work.start_along(self._search(goal, key, lambda *_: None, 1)[0].control)
        return self._verified(goal, work)

    def _verified(self, goal: Goal, work: optimal.Minimisation) -> Steering:
        with using_cpu():
            optimum = work.best()
            control, landing = corrected(optimum, goal, self.settings.bounds)
        model = Transport(control)
        return self._result(model, "optimal", landing, _rounded(model, goal), optimum.figures)

    def _minimise_all(self, goals: list[Goal], key: keys.Key, report: Report) -> list[Steering]:
        """Each goal on whichever core is free, for as long as the budget lasts."""

        def minimise(goal: Goal, rng: np.random.Generator) -> Steering:
            if time.monotonic() > self.deadline:
                return self._unfinished(goal, "optimal")
            given = self.fields, goal, self.settings, self.deadline, rng
            with using_cpu():
                (work := optimal.Minimisation(*given, sketch=True)).start_at_random()
                if work.pieces > 1 and not work.landed:
                    (work := optimal.Minimisation(*given)).start_at_random()
            return self._verified(goal, work)

        checks.require_size(goals[0].x.size, "the optimal method's stacked state", MAX_OPTIMAL)
        streams = keys.generator(key).spawn(len(goals))
        with thread_pool(idle_cores(None)) as pool:
            # The first goal compiles the programs, which two threads would otherwise both do.
            results = [minimise(goals[0], streams[0])]
            for result in pool.map(minimise, goals[1:], streams[1:]):
                results.append(result)
                report(len(results), len(goals), 0.0)
        return results

    def _result(
        self,
        model: Transport,
        method: Method,
        landing: Landing,
        rounded: Lengths,
        figures: dict[str, float],
    ) -> Steering:
        # A control that misses solves no problem of least energy, so it has no residual.
        if not landing.landed:
            figures = figures | {name: math.nan for name in figures if "optimality" in name}
        return Steering(
            model.control,
            columns=self.columns,
            gain=model.gain,
            converged=landing.landed,
            tolerance=tuple(landing.allowed),
            method=method,
            error=float(landing.misses.max()),
            predict_error=float(rounded.max()),
            predict_lands=Landing(rounded, landing.allowed).landed,
            seconds=time.monotonic() - self.started,
            stretch=figures["stretch"],
            optimality=figures.get("optimality"),
            confined_optimality=figures.get("confined_optimality"),
        )


def _has_noise(goal: Goal) -> bool:
    """Whether a coordinate's targets are all equal, and its move is tiny beside another's."""
    lengths = own_lengths(goal.x, goal.y)
    flat = own_lengths(goal.y, goal.y) == 0
    return bool((flat & (lengths > 0) & (lengths < FLAT * lengths.max())).any())


def _few(goal: Goal) -> bool:
    """Whether the search needs just one block, and is quick."""
    return len(goal.x) <= FEW * goal.x.shape[1] and goal.x.size <= QUICK_STATE


@np.errstate(invalid="ignore", over="ignore")
def _rounded(model: Transport, goal: Goal) -> Lengths:
    """The misses of `predict`. This runs where the caller's will, and so rounds as that does."""
    misses = np.abs(np.asarray(model.read(goal.x, model.transform(goal.x))) - goal.y)
    return np.where(np.isnan(misses), np.inf, misses).max(0)


def _in_time(control: Control, horizon: float) -> Control:
    """Exactly the same map as a control of horizon 1. Only a power of two rescales time without
    rounding, so an idle layer fills what is left."""
    control = control.rescale(power := 2.0 ** math.floor(math.log2(horizon)))
    idle = Control.of(control.field, {"u": 0 * control.u[:1]}, horizon - power)
    return control if power == horizon else control.concatenate(idle)
