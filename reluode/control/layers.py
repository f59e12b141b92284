"""What a control holds, and the figures that describe it."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, is_traced, safe_norm
from reluode._base.results import Module
from reluode.fields import Field, Params

Scheme = Literal["ode", "euler"]


class Held(NamedTuple):
    """Durations that are static data, out of an optimiser's reach. `rank` is the number of axes
    of one control's amplitudes, so any further axes belong to a batch."""

    values: tuple[float, ...]
    rank: int


class Layers(Module):
    """The arrays of a `Control`, with its sizes and its costs."""

    params: Params
    free: Float[Array, " K"] | None
    field: Field = eqx.field(static=True)
    scheme: Scheme = eqx.field(default="ode", static=True)
    held: Held | None = eqx.field(default=None, static=True)

    @property
    def durations(self) -> Float[Array, " K"]:
        """How long each layer acts."""
        if self.held is None:
            return self.free  # type: ignore[return-value]
        if not hasattr(self.amplitudes, "shape"):
            raise ReluodeError("held durations are no leaf; use control.replace(durations=)")
        shape = self.amplitudes.shape
        values = np.array(self.held.values, self.amplitudes.dtype)
        return np.broadcast_to(values, shape[: len(shape) - self.held.rank + 1])  # type: ignore[return-value]

    def hold_durations(self) -> Self:
        """The same control with static durations, which no gradient or optimiser touches."""
        if is_traced(self.durations) or self.durations.ndim != 1:
            raise ReluodeError("durations can be held only for one control, outside any trace")
        return self.replace(
            free=None, held=Held(tuple(self.durations.tolist()), self.amplitudes.ndim)
        )

    def free_durations(self) -> Self:
        """The same control with its durations as an array, which trains like the parameters."""
        return self if self.held is None else self.replace(durations=jnp.asarray(self.durations))

    @property
    def w(self) -> Float[Array, "K P d"]:
        """The direction and speed with which each neuron moves points."""
        return _param(self.params, "w")

    @property
    def a(self) -> Float[Array, "K P d"]:
        """The normal of each neuron's hyperplane a·x + b = 0."""
        return _param(self.params, "a")

    @property
    def b(self) -> Float[Array, "K P"]:
        """The bias of each neuron."""
        return _param(self.params, "b")

    @property
    def u(self) -> Float[Array, "K q"]:
        """The inputs of a control that was made by `affine`, with a column for each field."""
        return _param(self.params, "u")

    @property
    def amplitudes(self) -> Float[Array, "K P ..."]:
        """The parameter in which the field is affine, and that the costs measure."""
        return self.params[self.field.amplitude]

    @property
    def dimension(self) -> int:
        """The number of coordinates of a state."""
        return self.field.dimension(self.params)

    @property
    def width(self) -> int:
        """The number of neurons in a layer, or of inputs for a control made by `affine`."""
        return self.amplitudes.shape[self.durations.ndim]

    @property
    def horizon(self) -> float:
        """The total time, which is the sum of the layers' lengths."""
        return _scalar(abs(backend(self.durations)[1]).sum(-1))

    @property
    def layers(self) -> int:
        """The number of layers, without padding."""
        return _scalar((backend(self.durations)[1] != 0).sum(-1))

    @property
    def switches(self) -> int:
        """The number of times at which the control really changes."""
        if self.durations.ndim > 1:
            return jax.vmap(lambda control: control.switches)(self)
        xp, durations, amplitudes, *params = backend(
            self.durations, self.amplitudes, *self.params.values()
        )
        order = xp.argsort(durations == 0, stable=True)
        on = xp.ones((len(durations), 1, 1), bool)
        if self.field.sigma is not None:  # A neuron with w = 0 is off, whatever its hyperplane.
            on = (amplitudes != 0).any(-1, keepdims=True)
        signs = xp.sign(durations)[order]
        changed = signs[1:] != signs[:-1]
        for param in params:
            values = xp.where(on, param.reshape(*on.shape[:2], -1), 0)[order]
            changed = changed | (values[1:] != values[:-1]).any((1, 2))
        return _scalar((changed & (signs[1:] != 0)).sum())

    def _speeds(self) -> tuple[Numbers, Numbers]:
        """Each layer's length in time, and its amplitudes as one vector."""
        _, durations, amplitudes = backend(self.durations, self.amplitudes)
        return abs(durations), amplitudes.reshape(*durations.shape, -1)

    @property
    def sup_cost(self) -> float:
        """sup |w|, where |w| is the Euclidean norm of all of a layer's amplitudes."""
        lengths, w = self._speeds()
        return _scalar(((lengths > 0) * safe_norm(w, -1)).max(-1))

    @property
    def l1_cost(self) -> float:
        """∫ |w| dt."""
        lengths, w = self._speeds()
        return _scalar((lengths * safe_norm(w, -1)).sum(-1))

    @property
    def l2_cost(self) -> float:
        """∫ |w|² dt."""
        lengths, w = self._speeds()
        return _scalar((lengths * (w * w).sum(-1)).sum(-1))

    def closed_form_failure(self) -> str | None:
        """Why the flow of these stored numbers has no closed form, or None if it has."""
        if (form := self.field.closed_form) is None:
            return f"the field {self.field} has no closed-form flow"
        layer = int(form.first_failure(self.params, self.durations))
        if layer == len(self.durations):
            return None
        return f"layer {layer} has no closed form, as {form.condition}"

    @property
    def is_ridge_flow(self) -> bool:
        """Whether it is a closed-form flow of ReLU neurons, and so a chain of ridge maps."""
        form = self.field.closed_form if self.scheme == "ode" else None
        return form is not None and form.ridge_maps and not self.closed_form_failure()

    def replace(self, **changes: Any) -> Self:
        """A copy with some parts changed. The new parts are not checked.

        Args:
            **changes: New values of `params`, `durations`, `field` or `scheme`. New durations are
                free, even if the old ones were held.

        Returns:
            The copy.
        """
        if "durations" in changes:
            changes |= {"free": changes.pop("durations"), "held": None}
        return dataclasses.replace(self, **changes)


# These are functions because equinox takes far longer to look up a method than they take to run.
def require_single(control: Layers) -> None:
    if control.durations.ndim != 1:
        raise ReluodeError(
            "this is a batch of controls; map over it with jax.vmap, or take one of them by "
            "jax.tree.map(lambda v: v[i], batch)"
        )


def _param(params: Params, name: str) -> Array:
    if name not in params:
        raise AttributeError(f"this control has {', '.join(params)}, and no {name}")
    return params[name]


def _scalar(value: Numbers) -> Numbers:
    """A Python number on the host. Under a trace, or for a batch of controls, an array."""
    return value.item() if isinstance(value, np.generic) else value
