"""The control of least energy that several starts lead to.

Every start is first descended roughly, with a fence around the paths. Without one, paths can run
off to where the fields are strong, and the energy then falls without ever reaching a minimum. A
fence that a solution touches is moved out until it is clear, or is seen to stay in the way.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from reluode._base.checks import require_size
from reluode._base.floats import EPS
from reluode.control import Control
from reluode.fields.affine.systems import VectorFields
from reluode.steering.discretisation import stretch
from reluode.steering.goals import Goal
from reluode.steering.optimal import ddp
from reluode.steering.outcomes import Report

Inputs = Float[np.ndarray, "K q"]
Bounds = Float[np.ndarray, "2 q"]
Lengths = Float[np.ndarray, " m"]

DRAWS = 6  # This many random controls show how far inputs of a given size move the points.
HARMONICS = 6  # A random control has this many cosines.
PENALTY = 300.0  # This is the first weight of the squared miss against the energy.
LANDING = 1e9, 1e11, 1e13  # These penalties force an unfinished descent onto its targets.
ROUGH = 1e-4  # Starts are compared once their weighted miss is this small.
ITERATIONS = 3000  # A descent is given up after this many iterations.
BETWEEN_CHECKS = 25  # The clock is read after this many iterations.
WIDENINGS = 3  # A fence is moved three times as far out, at most this often.
WIDENING_ITERATIONS = 100  # Each of those descents may take this many iterations.


class Settings(NamedTuple):
    """The caller's choices for the optimal method."""

    layers: int | None
    horizon: float
    bounds: Bounds
    starts: int | None

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.bounds).any())


class Optimum(NamedTuple):
    """A control, not yet verified, and the figures that its result will report. `slopes` are the
    end points' derivatives in its inputs, and `weights` make the coordinates comparable."""

    control: Control
    figures: dict[str, float]
    slopes: Float[np.ndarray, "K q m N"]
    weights: Float[np.ndarray, "m 1"]


class Reach(NamedTuple):
    """What random inputs of one size do. They are `resolved` if the Runge–Kutta steps follow them,
    and `enough` if they move the ends about as far as needed. They move each coordinate by `ends`
    at the end, and by up to `way` before it. `idle` is the path under the least inputs."""

    resolved: bool
    enough: bool
    ends: Lengths
    way: Lengths
    idle: Float[np.ndarray, "K+1 m N"]


class Found(NamedTuple):
    """Where a descent ended, and the problem with the fence that it had."""

    now: ddp.Iterate
    problem: ddp.Problem

    @property
    def miss(self) -> float:
        misses = np.abs(self.now.path[-1] - self.problem.y) * self.problem.weights
        return float(np.where(np.isnan(misses), np.inf, misses).max())

    @property
    def confined(self) -> bool:
        beyond = np.abs(self.now.path[:-1] - self.problem.centre) > self.problem.fence
        return bool(beyond.any())

    def residual(self, toll: ArrayLike) -> float:
        """The part of the gradient that neither the end points' gradients nor the bounds balance,
        with the multipliers that fit best, over the energy's gradient."""
        now, problem, layers = self.now, self.problem, len(self.now.v)
        slopes = (now.derivatives.slopes * problem.weights).reshape(now.v.size, -1)
        low, high = ((now.v == bound).ravel() for bound in (problem.low, problem.high))
        left = (now.v + layers * toll).ravel() + layers * slopes @ now.multipliers.ravel()
        if not np.isfinite(left).all():
            return np.inf
        left -= slopes @ np.linalg.lstsq(slopes[~(low | high)], left[~(low | high)], 1e-12)[0]
        left[(low & (left > 0)) | (high & (left < 0))] = 0
        return float(np.linalg.norm(left) / (np.linalg.norm(now.v) or 1))


@dataclass
class Minimisation:
    """One problem of least energy. `report` takes the work done, the work in all, and the miss.

    With `sketch`, a small problem's starts have a quarter of the layers, and only the best gets
    them all. That is faster, but compiles a second program.
    """

    fields: VectorFields
    goal: Goal
    settings: Settings
    deadline: float
    rng: np.random.Generator
    report: Report = lambda *_: None
    sketch: bool = False

    @np.errstate(all="ignore")
    def __post_init__(self) -> None:
        (x, y, _, allowed, *_), q = self.goal, len(self.fields)
        layers, starts = (64, 12) if x.size <= 8 else (128, 3) if x.size <= 16 else (256, 2)
        self.layers, self.starts = self.settings.layers or layers, self.settings.starts or starts
        require_size(self.layers * x.size * (q + x.shape[1]), "the layers' derivatives", 2e7)
        self.pieces = 4 if self.sketch and x.size <= 8 and self.layers % 64 == 0 else 1
        self.layers //= self.pieces
        self.rest = np.tile(np.clip(0, *self.settings.bounds), (self.layers, 1))
        self.found: list[Found] = []
        # A fifth of the time is kept for making the best start exact.
        self.until = self.deadline - max(self.deadline - time.monotonic(), 0) / 5
        self.unit, self.substeps, reach = self._calibrate()
        away = np.abs(reach.idle - (x + y).T / 2).max((0, 2))
        fence = np.fmax(4 * reach.way, 2 * away)
        weights = np.where(reach.ends > 0, 1 / reach.ends, 0)
        limits = np.where(reach.way > 0, fence, np.inf)
        self.problem = self._problem(self.unit, weights, limits, self.substeps)
        # The aim leaves the verifier a wide margin, and stays above rounding.
        sizes = np.fmax(np.abs([*x, *y]).max(0), reach.way)
        aim = np.fmax(np.fmin(allowed / 100, 1e-9 * fence), 16 * EPS * sizes)
        self.aim = np.where(weights > 0, aim * weights, 1)[:, None]
        self.rough = np.maximum(self.aim, ROUGH)
        if (np.abs(reach.idle[-1].T - y) <= allowed + 1e-3 * away).all():
            self._start_from(self.rest)

    def _problem(
        self, unit: float, weights: Lengths, fence: Lengths, substeps: int = 1
    ) -> ddp.Problem:
        x, y, step = self.goal.x.T, self.goal.y.T, self.settings.horizon / self.layers
        bounds = self.settings.bounds / unit
        arrays = x, y, step, unit, *bounds, weights[:, None], (x + y) / 2, fence[:, None]
        return ddp.Problem._make(np.asarray(a, float) for a in (*arrays, step / substeps, 1))

    def _random(self, count: int) -> Float[np.ndarray, "count K q"]:
        """Smooth controls of about unit size."""
        times = np.pi * (np.arange(self.layers) + 0.5) / self.layers
        waves = np.cos(times[:, None] * np.arange(HARMONICS))
        draws = self.rng.normal(size=(count, HARMONICS, len(self.fields)))
        return waves @ draws * np.sqrt(2 / HARMONICS)

    def _reach(self, draws: Float[np.ndarray, "D K q"], substeps: int, rtol: float = 1e-3) -> Reach:
        (x, y, *_), ones = self.goal, np.ones(self.fields.m)
        u = np.clip([self.rest, *(self.rest + draws)], *self.settings.bounds)
        counts, plain = np.repeat([substeps, 2 * substeps], len(u)), self._problem(1.0, ones, ones)
        paths = np.asarray(ddp.paths(self.fields, plain, np.concatenate([u, u]), counts))
        rough, fine, rounding = paths[: len(u)], paths[len(u) :], 64 * EPS * np.abs(x).max(0)
        moves = np.sqrt(((fine[1:] - fine[0]) ** 2).mean((0, 3)))
        moves[moves <= rounding] = 0
        need = np.sqrt(((y.T - fine[0, -1]) ** 2).mean(1))
        error, travel = (np.abs(fine - other).max((0, 1, 3)) for other in (rough, x.T))
        # Every step rounds, so more steps cannot remove that part of the error.
        noise = rounding * max(self.layers * substeps / 32, 1)
        resolved = np.isfinite(paths).all() and (error <= rtol * travel + noise).all()
        # Growth cannot help a coordinate that the inputs do not move, unless they move none.
        enough = moves.any() and (4 * moves[-1] >= need)[moves[-1] > 0].all()
        return Reach(resolved, enough, moves[-1], moves.max(0), fine[0])

    def _calibrate(self) -> tuple[float, int, Reach]:
        """The least size of inputs that are enough, the substeps that they need, and their reach.
        Measured by these, nothing depends on the units of the states or of time. The size is a
        power of two, so that it scales the bounds exactly."""
        draws = self._random(DRAWS)
        widest = np.abs(self.settings.bounds - self.rest[0]).max() or 1.0
        unit = 2.0 ** np.floor(np.log2(min(1 / self.settings.horizon, widest)))
        # A fast drift needs short steps whatever the inputs are, and so do few layers. At a rest
        # point any step is exact, so faint inputs must stir the points for that to show. The
        # stricter tolerance leaves room for coordinates that they move by less than rounding.
        substeps, faint = -(-16 // self.layers), 1e-6 * unit * draws
        moving = self.rest.any() or not self.fields.driftless
        while moving and substeps < 64 and not self._reach(faint, substeps, 1e-4).resolved:
            substeps *= 2
        reach = self._reach(unit * draws, substeps)
        factor = 2.0 if reach.resolved and not reach.enough else 0.5
        for _ in range(200):
            if factor > 1 and (reach.enough or unit * factor > widest):
                break
            trial = self._reach(unit * factor * draws, substeps)
            # Inputs shrink only while every coordinate that they moved still moves.
            suffices = trial.enough and (trial.ends[reach.ends > 0] > 0).all()
            if not (trial.resolved if factor > 1 else suffices or not reach.resolved):
                break
            unit, reach = unit * factor, trial
        return unit, substeps, reach

    @property
    def expired(self) -> bool:
        return time.monotonic() > self.until

    @property
    def landed(self) -> bool:
        """Whether any start has come near the targets."""
        return any(map(self._near, self.found))

    def _near(self, found: Found) -> bool:
        return found.miss <= 10 * self.rough[self.problem.weights > 0].max(initial=ROUGH)

    def _descend(self, found: Found, aim: np.ndarray, flat: float, iterations: int) -> Found:
        now, problem = found
        # The clock is read less often where iterations are cheap.
        between = BETWEEN_CHECKS * (4 if now.path.size < 1000 else 1)
        for until in now.iterations + np.arange(between, iterations + 1, between):
            now = jax.tree.map(np.asarray, ddp.descend(self.fields, problem, now, aim, flat, until))
            found = Found(now, problem)
            if now.status != ddp.RUNNING or self.expired:
                break
            self.report(len(self.found), self.starts + 2, found.miss)
        return found

    def _start_from(self, u: Inputs) -> None:
        # A start that blows up is stuck at once, and is then tried at half the size.
        for share in 0.5 ** np.arange(8):
            v = np.clip(self.rest + share * (u - self.rest), *self.settings.bounds) / self.unit
            start = Found(ddp.Iterate.at(v, self.problem.x, PENALTY, self.substeps), self.problem)
            found = self._descend(start, self.rough, ROUGH, ITERATIONS)
            if found.miss < 1e6:
                break
        self.found.append(self._freed(found))
        self.report(len(self.found), self.starts + 2, found.miss)

    def _freed(self, found: Found) -> Found:
        """The solution that a wider fence leaves alone, if there is one nearby."""
        wider = found
        for _ in range(WIDENINGS):
            # Ever shorter steps show that the paths are running into a pole.
            calm = wider.now.substeps.sum() <= 4 * found.now.substeps.sum()
            if not (calm and self._near(wider) and wider.confined) or self.expired:
                break
            wider = Found(wider.now, wider.problem._replace(fence=3 * wider.problem.fence))
            wider = self._descend(wider, self.rough, ROUGH / 100, WIDENING_ITERATIONS)
            if wider.now.status != ddp.SOLVED:
                return found
        return found if wider.confined else wider

    def start_at_random(self, patience: float = np.inf) -> None:
        """If none of the starts lands, a default number of them is followed by larger ones. After
        `patience` starts of which none has landed, no more are made."""
        for size in (1,) if self.settings.starts else (1, 4):
            for draw in self._random(0 if size > 1 and self.landed else self.starts):
                hopeless = len(self.found) >= patience and not self.landed
                if not (self.found and (self.expired or hopeless)):
                    self._start_from(self.rest + size * self.unit * draw)

    def start_along(self, control: Control) -> None:
        """Start from a control without drift, run at constant speed and averaged in each layer."""
        steps = np.asarray(control.u * control.durations[:, None])
        steps = np.vstack([0 * steps[:1], steps])
        lengths = np.linalg.norm(steps, axis=1).cumsum()
        marks = np.linspace(0, lengths[-1], self.layers + 1)
        integrals = [np.interp(marks, lengths, column) for column in steps.cumsum(0).T]
        if not self.expired:
            self._start_from(np.diff(integrals).T * self.layers / self.settings.horizon)

    def _in_full(self, found: Found) -> Found:
        """The same control, with each layer of a sketch cut into its pieces."""
        if self.pieces == 1:
            return found
        now, problem = found
        full = ddp.Iterate.at(now.v.repeat(self.pieces, 0), problem.x, PENALTY, 1)._replace(
            multipliers=now.multipliers,
            penalty=now.penalty,
            damping=now.damping,
            substeps=(-(-now.substeps // self.pieces)).repeat(self.pieces),
        )
        return Found(full, problem._replace(duration=problem.duration / self.pieces))

    def _is_exact(self, found: Found) -> bool:
        misses = np.abs(found.now.path[-1] - self.problem.y) * self.problem.weights
        return bool((misses <= 10 * self.aim).all())

    def _forced(self, found: Found) -> Found:
        """Land a descent that was still lowering its energy. Its residual then shows that."""
        now, problem = found.now, found.problem._replace(curvature=0 * found.problem.curvature)
        for penalty in LANDING:
            now = now._replace(penalty=now.penalty.clip(penalty), damping=now.damping + 1e3)
            now = self._descend(Found(now, problem), self.aim, 1e-15, 4 * BETWEEN_CHECKS).now
            if self._is_exact(Found(now, problem)):
                break
        return Found(now, found.problem)

    @np.errstate(all="ignore")
    def best(self) -> Optimum:
        """The start of least energy that can be made exact, or else the nearest. A true local
        minimum comes before any confined one."""
        near = [found for found in self.found if self._near(found)]
        near.sort(key=lambda found: (found.confined, (found.now.v**2).sum()))
        finished, self.until = [], self.deadline
        for found in near:
            if found.problem.x.size > 8:
                # A rough aim allows long Runge–Kutta steps, so a flat valley is cheaper to follow.
                found = self._descend(found, self.rough, 1e-9, ITERATIONS // 3)
            finished.append(
                found := self._descend(self._in_full(found), self.aim, 1e-15, ITERATIONS // 3)
            )
            if self._is_exact(found) or self.expired:
                break
        found = min(finished or self.found, key=lambda found: found.miss)
        if finished and not self._is_exact(found):
            found = min(found, self._forced(found), key=lambda found: found.miss)
        derivatives = found.now.derivatives
        figures = {
            "stretch": stretch(np.transpose(derivatives.jacobians[0])),
            "optimality": found.residual(0),
        }
        if found.confined:
            figures["confined_optimality"] = found.residual(derivatives.toll)
        u = np.clip(np.nan_to_num(found.now.v * self.unit), *self.settings.bounds)
        control = Control.affine(self.fields, u, self.settings.horizon / len(u))
        slopes = np.asarray(derivatives.slopes) / self.unit
        return Optimum(control, figures, slopes, np.asarray(self.problem.weights))
