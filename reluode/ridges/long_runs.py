"""Whether a control's runs of neurons are long enough for ridge maps to beat its single layers.

Every function takes ReLU layers whose closed form holds.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from reluode._base.floats import Numbers, is_traced
from reluode.control import Control
from reluode.fields.neural.runs import moving_neurons
from reluode.ridges.chain import RidgeChain
from reluode.ridges.reading import GroupedNeurons

# A search costs about as much as this many layers, so a map must stand for so many on average.
LEAST_MEAN_RUN = 4
# With fewer neurons than this, reading them costs more than any search saves.
LEAST_NEURONS = 16


def possible(control: Control) -> bool:
    """False for the usual control, whose layers each have a normal of their own. It is quick."""
    if control.b.size < LEAST_NEURONS:
        return False
    if is_traced(control):
        return True
    normals = np.abs(np.asarray(control.a)[:, 0])
    turns = np.count_nonzero((normals[1:] != normals[:-1]).any(1))
    return LEAST_MEAN_RUN * int(turns) <= control.b.size


def is_long(reading: GroupedNeurons) -> Bool[Numbers, ""]:
    return (reading.count > 0) & (LEAST_MEAN_RUN * reading.count <= reading.moving.sum())


def read(control: Control) -> GroupedNeurons | None:
    """The reading of known neurons, in float64, or None if none of them moves anything."""
    neurons = moving_neurons(control.params, control.durations)
    if not len(neurons[0]):
        return None
    return GroupedNeurons.of(*(array.astype(np.float64, copy=False) for array in neurons))


def chain_of(control: Control) -> RidgeChain | None:
    """The chain of a known control, if its runs are long."""
    reading = read(control)
    return reading.chain() if reading and is_long(reading) else None


def traced_reading(control: Control) -> GroupedNeurons:
    """The reading of traced neurons, which has no derivative."""
    arrays = jax.tree.map(jnp.asarray, (control.params, control.durations))
    return GroupedNeurons.of(*moving_neurons(*jax.lax.stop_gradient(arrays)))


def padded_chain(reading: GroupedNeurons) -> tuple[RidgeChain, Int[Array, ""]]:
    """The chain of a traced reading, and how many of its maps to follow, or 0 unless it is long."""
    return reading.chain(len(reading.w) // LEAST_MEAN_RUN), reading.count * is_long(reading)
