"""Writing a chain of ridge maps as ReLU neurons.

A map's neurons leave one knot in place, and work outwards from it on both sides. Each changes the
slope that the inner ones have left, and reads the height that they have made. So they do the map
up to a translation. Those translations add up to one offset, which the caller can undo at the end.
"""

import numpy as np
from jaxtyping import Float

from reluode._base.floats import gentle_factors
from reluode.ridges.chain import Pieces, RidgeChain, Vector, along_axis, overwrites
from reluode.ridges.stages import Stage


def fixed_knot(pieces: Pieces) -> int:
    """The knot at which the steepest piece begins, or the lowest if the map is a shear. Measured
    from there, heights keep their digits where the map magnifies them most."""
    return int(pieces.log_det[1:].argmax())


def stages_of(chain: RidgeChain, offset: Vector) -> tuple[list[Stage], Vector]:
    """Stages that take x + `offset` to chain(x) + a new offset, and that new offset."""
    stages = []
    for a, pieces in chain.maps():
        fixed = fixed_knot(pieces)
        # The neurons leave out the map's displacement at the fixed knot, so the offset takes it.
        anchored = fixed + (pieces.anchor[fixed] != pieces.top[fixed])
        replaced = overwrites(a, pieces.log_det[anchored, None])[0]
        knot = replaced * pieces.top[fixed] / np.where(replaced, a, 1)
        displacement = pieces.value[anchored] - knot
        offset = offset - displacement
        arms = (_arm(a, pieces, fixed, side, a @ offset) for side in (1, -1))
        stages += [arm for arm in arms if len(arm.b)]
    return stages, offset


def _arm(a: Vector, pieces: Pieces, fixed: int, side: int, shift: float) -> Stage:
    """The neurons on one side of the fixed knot, for new heights that are so far shifted."""
    knots = np.arange(fixed, len(pieces.top) - 1) if side > 0 else np.arange(fixed, -1, -1)
    outer = knots + (side > 0)
    log_det = np.r_[0, pieces.log_det[outer]]
    tilts = np.diff(_across(a, pieces)[outer], axis=0, prepend=0) * np.exp(-log_det[:-1, None])
    # A strong change of slope takes several neurons at one knot, of which the first also shears.
    factors = [gentle_factors(ratio) or [1.0] for ratio in np.exp(np.diff(log_det))]
    counts = np.array([len(each) for each in factors])
    moves = np.outer(np.concatenate(factors) - 1, a / (a @ a))
    moves[counts.cumsum() - counts] += tilts
    bends = moves.any(1)
    biases = -(pieces.top_image[knots] + shift).repeat(counts)
    kind = Stage.moving if log_det.any() else Stage
    return kind(side * a, side * biases[bends], side * moves[bends])


def _across(a: Vector, pieces: Pieces) -> Float[np.ndarray, "pieces d"]:
    """The part of each piece's slope that is normal to a."""
    if (axis := along_axis(a)).any():
        return np.where(axis, 0, pieces.slope)
    return pieces.slope - np.outer(np.expm1(pieces.log_det), a / (a @ a))
