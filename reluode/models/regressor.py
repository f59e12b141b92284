"""A control whose final states are read as numbers."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points, as_points
from reluode._base.columns import Names, select
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend
from reluode._base.scales import spreads
from reluode.models.base import Model, as_names, require_finite
from reluode.tabular.rounding import is_constant


def r_squared(predicted: Points, targets: Points) -> float:
    """The share of the targets' variance that the predictions explain, averaged over the targets.

    A constant target scores 1 if it is met, and otherwise 0. One row has no variance, so gives NaN.
    """
    constant = is_constant(targets)
    targets = np.where(constant, targets[0], targets)
    misses = (((predicted - targets) / spreads(targets)) ** 2).mean(0)
    scores = np.where(constant, misses < 1e-12, 1 - misses)
    return float(scores.mean()) if len(targets) > 1 else np.nan


class Regressor(Model):
    """The map x ↦ X @ `readout` + `offset`, where X is the final state of x.

    Attributes:
        readout: A column of weights for each target, or a vector if the targets were a vector.
        offset: A number for each target, in the shape of one point's targets.
        target_columns: The names of the targets, if the data had them.
    """

    readout: Float[Numbers, "d *targets"]
    offset: Float[Numbers, "*targets"]
    target_columns: Names | None = eqx.field(
        default=None, static=True, kw_only=True, converter=as_names
    )

    def predict(self, x: Any) -> Float[Numbers, "..."]:
        """The targets of new points.

        Args:
            x: The points, of shape [..., features], or a data frame.

        Returns:
            Each point's targets, in the shape and the units that they had in training. A point
            whose final state is not finite is refused, or under a trace gives NaN.
        """
        ends = self.transform(x)
        require_finite(ends)
        xp, ends, readout, offset = backend(ends, self.readout, self.offset)
        with jax.default_matmul_precision("highest"):
            values = ends @ readout
        return values + xp.broadcast_to(offset, values.shape)

    def score(self, x: Any, y: Any) -> float:
        """R² on these rows, which is 1 for exact predictions and 0 for the targets' mean.

        Args:
            x: The points.
            y: Their true targets.

        Returns:
            The mean of the R² of each target.
        """
        predicted = np.reshape(self.predict(x), (-1, self.offset.size))
        return r_squared(predicted, self.targets(y, len(predicted)))

    def targets(self, y: Any, count: int) -> Points:
        """True targets as a validated table with a column for each of the model's.

        Args:
            y: The targets. The columns of a data frame are matched by name.
            count: The number of points that they belong to.
        """
        targets = as_points(select(y, self.target_columns), "the targets")
        if targets.shape != (shape := (count, self.offset.size)):
            raise ReluodeError(f"the targets must have the shape {shape}, not {targets.shape}")
        return targets

    @property
    def reads_leading(self) -> bool:
        """Whether the targets are simply the leading coordinates of the final state."""
        matrix = np.reshape(self.readout, (len(self.readout), -1))
        return np.array_equal(matrix, np.eye(*matrix.shape)) and not np.any(self.offset)

    def require_sound(self) -> None:
        readout = np.asarray(self.readout)
        offset = np.asarray(self.offset)
        if offset.ndim > 1 or readout.shape != (self.control.dimension, *offset.shape):
            raise ReluodeError(
                f"a readout of shape {readout.shape} and an offset of shape {offset.shape} do not "
                f"fit a control of dimension {self.control.dimension}"
            )
        if not (np.isfinite(readout).all() and np.isfinite(offset).all()):
            raise ReluodeError("the readout is not finite")
        if self.target_columns and len(self.target_columns) != offset.size:
            raise ReluodeError(f"{len(self.target_columns)} names do not fit {offset.size} targets")
