"""One attempt: follow a collision-free path, appending one fitted loop after another."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from reluode.steering import paths
from reluode.steering.block import Block, Probe
from reluode.steering.loops import Basis, loop
from reluode.steering.model import Model, Sweeps, derivative

STRAIN_WEIGHT = 3e-4
SLACK = 0.04  # how closely waypoints are met, in units of the data's half range
MAX_STRETCH = 1e6  # beyond it, rounding alone would spoil the landing
TOLERABLE_STRETCH = 2000
ROUNDING = 1e-11  # a miss that a failed block says is as small as it gets
ROUND_TRIP = 1e-10  # how closely a block's inverse must bring the points back
MAX_SIZE = 4096
PATIENCE = 12  # blocks over which progress is judged


@dataclass
class Journey:
    """The blocks so far, where they have taken the points x [N, m], and with what Jacobians.

    `truth` applies a block to the points as the ODE does, for a model that is not exact.
    """

    model: Model
    x: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    size: int
    deadline: float
    rng: np.random.Generator
    truth: Callable[[Sweeps, np.ndarray], np.ndarray] | None = None
    blocks: list[Sweeps] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.start = self.x
        self.basis = Basis.of(self.model, self.centre, self.scale, self.rng)
        self.jacobians: np.ndarray = np.tile(np.eye(self.x.shape[1]), (len(self.x), 1, 1))

    @property
    def stretch(self) -> float:
        return float(np.linalg.norm(self.jacobians, 2, (1, 2)).max())

    def miss(self, goal: np.ndarray) -> float:
        return float(np.abs((goal - self.x) / self.scale).max())

    def _open(self, weight: float) -> tuple[Block, Sweeps]:
        """A fresh block, and the loop from which its fit starts."""
        units = 1 / self.basis.speeds[self.model.order]
        probe = Probe.of(self.x, self.jacobians, weight, self.scale, units)
        sweeps = loop(self.model, self.basis, self.x, self.centre, self.scale, self.size, self.rng)
        return Block(self.model, probe, self.deadline), sweeps

    def _apply(self, sweeps: Sweeps) -> np.ndarray:
        """Where a block takes the points, or NaN if it magnifies rounding too much to be of use."""
        if self.truth:
            return self.truth(sweeps, self.x)
        moved = self.model.apply(sweeps, self.x)
        back = self.model.apply(self.model.inverse(sweeps), moved)
        return moved if self.miss(back) < ROUND_TRIP else np.full_like(moved, np.nan)

    def _append(self, sweeps: Sweeps, moved: np.ndarray) -> None:
        step = (
            np.asarray(derivative(self.model, sweeps, self.x.T)) * self.scale / self.scale[:, None]
        )
        self.x, self.jacobians = moved, step @ self.jacobians
        self.blocks.append(sweeps)

    def travel(
        self, path: np.ndarray, report: Callable[[float], None], stride: float = 0.1
    ) -> float:
        """Follow waypoints in standard units until stuck, and return the share that was done."""
        s, marks, care, first_size = 0.0, [0.0], 1.0, self.size
        path = path + self.centre / self.scale
        while s < 1 and time.monotonic() < self.deadline and self.stretch < MAX_STRETCH:
            (block, sweeps), damping, reached = self._open(care * STRAIN_WEIGHT), 1e-2, s
            for _ in range(6):  # one block goes on for as long as it can
                waypoint = paths.along(path, reached + stride)
                fitted, miss, damping = block.fit(sweeps, waypoint, SLACK, damping, 8)
                if miss >= SLACK:
                    stride = max(stride / 1.6, 0.02)
                    break
                sweeps, reached, stride = fitted, min(reached + stride, 1), stride * 1.3
                if reached == 1:
                    break
            # A block that falls short of its waypoint is kept if it comes nearer.
            moved = self._apply(fitted)
            gaps = [np.linalg.norm(x / self.scale - waypoint) for x in (self.x, moved)]
            if gaps[1] < 0.95 * gaps[0] or gaps[1] < SLACK:
                self._append(fitted, moved)
                s = reached
            # Where the path itself needs strain, insisting on none would stall.
            care = min(1.5 * care, 1) if s > marks[-1] else max(care / 1.5, 0.15)
            self.relax(TOLERABLE_STRETCH, 2)
            marks.append(s)
            report(s)
            if len(marks) > PATIENCE and s - marks[-PATIENCE] < 0.05:
                if self.size >= min(MAX_SIZE, 8 * first_size):
                    break
                self.size, marks = 2 * self.size, [s]
        return s

    def relax(self, stretch: float, attempts: int) -> None:
        """Hold the points in place and undo strain, until the stretch is at most this."""
        for _ in range(attempts):
            before = self.stretch
            if before <= stretch or time.monotonic() > self.deadline:
                return
            block, sweeps = self._open(3 * STRAIN_WEIGHT)
            sweeps, miss, _ = block.fit(sweeps, self.x / self.scale, 0, 1e-2, 8)
            if miss < SLACK and np.isfinite(moved := self._apply(sweeps)).all():
                state = self.x, self.jacobians
                self._append(sweeps, moved)
                if self.stretch >= before:
                    self.x, self.jacobians = state
                    self.blocks.pop()

    def retrace(self, other: "Journey") -> None:
        """Go on along another journey, backwards."""
        self.blocks += [self.model.inverse(sweeps) for sweeps in reversed(other.blocks)]
        self.jacobians = np.linalg.solve(other.jacobians, self.jacobians)
        self.x = other.start

    def shoot(self, goal: np.ndarray, tolerance: float) -> None:
        """Try to go all the way in one block."""
        if self.miss(goal) > tolerance:
            block, sweeps = self._open(0)
            sweeps, miss, _ = block.fit(sweeps, goal / self.scale, tolerance, 1e-2, 60)
            if miss < SLACK / 10 and np.isfinite(moved := self._apply(sweeps)).all():
                self._append(sweeps, moved)

    def land(self, goal: np.ndarray, tolerance: float, attempts: int = 30) -> bool:
        """Close a small miss. Each fresh block is more nearly linear than the one before."""
        for _ in range(attempts):
            miss = self.miss(goal)
            if miss <= tolerance or time.monotonic() > self.deadline:
                break
            # The strain term would bias an exact landing, so it fades with the miss.
            block, sweeps = self._open(
                STRAIN_WEIGHT * miss / SLACK * (miss > 1e-3) * (miss < 2 * SLACK)
            )
            aim, damping, best = goal, min(miss**2, 1e-2), (0.7 * miss, sweeps, self.x)
            for _ in range(1 if self.truth is None else 6):
                sweeps, _, damping = block.fit(sweeps, aim / self.scale, tolerance / 4, damping, 25)
                moved = self._apply(sweeps)
                left = np.abs((moved - goal) / self.scale).max()
                best = (left, sweeps, moved) if left < best[0] else best
                if not tolerance < left < SLACK:
                    break
                # Allow for the model's error.
                aim = goal - (moved - self.model.apply(sweeps, self.x))
            if best[2] is not self.x:
                self._append(*best[1:])
            elif miss < ROUNDING:
                break
        return self.miss(goal) <= tolerance
