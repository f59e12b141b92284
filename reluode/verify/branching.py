"""Proofs that whole boxes keep their labels, in any dimension: linear bounds, and splitting.

A linear form of the final state is carried back through the steps until it is a form of the input,
whose greatest value on a box is known. The range of each height is found in the same way. A box
that cannot be settled is split, along a coordinate or at a height.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from reluode._base.checks import Points
from reluode._base.floats import EPS
from reluode._base.labels import Classes, strip_bounds
from reluode.models.classifier import Classifier
from reluode.verify.relaxation import Bends, Forms, Relaxation, Sizes, steps_of

# The arrays of one batch of boxes hold about this many numbers.
ENTRIES = 2**24
# The search for the height that is to blame for a loose bound goes back at most this many times.
CAUSES = 4
# Carrying every form back to the input costs the square of the depth. In a deep control, forms go
# back at most this many steps, to a checkpoint at which each coordinate has linear bounds.
CHECKPOINT = 4

Scale = Float[np.ndarray, " features"]
Ranges = Float[np.ndarray, "heights n"]


class Boxes(NamedTuple):
    """Each is the part of the box [`lower`, `upper`] whose heights lie in [`low`, `high`], and
    belongs to the ball around the point `owner`."""

    owner: Int[np.ndarray, " n"]
    lower: Sizes
    upper: Sizes
    low: Ranges
    high: Ranges

    def take(self, which: np.ndarray | slice) -> "Boxes":
        return Boxes(*(array[..., which].copy() for array in self))


def _joined(parts: list[Boxes]) -> Boxes:
    return Boxes(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


class Outcome(NamedTuple):
    """For each ball, whether it is proved, and a point of it with another label or else NaN."""

    proved: Bool[np.ndarray, " N"]
    witnesses: Points


class Looseness(NamedTuple):
    """What each height costs a bound, and the bound's slope in the input. `peaks` holds, for each
    height, where its displacement adds most to the bound and how much."""

    gaps: Ranges
    slope: Sizes
    peaks: Float[np.ndarray, "2 heights n"]


def relabelled(model: Classifier, points: Points, classes: Classes) -> Bool[np.ndarray, " N"]:
    """Which points leave their class, as far as plain floats can tell."""
    ends = model.transform(_padded(points))[: len(points)]
    if model.regions:
        return np.argmax([region.depth(ends) for region in model.regions], 0) != classes
    return model.margins(ends, classes) < 0


class Prover:
    """The proofs about one classifier, for balls whose half-widths are multiples of `scale`."""

    def __init__(self, model: Classifier, scale: Scale) -> None:
        self.model = model
        self.scale = scale
        self.steps = steps_of(model.control)
        self.starts = np.cumsum([0, *(len(step.a) for step in self.steps)])
        d = model.control.dimension
        axes = np.eye(d, d if model.regions else 1)
        self.is_deep = len(self.steps) > 64 + 8 * d
        self.goals = np.hstack([axes, -axes])
        widest = max([axes.shape[1], *(len(step.a) for step in self.steps)])
        numbers = 8 * widest * (d + widest) + sum(
            16 * len(step.a) + 4 * d + 2 * step.vertices * len(step.moved) for step in self.steps
        )
        self.batch = int(np.clip(ENTRIES // numbers, 1, 1024))

    @np.errstate(all="ignore")
    def prove(
        self, x: Points, classes: Classes, radii: Float[np.ndarray, " N"], splits: int
    ) -> Outcome:
        """Try to prove each ball, with at most so many splits of it."""
        outcome = Outcome(np.ones(len(x), bool), np.full(x.shape, np.nan))
        size = int(np.clip(ENTRIES // (splits + 1) // (self.starts[-1] + x.shape[1]), 1, 2**14))
        for first in range(0, len(x), size):
            part = slice(first, first + size)
            halves = radii[part, None] * self.scale
            self._settle(
                x[part], classes[part], halves, splits, Outcome(*(v[part] for v in outcome))
            )
        return outcome

    def _settle(
        self, x: Points, classes: Classes, halves: Points, splits: int, outcome: Outcome
    ) -> None:
        added = [(0, self.model.added_dimensions), (0, 0)]
        lower, upper = (
            np.pad(np.nextafter(x + sign * (1 + 2 * EPS) * halves, sign * np.inf).T, added)
            for sign in (-1, 1)
        )
        free = np.full((self.starts[-1], len(x)), np.inf)
        boxes = Boxes(np.arange(len(x)), lower, upper, -free, free)
        left = np.full(len(x), splits)
        while len(boxes.owner):
            children = []
            for first in range(0, len(boxes.owner), self.batch):
                batch = boxes.take(slice(first, first + self.batch))
                bounds = Bounds(self, batch)
                settled, worst = bounds.verdicts(classes[batch.owner])
                open_ = np.flatnonzero(~settled)
                left -= np.bincount(batch.owner[open_], minlength=len(x))
                if not len(open_) or not splits:
                    continue
                halved, suspects = bounds.split(worst)
                children += [half.take(open_) for half in halved]
                owners = np.tile(batch.owner[open_], len(suspects))
                points = np.hstack([s[: x.shape[1], open_] for s in suspects]).T
                points = inside(points, x[owners], halves[owners])
                found = relabelled(self.model, points, classes[owners])
                outcome.witnesses[owners[found]] = points[found]
                left[owners[found]] = -1
            if not children:
                break
            boxes = _joined(children)
            boxes = boxes.take(left[boxes.owner] >= 0)
        outcome.proved[:] = left >= 0


def _padded(points: Points) -> Points:
    """The points repeated up to a power of 4, so that a compiled flow meets only a few shapes."""
    return np.resize(points, (4 ** (((len(points) - 1).bit_length() + 1) // 2), points.shape[1]))


def inside(points: Points, x: Points, halves: Points) -> Points:
    """The nearest points that are in the boxes x ± halves, whatever the rounding."""
    lower, upper = (np.nextafter(x + sign * (1 - 2 * EPS) * halves, x) for sign in (-1, 1))
    return np.where(np.isfinite(points), np.clip(points, lower, upper), x)


class Bounds:
    """The relaxations of all the steps on a batch of boxes, whose ranges are narrowed in place."""

    def __init__(self, prover: Prover, boxes: Boxes) -> None:
        self.prover = prover
        self.boxes = boxes
        self.relaxations: list[Relaxation] = []
        self.empty = np.zeros(len(boxes.owner), bool)
        self.size = np.maximum(-boxes.lower, boxes.upper)
        lower = boxes.lower.copy()
        upper = boxes.upper.copy()
        self.recent: list[Relaxation] = []
        self.checkpoint: tuple[Forms, Float[np.ndarray, "2d n"]] | None = None
        for step, start in zip(prover.steps, prover.starts, strict=False):
            count = len(step.a)
            size = np.maximum(-lower, upper)
            low, high = (ends[start : start + count] for ends in (boxes.low, boxes.high))
            least, most = step.heights(lower, upper)
            low[:] = np.fmax(low, least)
            high[:] = np.fmin(high, most)
            # Where intervals show that a step is linear, a narrower range would gain nothing.
            bent = np.flatnonzero(step.bends(low, high).excess.any(1))
            if len(bent) and self.relaxations:
                forms = np.zeros((len(lower), len(bent)))
                forms[step.read] = step.a[bent].T
                most, least = np.split(self._greatest(np.hstack([forms, -forms])), 2)
                slack = step.rounding * step.reach(size)[bent]
                low[bent] = np.fmax(low[bent], step.b[bent] - least - slack)
                high[bent] = np.fmin(high[bent], step.b[bent] + most + slack)
            self.empty |= (low > high).any(0)
            self.relaxations.append(step.relax(np.minimum(low, high), high, size))
            self.relaxations[-1].advance(lower, upper)
            self.recent.append(self.relaxations[-1])
            if prover.is_deep and len(self.recent) == CHECKPOINT:
                self._set_checkpoint()
        self.ends = lower, upper

    def _linear(self, directions: Float[np.ndarray, "d q"]) -> tuple[Forms, np.ndarray]:
        """Forms of the input, and constants, that bound forms of the latest state from above."""
        forms: Forms = np.repeat(directions[..., None], len(self.empty), 2)
        total = np.zeros(forms.shape[1:])
        for relaxation in reversed(self.recent):
            total += relaxation.pull_back(forms)
        if self.checkpoint is None:
            return forms, total
        weights = np.maximum(np.vstack([forms, -forms]), 0)
        known, constants = self.checkpoint
        total += np.einsum("kqn,kn->qn", weights, constants)
        return np.einsum("kqn,dkn->dqn", weights, known), total

    def _set_checkpoint(self) -> None:
        axes = np.eye(len(self.size))
        forms, constants = self._linear(np.hstack([axes, -axes]))
        terms = np.einsum("dqn,dn->qn", np.abs(forms), self.size) + np.abs(constants)
        self.checkpoint = (forms, constants + (2 * len(axes) + 8) * EPS * terms)
        self.recent = []

    def _greatest(self, directions: Float[np.ndarray, "d q"]) -> Float[np.ndarray, "q n"]:
        """Upper bounds on linear forms of the state after the steps that are relaxed so far."""
        forms, total = self._linear(directions)
        lower = self.boxes.lower
        upper = self.boxes.upper
        half = (upper - lower) / 2 + (len(lower) + 8) * EPS * self.size
        centre = np.einsum("dqn,dn->qn", forms, (lower + upper) / 2)
        bound = total + (centre + np.einsum("dqn,dn->qn", np.abs(forms, out=forms), half))
        return np.where(np.isfinite(bound), np.nextafter(bound, np.inf), np.inf)

    def verdicts(self, classes: Classes) -> tuple[Bool[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Which boxes are proved, and for each the goal whose bound is the most in the way."""
        model = self.prover.model
        most, least = np.split(self._greatest(self.prover.goals), 2)
        lower, upper = (end[: len(most)] for end in self.ends)
        lower = np.fmax(lower, -least)
        upper = np.fmin(upper, most)
        if not model.regions:
            low, high = strip_bounds(classes, len(model.labels))
            proved = (low < lower[0]) & (upper[0] < high)
            return proved | self.empty, (upper[0] < high).astype(int)
        # Depth is 1-Lipschitz, so the distance to a box's corners bounds how much it can change.
        centre = (lower + upper).T / 2
        depths = np.stack([region.depth(centre) for region in model.regions])
        doubt = np.linalg.norm(upper - lower, axis=0) + 2 * depth_rounding(model, centre, depths)
        return (leads(depths, classes) > doubt) | self.empty, (upper - lower).argmax(0)

    def _looseness(self, goal: Forms, height: Int[np.ndarray, " n"], side: np.ndarray) -> Looseness:
        """That of the bound on a form of the final state, plus one `side` of one `height`."""
        peaks = np.zeros((2, *self.boxes.low.shape))
        forms = goal.copy()
        gaps = np.zeros(self.boxes.low.shape)
        starts = self.prover.starts
        for k, relaxation in reversed(list(enumerate(self.relaxations))):
            step = relaxation.step
            gaps[starts[k] : starts[k + 1]] = relaxation.gaps(forms)[:, 0]
            peaks[:, starts[k]] = relaxation.peak(forms[:, 0])
            relaxation.pull_back(forms)
            own = np.flatnonzero((starts[k] <= height) & (height < starts[k + 1]))
            forms[step.read[:, None], 0, own] += step.a[height[own] - starts[k]].T * side[own]
        slope = np.nan_to_num(forms[:, 0], posinf=0, neginf=0)
        return Looseness(np.nan_to_num(gaps, posinf=1e300), slope, peaks)

    def _suspects(self, bounds: list[Looseness]) -> list[Sizes]:
        """The centres, and the points at which these bounds are nearly attained.

        A bound may rest on a thin bump that no corner meets, so points are also aimed at its peak.
        """
        boxes = self.boxes
        each = np.arange(len(self.empty))
        centre = (boxes.lower + boxes.upper) / 2
        half = (boxes.upper - boxes.lower) / 2
        moves = [0 * half, *(np.sign(bound.slope) for bound in bounds)]
        gains = sum(_shares(bound.peaks[1]) for bound in bounds)
        if np.any(gains):
            height = np.argmax(gains, 0)
            nothing = np.zeros((len(half), 1, len(each)))
            normal = self._looseness(nothing, height, np.ones(len(each))).slope * half
            middle = (boxes.low + boxes.high)[height, each] / 2
            for bound in bounds:
                rise = bound.peaks[0, height, each] - middle
                moves.append(_best_on_plane(bound.slope * half, normal, rise))
        return [centre + move * half for move in moves]

    def split(self, worst: Int[np.ndarray, " n"]) -> tuple[list[Boxes], list[Sizes]]:
        """The two halves of each box, and some of its points that may well have another label."""
        prover = self.prover
        boxes = self.boxes
        each = np.arange(len(worst))
        centre = (boxes.lower + boxes.upper) / 2
        half = (boxes.upper - boxes.lower) / 2
        ranges = (np.split(ends, prover.starts[1:-1]) for ends in (boxes.low, boxes.high))
        parts = [step.bends(*ends) for step, *ends in zip(prover.steps, *ranges, strict=False)]
        goal = prover.goals[:, None, worst]
        if not parts:
            return [boxes], [centre + np.sign(goal[:, 0]) * half]
        bends = Bends(*map(np.vstack, zip(*parts, strict=True)))

        bounds = [self._looseness(goal, np.full(len(each), -1), each)]
        gaps = bounds[0].gaps * (bends.excess > 0)
        # A range may pass a knot only because earlier steps were bounded loosely. Then those steps
        # are the ones to split.
        for _ in range(CAUSES):
            height = gaps.argmax(0)
            bounds.append(self._looseness(0 * goal, height, bends.side[height, each]))
            earlier = bounds[-1].gaps * (bends.excess > 0)
            blamed = (earlier.sum(0) >= bends.excess[height, each]) & earlier.any(0)
            if not blamed.any():
                break
            gaps[:, blamed] = earlier[:, blamed]

        # Halving a coordinate narrows every range a little, and a split at a height only that one.
        features = len(prover.scale)
        weights = np.sum([_shares(np.abs(bound.slope) * half) for bound in bounds], 0)
        widths = np.nan_to_num(half[:features] / prover.scale[:, None], posinf=0)
        weights = _shares(2 * _shares(weights[:features]) + _shares(widths))
        axis = weights.argmax(0)
        height = gaps.argmax(0)
        at_height = gaps.max(0) > 2 * weights.max(0) * gaps.sum(0)
        first = boxes.take(each)
        second = boxes.take(each)
        cell = height[at_height], each[at_height]
        first.high[cell] = second.low[cell] = bends.cut[cell]
        cell = axis[~at_height], each[~at_height]
        first.upper[cell] = second.lower[cell] = centre[cell]
        return [first, second], self._suspects(bounds)


def _best_on_plane(slope: Sizes, normal: Sizes, rise: Float[np.ndarray, " n"]) -> Sizes:
    """The point of the cube [−1, 1]ᵈ with normal·x = rise at which slope·x is greatest.

    From the corner where normal·x is least, the coordinates that gain most for their rise go first.
    """
    order = np.argsort(-slope / normal, 0)
    rises = 2 * np.take_along_axis(np.abs(normal), order, 0)
    shares = np.empty(slope.shape)
    left = rise + rises.sum(0) / 2 - (np.cumsum(rises, 0) - rises)
    np.put_along_axis(shares, order, np.clip(left / rises, 0, 1), 0)
    return np.where(normal == 0, np.sign(slope), np.sign(normal) * (2 * shares - 1))


def _shares(amounts: Sizes) -> Sizes:
    return np.nan_to_num(amounts / amounts.sum(0))


def leads(depths: Float[np.ndarray, "regions N"], classes: Classes) -> Float[np.ndarray, " N"]:
    """How much deeper each point lies in its own region than in any other. A point has its label
    if that is positive."""
    own = np.arange(len(depths))[:, None] == classes
    return depths.T[own.T] - np.where(own, -np.inf, depths).max(0)


def depth_rounding(model: Classifier, x: Points, depths: np.ndarray) -> Float[np.ndarray, " N"]:
    """A bound on the rounding error of the points' depths in the model's regions."""
    reach = max(np.abs(r.core().centre).sum() + r.core().radius for r in model.regions or ())
    return 4 * (x.shape[1] + 4) * EPS * (np.abs(x).sum(1) + np.abs(depths).max(0) + reach)
