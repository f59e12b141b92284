"""The one way to give randomness: a JAX key, or the integer that seeds one."""

import numbers

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError

Key = PRNGKeyArray | Int[Array, ""] | int


def as_key(key: Key) -> PRNGKeyArray:
    """A JAX key, from one of either style or from a seed. It can be traced."""
    if isinstance(key, numbers.Integral):
        require_count(key, "a seed", 0)
        return jax.random.key(int(key))
    if isinstance(key, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return jax.numpy.asarray(key)
        if jax.dtypes.issubdtype(key.dtype, np.integer) and key.shape == ():
            return jax.random.key(key)
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(key)
    raise ReluodeError(f"a key must be one JAX key or a whole number, not {key!r}")


def generator(key: Key) -> np.random.Generator:
    """Random numbers on the host. A seed gives the same ones as the JAX key made from it."""
    if isinstance(key, numbers.Integral):  # This spares a call to the device.
        require_count(key, "a seed", 0)
        return np.random.default_rng(divmod(int(key), 2**32))
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))).tolist())
