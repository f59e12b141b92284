"""A table's columns, and their conversion to points and labels.

Nothing is dropped or retyped silently: a cell that could mean two things is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Shaped

from reluode._base.checks import Points
from reluode._base.columns import Names, places_of
from reluode._base.errors import ReluodeError
from reluode._base.spreadsheets import is_error

Column = Shaped[np.ndarray, " N"]

TEXT = np.dtypes.StringDType()
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
GROUPED = re.compile(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}")  # This matches 1,234 and 1.234.
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    """Columns as the file spells them, converted only when asked for.

    Attributes:
        source: The name of the file, as messages give it.
        cells: One array for each column.
        names: The names of the columns, or None without a header.
        lines: Each row's line in the file.
        notes: What was passed over, besides empty rows.
        empty_lines: The lines of the rows of empty cells.
        decimal: The decimal mark, if it was given. Otherwise the numbers show it.
        usual_decimal: The mark of files with this delimiter, for numbers that do not show it.
    """

    source: str
    cells: tuple[Column, ...]
    names: Names | None
    lines: Int[np.ndarray, " N"]
    notes: tuple[str, ...] = ()
    empty_lines: tuple[int, ...] = ()
    decimal: str | None = None
    usual_decimal: str | None = None

    def find(self, name: str | int) -> int | None:
        """The index of the column of this name. Case and spacing matter only to break a tie.

        Args:
            name: The name to look for. None is returned if no column has it.
        """
        names = [own.removeprefix("# ") for own in self.names or ()]
        found = places_of(str(name).removeprefix("# "), names)  # `np.savetxt` adds this prefix.
        if len(found) > 1:
            raise ReluodeError(f"{self.source} has more than one column named {name!r}")
        return found[0] if found else None

    def position(self, column: str | int) -> int:
        """The index of a column given by name, or by number counted from 1.

        Args:
            column: The name or the number.
        """
        if (j := self.find(column)) is not None:
            return j
        name = str(column).strip()
        if name.isdecimal() and 1 <= int(name) <= len(self.cells):
            return int(name) - 1
        known = ", ".join(self.names[:30]) if self.names else f"numbered 1 to {len(self.cells)}"
        raise ReluodeError(f"{self.source} has no column {name!r}; its columns are {known}")

    def describe(self, j: int) -> str:
        """The column at this index, as messages call it.

        Args:
            j: The index of the column, from 0.
        """
        return f"column {j + 1} ({self.names[j]})" if self.names else f"column {j + 1}"

    def _refuse(self, row: int, j: int, cause: str) -> ReluodeError:
        return ReluodeError(f"{self.source}, row {self.lines[row]}, {self.describe(j)}: {cause}")

    def points(self, positions: Sequence[int] | None = None) -> Points:
        """The columns at these indices, all by default, as finite float64 numbers.

        Args:
            positions: The indices of the columns, from 0.
        """
        positions = range(len(self.cells)) if positions is None else positions
        if not len(positions):
            raise ReluodeError(f"{self.source} has no column left for the coordinates")
        decimal = self.decimal or self._decimal_mark(positions)
        x = np.stack([self._numbers(j, decimal) for j in positions], 1)
        self._require_no_summary(x)
        return x

    def unrounded(self, positions: Sequence[int]) -> Shaped[np.ndarray, "N d"]:
        """The same numbers for exact arithmetic: integers stay whole, and text stays text.

        Args:
            positions: The indices of the columns, from 0.
        """
        self.points(positions)  # This refuses the cells that are no numbers.
        cells = np.array([_entries(self.cells[j]) for j in positions], object).T
        plain = str.maketrans(",−", ".-")
        return np.frompyfunc(lambda c: c.translate(plain) if isinstance(c, str) else c, 1, 1)(cells)

    def values(self, j: int, decimal: str = ".") -> Float[np.ndarray, " N"]:
        """The column at this index as numbers, with NaN for each cell that is none.

        Args:
            j: The index of the column, from 0.
            decimal: The decimal mark, "." or ",".
        """
        cells = self.cells[j]
        return parse(cells.tolist(), decimal) if cells.dtype == TEXT else cells.astype(float)

    def _decimal_mark(self, positions: Sequence[int]) -> str:
        """The mark that the numbers prove; 1,234 and 1.234 alone prove nothing."""
        marked: dict[str, tuple[int, int]] = {}
        for mark in ".,":
            for j in (j for j in positions if self.cells[j].dtype == TEXT):
                for row in np.flatnonzero(np.strings.find(self.cells[j], mark) >= 0).tolist():
                    cell = self.cells[j][row]
                    if GROUPED.fullmatch(cell):
                        marked.setdefault(mark, (row, j))
                    elif re.fullmatch(rf"[+\-−]?\d*[{mark}]\d*([eE].*)?", cell):
                        return mark
        for mark, (row, j) in marked.items():
            if mark != self.usual_decimal:
                cause = f"{self.cells[j][row]!r} may hold a decimal mark or a thousands separator"
                raise self._refuse(row, j, f"{cause}; name the decimal mark with --decimal")
        return self.usual_decimal or "."

    def _numbers(self, j: int, decimal: str) -> Float[np.ndarray, " N"]:
        values = self.values(j, decimal)
        if (finite := np.isfinite(values)).all():
            return values
        row = int(finite.argmin())
        cell = str(self.cells[j][row])
        cause = f"{cell[:60]!r} is not a finite number" if cell else "the cell is empty"
        if re.fullmatch(r"[+\-−]?\d[\d' \u202f]*[.,' \u202f][\d.,]+", cell):
            cause += f" with the decimal mark {decimal!r} and no thousands separator"
        elif not finite.any():
            cause += "; if this column is no coordinate, choose the others with --columns"
            cause += ", and if it holds labels, name it with --label"
        raise self._refuse(row, j, cause)

    @np.errstate(over="ignore", invalid="ignore")
    def _require_no_summary(self, x: Points) -> None:
        """Refuse a last row that has a caption of its own and sums up the other rows."""
        # Among a few rows, such as the corners of a square, one is often the others' sum.
        adds_up = len(x) > 5 and x[-1].all() and np.allclose(x[:-1].sum(0), x[-1], 1e-4, 0)
        for j, cells in enumerate(self.cells):
            last = str(cells[-1])
            caption = SUMMARY.fullmatch(last) or adds_up and last[:1].isalpha()
            if caption and len(x) > 2 and (cells == cells[-1]).sum() == 1:
                cause = f"{last!r} looks like a summary of the rows above"
                raise self._refuse(-1, j, f"{cause}; delete the row, or move it up if it is data")

    def labels(self, j: int) -> Column:
        """The column at this index, spelled as in the file.

        Args:
            j: The index of the column, from 0.
        """
        cells = self.cells[j]
        if cells.dtype != TEXT:
            values = self._numbers(j, ".")
            whole = (values % 1 == 0).all() and np.abs(values).max() < 2**53
            return values.astype(int) if whole and cells.dtype.kind == "f" else cells
        spellings = np.unique(cells).tolist()
        values = parse([label.replace(",", ".") for label in spellings], ".")
        numeric = np.isfinite(values).any()
        seen: dict[float, str] = {}
        for label, value in zip(spellings, values, strict=True):
            if label == "" or (numeric and label.lower() in MISSING):
                cause = f"the label is missing ({label!r})" if label else "the cell is empty"
            elif is_error(label):
                cause = f"{label!r} is the error value of a spreadsheet, and no label"
            elif "\n" in label:
                cause = "the label runs over several lines, as it would after a stray quote"
            elif abs(value) < 2**53 and seen.setdefault(value, label) != label:
                cause = f"the labels {seen[value]!r} and {label!r} are one number spelled two ways"
            else:
                continue
            raise self._refuse(int((cells == label).argmax()), j, cause)
        return cells


def parse(cells: list[str], decimal: str) -> Float[np.ndarray, " N"]:
    """The cells as numbers, with NaN for each that is no number."""
    # Python would read 1_0 as ten, which no table means, so the underscore is made unreadable.
    swaps = {"−": "-", "_": "?"} | ({".": "?", ",": "."} if decimal == "," else {})
    joined = "".join(cells)
    if any(mark in joined for mark in swaps):
        table = str.maketrans(swaps)
        cells = [cell.translate(table) for cell in cells]
    return np.fromiter(map(_number, cells), float, len(cells))


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _entries(column: Column) -> list[object]:
    """Python's own values, except that a float keeps its type, and so its shortest decimal."""
    return list(column) if column.dtype.kind == "f" else column.tolist()
