"""The coordinates in which a regression is trained, and the way back to the user's.

A training state holds the linear model's prediction of each standardised target, and then the
standardised coordinates. So the identity map is the linear model, and training has to learn only
what that misses. The change of coordinates is affine, which neurons absorb exactly.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.scales import Units, spreads
from reluode.control import Control

# An outlier is over this many times as far from its column's median as all the usual values are.
GAP = 10
RIDGES = np.geomspace(1e-12, 1e3, 46)  # These penalties are tried, relative to the number of rows.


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
    def of(cls, x: Points, y: Points, added_dimensions: int) -> "Embedding":
        """From the training states, which end in so many zeros, and their targets."""
        d, m = x.shape[1], y.shape[1]
        units, varies = Units.of(x), np.ptp(y, axis=0) > 0
        targets = Units(np.where(varies, y.mean(0), y[0]), spreads(y) * varies)
        added = np.arange(d) >= d - added_dimensions
        kept = np.flatnonzero(((np.ptp(x, axis=0) > 0) | added)[:-m])
        z = units.standard(x)[:, kept]
        slopes = _ridge(z - z.mean(0), _standard(targets, y))

        axes, scale = np.eye(d), units.scale[kept]
        if (np.abs(np.log10(scale) - np.log10(targets.scale[varies, None])) > 290).any():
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


def _ridge(x: Float[np.ndarray, "N k"], y: Float[np.ndarray, "N m"]) -> Float[np.ndarray, "k m"]:
    """The slopes of ridge regression on centred data. Each target takes the penalty with the least
    generalised cross-validation error."""
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    along = left.T @ y
    gains = singular / (singular**2 + len(x) * RIDGES[:, None])
    shares = gains * singular
    misses = ((y - left @ along) ** 2).sum(0) + (1 - shares) ** 2 @ along**2
    # A penalty that leaves no degree of freedom cannot be judged by its misses.
    freedom = len(x) - 1 - shares.sum(1, keepdims=True)
    errors = np.where(freedom > 0.5, misses / np.maximum(freedom, 0.5) ** 2, np.inf)
    return right.T @ (gains[errors.argmin(0)].T * along)


def outlying_rows(table: Points) -> Bool[np.ndarray, " N"]:
    """The rows with a value far beyond all the usual ones of its column, such as a typing error.

    One such row would dominate a sum of squares. A heavy tail has no such gap, so it is kept, and
    so are values that occur in more than a tenth of the rows.
    """
    most = len(table) // 10
    distances = np.abs(table - np.median(table, 0))
    top = np.sort(distances, 0)[-most - 1 :]
    gaps = (top[:-1] > 0) & (top[1:] / GAP > top[:-1])
    far = (distances > np.where(gaps, top[:-1], np.inf).min(0, initial=np.inf)).any(1)
    return far & (far.sum() <= most)
