"""What every model is: a map of the user's coordinates, as a pytree."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from reluode._backend.kernels import at_top_level
from reluode._base.checks import as_points, require_unmasked
from reluode._base.columns import Names, select
from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import Numbers, backend, is_traced
from reluode._base.results import Module
from reluode.control import Control
from reluode.flows import Integrator, flow
from reluode.flows.driver import carried_flow
from reluode.ridges import RidgeChain, long_runs
from reluode.ridges.carried import Carried, Carrier

MOSTLY = 0.5  # A density changes the volume on more than this share of its pieces.

States = Float[Numbers, "... d"]


def lift(x: States, added_dimensions: int) -> States:
    """The points with zero coordinates appended."""
    xp, x = backend(x)
    return xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, added_dimensions)]) if added_dimensions else x


def require_finite(ends: States) -> None:
    """Refuse the points that have no image. Under a trace, the caller marks them instead."""
    if not is_traced(ends) and not (finite := np.isfinite(ends).all(-1)).all():
        raise RowError(
            np.flatnonzero(~finite),
            "the final state is not finite: the path meets a pole, blows up, or needs more steps "
            "than the solver has",
        )


def as_names(columns: Iterable[object] | None) -> Names | None:
    return None if columns is None else tuple(map(str, columns))


class Map(Module):
    """A map of the user's coordinates, followed by `added_dimensions` zeros.

    Every method takes points [..., features], a data frame or one of its rows. It gives NumPy
    arrays, and JAX arrays under a trace.

    Attributes:
        columns: The names of the user's coordinates, if the data had them. The default is None.
        added_dimensions: How many zeros are appended to each point before it moves. The default is
            0.
    """

    columns: Names | None = eqx.field(default=None, static=True, kw_only=True, converter=as_names)
    added_dimensions: int = eqx.field(default=0, static=True, kw_only=True, converter=int)

    @property
    @abstractmethod
    def features(self) -> int:
        """The number of the user's coordinates."""

    @abstractmethod
    def transform(self, x: Any) -> States:
        """The final states of the points.

        Args:
            x: The points, of shape [..., features], or a data frame.

        Returns:
            One state for each point, which includes any added dimensions.
        """

    @abstractmethod
    def predict(self, x: Any) -> Numbers:
        """What the model reads from the final states.

        Args:
            x: The points, of shape [..., features], or a data frame.
        """

    def flow(self, x: Any, integrator: Integrator | None, *, trajectory: bool) -> States:
        """`reluode.flow` of this model.

        Args:
            x: The points, of shape [..., features], or a data frame.
            integrator: How the points are moved, or None for the map that the control stands for.
            trajectory: Whether to give the states at the start and after every layer, along a first
                axis.
        """
        if integrator is not None or trajectory:
            raise ReluodeError("a model without a control has no integrator and no trajectory")
        return self.transform(x)

    def require_sound(self) -> None:
        """Refuse a model that must be neither saved nor loaded."""
        return

    def as_saved(self) -> "Map":
        """The model that a file holds for this one."""
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed.

        Args:
            **changes: The new values, by the names of the attributes.
        """
        return dataclasses.replace(self, **changes)

    def states(self, x: Any) -> States:
        """The initial states, validated as far as a trace allows. Columns are matched by name.

        Args:
            x: The points, of shape [..., features], or a data frame.

        Returns:
            The points with the added zeros appended.
        """
        x = select(x, self.columns)
        if is_traced(x):
            points = backend(x)[1] * 1.0
        else:
            require_unmasked(x, "the points")
            points = self._validated(x)
        if self.features == 1 and points.ndim < 2:  # A vector is then so many points on the line.
            points = points[..., None]
        if points.shape[-1:] != (self.features,):
            raise ReluodeError(
                f"the model takes {self.features} coordinates, "
                f"but the points have shape {points.shape}"
            )
        return lift(points, self.added_dimensions)

    def _validated(self, x: Any) -> States:
        try:
            array = np.asarray(x)
        except ValueError:
            return as_points(x)  # This names the fault.
        columns = array.shape[-1] if array.ndim > (self.features == 1) else 1
        points = as_points(array.reshape(-1, columns) if array.size else array).reshape(array.shape)
        return array if array.dtype == np.float32 else points


class Model(Map):
    """The map of a control.

    Attributes:
        control: The control that moves the points.
    """

    control: Control
    _carrier: Carrier | None = eqx.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self._carrier = self._carrier or Carrier(self.control)

    @property
    def _carried(self) -> Carried | None:
        return None if self._carrier is None else self._carrier.carried

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed.

        Args:
            **changes: The new values, by the names of the attributes.
        """
        copy = super().replace(_carrier=None, **changes)
        # A loop must give back a model of the same structure, even if its chain is out of date.
        if copy.control is self.control or is_traced(self.control, copy.control):
            object.__setattr__(copy, "_carrier", self._carrier)
        return copy

    @property
    def features(self) -> int:
        """The number of coordinates that a point must have, without the added ones."""
        return self.control.dimension - self.added_dimensions

    @property
    def layers(self) -> int:
        """The number of layers of the control, without padding."""
        return self.control.layers

    @property
    def switches(self) -> int:
        """The number of times at which the control really changes."""
        return self.control.switches

    def __repr__(self) -> str:
        named = ("labels", "columns", "target_columns", "added_dimensions")
        shown = [f", {name}={value}" for name in named if (value := getattr(self, name, None))]
        return f"{type(self).__name__}({self.control}{''.join(shown)})"

    def flow(self, x: Any, integrator: Integrator | None, *, trajectory: bool) -> States:
        if integrator is None and not trajectory:
            return carried_flow(self.control, self._carried, self.states(x), False)
        return flow(self.control, self.states(x), integrator, trajectory=trajectory)

    def transform(self, x: Any) -> States:
        """The final states, to which the control takes the points.

        Args:
            x: The points, of shape [..., features], or a data frame.

        Returns:
            One state for each point, which includes any added dimensions.
        """
        states = self.states(x)
        if not at_top_level():
            return carried_flow(self.control, self._carried, states, False)
        if (chain := self._host_chain(states)) is None:
            return np.asarray(carried_flow(self.control, self._carried, states, False))
        rows = states.reshape(-1, self.control.dimension)
        return chain(rows.T)[0].T.reshape(states.shape)

    def _host_chain(self, states: States) -> RidgeChain | None:
        """The chain, if NumPy is to follow it, which compiles nothing. Only the long chains of
        densities are worth compiling, and they are known by their many changes of volume."""
        control = self.control
        if np.result_type(states.dtype, control.amplitudes.dtype) != np.float64:
            return None
        if (carried := self._carried) is not None:
            # `carried_flow` checks the seal itself.
            if np.asarray(carried.chain.pieces.log_det, bool).mean() > MOSTLY:
                return None
            if carried.belongs_to(control):
                return carried.chain
        if control.durations.ndim != 1 or not control.is_ridge_flow:
            return None
        reading = long_runs.read(control)
        return reading and reading.chain()
