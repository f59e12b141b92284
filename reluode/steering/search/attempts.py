"""Attempts to steer the sources to the targets, one after another until one is verified."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist

from reluode._base.checks import Points
from reluode.fields.affine.families import five_fields
from reluode.fields.affine.systems import VectorFields
from reluode.models.landing import Lengths, Tolerance, own_lengths
from reluode.models.transport import Transport
from reluode.steering import words
from reluode.steering.discretisation import Discretisation, flow_jacobians, stretch
from reluode.steering.outcomes import Outcome, Report
from reluode.steering.projective.units import THIN, box, normalising, own_box
from reluode.steering.search import paths
from reluode.steering.search.continuation import SLACK, Continuation
from reluode.steering.words import Word
from reluode.verify.misses import measure_landing

FEW = 3  # With up to this many points for each dimension, one block can go all the way.


@dataclass
class Search:
    """A steering problem. Its readout is `direct`, or else the displacement. `report` takes the
    work done, the work in all, and the present miss."""

    fields: VectorFields
    x: Points
    y: Points
    direct: bool
    tolerance: Tolerance
    aim: Lengths
    deadline: float
    rng: np.random.Generator
    report: Report
    own_units: bool = True

    def __post_init__(self) -> None:
        """A continuation leads from the sources after `head` to the targets after `tail`."""
        self.model = Discretisation(self.fields)
        self.head: Word = []
        self.tail: Word = []
        (n, m), x, y = self.x.shape, self.x, self.y
        self.target_units = box(y).scale
        if m >= 2 and len(self.fields) == 5 and self.fields == five_fields(m):
            lengths = own_lengths(x, y) * self.direct
            sources, targets, both = (
                own_box(points, lengths) if self.own_units else box(points)
                for points in (x, y, np.vstack([x, y]))
            )
            # A few points say little about their units, so both ends then share one change,
            # unless that would leave the targets too thin to be met.
            shared = (
                self.direct and n <= 2 * m and (n == 1 or (targets.scale > THIN * both.scale).all())
            )
            self.head = normalising(both if shared else sources)
            self.tail = normalising(targets) if self.direct and not shared else self.head
            self.target_units = targets.scale

    def solve(self, attempts: int) -> Outcome:
        """The first outcome within the tolerance, or the nearest when time or attempts run out."""
        start, (n, m) = words.moved(self.head, self.x), self.x.shape
        goal = words.moved(self.tail, self.y) if self.direct else start
        units = box(np.vstack([start, goal]))
        size = 2 ** int(np.ceil(np.log2(max(2 * n * m / len(self.model.order), 1.5 * n**2 / m, 4))))
        size *= 1 if self.model.exact else 2  # Runge–Kutta steps must be short.
        best, nearest = None, None
        for _ in range(attempts):
            forward = Continuation(self.model, start, units, size, self.deadline, self.rng)
            gain = None if self.direct else self._displace(forward)
            if self.direct:
                self._reach(forward, goal)
            nearest = min(nearest or forward, forward, key=lambda c: c.miss(goal))
            # Verifying is slow, and wasted on an attempt that is known to have stopped short.
            if not self.direct or forward.miss(goal) < SLACK:
                outcome = self._verify(forward, gain)
                best = min(best or outcome, outcome, key=lambda o: o[1].excess)
            if forward.expired or (best and best[1].landed):
                break
            size = min(2 * size, forward.size)
        return best or self._verify(nearest or forward, None)

    def _reach(self, forward: Continuation, goal: Points) -> None:
        precision = (self.aim / self.target_units).min() / 1000
        # A few points need one block. It also serves where a deficient system cannot follow a path.
        if len(goal) <= FEW * goal.shape[1] or self.rng.random() < 0.25:
            forward.shoot(goal, precision)
        if forward.miss(goal) < 2 * SLACK:
            forward.correct(goal, precision)
            return
        # Both ends set out, and meet halfway. The path has spread the points out there, which
        # makes it the one place where an exact meeting is well conditioned.
        units, half = forward.units, paths.WAYPOINTS // 2
        path = paths.plan(units.standard(forward.x), units.standard(goal), self.rng)
        if not forward.follow(path[: half + 1], lambda s: self.report(s, 2.2, forward.miss(goal))):
            return
        back = Continuation(self.model, goal, units, forward.size, self.deadline, self.rng)
        way = path[half:][::-1]
        if not back.follow(way, lambda s: self.report(1 + s, 2.2, forward.miss(back.x))):
            return
        forward.size = back.size
        # Rounding on the way out is magnified by both stretches in turn.
        forward.relax(50, 10)
        back.relax(50, 10)
        forward.correct(back.x, max(precision / back.stretch, 1e-13))
        if forward.miss(back.x) * back.stretch < SLACK:  # The way back magnifies the gap.
            forward.retrace(back)

    def _displace(self, forward: Continuation) -> float:
        """Continuation in 1/λ from 0, where the targets x + y/λ are the sources themselves: as far
        as a few blocks go, and never so far that two points could meet. It returns λ."""
        start, scale, extent = forward.x, forward.units.scale, box(self.x).scale
        unit = (extent / box(self.y).scale).min()
        push = words.moved(self.head, self.x + unit * self.y) - start
        apart = pdist(start / scale).min(initial=1)
        longest = min(0.5, apart / 3) / max(np.linalg.norm(push / scale, axis=1).max(), 1e-9)
        for reach in longest / 3.0 ** np.arange(6):
            goal = start + reach * push
            precision = (self.aim * unit * reach / extent).min() / 100
            forward.correct(goal, precision, attempts=8)
            self.report(0.5, 1, forward.miss(goal) / reach)
            if forward.miss(goal) <= precision or forward.expired:
                break
        return float(1 / (reach * unit))

    def _verify(self, forward: Continuation, gain: float | None) -> Outcome:
        steps = np.concatenate([np.zeros((0, len(self.model.order))), *forward.blocks])
        control = self.model.control(steps, self.head, words.inverse(self.tail))
        jacobians = forward.jacobians * forward.units.scale[:, None] / forward.units.scale
        if self.head or self.tail:
            jacobians = flow_jacobians(control, self.x)
        model = Transport(control, gain=gain)
        return model, measure_landing(model, self.x, self.y, self.tolerance), stretch(jacobians)
