"""Packing a list of neurons into layers."""

import jax
import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import require_count, require_size
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend
from reluode.control.control import Control
from reluode.fields import RELU
from reluode.fields.neural.commutation import commuting_groups, first_coupled_layer, scale_parallel
from reluode.fields.neural.ridges import moving_neurons


def pack(
    w: Float[Numbers, "n d"],
    a: Float[Numbers, "*n d"],
    b: Float[Numbers, " n"],
    width: int,
    duration: Float[Numbers, ""],
    count: Int[Numbers, ""] | None = None,
) -> Control:
    """The ReLU control of these neurons, in order, `width` to a layer of the given duration.

    They may share one normal `a`. Only the first `count` act, and layers past them are padding,
    so that the shapes stay fixed under a trace.
    """
    xp, w, a, b, duration, count = backend(w, a, b, duration, len(w) if count is None else count)
    layers = -(-len(w) // width)

    def grouped(values: Numbers) -> Numbers:
        rest = values.shape[1:]
        live = (xp.arange(len(w)) < count).reshape(-1, *(1,) * len(rest))
        padding = [(0, layers * width - len(w))] + [(0, 0)] * len(rest)
        return xp.pad(xp.where(live, values, 0), padding).reshape(layers, width, *rest)

    params = {"w": grouped(w), "a": grouped(xp.broadcast_to(a, w.shape)), "b": grouped(b)}
    durations = xp.where(xp.arange(layers) * width < xp.maximum(count, 1), duration, 0)
    return Control(jax.device_put(params), jax.device_put(durations.astype(w.dtype)), RELU)


def regroup(control: Control, width: int) -> Control:
    require_count(width, "the width")
    if control.field.sigma is None or not control.field.driftless:
        raise ReluodeError("only a control of neurons without momentum can be regrouped")
    layer = first_coupled_layer(control.w, control.a, control.durations)
    if layer < len(control.durations):
        raise ReluodeError(f"the neurons of layer {layer} do not commute, so cannot regroup")
    w, a, b, times = moving_neurons(control.params, control.durations)
    starts = commuting_groups(w, a, width) if len(w) else np.zeros(1, int)
    require_size(len(starts) * width * control.dimension, "the regrouped control")
    duration = w.dtype.type(control.horizon / len(starts))
    index = np.arange(len(w))
    group = np.searchsorted(starts, index, side="right") - 1

    def spaced(values: Numbers) -> np.ndarray:
        """Idle neurons fill up each group, so that the next one begins a layer."""
        slots = np.zeros((len(starts) * width, *values.shape[1:]), values.dtype)
        slots[group * width + index - starts[group]] = values
        return slots

    w = scale_parallel(w, a, times / duration)
    packed = pack(spaced(w), spaced(a), spaced(b), width, duration)
    return packed.replace(field=control.field, scheme=control.scheme)
