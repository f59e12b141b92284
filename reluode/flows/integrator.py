"""The protocol of an integrator, and the scan that takes one over the layers of a control."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from reluode._base.errors import ReluodeError
from reluode._base.floats import as_array
from reluode.control import Control, require_control
from reluode.control.layers import Scheme
from reluode.fields import Field, Params, State
from reluode.fields.base import Pullback, Scalar

Points = Float[Array, "... d"]
# A running cost of the states [d, N] and their targets, which have the points last too.
Cost = Callable[[State, Array], Float[Array, " N"]]


class Integrator(ABC):
    """A way to advance states through one layer.

    Subclass it with `step`; the other members have defaults. Equal integrators share compiled
    programs, so make the subclass a frozen dataclass.
    """

    scheme: ClassVar[Scheme] = "ode"
    """The map that a control stands for once it has been trained through this integrator."""

    has_adjoint: ClassVar[bool] = False
    """Whether `forward` and `backward` are written by hand. If not, autodiff stands in."""

    @abstractmethod
    def step(self, field: Field, layer: Params, x: State) -> State:
        """The states after one layer.

        Args:
            field: The vector field of the control.
            layer: One layer's entries of what `prepare` gave, with its length in time as
                "duration".
            x: The states, of shape [d, N].

        Returns:
            The new states, of shape [d, N].
        """

    def prepare(self, control: Control) -> Params:
        """What `step` gets for each layer, along a first axis.

        Args:
            control: The control to be followed.

        Returns:
            Arrays by name. By default they are the parameters, and the durations as "duration".
        """
        return {**control.params, "duration": control.durations}

    def flow(self, control: Control, x: Points, trajectory: bool = False) -> Points:
        """`step` through every layer in turn. `reluode.flow` calls this once it has checked the
        points.

        Args:
            control: The control to be followed.
            x: The points, of shape [..., d].
            trajectory: Whether to give the states at the start and after every layer, along a first
                axis.
        """
        return scan_layers(self, trajectory, control, x)

    def accumulate(
        self, field: Field, layer: Params, x: State, y: Array, cost: Cost
    ) -> tuple[State, Float[Array, " N"]]:
        """`step`, and the layer's running cost: its length times the cost at its start.

        Args:
            field: The vector field of the control.
            layer: One layer's entries of what `prepare` gave, with its length in time as
                "duration".
            x: The states, of shape [d, N].
            y: The targets, with the points along the last axis.
            cost: A function of the states and the targets, which gives one number for each point.
        """
        return self.step(field, layer, x), jnp.abs(layer["duration"]) * cost(x, y)

    def single_steps(self, control: Control) -> tuple[Control, "Integrator"]:
        """The same map as a control and an integrator that takes one step a layer.

        Args:
            control: The control, whose layers are cut up if this integrator takes several steps in
                each.
        """
        return control, self

    def require_trainable(self, control: Control) -> None:  # noqa: B027
        """Refuse a control for which the integrator would fail once its parameters move.

        Args:
            control: The control that is about to be trained.
        """

    def forward(self, field: Field, params: Params, h: Scalar, x: State) -> tuple[State, PyTree]:
        """One step of length h, and what `backward` needs to know of it.

        Args:
            field: The vector field of the control.
            params: One layer's parameters, by name.
            h: The length of the step in time.
            x: The states, of shape [d, N].
        """
        raise NotImplementedError

    def backward(
        self, field: Field, params: Params, h: Scalar, saved: PyTree, p: State
    ) -> Pullback:
        """The costate before the step, and the gradients in its parameters and in h.

        Args:
            field: The vector field of the control.
            params: One layer's parameters, by name.
            h: The length of the step in time.
            saved: What `forward` returned beside the new states.
            p: The costate after the step, which is the gradient of the cost in the new states, of
                shape [d, N].
        """
        raise NotImplementedError


def as_states(control: Control, x: Any) -> Points:
    require_control(control)
    x = as_array(x)
    if x.shape[-1:] != (control.dimension,):
        raise ReluodeError(
            f"the control has dimension {control.dimension}, but the points have shape {x.shape}"
        )
    return x


def points_last(control: Control, x: Points) -> tuple[Control, State]:
    """The control and the states [d, N], in one dtype."""
    dtype = jnp.result_type(x, *jax.tree.leaves(control))
    state = jnp.asarray(x, dtype).reshape(-1, x.shape[-1]).T
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), control.free_durations()), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan_layers(integrator: Integrator, trajectory: bool, control: Control, x: Points) -> Points:
    """Every layer in turn, with no check that the integrator suits the control."""
    control, start = points_last(control, x)

    def advance(state: State, layer: Params) -> tuple[State, State | None]:
        return integrator.step(control.field, layer, state), state if trajectory else None

    end, path = jax.lax.scan(advance, start, integrator.prepare(control))
    if path is None:
        return end.T.reshape(x.shape)
    return jnp.concatenate([path, end[None]]).mT.reshape(len(path) + 1, *x.shape)
