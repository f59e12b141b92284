"""A control that takes points to points, together with its readout."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from reluode._base.checks import Points, as_points, first_equal_row
from reluode._base.columns import aligned
from reluode._base.errors import ReluodeError, RowError
from reluode._base.results import Result
from reluode.models.base import Model, States, require_finite


def _floats(values: Iterable[float] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(map(float, values))


class Transport(Model):
    """A control that takes points to points: `Transport(control)`.

    Attributes:
        gain: By default None, and x is then mapped to its final state X. With a gain λ it is mapped
            to λ(X − x).
        converged: False for a best effort that missed its targets. The default is True.
        tolerance: The miss that the map was allowed in each coordinate, or None if that is not
            known.
    """

    gain: float | None = eqx.field(default=None, kw_only=True)
    converged: bool = eqx.field(default=True, static=True, kw_only=True, converter=bool)
    tolerance: tuple[float, ...] | None = eqx.field(
        default=None, static=True, kw_only=True, converter=_floats
    )

    def predict(self, x: Any) -> States:
        """The images of new points. One that has none is refused, or under a trace is NaN.

        Args:
            x: The points, of shape [..., features], or a data frame.
        """
        ends = self.transform(x)
        require_finite(ends)
        return self.read(self.states(x), ends)

    def read(self, starts: States, ends: States) -> States:
        """The readout of the final states.

        Args:
            starts: The initial states, of shape [..., d].
            ends: The final states, in the same shape.

        Returns:
            What `predict` gives for these states.
        """
        starts = starts[..., : self.features]
        ends = ends[..., : self.features]
        return ends if self.gain is None else self.gain * (ends - starts)


class Approximation(Transport, Result):
    """A `Transport` that was built for given targets.

    Attributes:
        error: Its largest miss of a target, as verified.
    """

    error: float = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the map has `converged`."""
        return self.converged

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(layers={self.layers}, width={self.control.width}, "
            f"switches={self.switches}, error={self.error:.2g})"
        )


def distinct_pairs(
    x: Any, y: Any, *, merging: bool = False
) -> tuple[Points, Points, Int[np.ndarray, " N"]]:
    """Validated sources and targets without repeats, and the rows that they came from.

    Named columns are matched by name. A flow is one-to-one, so only a readout can allow the
    `merging` of two sources.
    """
    sources = as_points(x, "the sources")
    targets = as_points(aligned(x, y), "the targets")
    if sources.shape != targets.shape:
        raise ReluodeError(
            f"the sources have shape {sources.shape}, and the targets {targets.shape}"
        )
    same_source = first_equal_row(sources)
    same_target = first_equal_row(targets)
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
