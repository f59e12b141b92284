"""Sharing out the commuting neurons of a control among layers of another width."""

import numpy as np

from reluode._base.checks import require_count, require_size
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers
from reluode.control.layers import Layers
from reluode.fields.neural.commutation import commuting_groups, first_coupled_layer, scale_parallel
from reluode.fields.neural.runs import moving_neurons


def regrouped(control: Layers, width: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The parameters and the durations of `Control.regroup`."""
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
        return slots.reshape(len(starts), width, *values.shape[1:])

    w = scale_parallel(w, a, times / duration)
    return {"w": spaced(w), "a": spaced(a), "b": spaced(b)}, np.full(len(starts), duration)
