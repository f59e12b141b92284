"""`steer`: a control of fixed vector fields whose ODE flow takes sources to targets."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import diffrax
import numpy as np
from scipy.spatial.distance import pdist
from threadpoolctl import threadpool_limits

from reluode import checks
from reluode.control import Control
from reluode.errors import ReluodeError
from reluode.families import five_fields
from reluode.flows import Diffrax, flow
from reluode.progress import reporting
from reluode.stats import half_ranges
from reluode.steering import paths
from reluode.steering.journey import SLACK, Journey
from reluode.steering.model import Model, Sweeps, derivative, end
from reluode.steering.obstacles import obstacle
from reluode.steering.units import extents, normalising
from reluode.systems import VectorField, VectorFields, as_fields
from reluode.transport import Transport, distinct_pairs

Readout = Literal["identity", "displacement"]
MAX_STATE = 400  # N·m
# A layer is often a straight line, so a solve first tries to cross it in one step.
VERIFIER = Diffrax(
    diffrax.Dopri8(), diffrax.ForwardMode(), 1e-14, 1e-14, max_steps=512, first_step=1.0
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Steering(Transport):
    """`error` is the largest miss in any coordinate, by a diffrax solve of the returned control
    that shares nothing with the search. `stretch` is the largest norm of the flow's Jacobian at a
    source: the factor by which it magnifies an error in that point."""

    error: float
    stretch: float
    seconds: float

    @property
    def cost(self) -> float:
        """∫ |u| dt."""
        return self.control.l1_cost

    def __repr__(self) -> str:
        gain = "" if self.gain is None else f", gain={self.gain:.4g}"
        return (
            f"Steering({'converged' if self.converged else 'NOT CONVERGED'}, "
            f"error={self.error:.2g}, "
            f"layers={self.layers}, cost={self.cost:.4g}, stretch={self.stretch:.3g}{gain})"
        )


def steer(
    fields: VectorFields | Sequence[VectorField],
    sources: Any,
    targets: Any,
    *,
    key: Any,
    readout: Readout = "identity",
    tolerance: float | None = None,
    budget: float = 300.0,
    progress: bool | Callable[..., None] = False,
) -> Steering:
    """Steer all the sources [N, m] to their targets with one control of horizon 1.

    With the "displacement" readout the targets are λ(X − x), and the gain λ is solved for too.
    `tolerance` defaults to 1e-7 of each target coordinate's half range, and no less than 1e-11 of
    the widest. The search stops after `budget` seconds; check `converged`, since it then returns
    its best control. `key` is a JAX key or a seed.
    """
    started = time.monotonic()
    checks.require_float64("Steering")
    checks.require_choice(readout, "the readout", get_args(Readout))
    checks.require_positive(budget, "the time budget")
    rng, direct = checks.generator(key), readout == "identity"
    x, y, _ = distinct_pairs(sources, targets, merging=not direct)
    checks.require_size(x.size, "the stacked state", MAX_STATE)
    system = as_fields(fields, x.shape[1])
    # Fields mix the coordinates, so the widest one's rounding reaches them all.
    allowed = np.maximum(1e-7 * half_ranges(y), 1e-11 * half_ranges(y).max())
    allowed = allowed if tolerance is None else np.full(system.m, tolerance)
    checks.require_positive(allowed.min(), "the tolerance")
    if direct and (reason := obstacle(system, x, y)):
        raise ReluodeError(f"the targets cannot be reached: {reason}")

    model = Model(system)
    head = tail = np.zeros((0, len(model.order)))
    if system == five_fields(max(system.m, 2)):
        head = normalising(
            model, x if not direct or len(x) > 2 * system.m else np.vstack([x, y]), rng
        )
        tail = normalising(model, y, rng) if direct and len(x) > 2 * system.m else head
    search = _Search(model, x, y, head, tail, allowed, started + budget, rng)
    # The factorisations are small, and idle BLAS threads would spin on the cores that XLA needs.
    with threadpool_limits(1, "blas"), reporting(progress, "steering, miss") as report:
        control, gain, misses, stretch = search.run(direct, report or (lambda *_: None))
    return Steering(
        control,
        columns=checks.column_names(sources),
        gain=gain,
        converged=bool((misses <= allowed).all()),
        error=float(misses.max()),
        stretch=stretch,
        seconds=time.monotonic() - started,
    )


@dataclass
class _Search:
    """Journeys from the sources after `head` to the targets after `tail`, until one verifies."""

    model: Model
    x: np.ndarray
    y: np.ndarray
    head: Sweeps
    tail: Sweeps
    allowed: np.ndarray
    deadline: float
    rng: np.random.Generator

    def _through(self, sweeps: Sweeps, x: np.ndarray) -> np.ndarray:
        return np.asarray(end(self.model, sweeps, x.T)).T if len(sweeps) else x

    def _truth(self, sweeps: Sweeps, x: np.ndarray) -> np.ndarray:
        return np.asarray(flow(Control.affine(self.model.fields, sweeps, 1.0), x, VERIFIER))

    def run(
        self, direct: bool, report: Callable[..., None]
    ) -> tuple[Control, float | None, np.ndarray, float]:
        start, (n, m) = self._through(self.head, self.x), self.x.shape
        goal = self._through(self.tail, self.y) if direct else start
        both = np.vstack([start, goal])
        centre, scale = (both.max(0) + both.min(0)) / 2, extents(both)
        size = 2 ** int(np.ceil(np.log2(max(2 * n * m / len(self.model.order), 1.5 * n**2 / m, 4))))
        size *= 1 if self.model.exact else 2  # Runge–Kutta steps must be short
        best: Any = None
        while best is None or (
            time.monotonic() < self.deadline and not (best[2] <= self.allowed).all()
        ):
            truth = None if self.model.exact else self._truth
            journey = Journey(
                self.model, start, centre, scale, size, self.deadline, self.rng, truth
            )
            gain = None if direct else self._displace(journey, report)
            if direct:
                self._direct(journey, goal, report)
            landed = self._verify(journey, gain)
            if best is None or (landed[2] / self.allowed).max() < (best[2] / self.allowed).max():
                best = landed
            size = min(2 * size, journey.size)
        return best

    def _direct(self, journey: Journey, goal: np.ndarray, report: Callable[..., None]) -> None:
        precision = (self.allowed / extents(self.y)).min() / 1000
        # A few points need one block. It also serves where a deficient system cannot follow a path.
        if len(goal) <= 3 * goal.shape[1] or self.rng.random() < 0.25:
            journey.shoot(goal, precision)
        if journey.miss(goal) < 2 * SLACK:
            journey.land(goal, precision)
            return
        # Both ends set out, and meet halfway. The path has spread the points out there, which
        # makes it the one place where landing exactly is well conditioned.
        first, last = ((p - journey.centre) / journey.scale for p in (journey.x, goal))
        path, half = paths.plan(first, last, self.rng), paths.WAYPOINTS // 2
        if journey.travel(path[: half + 1], lambda s: report(s, 2.2, journey.miss(goal))) < 1:
            return
        back = dataclasses.replace(journey, x=goal, blocks=[])
        done = back.travel(
            path[: half - 1 : -1], lambda s: report(1 + s, 2.2, journey.miss(back.x))
        )
        if done < 1:
            return
        journey.size = back.size
        # Rounding on the way out is magnified by both stretches in turn.
        for traveller in (journey, back):
            traveller.relax(50, 10)
        journey.land(back.x, max(precision / back.stretch, 1e-13))
        if journey.miss(back.x) * back.stretch < SLACK:  # else the way back would magnify it
            journey.retrace(back)

    def _displace(self, journey: Journey, report: Callable[..., None]) -> float:
        """Continuation in 1/λ from 0, where the targets x + y/λ are the sources themselves: as far
        as a few blocks go, and never so far that two points could meet."""
        start, unit = journey.x, (extents(self.x) / extents(self.y)).min()
        push = self._through(self.head, self.x + unit * self.y) - start
        apart = pdist(start / journey.scale).min(initial=1)
        reach = min(0.5, apart / 3) / max(np.linalg.norm(push / journey.scale, axis=1).max(), 1e-9)
        for _ in range(6):
            precision = (self.allowed * unit * reach / extents(self.x)).min() / 100
            journey.land(start + reach * push, precision, attempts=8)
            report(0.5, 1, journey.miss(start + reach * push) / reach)
            if journey.miss(start + reach * push) <= precision or time.monotonic() > self.deadline:
                break
            reach /= 3
        else:
            reach *= 3
        return float(1 / (reach * unit))

    def _verify(
        self, journey: Journey, gain: float | None
    ) -> tuple[Control, float | None, np.ndarray, float]:
        sweeps = np.concatenate([self.head, *journey.blocks, self.model.inverse(self.tail)])
        control = self.model.control(sweeps)
        padded = control.pad(-(-control.layers // 1024) * 1024)  # few shapes, so few compilations
        ends = np.asarray(flow(padded, self.x, VERIFIER))
        with np.errstate(all="ignore"):
            misses = np.abs((ends if gain is None else gain * (ends - self.x)) - self.y).max(0)
        jacobians = journey.jacobians * journey.scale[:, None] / journey.scale
        if len(self.head) or len(self.tail):
            jacobians = np.asarray(derivative(self.model, sweeps, self.x.T))
        stretch = np.linalg.norm(np.nan_to_num(jacobians, nan=1e150), 2, (1, 2)).max()
        return control, gain, np.nan_to_num(misses, nan=np.inf), float(stretch)
