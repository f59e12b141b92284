"""The protocol of a field, and that of its closed-form flow.

States are stored with the points last, x[d, N], which keeps the long axis contiguous.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float, Int, PyTree

from reluode._base.balls import BallMap
from reluode._base.errors import ReluodeError
from reluode.fields.activations import Activation

Params = dict[str, Array]
State = Float[Array, "d N"]
Scalar = Float[Array, ""]
Durations = Float[Array, " K"]
# The costate before a step, and the gradients in the step's parameters and in its duration.
Pullback = tuple[State, Params, Scalar]


class ClosedForm(ABC):
    """A formula for the flow of one layer. It may hold only for some values of the parameters."""

    condition: ClassVar[str] = ""
    """What is wrong with a layer for which the formula fails."""

    ridge_maps: ClassVar[bool] = False
    """Whether the flow is a chain of piecewise-linear ridge maps."""

    def constrained(self, params: Params) -> tuple[str, ...]:
        """The parameters whose values decide if the formula holds, for layers of this shape."""
        return ()

    def first_failure(self, params: Params, durations: Durations) -> Int[Array, ""] | int:
        """The first layer for which the formula fails, or the number of layers if none."""
        return len(durations)

    @abstractmethod
    def prepare(self, params: Params, durations: Durations) -> Params:
        """What `step` needs for each layer, along a first axis."""

    @abstractmethod
    def step(self, layer: Params, x: State) -> State:
        """The states at the end of the layer."""

    def on_balls(self, params: Params, durations: Durations) -> list[BallMap] | None:
        """The whole flow as maps of balls [N, d], if it can be certified."""
        return None


class Field(ABC):
    """A velocity field, which depends on the parameters of a layer.

    Subclass it with `amplitude`, `__call__` and `dimension`; the other members have defaults that
    hold for every field. Equal fields share compiled programs, so make the subclass a frozen
    dataclass.
    """

    amplitude: ClassVar[str]
    """The parameter, of shape [K, P, ...], in which the field is affine and that costs measure."""

    @abstractmethod
    def __call__(self, params: Params, x: State) -> State:
        """The velocity at each point, under one layer's parameters.

        Args:
            params: One layer's parameters, by name.
            x: The states, of shape [d, N].

        Returns:
            The velocities, of shape [d, N].
        """

    @abstractmethod
    def dimension(self, params: Params) -> int:
        """The dimension of the state.

        Args:
            params: The parameters by name, each with a first axis that counts the layers.
        """

    @property
    def driftless(self) -> bool:
        """Whether nothing moves at amplitude 0. Only then can time be reversed or rescaled."""
        return False

    @property
    def sigma(self) -> Activation | None:
        """The activation, if the parameters are those of neurons: `w`, `a` and `b`."""
        return None

    @property
    def closed_form(self) -> ClosedForm | None:
        """The formula for the flow of one layer, or None if a solver must find that flow."""
        return None

    @property
    def sensitive(self) -> bool:
        """Whether its controls magnify errors so much that a solver must work to full precision."""
        return False

    def require_shapes(self, params: Params) -> None:  # noqa: B027
        """Refuse the parameters of all the layers, if they are not this field's.

        Args:
            params: The parameters by name, each with a first axis that counts the layers.
        """

    def forward(self, params: Params, x: State) -> tuple[State, PyTree]:
        """The velocity f, and what `backward` needs to know of it.

        Args:
            params: One layer's parameters, by name.
            x: The states, of shape [d, N].
        """
        return self(params, x), x

    def backward(self, params: Params, saved: PyTree, p: State) -> Pullback:
        """The velocity's share in one backward step of the adjoint. The default uses autodiff.

        Args:
            params: One layer's parameters, by name.
            saved: What `forward` returned beside the velocity f.
            p: The costate, which is the gradient of the cost in the states, of shape [d, N].

        Returns:
            (D_x f)ᵀp, Σ_n (D_θ f)ᵀp and Σ_n p·f, where θ are the parameters and n counts the
            points.
        """
        velocity, pullback = jax.vjp(self, params, saved)
        to_params, to_state = pullback(p)
        return to_state, to_params, (p * velocity).sum()

    def scaled(self, params: Params, factor: Array) -> Params:
        """The parameters with the amplitudes multiplied by a factor.

        Args:
            params: The parameters by name, each with a first axis that counts the layers.
            factor: The number by which to multiply.
        """
        return {**params, self.amplitude: params[self.amplitude] * factor}

    def on_balls(self, params: Params) -> BallMap | None:
        """The velocity of one layer on balls [N, d], if its Euler steps can be certified.

        A ball is a number with a bound on its error. The default is None, which allows no proof.

        Args:
            params: One layer's parameters, by name.
        """
        return None

    def flow_on_balls(self, params: Params, durations: Durations) -> list[BallMap] | None:
        """The flow as maps of balls [N, d], if it can be certified without a closed form.

        Args:
            params: The parameters by name, each with a first axis that counts the layers.
            durations: How long each layer acts, of shape [K].

        Returns:
            The maps to apply in turn, or by default None.
        """
        return None

    def describe(self) -> dict[str, Any]:
        """What a control file says about the field. A custom one must be handed to `load`."""
        return {"field": "custom", "activation": None}

    def coordinate_names(self) -> tuple[str, ...]:
        """The names of the state's coordinates, if they have any."""
        return ()

    def input_names(self) -> tuple[str, ...]:
        """The names of a layer's amplitudes, if they have any."""
        return ()

    def require_driftless(self, action: str) -> None:
        """Refuse an operation that would change the map, unless the field is `driftless`.

        Args:
            action: The operation as the error message should name it, such as "rescale time".
        """
        if not self.driftless:
            raise ReluodeError(
                f"under {self} points move on their own, and no control can stop or reverse that "
                f"drift, so to {action} changes the map"
            )
