"""Brackets by plain nested `jax.jacfwd`, which needs nothing of a function but its derivatives.

Every bracket [V_i, [V_j, …]] is formed, and each length costs several times the last.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.checks import Points
from reluode.fields.affine.systems import VectorFields
from reluode.lie.numerical.growth import Level, Source, require_finite
from reluode.lie.numerical.rounding import jacobian_and_value, noise, rounding_size
from reluode.lie.numerical.twins import SHAKE, shaken
from reluode.lie.words import Word

MAX_ENTRIES = 2e7  # The innermost derivatives of one length may hold this many numbers.
LONGEST = 7  # Longer brackets compile so slowly that they must be asked for.


@dataclass
class NestedJacobians(Source):
    fields: VectorFields
    points: Points

    def depths(self, greatest: int, max_length: int) -> Iterator[int]:
        yield max_length

    def levels(self, depth: int) -> Iterator[Level]:
        q = len(self.fields)
        m = self.fields.m
        for length in range(1, depth + 1):
            # Each further letter multiplies the words by q, and adds m derivatives to each value.
            entries = q * ((m + 1) * q) ** (length - 1) * self.points.size
            if length > 1 and entries > MAX_ENTRIES:
                return
            twins = np.asarray(_twins(self.fields, self.points, length))
            require_finite(np.isfinite(twins).all((1, 2, 3)))
            words: list[Word] = list(itertools.product(range(q), repeat=length))
            yield words, twins.transpose(2, 0, 1, 3).reshape(-1, len(words), 2)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _twins(fields: VectorFields, points: Array, length: int) -> Float[Array, "N words m 2"]:
    """The brackets of one length, and those of slightly shaken fields at shaken points."""
    q = len(fields)
    m = fields.m
    reach = jnp.maximum(jnp.abs(points).max(), 1)

    def at(point: Array, shake: Array, waves: Array) -> Array:
        slopes = jnp.abs(jax.jacfwd(fields.values)(point)).max(2)
        sizes = jnp.abs(fields.values(point)) + reach * slopes
        bulk = jnp.maximum(sizes, rounding_size(fields.values, point, reach)).max(1, keepdims=True)

        def letters(x: Array) -> Array:
            # A sine has derivatives of every order, so it shakes the whole series of a field.
            ripple = jnp.sin(waves[..., 0] + waves[..., 1:] @ ((x - point) / reach))
            return fields.values(x) + shake * bulk * ripple

        def brackets(x: Array, n: int) -> Array:
            if n == 1:
                return letters(x)
            dv, v = jacobian_and_value(letters, x)
            dw, w = jacobian_and_value(lambda z: brackets(z, n - 1), x)
            # Shaking one of the two terms exposes the rounding that is left where they cancel.
            first = (1 + shake) * jnp.einsum("wab,vb->vwa", dw, v)
            return (first - jnp.einsum("vab,wb->vwa", dv, w)).reshape(-1, m)

        return brackets(point, length)

    pairs = jnp.stack([points, shaken(points)], 1)
    shakes = jnp.array([0, SHAKE])
    waves = jnp.asarray(noise((len(points), q, m, m + 1)))  # Each has a phase and a wave vector.
    at_both = jax.vmap(at, (0, 0, None), -1)
    return jax.vmap(at_both, (0, None, 0))(pairs, shakes, waves)
