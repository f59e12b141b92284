"""The piecewise-constant control that constructions, training, steering and files share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from reluode._backend.kernels import at_top_level
from reluode._base.checks import (
    require_choice,
    require_count,
    require_float64,
    require_positive,
    require_size,
)
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, is_traced, safe_norm
from reluode._base.keys import Key, as_key
from reluode._base.results import Module
from reluode.fields import ActivationLike, Field, Momentum, Neurons, Params
from reluode.fields.affine.systems import VectorFields

Scheme = Literal["ode", "euler"]


class Held(NamedTuple):
    """Durations that are static data, out of an optimiser's reach. `rank` is the number of axes
    of one control's amplitudes, so any further axes belong to a batch."""

    values: tuple[float, ...]
    rank: int


class Control(Module):
    """Layers of constant parameters, each applied for its duration.

    Build one with `neurons`, `affine`, `random` or `of`. In the shapes, K is the number of layers,
    P the number of neurons in a layer and d the dimension. A layer of zero duration is padding. If
    an optimiser makes a duration negative, that layer runs backwards for its absolute value.
    `control[i:j]` is the control made of some of the layers. Everything can be traced but `prune`
    and `regroup`, whose shapes depend on values.

    Attributes:
        params: The parameters by name, each with a first axis that counts the layers.
        free: The durations as an array that can be trained, or None if they are held. To read them
            in either case, use `durations`.
        field: The vector field, which turns one layer's parameters into a velocity at each point.
        scheme: The map that the control stands for: "ode" for the true flow, or "euler" for one
            Euler step a layer, which is a ResNet.
        held: The durations as static data that no optimiser changes, or None if they are free.
    """

    params: Params
    free: Float[Array, " K"] | None
    field: Field = eqx.field(static=True)
    scheme: Scheme = eqx.field(default="ode", static=True)
    held: Held | None = eqx.field(default=None, static=True)

    @classmethod
    def of(
        cls, field: Field, params: dict[str, Any], durations: Any = None, *, scheme: Scheme = "ode"
    ) -> "Control":
        """A control of any field.

        Args:
            field: The vector field, which is an instance of a subclass of `Field`.
            params: The parameters by name, each with a first axis that counts the layers.
            durations: How long each layer acts: one number for all, or one for each. The default is
                1/K.
            scheme: "ode" for the true flow, or "euler" for one Euler step a layer, which is a
                ResNet.

        Returns:
            The control.
        """
        require_choice(scheme, "the scheme", get_args(Scheme))
        if not isinstance(field, Field):
            raise ReluodeError(f"a field must be a subclass of reluode.Field, not {field!r}")
        arrays = {name: backend(value)[1] for name, value in params.items()}
        field.require_shapes(arrays)
        shape = np.shape(arrays.get(field.amplitude, 0))
        if len(shape) < 2 or 0 in shape or any(v.shape[:1] != shape[:1] for v in arrays.values()):
            raise ReluodeError(
                f"every parameter needs a first axis of K ≥ 1 layers, and {field.amplitude} a "
                f"second one, not { ({name: v.shape for name, v in arrays.items()}) }"
            )
        xp, times = backend(1 / shape[0] if durations is None else durations)
        if times.shape not in ((), shape[:1]):
            raise ReluodeError(f"{shape[0]} layers need {shape[0]} durations, not {times.shape}")
        if xp is np and (times < 0).any():
            raise ReluodeError(f"durations cannot be negative, and one is {times.min()}")
        dtype = jnp.result_type(*arrays.values(), float)
        arrays["durations"] = xp.broadcast_to(times, shape[:1])
        for name, array in arrays.items():
            if not is_traced(array) and not (finite := np.isfinite(array)).all():
                raise ReluodeError(f"{name} is not finite in layer {np.argwhere(~finite)[0, 0]}")
        arrays = {name: jax.device_put(array.astype(dtype)) for name, array in arrays.items()}
        times = arrays.pop("durations")
        return cls(arrays, times, field, scheme)

    @classmethod
    def neurons(
        cls,
        w: Any,
        a: Any,
        b: Any,
        durations: Any = None,
        *,
        activation: ActivationLike = "relu",
        scheme: Scheme = "ode",
        momentum: bool = False,
    ) -> "Control":
        """A control of the neural ODE x′ = Σ_p w_p σ(a_p·x + b_p), with K layers of P neurons.

        For one neuron a layer, the P axis may be left out of all three arrays.

        Args:
            w: The direction and speed with which each neuron moves points, of shape [K, P, d].
            a: The normal of each neuron's hyperplane a·x + b = 0, of shape [K, P, d].
            b: The bias of each neuron, of shape [K, P].
            durations: How long each layer acts: one number for all, or one for each. The default is
                1/K.
            activation: The function σ: "relu", "tanh", "sigmoid", "softplus", a power from "relu^2"
                to "relu^9", an `Activation`, or any elementwise JAX function.
            scheme: "ode" for the true flow, or "euler" for one Euler step a layer, which is a
                ResNet.
            momentum: Whether the sum is the acceleration x″. The state is then (x, x′), of
                dimension 2d.

        Returns:
            The control.
        """
        w, a, b = (backend(array)[1] for array in (w, a, b))
        if w.ndim == a.ndim == 2 and b.ndim == 1:
            w = w[:, None]
            a = a[:, None]
            b = b[:, None]
        field = Momentum(Neurons(activation)) if momentum else Neurons(activation)
        return cls.of(field, {"w": w, "a": a, "b": b}, durations, scheme=scheme)

    @classmethod
    def affine(
        cls, fields: VectorFields, u: Any, durations: Any = None, *, scheme: Scheme = "ode"
    ) -> "Control":
        """A control of the system x′ = V₀(x) + Σ_i uⁱ V_i(x).

        Args:
            fields: The fields V_i, with their drift V₀ if they have one.
            u: The inputs, of shape [K, q]. The drift has no column.
            durations: One number for every layer, or one for each. The default is 1/K.
            scheme: "ode" for the true flow, or "euler" for one Euler step a layer.

        Returns:
            The control.
        """
        if not isinstance(fields, Field):
            raise ReluodeError("wrap a list of functions as VectorFields(functions, m)")
        return cls.of(fields, {"u": u}, durations, scheme=scheme)

    @classmethod
    def random(
        cls,
        key: Key,
        layers: int,
        width: int,
        dimension: int,
        *,
        activation: ActivationLike = "relu",
        scheme: Scheme = "euler",
        horizon: float = 2.0,
        dtype: DTypeLike = float,
    ) -> "Control":
        """Neurons to train from, for data of about unit size.

        The map is nearly the identity, and the hyperplanes are random.

        Args:
            key: A JAX key or an integer, for the random draws.
            layers: The number of layers.
            width: The number of neurons in a layer.
            dimension: The number of coordinates of a point.
            activation: The function σ: "relu", "tanh", "sigmoid", "softplus", a power from "relu^2"
                to "relu^9", an `Activation`, or any elementwise JAX function.
            scheme: "ode" for the true flow, or "euler" for one Euler step a layer, which is a
                ResNet.
            horizon: The total time, which the layers share equally.
            dtype: The type of the parameters. The default is float64 if JAX's x64 mode is on, and
                otherwise float32.

        Returns:
            The control. Its durations are held, unless the horizon is traced.
        """
        for name, count in {"layers": layers, "width": width, "dimension": dimension}.items():
            require_count(count, name)
        require_size(layers * width * dimension, "the control")
        draws = jax.random.normal(as_key(key), (layers, width, 2 * dimension + 1), dtype)
        w = draws[..., :dimension]
        a = draws[..., dimension:-1]
        b = draws[..., -1]
        w = 0.1 * w / math.sqrt(width)
        a = a / math.sqrt(dimension)
        control = cls.neurons(w, a, b, horizon / layers, activation=activation, scheme=scheme)
        if is_traced(horizon):
            return control
        require_positive(horizon, "the horizon")
        return control.replace(free=None, held=Held((float(horizon) / layers,) * layers, 3))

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

    def hold_durations(self) -> "Control":
        """The same control with static durations, which no gradient or optimiser touches."""
        if is_traced(self.durations) or self.durations.ndim != 1:
            raise ReluodeError("durations can be held only for one control, outside any trace")
        return self.replace(
            free=None, held=Held(tuple(self.durations.tolist()), self.amplitudes.ndim)
        )

    def free_durations(self) -> "Control":
        """The same control with its durations as an array, which trains like the parameters."""
        return self if self.held is None else self.replace(durations=jnp.asarray(self.durations))

    def _param(self, name: str) -> Array:
        if name not in self.params:
            raise AttributeError(f"this control has {', '.join(self.params)}, and no {name}")
        return self.params[name]

    @property
    def w(self) -> Float[Array, "K P d"]:
        """The direction and speed with which each neuron moves points."""
        return self._param("w")

    @property
    def a(self) -> Float[Array, "K P d"]:
        """The normal of each neuron's hyperplane a·x + b = 0."""
        return self._param("a")

    @property
    def b(self) -> Float[Array, "K P"]:
        """The bias of each neuron."""
        return self._param("b")

    @property
    def u(self) -> Float[Array, "K q"]:
        """The inputs of a control that was made by `affine`, with a column for each field."""
        return self._param("u")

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

    def replace(self, **changes: Any) -> "Control":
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

    def _like(self, params: dict[str, Numbers], durations: Numbers) -> "Control":
        """A copy with other layers, whose durations are held if these are."""
        copy = self.replace(params=jax.device_put(params), durations=durations)
        if self.held is None or is_traced(durations):
            return copy.replace(durations=jax.device_put(durations))
        return copy.hold_durations()

    def _map(self, function: Callable[..., Numbers], *others: "Control") -> "Control":
        """`function(xp, *arrays)`, applied to each parameter and to the durations."""
        parts = [(control.params, control.durations) for control in (self, *others)]
        return self._like(*jax.tree.map(lambda *x: function(*backend(*x)), *parts))

    def __getitem__(self, layers: slice | ArrayLike | list[int]) -> "Control":
        """The control made of one layer, or of a slice, a mask or a list of them."""
        require_control(self)
        if isinstance(layers, slice):
            return self._map(lambda _, array: array[layers])
        xp, chosen = backend(layers)
        return self._map(
            lambda _, array: (array if xp is np else xp.asarray(array))[chosen.ravel()]
        )

    def concatenate(self, *later: "Control") -> "Control":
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

    def reverse(self) -> "Control":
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

    def rescale(self, horizon: ArrayLike) -> "Control":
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

    def refine(self, pieces: int) -> "Control":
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

    def pad(self, layers: int | None = None, width: int | None = None) -> "Control":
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

    def prune(self, tolerance: float = 0.0) -> "Control":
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

    def regroup(self, width: int) -> "Control":
        """The same map and horizon at another width: commuting neighbours share a layer.

        Two neurons commute if it makes no difference which of them acts first.

        Args:
            width: The number of neurons in a layer of the result.

        Returns:
            The regrouped control.
        """
        from reluode.control.packing import regroup  # That module builds controls.

        regrouped = regroup(self, width)
        return self._like(regrouped.params, regrouped.durations)

    def __getstate__(self) -> tuple[bool, dict[str, Any]]:
        arrays = jax.tree.leaves(self)
        return any(isinstance(v, jax.Array) and v.dtype == np.float64 for v in arrays), vars(self)

    def __setstate__(self, state: tuple[bool, dict[str, Any]]) -> None:
        if state[0]:  # Without x64, JAX has silently rounded the arrays by now.
            require_float64("Unpickling a float64 control")
        vars(self).update(state[1])

    def __repr__(self) -> str:
        arrays = isinstance(self.amplitudes, jax.Array | np.ndarray) and not is_traced(self)
        if not arrays or np.ndim(self.durations) != 1:
            return f"Control({self.field}, {self.scheme}, {self.params}, {self.held or self.free})"
        return (
            f"Control({self.field}, {self.scheme}, layers={self.layers}, width={self.width}, "
            f"dimension={self.dimension}, horizon={self.horizon:.6g})"
        )


def require_control(control: object) -> None:
    if not isinstance(control, Control):
        hint = "; pass its .control" if hasattr(control, "control") else ""
        raise ReluodeError(f"this takes a Control, not a {type(control).__name__}{hint}")
    if control.durations.ndim != 1:
        raise ReluodeError(
            "this is a batch of controls; map over it with jax.vmap, or take one of them by "
            "jax.tree.map(lambda v: v[i], batch)"
        )


def own_precision(control: Control) -> contextlib.AbstractContextManager[object]:
    """A scope in which a float64 control stays float64, even if JAX's default is float32."""
    if control.amplitudes.dtype != np.float64 or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    if not at_top_level():
        require_float64("Tracing a float64 control")
    return jax.enable_x64()


def _scalar(value: Numbers) -> Numbers:
    """A Python number on the host. Under a trace, or for a batch of controls, an array."""
    return value.item() if isinstance(value, np.generic) else value
