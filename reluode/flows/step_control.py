"""Choosing a solver's steps so that its accuracy depends on neither units nor rest points."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

Scalar = Float[Array, ""]
# The numbers of all steps and of rejected ones so far, and the state at the layer's start.
Memory = tuple[Int[Array, ""], Int[Array, ""], PyTree]

# Some velocities are mostly rounding, as exp(x) − 1 is near 0, and no step meets the tolerance.
# After this many rejections, steps this short need only meet the tolerance's square root.
PATIENCE = 256
SHORT = 2.0**-10
# Rounding can also hold the steps short without any rejection, as that of sin(x) does near π.
# After this many steps, the rest of the layer may err by so many roundings of the whole state.
CRAWL = 4096
ROUNDINGS = 64


def _largest(tree: PyTree) -> Scalar:
    sizes = (jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.maximum, sizes)


class RelativeControl(diffrax.AbstractAdaptiveStepSizeController):
    """Each coordinate's error is held below `rtol` times its size and times its speed.

    Its size makes a decay to 0 accurate. Its speed, on the layer's unit time, does the same for a
    departure from a rest point elsewhere. The first `absolute` leaves of the state instead get the
    usual tolerance, atol + rtol·size. Only an implicit solver's root finder uses `norm`.
    """

    rtol: float
    atol: float
    absolute: int
    longest: float
    norm: Callable[[PyTree], Scalar] = eqx.field(default=_largest, static=True, kw_only=True)

    def wrap(self, direction: Any) -> "RelativeControl":
        return self

    def init(
        self, terms: Any, t0: Any, t1: Any, y0: PyTree, dt0: Any, *_: Any
    ) -> tuple[Any, Memory]:  # type: ignore[override]
        none = jnp.zeros((), jnp.int32)
        return t0 + dt0, (none, none, jax.lax.stop_gradient(y0))

    def adapt_step_size(  # type: ignore[override]
        self,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        y1: PyTree,
        args: PyTree,
        error: PyTree,
        order: float,
        memory: Memory,
    ) -> tuple[Bool[Array, ""], Scalar, Scalar, bool, Memory, diffrax.RESULTS]:
        t0, t1, y0, y1, error = jax.lax.stop_gradient((t0, t1, y0, y1, error))
        steps, rejections, start = memory
        h = t1 - t0
        info = jnp.finfo(t0.dtype)
        lenient = (rejections > PATIENCE) & (h <= SHORT)
        rtol = jnp.where(lenient, self.rtol**0.5, self.rtol).astype(h.dtype)
        roundings = lenient + (steps > CRAWL) * h * ROUNDINGS
        noise = roundings * info.eps * _largest(y1) + info.tiny

        def excess(i: int, first: Array, before: Array, after: Array, error: Array) -> Array:
            size = jnp.maximum(jnp.abs(before), jnp.abs(after))
            if i < self.absolute:
                return error / (self.atol + self.rtol * size + info.tiny)
            # A coordinate that has decayed far below the rounding of its start is left alone.
            floor = info.eps * (size + self.rtol * jnp.abs(first)) + noise
            return error / (rtol * jnp.minimum(size, jnp.abs(after - before) / h) + floor)

        leaves = zip(*map(jax.tree.leaves, (start, y0, y1, error)), strict=True)
        ratio = _largest([excess(i, *leaf) for i, leaf in enumerate(leaves)])
        finite = jnp.isfinite(_largest((y1, error)))
        # No step across a kink is accurate relative to a coordinate that was 0 before it.
        least = max(self.rtol / 10, 16 * float(info.eps))
        shortest = h <= 1.5 * least
        keep = finite & ((ratio <= 1) | shortest)
        factor = jnp.where(finite, jnp.clip(0.9 * ratio ** (-1 / order), 0.2, 10), 0.2)
        begin = jnp.where(keep, t1, t0)
        end = begin + jnp.clip(h * factor.astype(h.dtype), least, self.longest)
        outcomes = diffrax.RESULTS
        result = outcomes.where(shortest & ~finite, outcomes.nonfinite, outcomes.successful)
        return keep, begin, end, False, (steps + 1, rejections + ~(ratio <= 1), start), result
