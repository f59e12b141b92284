"""A table as the fitters read it, and the rows that they hold out."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from reluode._base.checks import Points
from reluode._base.scales import Units
from reluode.tabular import copies, outliers
from reluode.tabular.outliers import Squash
from reluode.tabular.rounding import SAVED_PRECISION, Precision, without_rounding

Mask = Bool[np.ndarray, " N"]


@dataclass(frozen=True, eq=False)
class Survey:
    """What is decided about a table before anything is fitted to it. No row is dropped.

    Attributes:
        x: The points, in which values that differ by rounding are equal, so that a constant column
            is exactly constant. Each wild cell holds the value of a nearby row.
        y: The targets in the same way, with no columns if there are none. Far targets that are
            errors count as wild.
        original: For each row, the first row of the same observation.
        filled: The rows in which a cell was replaced.
        lone: Those whose cell is the only one of its kind. They say nothing about new rows, so no
            score counts them.
        squashes: What brings the remaining far values of the points near the usual ones.
    """

    x: Points
    y: Points
    original: copies.Rows
    filled: Mask
    lone: Mask
    squashes: tuple[Squash, ...]

    @classmethod
    def of(
        cls,
        x: Points,
        y: Points | None = None,
        *,
        classes: Int[np.ndarray, " N"] | None = None,
        precision: Precision = SAVED_PRECISION,
        target_precision: Precision = SAVED_PRECISION,
        tame: bool = True,
    ) -> "Survey":
        """The reading of points, with their numerical targets y or their classes, if any.
        Unless it is to `tame` them, it takes far values as they are."""
        x = without_rounding(x, precision)
        y = x[:, :0] if y is None else without_rounding(y, target_precision)
        answers = y if classes is None else classes[:, None].astype(float)
        original = copies.originals(x, answers)
        table = np.hstack([x, y])
        # A copy must not make its cell look common, so each observation is judged once.
        once = _once(original, np.hstack([x, answers]))

        wild = np.zeros(table.shape, bool)
        lone = np.zeros(len(table), bool)
        squashes = {}
        for j, column in enumerate(table.T if tame else ()):
            for tier in outliers.tiers(column[once]):
                if tier.count == 1:
                    wild[:, j] |= tier.holds(column)
                    lone |= tier.holds(column)
                elif j < x.shape[1]:
                    squashes[j, tier.side] = Squash.of(j, tier)
                elif outliers.are_errors(tier, column[once], x[once]):
                    wild[:, j] |= tier.holds(column)

        filled = np.asarray(wild.any(1))
        found = tuple(squashes.values())
        if filled.any():
            x, y = np.hsplit(_filled(table, wild, x.shape[1], found), [x.shape[1]])
        # In a short and very wide table, most rows can have a wild cell, and so must be scored.
        return cls(x, y, original, filled, lone & (2 * lone.sum() < len(lone)), found)

    @property
    def is_original(self) -> Mask:
        """The first row of each observation."""
        return self.original == np.arange(len(self.original))

    @property
    def near(self) -> Points:
        """The points after their squashes."""
        return outliers.squashed(self.x, self.squashes)

    def held_out(
        self, share: float, rng: np.random.Generator, strata: np.ndarray | None = None
    ) -> Mask:
        """A random share of the observations, with their copies, taken evenly from the strata."""
        order = rng.permutation(np.flatnonzero(self.is_original))
        # A lone row's turn passes to a row that can be scored, so that the count stays the same.
        count = int(share * len(order))
        scored = np.bincount(self.original, self.lone)[order] == 0
        if not scored.all():
            order = order[scored]
            share = min((count + 0.5) / max(len(order), 1), 1)
        if strata is not None:
            order = order[np.argsort(strata[order], kind="stable")]
        held = np.zeros(len(self.original), bool)
        held[order] = np.diff(np.floor(share * np.arange(len(order) + 1))) > 0
        return held[self.original]


def _filled(
    table: Points, wild: Bool[np.ndarray, "N columns"], d: int, squashes: tuple[Squash, ...]
) -> Points:
    """The table with each wild cell taken from the row that is nearest in the first d columns."""
    usual = table[wild.argmin(0), np.arange(table.shape[1])]
    table = np.where(wild, usual, table)
    near = outliers.squashed(table[:, :d], squashes)
    rows = np.flatnonzero(wild.any(1))
    donors = outliers.donors(Units.of(near).standard(near), wild[:, :d], rows)
    table[rows] = np.where(wild[rows], table[donors], table[rows])
    return table


def _once(original: copies.Rows, table: Points) -> Mask | slice:
    """The rows that are no exact copy of their original."""
    first = original == np.arange(len(original))
    return slice(None) if first.all() else first | (table != table[original]).any(1)
