"""Choosing the columns of a table that hold a command's points and labels."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reluode._base.checks import Points
from reluode._base.columns import Names, numbered
from reluode._base.errors import ReluodeError, RowError
from reluode._base.labels import classes_of
from reluode.cli.terminal import note
from reluode.io.tables import Column, Table
from reluode.models.base import Map
from reluode.models.regressor import Regressor

IDENTIFIER = re.compile(r"(?i:(.*[ _.])?id|index|idx|row|no\.|nr\.?|#)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Input:
    """A table, with what `--columns` and `--label` say about it."""

    table: Table
    columns: str | None
    label: str | None

    def lines(self, rows: Iterable[int]) -> list[int]:
        return self.table.lines[list(rows)].tolist()

    def coordinates(self, *labels: int) -> list[int]:
        """The coordinate columns of new data: those listed, or all but the labels or targets."""
        table = self.table
        positions = self._listed(*labels)
        fix = "choose the coordinates with --columns"
        for j in positions if self.columns is None and len(positions) > 1 else ():
            cells = table.cells[j]
            column = f"{table.source}: {table.describe(j)}"
            name = table.names[j] if table.names else ""
            if IDENTIFIER.fullmatch(name) and len(set(cells)) == len(cells):
                raise ReluodeError(f"{column} identifies the rows; {fix}")
            # Under another name, a count may be a real coordinate, such as a time step.
            begins = len(cells) > 4 and str(cells[0]) in ("0", "1", "0.0", "1.0")
            if begins and (np.diff(table.values(j)) == 1).all():
                note(f"warning: {column} counts the rows; if it is no coordinate, {fix}")
        return positions

    def labelled(self, model: Map | None = None) -> tuple[Points, Column, dict[str, Any]]:
        """The points, in the model's coordinates if there is one, their labels, and the columns'
        names as a classifier keeps them."""
        table = self.table
        if model is None:
            j = self._last_as_label() if self.label is None else table.position(self.label)
            positions = self.coordinates(j)
        else:
            positions, found = self._columns_for(model)
            if found is None:
                raise ReluodeError(f"{table.source} lacks the column of labels; name it by --label")
            j = found
        x = table.points(positions)
        y = table.labels(j)
        count = len(np.unique(y))
        if model is None and self.label is None and (count == 1 or count > max(5, len(y) / 2)):
            note(
                f"warning: the last column has {count} distinct values in {len(y)} rows; "
                "if it is not the label, name that with --label"
            )
        columns = self._names(positions) if model is None else model.columns
        return x, y, {"columns": columns, "label_column": (self._names([j]) or [None])[0]}

    def frame(self, positions: list[int]) -> Any:
        """These columns, as a data frame if they have names, so that refusals can use those."""
        import pandas as pd

        points = self.table.points(positions)
        names = self._names(positions)
        return pd.DataFrame(points, columns=list(names)) if names else points

    def measured(self, model: Regressor | None = None) -> tuple[Points, np.ndarray, dict[str, Any]]:
        """`labelled` for a regression, whose targets are numbers. One target gives a vector."""
        table = self.table
        targets = self.target_positions(model)
        if not targets:
            raise ReluodeError(f"{table.source} lacks the targets' columns; name them by --label")
        positions = self.coordinates(*targets) if model is None else self._matched(model, *targets)
        if not positions:
            raise ReluodeError(f"{table.source} has no column left for the coordinates")
        for j in targets:
            if not any(map(str.isdecimal, "".join(map(str, table.cells[j][:100])))):
                raise ReluodeError(
                    f"{table.source}: the target, {table.describe(j)}, holds no numbers; name "
                    "another with --label, or use classify to predict labels"
                )
        # The columns are read together, so that all of them show the decimal mark.
        x, y = np.hsplit(table.points(positions + targets), [len(positions)])
        names = {"columns": self._names(positions), "target_columns": self._names(targets)}
        return x, y[:, 0] if len(targets) == 1 else y, names

    def target_positions(self, model: Regressor | None) -> list[int]:
        """The columns of a regression's targets: those that `--label` or the model names, or else
        the last ones. A table of new points has none."""
        table, width = self.table, len(self.table.cells)
        if self.label is not None:
            whole = table.find(self.label) is not None  # A name may itself hold a comma.
            names = [self.label] if whole else next(csv.reader([self.label]), [""])
            return list(dict.fromkeys(map(table.position, names)))
        if model is None:
            return [width - 1]
        found = [table.find(name) for name in model.target_columns or ()]
        if found and None not in found:
            return [j for j in found if j is not None]
        by_position = self.columns is None and not self._by_name(model)
        fits = by_position and width == model.features + model.offset.size
        return list(range(model.features, width)) if fits else []

    def has_labels(self, model: Map) -> bool:
        return bool(getattr(model, "labels", ())) and self._columns_for(model)[1] is not None

    def paired(
        self, targets: "Input", model: Map | None = None
    ) -> tuple[Points, Points, Names | None]:
        """These sources, in the model's coordinates if there is one, their targets and their names.
        The columns correspond by name, or by position if no name says otherwise."""
        left = self.coordinates() if model is None else self._matched(model, None)
        right = targets.coordinates()
        names = self._names(left)
        found = [targets.table.find(name) for name in names or ()]
        if names and None not in found and len(set(found)) == len(found):
            right = [targets.table.position(name) for name in names]
        elif any(j not in (None, k) for j, k in zip(found, right, strict=False)):
            raise ReluodeError(
                f"the columns of {self.table.source} and {targets.table.source} match neither by "
                "name nor by position"
            )
        return self.table.points(left), targets.table.points(right), names

    def points_for(self, model: Map) -> Points:
        """The points in the model's coordinates, without any labels beside them."""
        if isinstance(model, Regressor):
            return self.table.points(self._matched(model, *self.target_positions(model)))
        last = len(self.table.cells) - 1
        labels = getattr(model, "labels", ())
        label = last if labels and self._has_one_more(model) else None
        if self.label is not None:
            label = self.table.position(self.label)
        elif label is not None:
            # Without names, the extra column could be an index in front as well as labels behind.
            try:
                classes_of(self.table.labels(last), len(self.table.lines), labels)
            except RowError:
                label = None
        return self.table.points(self._matched(model, label))

    def _columns_for(self, model: Map) -> tuple[list[int], int | None]:
        """The model's coordinates, and the column of labels if there is one: that which `--label`
        or the model names, or if neither names one, the last that is no coordinate."""
        table, saved = self.table, self.table.names and getattr(model, "label_column", None)
        if self.label is not None:
            j: int | None = table.position(self.label)
        else:
            j = table.find(saved) if saved else None
        if j is None and self._has_one_more(model):
            j = len(table.cells) - 1
        positions = self._matched(model, j)
        rest = [k for k in range(len(table.cells)) if k not in positions]
        # A sole other column may be the labels under a new name.
        return positions, rest[-1] if j is None and rest and (not saved or len(rest) == 1) else j

    def _listed(self, *labels: int | None) -> list[int]:
        if self.columns is None:
            return [j for j in range(len(self.table.cells)) if j not in labels]
        return self._positions(next(csv.reader([self.columns])), *labels)

    def _positions(self, names: Iterable[str], *labels: int | None) -> list[int]:
        positions = [self.table.position(name) for name in names]
        if set(labels) & set(positions) or len(set(positions)) < len(positions):
            raise ReluodeError("the coordinate columns include the label, or one column twice")
        return positions

    def _by_name(self, model: Map) -> bool:
        """Whether both sides name their columns. Names 0, 1, … count only if the other has them."""
        ours = self.table.names
        theirs = model.columns
        if self.columns is not None or not ours or not theirs:
            return False
        return bool(set(ours) & set(theirs)) or not (numbered(ours) or numbered(theirs))

    def _has_one_more(self, model: Map) -> bool:
        """Whether the columns go by position, and there is one more than the model takes."""
        by_position = self.columns is None and not self._by_name(model)
        return by_position and len(self.table.cells) == model.features + 1

    def _matched(self, model: Map, *labels: int | None) -> list[int]:
        table = self.table
        names = model.columns or ()
        if not self._by_name(model):
            positions = self._listed(*labels)
        elif missing := [name for name in names if table.find(name) is None]:
            raise ReluodeError(
                f"{table.source} lacks the columns {', '.join(missing)}; "
                "if it names them otherwise, list them in order with --columns"
            )
        else:
            positions = self._positions(names, *labels)
        if len(positions) != model.features:
            raise ReluodeError(
                f"the control takes {model.features} coordinates, but {table.source} gives "
                f"{len(positions)}; choose them with --columns"
            )
        return positions

    def _names(self, positions: list[int]) -> Names | None:
        """The columns' names, if each can be found again by its name."""
        every = self.table.names or ()
        names = tuple(every[j] for j in positions) if every else ()
        return names if names and all(names) and len(set(names)) == len(names) else None

    def _last_as_label(self) -> int:
        """The last column, unless it is only the last of a one-hot group."""
        width = len(self.table.cells)
        ones = np.zeros(len(self.table.lines))
        for j in range(width - 1, 0, -1):
            if not np.isin(values := self.table.values(j), (0, 1)).all():
                break
            ones += values
            if (ones == 1).all() and 1 < width - j <= len(ones) / 2:
                raise ReluodeError(
                    f"{self.table.source}: columns {j + 1} to {width} look like one-hot labels; "
                    "give the labels as one column, or name the label with --label"
                )
        return width - 1
