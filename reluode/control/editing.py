"""New controls from old ones: cutting, joining, reversing and reshaping them."""

import math
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax.typing import ArrayLike

from reluode._base.checks import (
    require_count,
    require_positive,
    require_size,
)
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, is_traced, safe_norm
from reluode.control.layers import Layers, require_single
from reluode.control.regrouping import regrouped


class Editable(Layers):
    """The methods of a `Control` that give another one."""

    def _like(self, params: dict[str, Numbers], durations: Numbers) -> Self:
        """A copy with other layers, whose durations are held if these are."""
        params, free = jax.device_put((params, durations))
        if self.held is None or is_traced(durations):
            return self.replace(params=params, durations=free)
        return self.replace(params=params, durations=durations).hold_durations()

    def _map(self, function: Callable[..., Numbers], *others: Self) -> Self:
        """`function(xp, *arrays)`, applied to each parameter and to the durations."""
        parts = [(control.params, control.durations) for control in (self, *others)]
        return self._like(*jax.tree.map(lambda *x: function(*backend(*x)), *parts))

    def __getitem__(self, layers: slice | ArrayLike | list[int]) -> Self:
        """The control made of one layer, or of a slice, a mask or a list of them."""
        require_single(self)
        if isinstance(layers, slice):
            return self._map(lambda _, array: array[layers])
        xp, chosen = backend(layers)
        return self._map(
            lambda _, array: (array if xp is np else xp.asarray(array))[chosen.ravel()]
        )

    def concatenate(self, *later: Self) -> Self:
        """This control followed by the others. Narrower ones are padded with idle neurons.

        Args:
            *later: The controls that follow, in order. All must have this one's field, scheme and
                dimension.

        Returns:
            One control with all the layers, whose horizon is the sum of theirs.
        """
        parts = (self, *later)
        kinds = {(str(part.field), part.scheme, part.dimension): 0 for part in parts}
        if len(kinds) > 1 or any(part.field != self.field for part in later):
            raise ReluodeError(
                f"only controls of one field, scheme and dimension concatenate, not {list(kinds)}"
            )
        width = max(part.width for part in parts)
        first, *rest = (part.pad(width=width) for part in parts)
        return first._map(lambda xp, *arrays: xp.concatenate(arrays), *rest)

    def reverse(self) -> Self:
        """The control whose flow is the inverse of this one's."""
        self.field.require_driftless("reverse the control")
        if self.scheme == "euler":
            raise ReluodeError(
                "reversing time does not invert Euler steps; "
                'control.replace(scheme="ode").reverse() inverts the flow'
            )
        back = self[::-1]
        negated = {self.field.amplitude: -backend(back.amplitudes)[1]}
        return self._like(back.params | negated, back.durations)

    def rescale(self, horizon: ArrayLike) -> Self:
        """The same map in another total time.

        Args:
            horizon: The new total time, which must be positive.

        Returns:
            A control whose durations are multiplied by a factor, and whose amplitudes are divided
            by it.
        """
        self.field.require_driftless("rescale time")
        if not is_traced(horizon, self.durations):
            require_positive(horizon, "the horizon")
            require_positive(self.horizon, "the control's own horizon")
        _, durations, total = backend(self.durations, horizon)
        factor = (total / self.horizon).astype(durations.dtype)
        return self._like(self.field.scaled(self.params, 1 / factor), durations * factor)

    def refine(self, pieces: int) -> Self:
        """Each layer cut into equal pieces: the same flow, and a finer Euler scheme.

        Args:
            pieces: The number of layers that each layer becomes.

        Returns:
            The control with that many times as many layers.
        """
        require_count(pieces, "the number of pieces")
        require_size(pieces * self.amplitudes.size, "the refined control")
        fine = self._map(lambda xp, array: xp.repeat(array, pieces, axis=0))
        return self._like(fine.params, backend(fine.durations)[1] / int(pieces))

    def pad(self, layers: int | None = None, width: int | None = None) -> Self:
        """Grow to a given shape with layers of zero duration and idle neurons.

        Args:
            layers: The number of layers to reach, counting padding. By default it stays as it is.
            width: The number of neurons in a layer to reach. By default it stays as it is.

        Returns:
            A control of the same map, which can be stacked with others of that shape.
        """
        shape = (len(self.durations), self.width)
        layers = shape[0] if layers is None else layers
        width = shape[1] if width is None else width
        require_count(layers, "the padded number of layers", shape[0])
        require_count(width, "the padded width", shape[1])
        if width != self.width and self.field.sigma is None:
            raise ReluodeError("only a control of neurons can be widened")
        require_size(layers * width * math.prod(self.amplitudes.shape[2:]), "the padded control")
        extra = [(0, layers - shape[0]), (0, width - shape[1])]
        return self._map(lambda xp, v: xp.pad(v, (extra + [(0, 0)] * v.ndim)[: v.ndim]))

    def prune(self, tolerance: float = 0.0) -> Self:
        """Drop padding and layers with |w·duration| ≤ tolerance, and join equal neighbours.

        The horizon shrinks by the time that the dropped layers took. Equal Euler steps stay
        apart, since one long step is another map.

        Args:
            tolerance: The greatest |w·duration| of a layer that is dropped. The default of 0 drops
                only layers that do nothing, and so keeps the map.

        Returns:
            The shorter control. If no layer is left, it has one idle layer.
        """
        self.field.require_driftless("drop layers")
        lengths, w = self._speeds()
        kept = lengths * safe_norm(w, -1) > tolerance
        if not kept.any():
            idle = {self.field.amplitude: np.zeros_like(self.amplitudes[:1])}
            return self._like(self[:1].params | idle, lengths.sum(keepdims=True))
        control = self[kept]
        if self.scheme == "euler":
            return control
        rows = np.hstack([np.asarray(p).reshape(kept.sum(), -1) for p in control.params.values()])
        starts = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]).any(1)))
        joined = np.add.reduceat(np.asarray(control.durations), starts)
        return self._like(control[starts].params, joined)

    def regroup(self, width: int) -> Self:
        """The same map and horizon at another width: commuting neighbours share a layer.

        Two neurons commute if it makes no difference which of them acts first.

        Args:
            width: The number of neurons in a layer of the result.

        Returns:
            The regrouped control.
        """
        return self._like(*regrouped(self, width))
