"""`Control`, and the ways to make one."""

import contextlib
import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from reluode._backend.kernels import at_top_level
from reluode._base.checks import (
    require_choice,
    require_count,
    require_float64,
    require_positive,
    require_size,
)
from reluode._base.errors import ReluodeError
from reluode._base.floats import backend, is_traced
from reluode._base.keys import Key, as_key
from reluode.control.editing import Editable
from reluode.control.layers import Held, Scheme, require_single
from reluode.fields import ActivationLike, Field, Momentum, Neurons
from reluode.fields.affine.systems import VectorFields


class Control(Editable):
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
    require_single(control)


def own_precision(control: Control) -> contextlib.AbstractContextManager[object]:
    """A scope in which a float64 control stays float64, even if JAX's default is float32."""
    if control.amplitudes.dtype != np.float64 or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    if not at_top_level():
        require_float64("Tracing a float64 control")
    return jax.enable_x64()
