"""Continuation along a collision-free path, by appending one fitted loop after another."""

import time
from collections.abc import Callable

import numpy as np

from reluode._base.checks import Points
from reluode._base.scales import Units
from reluode.control import Control
from reluode.flows import flow
from reluode.flows.solver import precise_solver
from reluode.steering.discretisation import Discretisation, Jacobians, Steps
from reluode.steering.search import paths
from reluode.steering.search.block import Block, Probe
from reluode.steering.search.loops import Loops

STRAIN_WEIGHT = 3e-4
SLACK = 0.04  # Waypoints are met this closely, in standard units.
TOLERABLE_STRETCH = 2000
MAX_STRETCH = 1e6  # Beyond this stretch, rounding alone would make the points miss their targets.
ROUNDING = 1e-11  # A smaller miss that a block fails to reduce is put down to rounding.
ROUND_TRIP = 1e-10  # A block's inverse must bring the points back this closely.
MAX_SIZE = 4096  # A block never doubles beyond this many steps.
PATIENCE = 12  # Progress is judged over this many blocks.


class Continuation:
    """The `blocks` so far, the points `x` that they have reached, and the `jacobians` there in
    standard units. A new block has `size` steps."""

    def __init__(
        self,
        model: Discretisation,
        start: Points,
        units: Units,
        size: int,
        deadline: float,
        rng: np.random.Generator,
    ) -> None:
        self.model, self.units, self.size, self.deadline = model, units, size, deadline
        self.start = self.x = start
        self.jacobians: Jacobians = np.tile(np.eye(start.shape[1]), (len(start), 1, 1))
        self.blocks: list[Steps] = []
        self.loops = Loops(model, units, rng)

    @property
    def stretch(self) -> float:
        return float(np.linalg.norm(self.jacobians, 2, (1, 2)).max())

    @property
    def expired(self) -> bool:
        return time.monotonic() > self.deadline

    def miss(self, goal: Points) -> float:
        return float(np.abs((goal - self.x) / self.units.scale).max())

    def _open(self, weight: float) -> tuple[Block, Steps]:
        """A fresh block with this weight on strain, and the loop from which its fit starts."""
        probe = Probe.of(self.x, self.jacobians, weight, self.units.scale)
        block = Block(self.model, probe, 1 / self.loops.speeds[self.model.order], self.deadline)
        return block, self.loops.draw(self.x, self.size)

    def _apply(self, steps: Steps) -> Points:
        """Where the ODE of a block takes the points, or NaN if it magnifies rounding too much."""
        if not self.model.exact:
            control = Control.affine(self.model.fields, steps, 1.0)
            return np.asarray(flow(control, self.x, precise_solver()))
        moved = self.model.apply(steps, self.x)
        back = self.model.apply(self.model.inverse(steps), moved)
        return moved if self.miss(back) < ROUND_TRIP else np.full_like(moved, np.nan)

    def _append(self, steps: Steps, moved: Points, max_stretch: float = np.inf) -> None:
        """Add the block, unless it is not finite or would leave too large a stretch."""
        scale = self.units.scale
        step = np.asarray(self.model.jacobians(steps, self.x)) * scale / scale[:, None]
        jacobians = step @ self.jacobians
        finite = np.isfinite(moved).all() and np.isfinite(jacobians).all()
        if finite and np.linalg.norm(jacobians, 2, (1, 2)).max() < max_stretch:
            self.x, self.jacobians = moved, jacobians
            self.blocks.append(steps)

    def follow(self, path: paths.Path, report: Callable[[float], None]) -> bool:
        """Follow waypoints in standard units until stuck, and say whether the last was reached."""
        done, progress, stride, penalty, first_size = 0.0, [0.0], 0.1, 1.0, self.size
        centre, scale = self.units
        while done < 1 and not self.expired and self.stretch < MAX_STRETCH:
            (block, steps), damping, reached = self._open(penalty * STRAIN_WEIGHT), 1e-2, done
            for _ in range(6):  # One block goes on to further waypoints for as long as it can.
                waypoint = centre + scale * paths.along(path, reached + stride)
                fitted, miss, damping = block.fit(steps, waypoint, SLACK, damping, 8)
                if miss >= SLACK:
                    stride = max(stride / 1.6, 0.02)
                    break
                steps, reached, stride = fitted, min(reached + stride, 1), stride * 1.3
                if reached == 1:
                    break
            # A block that falls short of its waypoint is kept if it comes nearer.
            moved = self._apply(fitted)
            before, after = (np.linalg.norm((x - waypoint) / scale) for x in (self.x, moved))
            if after < max(0.95 * before, SLACK):
                self._append(fitted, moved)
                done = reached
            # Where the path itself needs strain, insisting on none would stall.
            penalty = min(1.5 * penalty, 1) if done > progress[-1] else max(penalty / 1.5, 0.15)
            self.relax(TOLERABLE_STRETCH, 2)
            progress.append(done)
            report(done)
            if len(progress) > PATIENCE and done - progress[-PATIENCE] < 0.05:
                if self.size >= min(MAX_SIZE, 8 * first_size):
                    break
                self.size, progress = 2 * self.size, [done]
        return done >= 1

    def relax(self, stretch: float, attempts: int) -> None:
        """Hold the points in place and undo strain, until the stretch is at most this."""
        for _ in range(attempts):
            if self.stretch <= stretch or self.expired:
                return
            block, steps = self._open(3 * STRAIN_WEIGHT)
            steps, miss, _ = block.fit(steps, self.x, 0, 1e-2, 8)
            if miss < SLACK:
                self._append(steps, self._apply(steps), self.stretch)

    def retrace(self, other: "Continuation") -> None:
        """Go on along the blocks of another continuation, backwards."""
        self.blocks += [self.model.inverse(steps) for steps in reversed(other.blocks)]
        self.x, self.jacobians = other.start, np.linalg.solve(other.jacobians, self.jacobians)

    def shoot(self, goal: Points, tolerance: float) -> None:
        """Try to go all the way in one block."""
        if self.miss(goal) > tolerance:
            block, steps = self._open(0)
            steps, miss, _ = block.fit(steps, goal, tolerance, 1e-2, 60)
            if miss < SLACK / 10:
                self._append(steps, self._apply(steps))

    def correct(self, goal: Points, tolerance: float, attempts: int = 30) -> None:
        """Close a small miss. Each fresh block is more nearly linear than the one before."""
        for _ in range(attempts):
            if (miss := self.miss(goal)) <= tolerance or self.expired:
                return
            # The strain term would bias the end points, so it fades with the miss.
            block, steps = self._open(STRAIN_WEIGHT * miss / SLACK * (1e-3 < miss < 2 * SLACK))
            aim, damping, least, best = goal, min(miss**2, 1e-2), 0.7 * miss, None
            for _ in range(1 if self.model.exact else 6):
                steps, _, damping = block.fit(steps, aim, tolerance / 4, damping, 25)
                moved = self._apply(steps)
                if (left := np.abs((moved - goal) / self.units.scale).max()) < least:
                    least, best = left, (steps, moved)
                if not tolerance < left < SLACK:
                    break
                # The next fit aims off by the error of the Runge–Kutta steps.
                aim = goal - (moved - self.model.apply(steps, self.x))
            if best:
                self._append(*best)
            elif miss < ROUNDING:
                return
