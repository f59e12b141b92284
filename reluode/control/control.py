"""The piecewise-constant control that constructions, training, steering and files share."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.checks import require_choice, require_count, require_positive, require_size
from reluode._base.errors import ReluodeError
from reluode._base.floats import backend, is_traced, safe_norm
from reluode.fields import Activation, Field, Momentum, Neurons, Params
from reluode.fields.commutation import commuting_groups, first_coupled_layer, scale_parallel
from reluode.fields.systems import VectorFields

Scheme = Literal["ode", "euler"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Control:
    """Layers of constant parameters, each held for its duration: a JAX pytree.

    Build one with `Control.neurons` or `Control.affine`. `scheme` says which map it stands for: the
    true flow ("ode") or one Euler step a layer ("euler"), which is a ResNet. A layer of zero
    duration is padding. Everything but `prune` and `regroup`, whose shapes depend on values, can be
    traced.
    """

    params: Params
    durations: Float[Array, " K"]
    field: Field = dataclasses.field(metadata={"static": True})
    scheme: Scheme = dataclasses.field(default="ode", metadata={"static": True})

    @classmethod
    def neurons(
        cls,
        w: Any,
        a: Any,
        b: Any,
        durations: Any = None,
        *,
        activation: str | Activation = "relu",
        scheme: Scheme = "ode",
        momentum: bool = False,
    ) -> "Control":
        """x′ = Σ_p w_p σ(a_p·x + b_p), from w, a [K, P, d] and b [K, P].

        Width 1 may leave out the P axis. `durations` is one number for every layer or one for
        each; by default the layers share a horizon of 1. With `momentum` the sum is x″, and
        the state is (x, x′).
        """
        w, a, b = (backend(array)[1] for array in (w, a, b))
        if w.ndim == a.ndim == 2 and b.ndim == 1:
            w, a, b = w[:, None], a[:, None], b[:, None]
        if w.ndim != 3 or a.shape != w.shape or b.shape != w.shape[:2] or 0 in w.shape:
            raise ReluodeError(
                "w and a must have shape [K, P, d] and b shape [K, P], with K, P, d ≥ 1, "
                f"not {w.shape}, {a.shape} and {b.shape}"
            )
        force = Neurons(activation)
        return _checked(
            {"w": w, "a": a, "b": b}, durations, Momentum(force) if momentum else force, scheme
        )

    @classmethod
    def affine(
        cls, fields: VectorFields, u: Any, durations: Any = None, *, scheme: Scheme = "ode"
    ) -> "Control":
        """x′ = Σ_i uⁱ V_i(x), from u [K, q]. By default the layers share a horizon of 1."""
        if not isinstance(fields, VectorFields):
            raise ReluodeError("wrap a list of functions as VectorFields(functions, m)")
        u = backend(u)[1]
        if u.ndim != 2 or u.shape[1] != len(fields) or not len(u):
            raise ReluodeError(f"u must have shape [K, {len(fields)}] with K ≥ 1, not {u.shape}")
        return _checked({"u": u}, durations, fields, scheme)

    def _param(self, name: str) -> Array:
        if name not in self.params:
            raise AttributeError(f"this control has {', '.join(self.params)}, and no {name}")
        return self.params[name]

    @property
    def w(self) -> Float[Array, "K P d"]:
        return self._param("w")

    @property
    def a(self) -> Float[Array, "K P d"]:
        return self._param("a")

    @property
    def b(self) -> Float[Array, "K P"]:
        return self._param("b")

    @property
    def u(self) -> Float[Array, "K q"]:
        return self._param("u")

    @property
    def amplitudes(self) -> Array:
        """The parameter in which the field is linear, and that the costs measure."""
        return self.params[self.field.amplitude]

    @property
    def dimension(self) -> int:
        return self.field.dimension(self.params)

    @property
    def width(self) -> int:
        return self.amplitudes.shape[self.durations.ndim]

    @property
    def horizon(self) -> Any:
        return _scalar(backend(self.durations)[1].sum(-1))

    @property
    def layers(self) -> Any:
        """The number of layers, without padding."""
        return _scalar((backend(self.durations)[1] > 0).sum(-1))

    @property
    def switches(self) -> Any:
        """The number of times at which the control really changes."""
        if self.durations.ndim > 1:
            return jax.vmap(lambda control: control.switches)(self)
        xp, durations, amplitudes, *params = backend(
            self.durations, self.amplitudes, *self.params.values()
        )
        order = xp.argsort(durations <= 0, stable=True)
        # A neuron with w = 0 is off, whatever its hyperplane.
        on = (amplitudes != 0).reshape(*amplitudes.shape[:2], -1).any(-1, keepdims=True)
        changed = xp.zeros(len(order) - 1, bool)
        for param in params:
            values = xp.where(on, param.reshape(*param.shape[:2], -1), 0)[order]
            changed = changed | (values[1:] != values[:-1]).any((1, 2))
        return _scalar((changed & (durations[order][1:] > 0)).sum())

    def _speeds(self) -> tuple[Any, Any, Any]:
        xp, durations, amplitudes = backend(self.durations, self.amplitudes)
        return xp, durations, amplitudes.reshape(*durations.shape, -1)

    @property
    def sup_cost(self) -> Any:
        """sup |w|, where |w| is the Euclidean norm of all of a layer's amplitudes."""
        xp, durations, w = self._speeds()
        return _scalar(xp.where(durations > 0, safe_norm(w, -1), 0).max(-1))

    @property
    def l1_cost(self) -> Any:
        """∫ |w| dt."""
        _, durations, w = self._speeds()
        return _scalar((durations * safe_norm(w, -1)).sum(-1))

    @property
    def l2_cost(self) -> Any:
        """∫ |w|² dt."""
        _, durations, w = self._speeds()
        return _scalar((durations * (w * w).sum(-1)).sum(-1))

    def replace(self, **changes: Any) -> "Control":
        """A copy with other `params`, `durations`, `field` or `scheme`."""
        return dataclasses.replace(self, **changes)

    def _with_amplitudes(self, amplitudes: Any, durations: Any) -> "Control":
        params = {**self.params, self.field.amplitude: jax.device_put(amplitudes)}
        return self.replace(params=params, durations=jax.device_put(durations))

    def _map(self, function: Any, *others: "Control") -> "Control":
        return jax.tree.map(lambda *x: jax.device_put(function(*backend(*x))), self, *others)

    def __getitem__(self, layers: slice | np.ndarray) -> "Control":
        """The control made of a slice, a mask or a list of the layers."""
        if isinstance(layers, int):
            layers = np.array([layers])
        return self._map(lambda _, array: array[layers])

    def concatenate(self, *later: "Control") -> "Control":
        """This control followed by the others. Narrower ones are padded with idle neurons."""
        parts = (self, *later)
        kinds = {(str(part.field), part.scheme, part.dimension): 0 for part in parts}
        if len(kinds) > 1 or any(part.field != self.field for part in later):
            raise ReluodeError(
                f"only controls of one field, scheme and dimension concatenate, not {list(kinds)}"
            )
        width = max(part.width for part in parts)
        first, *rest = (part.pad(width=width) for part in parts)
        return first._map(lambda xp, *arrays: xp.concatenate(arrays), *rest)

    def _require_driftless(self, action: str) -> None:
        if isinstance(self.field, Momentum):
            raise ReluodeError(
                f"points with momentum move on their own, so to {action} changes the map"
            )

    def reverse(self) -> "Control":
        """The control whose flow is the inverse of this one's."""
        self._require_driftless("reverse the control")
        if self.scheme == "euler":
            raise ReluodeError(
                "reversing time does not invert Euler steps; "
                'control.replace(scheme="ode").reverse() inverts the flow'
            )
        backwards = self[::-1]
        return backwards._with_amplitudes(-backend(backwards.amplitudes)[1], backwards.durations)

    def rescale(self, horizon: Any) -> "Control":
        """The same map in another total time."""
        self._require_driftless("rescale time")
        if not is_traced(horizon, self.durations):
            require_positive(horizon, "the horizon")
            require_positive(self.horizon, "the control's own horizon")
        xp, durations, w, horizon = backend(self.durations, self.amplitudes, horizon)
        stretch = (horizon / durations.sum()).astype(w.dtype)
        if isinstance(self.field, Neurons) and xp is np and not is_traced(self.a):
            w = scale_parallel(w, np.asarray(self.a), 1 / stretch)
        else:
            w = w / stretch
        return self._with_amplitudes(w, durations * stretch)

    def refine(self, pieces: int) -> "Control":
        """Each layer cut into equal pieces: the same flow, and a finer Euler scheme."""
        require_count(pieces, "the number of pieces")
        require_size(pieces * self.amplitudes.size, "the refined control")
        fine = self._map(lambda xp, array: xp.repeat(array, pieces, axis=0))
        return fine._with_amplitudes(fine.amplitudes, backend(fine.durations)[1] / pieces)

    def pad(self, layers: int | None = None, width: int | None = None) -> "Control":
        """Grow to a given shape with layers of zero duration and idle neurons."""
        shape = (len(self.durations), self.width)
        layers, width = shape[0] if layers is None else layers, shape[1] if width is None else width
        require_count(layers, "the padded number of layers", shape[0])
        require_count(width, "the padded width", shape[1])
        if width != self.width and not isinstance(self.field, Neurons):
            raise ReluodeError("only a control of neurons can be widened")
        require_size(layers * width * self.amplitudes.size / np.prod(shape), "the padded control")
        extra = [(0, layers - shape[0]), (0, width - shape[1]), (0, 0)]
        return self._map(lambda xp, array: xp.pad(array, extra[: array.ndim]))

    def prune(self, tolerance: float = 0.0) -> "Control":
        """Drop padding and layers with |w|·duration ≤ tolerance, and join equal neighbours.

        The horizon shrinks by the time that the dropped layers took. Equal Euler steps stay
        apart, since one long step is another map.
        """
        self._require_driftless("drop layers")
        _, durations, w = self._speeds()
        kept = durations * safe_norm(w, -1) > tolerance
        if not kept.any():
            return self._idle()
        control = self[kept]
        if self.scheme == "euler":
            return control
        rows = np.hstack([np.asarray(p).reshape(kept.sum(), -1) for p in control.params.values()])
        starts = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]).any(1)))
        joined = control[starts]
        return joined._with_amplitudes(joined.amplitudes, np.add.reduceat(durations[kept], starts))

    def _idle(self) -> "Control":
        _, durations, w = backend(self.durations, self.amplitudes)
        return self[:1]._with_amplitudes(np.zeros_like(w[:1]), durations.sum(keepdims=True))

    def moving_neurons(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """(w, a, b, duration) of the neurons that move something, in order, on the host."""
        w, a, b, durations = (np.asarray(x) for x in (self.w, self.a, self.b, self.durations))
        layer, neuron = np.nonzero((w != 0).any(-1) & (durations != 0)[:, None])
        return w[layer, neuron], a[layer, neuron], b[layer, neuron], durations[layer]

    def coupled_layer(self) -> int | None:
        """The first layer whose neurons do not commute (a_i·w_j ≠ 0), or None."""
        return first_coupled_layer(*(np.asarray(x) for x in (self.w, self.a, self.durations)))

    def regroup(self, width: int) -> "Control":
        """The same map and horizon at another width: commuting neighbours share a layer."""
        require_count(width, "the width")
        if not isinstance(self.field, Neurons):
            raise ReluodeError("only a control of neurons can be regrouped")
        if (layer := self.coupled_layer()) is not None:
            raise ReluodeError(f"the neurons of layer {layer} do not commute, so cannot regroup")
        w, a, b, times = self.moving_neurons()
        if not len(w):
            return self._idle()._map(lambda _, x: x[:, :1] if x.ndim > 1 else x).pad(width=width)
        starts = commuting_groups(w, a, width)
        require_size(len(starts) * width * self.dimension, "the regrouped control")
        group = np.searchsorted(starts, np.arange(len(w)), side="right") - 1
        duration = w.dtype.type(self.horizon / len(starts))
        params = {}
        for name, values in {"w": scale_parallel(w, a, times / duration), "a": a, "b": b}.items():
            packed = np.zeros((len(starts), width, *values.shape[1:]), values.dtype)
            packed[group, np.arange(len(w)) - starts[group]] = values
            params[name] = jax.device_put(packed)
        return self.replace(params=params, durations=jax.device_put(np.full(len(starts), duration)))

    def __repr__(self) -> str:
        if not isinstance(self.durations, jax.Array) or is_traced(self) or self.durations.ndim != 1:
            return f"Control({self.field}, {self.scheme}, {self.params}, {self.durations})"
        return (
            f"Control({self.field}, {self.scheme}, layers={self.layers}, width={self.width}, "
            f"dimension={self.dimension}, horizon={self.horizon:.6g})"
        )


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _checked(params: dict[str, Any], durations: Any, field: Field, scheme: Scheme) -> Control:
    """A control of one floating dtype, validated as far as its values are known."""
    require_choice(scheme, "the scheme", ("ode", "euler"))
    count = len(params[field.amplitude])
    xp, durations = backend(1 / count if durations is None else durations)
    if durations.shape not in ((), (count,)):
        raise ReluodeError(f"{count} layers need {count} durations, not shape {durations.shape}")
    dtype = jnp.result_type(*params.values(), float)
    arrays = {**params, "durations": xp.broadcast_to(durations, (count,))}
    for name, array in arrays.items():
        if not is_traced(array) and not np.isfinite(array).all():
            raise ReluodeError(
                f"{name} is not finite in layer {np.argwhere(~np.isfinite(array))[0, 0]}"
            )
    if xp is np and (durations < 0).any():
        raise ReluodeError(f"durations cannot be negative, and one is {durations.min()}")
    arrays = {name: jax.device_put(array.astype(dtype)) for name, array in arrays.items()}
    times = arrays.pop("durations")
    return Control(arrays, times, field, scheme)
