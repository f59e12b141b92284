"""From fitted scores to a control that takes every row into the strip of its class."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.floats import gentle_factors
from reluode._base.keys import generator
from reluode._base.scales import Units
from reluode.construct.problem import Problem
from reluode.control import Control
from reluode.fit.classifier.builder import Builder
from reluode.fit.classifier.mending import mend, wanted_lead
from reluode.fit.classifier.scores import Scores
from reluode.tabular.outliers import Squash

# A value more than this many deviations from its column's centre counts as only about so far out.
CLIP = 16.0
OVERHANG = 0.1  # The farthest given value ends this far beyond that.
# Beyond this size, a coordinate that no longer matters is shrunk by these factors. None of its
# digits are needed, so each can be nearly as strong as float64 can hold. The size is as large as
# `CLEAR` allows, which keeps the bend away from the traced boundary.
BOUND = 2.0**15
BOUNDING = [2.0**-46, 2.0**-48]
# A flow cannot forget a coordinate, but it can shrink one by this factor.
FORGET = 2.0**-44
# The first coordinate shrinks by less, as more would blur the traced decision boundary.
CLEAR = 2.0**-18
# Scores closer than this share of a mended row's lead are a tie, across which the strips change.
TIE = 2.0**-7


class Realised(NamedTuple):
    """After `layer` layers, the scores are the affine function `readout` of the state."""

    control: Control
    layer: int
    readout: Float[np.ndarray, "M d+1"]
    mended: int


def realise(
    scores: Scores, problem: Problem, units: Units, squashes: tuple[Squash, ...] = ()
) -> Realised:
    builder = Builder(problem.x, units, problem.width)
    # The scores were fitted in units of the deviation, and the builder's are powers of two.
    stretch = builder.scale / units.scale
    # This comes first, as an affine map of a huge value would cost every row its digits.
    _tame(builder, units, squashes)
    builder.standardise_first()
    if scores.shears is not None:
        for one in scores.shears.maps():
            builder.shear(one.a * stretch, one.u / stretch, one.nodes, one.shear)
        builder.settle(problem.horizon / 2)
    builder.forms = scores.summary * np.append(stretch, 1)

    # The summary takes up coordinates of its own. With two classes it can be x¹ itself.
    size = len(scores.summary)
    d = problem.x.shape[1]
    binary = len(problem.labels) == 2
    held = slice(0, 1) if binary else slice(1, size + 1)
    for index, axis in enumerate(range(d)[held]):
        builder.assign(axis, index, [k for k in range(d) if not held.start <= k <= axis])
    builder.forms = builder.forms[:0]
    mended = mend(builder, scores, held, int(binary), problem.classes, generator(problem.key))

    readout = scores.readout @ np.vstack([builder.axes[held], np.eye(d + 1)[-1]])
    layer = builder.layers
    true_readout = builder.true_forms(readout)
    if binary:
        builder.offset[0] -= 1  # The last translation then takes the score 0 to the edge x¹ = 1.
    else:
        head = _staircase if size == 1 else _greatest
        head(builder, readout, TIE * wanted_lead(scores))
    return Realised(builder.finish(problem.horizon), layer, true_readout, mended)


def _tame(builder: Builder, units: Units, squashes: tuple[Squash, ...]) -> None:
    """Bring far values to where the fit took them to be."""
    for axis, side, knot, factor in squashes:
        place = (knot - units.centre[axis]) / builder.scale[axis]
        builder.squash(axis, side, place, gentle_factors(factor))
    for axis, limit in enumerate(CLIP * units.scale / builder.scale):
        for side in (-1, 1):
            if OVERHANG < (excess := (side * builder.z[:, axis]).max() - limit) < np.inf:
                builder.squash(axis, side, side * limit, gentle_factors(OVERHANG / excess))


def _bound(builder: Builder, axis: int) -> None:
    """Keep a coordinate that is about to be forgotten small at any point, however far out.
    Otherwise the little that a flow must keep of it would outweigh the scores."""
    knot = max(BOUND, 2 * np.abs(builder.z[:, axis]).max())
    for side in (-1, 1):
        builder.squash(axis, side, side * knot, BOUNDING)


def _clear_first(builder: Builder, level: float) -> None:
    """Put every point at about x¹ = level."""
    _bound(builder, 0)
    form = builder.axes[0] * CLEAR
    form[-1] = level
    builder.overwrite(0, form)


def _staircase(builder: Builder, readout: Float[np.ndarray, "M d+1"], tie: float) -> None:
    """Each class wins on one interval of x², and a staircase lifts x¹ to that class's strip."""
    order = np.argsort(readout[:, 1])
    slopes, constants = np.diff(readout[order][:, [1, -1]], axis=0).T
    knots = (np.array([-tie, tie]) - constants[:, None]) / slopes[:, None]
    rises = np.diff(order) * slopes / (2 * tie)
    _clear_first(builder, order[0] + 0.5)
    builder.steps(1, knots.ravel(), np.outer(np.outer(rises, [1, -1]), builder.axes[0, :-1]))


def _greatest(builder: Builder, readout: Float[np.ndarray, "M d+1"], tie: float) -> None:
    """A spare coordinate becomes the greatest score, by max(m, s) = m + σ(s − m). Then x¹ rises by
    k where the score of class k equals it."""
    spare = int(np.flatnonzero(readout[:, :-1].any(0)).max()) + 1
    greatest = builder.axes[spare]
    first = builder.axes[0]
    _bound(builder, spare)
    builder.overwrite(spare, readout[0] + FORGET * greatest)
    for score in readout[1:]:
        builder.neuron(score - greatest, (1 - FORGET) * greatest[:-1])
    _clear_first(builder, 0.5)
    for k, score in enumerate(readout[1:], 1):
        gap = score - greatest
        gap[-1] += tie
        builder.neuron(gap, k / tie * first[:-1])
