"""A validated classification problem, and the verification that every construction must pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.checks import (
    as_points,
    column_names,
    first_equal_row,
    require_count,
    require_size,
)
from reluode._base.errors import ReluodeError, RowError
from reluode._base.labels import encode, margins
from reluode._base.scales import spreads
from reluode.construct.directions import Projection, project
from reluode.control import Control
from reluode.flows.ridges import enclose
from reluode.models.classifier import lift


@dataclass(frozen=True, eq=False)
class Problem:
    """Distinct points with their classes. `rows` are their places in the user's data."""

    x: np.ndarray
    classes: np.ndarray
    rows: np.ndarray
    labels: tuple[Any, ...]
    columns: tuple[str, ...] | None

    @classmethod
    def of(cls, x: Any, y: Any, added_dimensions: int = 0) -> "Problem":
        points = as_points(x)
        require_count(added_dimensions, "added_dimensions", 0)
        require_size(len(points) * (points.shape[1] + added_dimensions), "the lifted points")
        classes, labels = encode(y, len(points))
        first = first_equal_row(points)
        if (clashes := np.flatnonzero(classes != classes[first])).size:
            i, j = first[clashes[0]], clashes[0]
            raise RowError(
                [i, j],
                f"the same point has the labels {labels[classes[i]]!r} and {labels[classes[j]]!r}, "
                "and no control can separate a point from itself",
            )
        rows = np.flatnonzero(first == np.arange(len(points)))
        return cls(
            lift(points[rows], added_dimensions), classes[rows], rows, labels, column_names(x)
        )

    def margins(self, control: Control) -> np.ndarray:
        """A lower bound on each point's margin under the true flow; NaN counts as a miss."""
        centre, radius = enclose(control, self.x)
        with np.errstate(invalid="ignore"):
            least = margins(centre[:, 0], self.classes, len(self.labels)) - radius[:, 0]
        return np.where(np.isfinite(centre).all(1) & ~np.isnan(least), least, -np.inf)

    def unresolved(self, widest: Projection | None) -> ReluodeError:
        """The refusal when nothing verified, naming the pair that is hardest to part."""
        widest = widest or project(self.x, self.classes, 1 / spreads(self.x))
        pair = list(widest.closest)
        if pair[0] == pair[1]:
            return ReluodeError("the coordinates are too large for float64 to land them in a strip")
        return RowError(
            self.rows[pair],
            "no control verified: float64 cannot part the heights "
            f"of these points, {math.dist(*self.x[pair]):.3g} "
            f"apart among coordinates up to {np.abs(self.x).max():.3g}, "
            "and land them in their strips",
        )


def padded(*arrays: np.ndarray) -> list[np.ndarray]:
    """The last row repeated up to a standard size, so that kernels compile for few shapes."""
    n = len(arrays[0])
    size = max(256, 1 << (n - 1).bit_length())
    if n > 2**14:
        size = -(-n // (size // 16)) * (size // 16)
    return [array[np.minimum(np.arange(size), n - 1)] for array in arrays]
