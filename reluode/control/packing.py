"""Packing a list of neurons into layers."""

import jax
from jaxtyping import Float, Int

from reluode._base.floats import Numbers, backend
from reluode.control.control import Control
from reluode.fields import RELU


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
