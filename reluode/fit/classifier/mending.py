"""Moving the rows that fitted scores get wrong, and as little else as possible.

A wrong row is moved by a shear whose profile is a narrow trapezoid about that row's height. The
shear adds just enough to the row's own score. Within that thin slab, only points that are nearer
to the decision boundary than the row can change their label.
"""

import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import Points
from reluode._base.floats import snap
from reluode._base.labels import Classes
from reluode.construct.frames import Vector
from reluode.fit.classifier.builder import Builder
from reluode.fit.classifier.scores import Scores, affine

LEAD = 0.25  # A mended row's score leads all the others by this much.
DIRECTIONS = 8  # So many directions are tried for the heights.
WINDOW = 32  # A slab passes at most this many other rows on each side.
# A slab reaches this share of the way to a row that it would harm, so few new points fall in it.
# Where that is narrower than `SLENDER`, rounding matters more, and it takes up to half of the way.
SHARE = 1 / 8
SLENDER = 1e-6

Summaries = Float[np.ndarray, "N r"]
Rows = Int[np.ndarray, " n"]


def leads(scores: Scores, t: Summaries, classes: Classes) -> Vector:
    """By how much each row's own score exceeds the greatest of the others."""
    values = affine(scores.readout, t)
    rows = np.arange(len(t))
    own = values[rows, classes]
    values[rows, classes] = -np.inf
    return own - values.max(1)


def wanted_lead(scores: Scores) -> float:
    """`LEAD`, or less if some class cannot have that much even at its prototype."""
    if scores.prototypes is None:
        return LEAD
    at_prototypes = leads(scores, scores.prototypes, np.arange(len(scores.prototypes)))
    return min(LEAD, at_prototypes.min() / 2)


def _moves(scores: Scores, t: Summaries, classes: Classes, lead: float) -> Summaries:
    """The least change of each summary, along a path into its class, that gives it that lead."""
    if scores.prototypes is None:
        raising = np.vstack([-np.ones(t.shape[1]), np.eye(t.shape[1])])
        return (lead - leads(scores, t, classes))[:, None] * raising[classes]
    path = scores.prototypes[classes] - t
    start, end = (affine(scores.readout, point) for point in (t, t + path))
    start, end = (v[np.arange(len(t)), classes, None] - v for v in (start, end))
    short = (start < lead) & (np.arange(start.shape[1]) != classes[:, None])
    share = np.divide(lead - start, end - start, out=np.zeros_like(start), where=short)
    return share.max(1, keepdims=True) * path


def _clearances(
    scores: Scores, t: Summaries, classes: Classes, wrong: Rows, moves: Summaries, heights: Vector
) -> tuple[Vector, Vector]:
    """How far below and above each wrong row's height a row lies that its move must not reach."""
    order = np.argsort(heights)
    least = wanted_lead(scores) / 2
    place = np.argsort(order)[wrong]
    clearances = np.ones((2, len(wrong)))
    for clearance, side in zip(clearances, (-1, 1), strict=True):
        open_ = np.arange(len(wrong))
        for distance in range(1, WINDOW + 1):
            open_ = open_[np.abs(2 * (place[open_] + side * distance) + 1 - len(t)) < len(t)]
            other = order[place[open_] + side * distance]
            # The lead is concave, so a row that survives none and all of a move survives any part.
            before, after = (leads(scores, t[other] + v, classes[other]) for v in (0, moves[open_]))
            stops = (np.minimum(before, after) < least) | (distance == WINDOW)
            clearance[open_[stops]] = np.abs(heights[other] - heights[wrong[open_]])[stops]
            open_ = open_[~stops]
    return clearances[0], clearances[1]


def mend(
    builder: Builder,
    scores: Scores,
    held: slice,
    axis: int,
    classes: Classes,
    rng: np.random.Generator,
) -> int:
    """Give every row a lead. The coordinates `held` are the summary, and `axis` is free to become
    the height. The result is the number of rows that were moved."""
    t = builder.z[:, held].copy()
    lead = wanted_lead(scores)
    wrong = np.flatnonzero(leads(scores, t, classes) < lead / 8)
    if not len(wrong):
        return 0
    moves = _moves(scores, t[wrong], classes[wrong], lead)

    def candidate() -> tuple[Vector, Points]:
        """A random height, which parts rows that tie in any coordinate, and its clearances."""
        form = rng.normal(size=builder.z.shape[1]) / np.maximum(builder.z.std(0), 1)
        form[axis] = np.sqrt(len(form)) / max(builder.z[:, axis].std(), 1)
        heights = builder.z @ form
        return form, np.array(_clearances(scores, t, classes, wrong, moves, heights))

    form, room = max((candidate() for _ in range(DIRECTIONS)), key=lambda pair: pair[1].min())
    builder.overwrite(axis, np.append(form, 0))
    builder.centre()
    heights = builder.z[:, axis]
    # On a binary grid the two ramps are exactly as wide, so that nothing moves beyond them.
    half = np.clip(SLENDER, SHARE * room, 0.45 * room) / 2
    bound = 2 * np.abs(heights).max() + 2
    middle = snap(heights[wrong], bound)
    below, above = snap(half, bound)
    ramp = np.minimum(below, above)
    knots = np.stack([-below - ramp, -below, above, above + ramp], 1) + middle[:, None]
    changes = np.zeros((len(wrong), 4, builder.z.shape[1]))
    with np.errstate(divide="ignore", invalid="ignore"):  # Verification refuses tied heights.
        changes[..., held] = np.array([1, -1, -1, 1])[:, None] * (moves / ramp[:, None])[:, None]
    order = np.argsort(middle)
    builder.steps(axis, knots[order].ravel(), changes[order].reshape(knots.size, -1))
    builder.z[wrong, held] += moves
    return len(wrong)
