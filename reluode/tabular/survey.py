"""A table as the fitters read it, and the rows that they hold out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from reluode._base.checks import Points
from reluode._base.scales import Units
from reluode.tabular import copies, outliers
from reluode.tabular.outliers import Squash
from reluode.tabular.rounding import DOUBLE, Precision, without_rounding

Mask = Bool[np.ndarray, " N"]
WildPoints = Literal["filled", "squashed", "kept"]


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
        weighty: The rows with far targets that recur. They outweigh all others in R², so a score
            that lacked them would say nothing about new rows.
        squashes: What brings the remaining far values of the points near the usual ones.
    """

    x: Points
    y: Points
    original: copies.Rows
    filled: Mask
    lone: Mask
    weighty: Mask
    squashes: tuple[Squash, ...]

    @classmethod
    def of(
        cls,
        x: Points,
        y: Points | None = None,
        *,
        classes: Int[np.ndarray, " N"] | None = None,
        precision: Precision = DOUBLE,
        target_precision: Precision = DOUBLE,
        wild_points: WildPoints = "filled",
    ) -> "Survey":
        """The reading of points, with their numerical targets y or their classes, if any.

        A wild cell of the points is "filled" from a nearby row, as it would tilt a fit by least
        squares even from nearby. Labels do not mind that, so it may be "squashed" like other far
        values. With "kept", no value of the table is far.
        """
        x = without_rounding(x, precision)
        y = x[:, :0] if y is None else without_rounding(y, target_precision)
        answers = y if classes is None else classes[:, None]
        original = copies.originals(x, answers, labelled=classes is not None)
        # A copy must not make its cell look common, so each observation is judged once.
        once = np.flatnonzero(original == np.arange(len(x)))
        table = np.hstack([x, y])
        wild = np.zeros(table.shape, bool)
        lone = np.zeros(len(table), bool)
        weighty = np.zeros(len(table), bool)
        squashes: list[Squash] = []
        for j, column in enumerate(table.T if wild_points != "kept" else ()):
            is_target = j >= x.shape[1]
            far = []
            for tier in outliers.tiers(column[once]):
                rows = tier.holds(column)
                if tier.count == 1 and (is_target or wild_points == "filled"):
                    wild[:, j] |= rows
                    lone |= rows
                elif is_target:
                    wild[:, j] |= rows & outliers.are_errors(tier, column[once], x[once])
                    weighty |= rows
                else:
                    far.append(tier)
            squashes += outliers.squashes_of(j, far)

        filled = np.asarray(wild.any(1))
        if filled.any():
            x, y = np.hsplit(_filled(table, wild, x.shape[1], tuple(squashes)), [x.shape[1]])
        # In a short and very wide table, most rows can have a wild cell, and so must be scored.
        lone &= 2 * lone.sum() < len(lone)
        return cls(x, y, original, filled, lone, weighty, tuple(squashes))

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
        if self.lone.any():
            order = order[~self.lone[order]]
            share = min((count + 0.5) / max(len(order), 1), 1)
        if strata is not None:
            order = order[np.argsort(strata[order], kind="stable")]
        held = np.zeros(len(self.original), bool)
        held[order] = np.diff(np.floor(share * np.arange(len(order) + 1))) > 0
        weighty = order[self.weighty[order]]
        if held.any() and not held[weighty].any():
            held[weighty[:1]] = True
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
