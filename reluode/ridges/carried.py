"""The chain that a model carries beside its control, so that no call has to read the neurons.

A model is a pytree, whose arrays an optimiser or `jax.tree.map` may change without telling it. So
the chain comes with a *seal*, a checksum of the numbers that it was read from, and is used only
while the control still has that checksum. The neurons always decide what the model does.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from reluode._backend.kernels import at_top_level
from reluode._base.floats import Numbers, backend, is_traced
from reluode.control import Control
from reluode.fields import RELU
from reluode.ridges import long_runs
from reluode.ridges.chain import RidgeChain

# A shorter control is read in about the time that it takes to check a seal and pass a chain.
LEAST_NEURONS = 256
# These are the increment and a multiplier of the generator SplitMix64, which mix a word's bits.
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
HALF_WORD = np.uint64(32)
# A float64 holds the other 53 bits of the checksum exactly.
DROPPED_BITS = np.uint64(11)


class Carried(NamedTuple):
    chain: RidgeChain
    seal: Float[Numbers, ""]

    def belongs_to(self, control: Control) -> Bool[Numbers, ""] | bool:
        if not (_is_eligible(control) and np.shape(self.seal) == ()):
            return False
        _, seal, checksum = backend(self.seal, _checksum(control))
        return seal.dtype == np.float64 and seal == checksum


def carried_by(control: object, old: Carried | None) -> Carried | None:
    """What a model of this control carries, given what the model that it is copied from did."""
    if is_traced(control, old):
        return old  # A loop must give back a model of the same structure.
    if not (isinstance(control, Control) and _is_eligible(control)):
        return None
    if old is not None and old.belongs_to(control):
        return old
    if control.b.size < LEAST_NEURONS or not long_runs.possible(control):
        return None
    if not control.is_ridge_flow or (chain := long_runs.chain_of(control)) is None:
        return None
    carried = Carried(chain, _checksum(control))
    if not at_top_level():
        return carried
    with jax.enable_x64():
        return jax.device_put(carried)


def _is_eligible(control: Control) -> bool:
    """Whether it is one ReLU flow in float64. A narrower seal would too often match by chance."""
    if control.field != RELU or control.scheme != "ode":
        return False
    double = all(getattr(leaf, "dtype", None) == np.float64 for leaf in control.params.values())
    return double and np.ndim(control.durations) == 1


def _checksum(control: Control) -> Float[Numbers, ""]:
    arrays = [control.w, control.a, control.b, control.durations]
    xp, *arrays = backend(*(jax.lax.stop_gradient(arrays) if is_traced(arrays) else arrays))
    words = xp.concatenate([array.ravel() for array in arrays], dtype=np.float64).view(np.uint64)
    words += xp.arange(len(words), dtype=np.uint64) * INCREMENT
    words ^= words >> HALF_WORD
    words *= MULTIPLIER
    words ^= words >> HALF_WORD
    return (words.sum() >> DROPPED_BITS).astype(np.float64)
