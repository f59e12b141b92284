"""The coordinates in which a regression is trained, and the way back to the user's.

A training state holds the linear model's prediction of each standardised target, and then the
standardised coordinates. So the identity map is the linear model, and training has to learn only
what that misses. The change of coordinates is affine, which neurons absorb exactly.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.scales import Units, spreads
from reluode.control import Control

RIDGES = np.geomspace(1e-12, 1e3, 46)  # These penalties are tried, relative to the number of rows.
MAX_DECADES = 290  # A slope between units further apart would come near the range of float64.
LEAST_FREEDOM = 0.5  # A fit that leaves fewer degrees of freedom cannot be judged by its misses.


class Embedding(NamedTuple):
    """The user's state u is trained as (u − `centre`) @ `forward`, and `back` undoes `forward`.

    The user's state ends in one zero for each target. Constant coordinates take no part in
    training. `targets` are the targets' units, in which a constant target has the scale 0.
    """

    centre: Float[np.ndarray, " d"]
    forward: Float[np.ndarray, "d k"]
    back: Float[np.ndarray, "k d"]
    targets: Units

    @classmethod
    def of(cls, x: Points, y: Points, added_dimensions: int, observations: int) -> "Embedding":
        """From the training states, which end in so many zeros, and their targets. The rows hold
        so many separate `observations`, and the rest are copies."""
        d = x.shape[1]
        m = y.shape[1]
        units = Units.of(x)
        varies = np.ptp(y, axis=0) > 0
        targets = Units(np.where(varies, y.mean(0), y[0]), spreads(y) * varies)
        added = np.arange(d) >= d - added_dimensions
        takes_part = (np.ptp(x, axis=0) > 0) | added
        kept = np.flatnonzero(takes_part[:-m])
        z = units.standard(x)[:, kept]
        slopes = _ridge(z - z.mean(0), _standard(targets, y), observations)

        axes = np.eye(d)
        scale = units.scale[kept]
        decades = np.abs(np.log10(scale) - np.log10(targets.scale[varies, None]))
        if (decades > MAX_DECADES).any():
            raise ReluodeError(
                "the targets and the points differ in size by more than float64 can hold; "
                "rescale one of them"
            )
        standardise = axes[:, kept] / scale
        forward = np.hstack([axes[:, -m:] + standardise @ slopes, standardise])
        back = np.vstack([axes[-m:], scale[:, None] * axes[kept] - slopes @ axes[-m:]])
        return cls(np.append(units.centre[:-m], z.mean(0) @ slopes), forward, back, targets)

    def standard(self, x: Points, y: Points) -> tuple[Points, Points]:
        """The user's states and targets as they are trained."""
        return (x - self.centre) @ self.forward, _standard(self.targets, y)

    def control(self, trained: Control, dtype: np.dtype) -> Control:
        """The control that does to the user's states what the trained one does to their images."""
        w, a, b = (np.asarray(trained.params[name], float) for name in "wab")
        a = a @ self.forward.T
        params = {"w": w @ self.back, "a": a, "b": b - a @ self.centre}
        return trained.replace(
            params={name: v.astype(dtype) for name, v in params.items()},
            durations=np.asarray(trained.durations, dtype),
        )

    def readout(self) -> tuple[Float[np.ndarray, "d m"], Float[np.ndarray, " m"]]:
        """The matrix and the offset that read the targets from the user's final states."""
        matrix = self.forward[:, : len(self.targets.scale)] * self.targets.scale
        return matrix, self.targets.centre - self.centre @ matrix


def _standard(units: Units, y: Points) -> Points:
    return (y - units.centre) / np.where(units.scale > 0, units.scale, np.inf)


def _ridge(
    x: Float[np.ndarray, "N k"], y: Float[np.ndarray, "N m"], observations: int
) -> Float[np.ndarray, "k m"]:
    """The slopes of ridge regression on centred data. Each target takes the penalty with the least
    generalised cross-validation error."""
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    along = left.T @ y
    gains = singular / (singular**2 + len(x) * RIDGES[:, None])
    filters = gains * singular  # Each penalty keeps this share of each singular direction.
    unreachable = ((y - left @ along) ** 2).sum(0)
    residuals = unreachable + (1 - filters) ** 2 @ along**2
    freedom = observations - 1 - filters.sum(1, keepdims=True)
    errors = residuals / np.maximum(freedom, LEAST_FREEDOM) ** 2
    errors = np.where(freedom > LEAST_FREEDOM, errors, np.inf)
    return right.T @ (gains[errors.argmin(0)].T * along)
