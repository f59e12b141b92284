"""Sums within consecutive groups of a list, in NumPy on known arrays and in JAX under a trace."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reluode._base.floats import Numbers, backend, snap

Entries = Float[Numbers, "n ..."]


class Groups(NamedTuple):
    """For each entry, whether it `starts` a group, and the `first` and `last` entry of its own."""

    starts: Bool[Numbers, " n"]
    first: Int[Numbers, " n"]
    last: Int[Numbers, " n"]

    @classmethod
    def of(cls, starts: Bool[Numbers, " n"]) -> "Groups":
        xp, starts = backend(starts)
        index = xp.arange(len(starts), dtype=np.int32)
        running_max = np.maximum.accumulate if xp is np else jax.lax.cummax
        from_end = running_max(index * xp.roll(starts, -1)[::-1])
        return cls(starts, running_max(index * starts), (len(starts) - 1 - from_end)[::-1])

    def total(self, values: Entries) -> Entries:
        """The sum of each entry's group."""
        xp, values, first = backend(values, self.first)
        totals = xp.zeros_like(values)
        if xp is not np:
            return totals.at[first].add(values, indices_are_sorted=True)[first]
        begins = np.flatnonzero(self.starts)
        totals[begins] = np.add.reduceat(values, begins)
        return totals.take(first, 0)

    def any(self, flags: Bool[Numbers, " n"]) -> Bool[Numbers, " n"]:
        return self.total(flags.astype(np.int32)) > 0

    def previous(self, values: Entries) -> Entries:
        """Each entry's predecessor in its group, or 0."""
        xp, values, starts = backend(values, self.starts)
        return xp.where(_column(starts, values), 0, xp.roll(values, 1, 0))

    def cumsum(self, values: Entries) -> Entries:
        """Running totals that start afresh in each group. Subtracting the total of the earlier
        groups would lose the digits of a small group after a large one."""
        xp, values, first, last = backend(values, self.first, self.last)
        if xp is np:
            totals = values.copy()
            for begin in np.flatnonzero(self.starts & (last > first)):
                group = slice(begin, last[begin] + 1)
                np.cumsum(values[group], 0, out=totals[group])
            return totals

        # This is the scan of Hillis and Steele, in which each pass doubles the reach of the sums.
        def double(state: tuple[Array, Array]) -> tuple[Array, Array]:
            reach, totals = state
            earlier = xp.where(_column(place >= reach, totals), xp.roll(totals, reach, 0), 0)
            return 2 * reach, totals + earlier

        place = xp.arange(len(first)) - first
        longest = place.max() * values.any()
        start = (xp.ones((), place.dtype), values)
        return jax.lax.while_loop(lambda state: state[0] <= longest, double, start)[1]

    def accurate_cumsum(self, *terms: Float[Numbers, "n d"]) -> Float[Numbers, "n d"]:
        """`cumsum` of the summed terms, which may cancel almost entirely. Each is split into a
        coarse part, whose sums are exact, and a small rest."""
        xp = backend(*terms)[0]
        bound = self.total(sum(abs(term) for term in terms))
        coarse = [snap(term, bound) for term in terms]
        rest = sum(term - part for term, part in zip(terms, coarse, strict=True))
        totals = self.cumsum(xp.concatenate([sum(coarse), rest], 1))
        return xp.add(*xp.split(totals, 2, 1))


def _column(flags: Bool[Numbers, " n"], like: Entries) -> Bool[Numbers, "n ..."]:
    return flags.reshape(-1, *(1,) * (like.ndim - 1))
