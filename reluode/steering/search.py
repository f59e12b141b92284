"""Journeys from the sources to the targets, one after another until one verifies."""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import diffrax
import numpy as np
from scipy.spatial.distance import pdist

from reluode._backend.devices import thread_pool
from reluode.control import Control
from reluode.flows import Diffrax, flow
from reluode.steering import paths
from reluode.steering.journey import SLACK, Journey
from reluode.steering.model import Model, Sweeps, derivative
from reluode.steering.units import extents

FEW = 3  # points for each dimension, up to which one block can go all the way
PIECE = 512  # layers that the verifier takes at a time, so that it compiles once
# A layer is often a straight line, so a solve first tries to cross it in one step.
VERIFIER = Diffrax(
    diffrax.Dopri8(), diffrax.ForwardMode(), 1e-14, 1e-14, max_steps=512, first_step=1.0
)


class Landing(NamedTuple):
    """A control, and its verified miss in each coordinate."""

    control: Control
    gain: float | None
    misses: np.ndarray
    stretch: float


def true_flow(control: Control, x: np.ndarray) -> np.ndarray:
    for first in range(0, len(control.durations), PIECE):
        x = np.asarray(flow(control[first : first + PIECE].pad(PIECE), x, VERIFIER))
    return x


@dataclass
class Search:
    """A journey leads from the sources after `head` to the targets after `tail`, and uses the
    first `driven` of the system's fields."""

    system: Model
    driven: int
    x: np.ndarray
    y: np.ndarray
    head: Sweeps
    tail: Sweeps
    allowed: np.ndarray
    deadline: float
    rng: np.random.Generator

    @functools.cached_property
    def model(self) -> Model:
        fields = self.system.fields
        return Model(fields if self.driven == len(fields) else fields.subset(range(self.driven)))

    def _truth(self, sweeps: Sweeps, x: np.ndarray) -> np.ndarray:
        return np.asarray(flow(Control.affine(self.model.fields, sweeps, 1.0), x, VERIFIER))

    def run(self, direct: bool, report: Callable[..., None]) -> Landing:
        """The first landing within the tolerance or, at the deadline, the nearest."""
        start, (n, m) = self.system.apply(self.head, self.x), self.x.shape
        goal = self.system.apply(self.tail, self.y) if direct else start
        both = np.vstack([start, goal])
        centre, scale = (both.max(0) + both.min(0)) / 2, extents(both)
        size = 2 ** int(np.ceil(np.log2(max(2 * n * m / len(self.model.order), 1.5 * n**2 / m, 4))))
        size *= 1 if self.model.exact else 2  # Runge–Kutta steps must be short
        truth = None if self.model.exact else self._truth
        best, nearest = None, None
        with thread_pool(1) as pool:  # the verifier compiles while the search runs
            ready = pool.submit(true_flow, self.system.control(self.head[:0]), self.x)
            while True:
                journey = Journey(
                    self.model, start, centre, scale, size, self.deadline, self.rng, truth
                )
                gain = None if direct else self._displace(journey, report)
                if direct:
                    self._direct(journey, goal, report)
                # A solve is slow, and wasted on a journey that is known to have stopped short.
                if not direct or journey.miss(goal) < SLACK:
                    ready.result()
                    landing = self._verify(journey, gain)
                    best = min(best or landing, landing, key=self._excess)
                elif nearest is None or journey.miss(goal) < nearest.miss(goal):
                    nearest = journey
                if time.monotonic() > self.deadline or (best and self._excess(best) <= 1):
                    return best or self._verify(nearest or journey, gain)
                size = min(2 * size, journey.size)

    def _excess(self, landing: Landing) -> float:
        return float((landing.misses / self.allowed).max())

    def _direct(self, journey: Journey, goal: np.ndarray, report: Callable[..., None]) -> None:
        precision = (self.allowed / extents(self.y)).min() / 1000
        # A few points need one block. It also serves where a deficient system cannot follow a path.
        if len(goal) <= FEW * goal.shape[1] or self.rng.random() < 0.25:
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
        push = self.system.apply(self.head, self.x + unit * self.y) - start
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

    def _verify(self, journey: Journey, gain: float | None) -> Landing:
        searched = np.zeros((sum(map(len, journey.blocks)), len(self.system.order)))
        if journey.blocks:
            searched[:, self.system.order < self.driven] = np.concatenate(journey.blocks)
        sweeps = np.concatenate([self.head, searched, self.system.inverse(self.tail)])
        control = self.system.control(sweeps)
        ends = true_flow(control, self.x)
        with np.errstate(all="ignore"):
            misses = np.abs((ends if gain is None else gain * (ends - self.x)) - self.y).max(0)
        jacobians = journey.jacobians * journey.scale[:, None] / journey.scale
        if len(self.head) or len(self.tail):
            jacobians = np.asarray(derivative(self.system, sweeps, self.x.T))
        stretch = np.linalg.norm(np.nan_to_num(jacobians, nan=1e150), 2, (1, 2)).max()
        return Landing(control, gain, np.nan_to_num(misses, nan=np.inf), float(stretch))
