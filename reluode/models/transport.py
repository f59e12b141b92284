"""A control that takes points to points, together with its readout."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.checks import as_points, first_equal_row
from reluode._base.errors import ReluodeError, RowError
from reluode.models.classifier import Model


@dataclass(frozen=True, eq=False, kw_only=True)
class Transport(Model):
    """The map x ↦ X, the end of the flow, or with a `gain` λ the readout x ↦ λ(X − x).

    `converged` is false for a best effort that missed its targets.
    """

    gain: float | None = None
    converged: bool = True

    def predict(self, x: Any) -> np.ndarray:
        """The images of new points."""
        ends = self.transform(x)[:, : self.features]
        return (
            ends if self.gain is None else self.gain * (ends - self.states(x)[:, : self.features])
        )


def distinct_pairs(
    x: Any, y: Any, *, merging: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validated sources and targets without repeats, and the rows that they came from.

    A flow is one-to-one, so only a readout can allow the `merging` of two sources.
    """
    sources, targets = as_points(x, "the sources"), as_points(y, "the targets")
    if sources.shape != targets.shape:
        raise ReluodeError(
            f"the sources have shape {sources.shape}, and the targets {targets.shape}"
        )
    same_source, same_target = first_equal_row(sources), first_equal_row(targets)
    if (split := np.flatnonzero(same_target != same_target[same_source])).size:
        raise RowError([same_source[split[0]], split[0]], "equal sources have different targets")
    if not merging and (merged := np.flatnonzero(same_source != same_source[same_target])).size:
        raise RowError(
            [same_target[merged[0]], merged[0]],
            "different sources have equal targets, and a flow never merges points",
        )
    rows = np.flatnonzero(same_source == np.arange(len(sources)))
    if not merging and sources.shape[1] == 1:
        order = rows[np.argsort(sources[rows, 0])]
        if (swaps := np.flatnonzero(np.diff(targets[order, 0]) < 0)).size:
            raise RowError(
                order[swaps[0] : swaps[0] + 2],
                "these points would change order, which no flow on the line allows",
            )
    return sources[rows], targets[rows], rows
