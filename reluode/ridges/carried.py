"""The chain that a model carries beside its control, so that no call has to read the neurons.

A model is a pytree, whose arrays an optimiser or `jax.tree.map` may change without telling it. So
the chain comes with a *seal*, a checksum of its own numbers and those that it was read from. It is
used only while they still have that checksum. The neurons always decide what the model does.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from reluode._base.floats import Numbers, backend, is_traced
from reluode.control import Control
from reluode.fields import RELU
from reluode.ridges import long_runs
from reluode.ridges.chain import RidgeChain

# A shorter control is read in about the time that it takes to check a seal and pass a chain.
LEAST_CARRIED = 256
# These are the increment and a multiplier of the generator SplitMix64, which mix a word's bits.
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
HALF_WORD = np.uint64(32)
# A float64 holds this many bits of the checksum exactly, as a fraction between 0 and 1.
SEAL_BITS = 53
DROPPED_BITS = np.uint64(64 - SEAL_BITS)


class Carried(NamedTuple):
    chain: RidgeChain
    seal: Float[Numbers, ""]

    def belongs_to(self, control: Control) -> Bool[Numbers, ""] | bool:
        if not (_is_eligible(control) and all(map(_is_double, jax.tree.leaves(self)))):
            return False
        if np.shape(self.seal) != () or self.chain.normals.shape[1:] != (control.dimension,):
            return False
        _, seal, checksum = backend(self.seal, _checksum(control, self.chain))
        return seal == checksum


@jax.tree_util.register_pytree_node_class
class Carrier:
    """A model's place for its chain. That is read when the model is first used or flattened, so
    that making a model costs nothing. Without a control, the place stays empty."""

    def __init__(self, control: object) -> None:
        self._control = None if is_traced(control) else control

    @functools.cached_property
    def carried(self) -> Carried | None:
        control = self._control
        if not (isinstance(control, Control) and _is_eligible(control)):
            return None
        if control.b.size < LEAST_CARRIED or not long_runs.possible(control):
            return None
        if not control.is_ridge_flow or (chain := long_runs.chain_of(control)) is None:
            return None
        with jax.enable_x64(), jax.ensure_compile_time_eval():
            return jax.device_put(Carried(chain, _checksum(control, chain)))

    def tree_flatten(self) -> tuple[tuple[Carried | None], None]:
        return (self.carried,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Carried | None]) -> "Carrier":
        carrier = cls(None)
        carrier.carried = children[0]
        return carrier


def _is_eligible(control: Control) -> bool:
    """Whether it is one ReLU flow in float64. A narrower seal would too often match by chance."""
    if control.field != RELU or control.scheme != "ode":
        return False
    return all(map(_is_double, control.params.values())) and np.ndim(control.durations) == 1


def _is_double(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == np.float64


def _checksum(control: Control, chain: RidgeChain) -> Float[Numbers, ""]:
    arrays = [control.w, control.a, control.b, control.durations, *jax.tree.leaves(chain)]
    xp, *arrays = backend(*(jax.lax.stop_gradient(arrays) if is_traced(arrays) else arrays))
    sums = []
    begin = 0
    for array in arrays:
        places = xp.arange(begin, begin + array.size, dtype=np.uint64)
        words = xp.asarray(array, np.float64).ravel().view(np.uint64) + places * INCREMENT
        words ^= words >> HALF_WORD
        words *= MULTIPLIER
        words ^= words >> HALF_WORD
        sums.append(words.sum())
        begin += array.size
    return (xp.stack(sums).sum() >> DROPPED_BITS).astype(np.float64) * 2.0**-SEAL_BITS
