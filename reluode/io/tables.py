"""Tables of points, from delimited text, .npy or .npz. Nothing is dropped or retyped silently."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reluode._base.checks import require_size
from reluode._base.errors import ReluodeError
from reluode.io.archives import read_archive
from reluode.io.layout import MISSING, layout, split
from reluode.io.text import read_lines

MAX_CELLS = 50_000_000
BLOCK = 50_000  # rows held as Python strings at once
TEXT = np.dtypes.StringDType()
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234


@dataclass(frozen=True, eq=False)
class Table:
    """Columns as the file spells them, converted only when asked for.

    A column is named by its header, or by its position counted from 1. `lines` holds each row's
    line in the file, and `notes` says what was passed over.
    """

    source: str
    cells: tuple[np.ndarray, ...]
    names: tuple[str, ...] | None
    lines: np.ndarray
    notes: tuple[str, ...] = ()
    delimiter: str = ","
    decimal: str | None = None

    def position(self, column: str | int) -> int:
        """The index of a column given by name, or by number counted from 1."""
        name = str(column).strip()
        if self.names and name in self.names:
            if self.names.count(name) > 1:
                raise ReluodeError(f"{self.source} has more than one column named {name!r}")
            return self.names.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.cells):
            return int(name) - 1
        known = ", ".join(self.names[:30]) if self.names else f"numbered 1 to {len(self.cells)}"
        raise ReluodeError(f"{self.source} has no column {name!r}; its columns are {known}")

    def _refuse(self, row: int, j: int, cause: str) -> ReluodeError:
        column = f"{j + 1} ({self.names[j]})" if self.names else f"{j + 1}"
        return ReluodeError(f"{self.source}, row {self.lines[row]}, column {column}: {cause}")

    def points(self, positions: Sequence[int] | None = None) -> np.ndarray:
        """The columns at these indices, all by default, as finite float64 numbers [N, d]."""
        positions = range(len(self.cells)) if positions is None else positions
        if not len(positions):
            raise ReluodeError(f"{self.source} has no column left for the coordinates")
        decimal = self.decimal or self._decimal_mark(positions)
        return np.stack([self._numbers(j, decimal) for j in positions], 1)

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
        usual = "," if self.delimiter == ";" else "."
        for mark, (row, j) in marked.items():
            if mark != usual:
                cause = f"{self.cells[j][row]!r} may hold a decimal mark or a thousands separator"
                raise self._refuse(row, j, f"{cause}; name the decimal mark with --decimal")
        return usual

    def _numbers(self, j: int, decimal: str) -> np.ndarray:
        cells = self.cells[j]
        values = _parse(cells.tolist(), decimal) if cells.dtype == TEXT else cells.astype(float)
        if np.isfinite(values).all():
            return values
        row = int(np.isfinite(values).argmin())
        cause = (
            "the cell is empty"
            if cells[row] == ""
            else f"{str(cells[row])!r} is not a finite number"
        )
        if not np.isfinite(values).any():
            cause += "; if this column is no coordinate, choose the others with --columns"
        elif re.search(r"\d[.,]\d", str(cells[row])):
            cause += f" with the decimal mark {decimal!r} and no thousands separator"
        raise self._refuse(row, j, cause)

    def labels(self, j: int) -> np.ndarray:
        """The column at this index, spelled as in the file."""
        cells = self.cells[j]
        if cells.dtype != TEXT:
            values = self._numbers(j, ".")
            whole = (
                cells.dtype.kind == "f" and (values % 1 == 0).all() and np.abs(values).max() < 2**53
            )
            return values.astype(int) if whole else cells
        spellings = np.unique(cells).tolist()
        values = np.array([_number(label.replace(",", ".")) for label in spellings])
        numeric = np.isfinite(values).any()
        seen: dict[float, str] = {}
        for label, value in zip(spellings, values, strict=True):
            if label == "" or (numeric and label.lower() in MISSING):
                cause = f"the label is missing ({label!r})" if label else "the cell is empty"
            elif np.isfinite(value) and seen.setdefault(value, label) != label:
                cause = f"the labels {seen[value]!r} and {label!r} are one number spelled two ways"
            else:
                continue
            raise self._refuse(int((cells == label).argmax()), j, cause)
        return cells


def _parse(cells: list[str], decimal: str) -> np.ndarray:
    """NaN where a cell is no number. Python would read 1_0, which no table means as ten."""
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


def read_table(
    path: str | os.PathLike[str], *, header: bool | None = None, decimal: str | None = None
) -> Table:
    """Read a table. `header` and `decimal` settle what a text file leaves ambiguous."""
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise ReluodeError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if path.suffix.lower() == ".npz":
        return _from_arrays(str(path), read_archive(path))
    text = None if path.suffix.lower() == ".npy" else read_lines(path)
    try:
        if text is None:
            return _from_arrays(str(path), {"": np.lib.format.open_memmap(path, mode="r")})
        return _from_text(path, text, header, decimal)
    except (ValueError, EOFError, csv.Error) as error:
        raise ReluodeError(f"{path}: {error}") from error


def _from_text(path: Path, text: list[str], header: bool | None, decimal: str | None) -> Table:
    delimiter, width, titles, header = layout(text, header)
    require_size(len(text) * width, "a text table of this shape", MAX_CELLS)
    notes = (
        [f"passed over the title above line {titles + 1}"] if "".join(text[:titles]).strip() else []
    )
    reader = split(text[titles:], delimiter)
    names = [cell.strip() for cell in next(reader)] if header else None

    blocks, rows, lines = [], [], []
    for cells in reader:
        if len(cells) != width or not cells[0].strip():
            if not "".join(cells).strip():
                continue
            if len(cells) != width:
                fault = "missing" if len(cells) < width else "extra"
                raise ReluodeError(
                    f"row {titles + reader.line_num} has {len(cells)} cells where the others have "
                    f"{width}, so column {min(len(cells), width) + 1} is {fault}"
                )
        rows.append(cells)
        lines.append(titles + reader.line_num)
        if len(rows) == BLOCK:
            blocks.append(np.array(rows, TEXT))
            rows = []
    if not lines:
        raise ReluodeError("the file holds no rows of data")
    if names is not None and len(names) != width:
        raise ReluodeError(
            f"row {titles + 1} names {len(names)} columns, but the rows have {width} cells"
        )
    table = np.concatenate([*blocks, np.array(rows, TEXT).reshape(-1, width)])
    columns = [np.strings.strip(column) for column in table.T]

    kept: list[int] = []
    for j, column in enumerate(columns):
        name = names[j] if names else ""
        if not name and (column == "").all():
            continue  # spreadsheets pad rows with delimiters
        if names and not kept and re.fullmatch(r"(Unnamed: \d+(\.\d+)?)?", name):
            notes.append(f"passed over column {j + 1}, an unnamed index")
        else:
            kept.append(j)
    if not kept:
        raise ReluodeError("the file holds no columns of data")
    named = tuple(names[j] for j in kept) if names else None
    return Table(
        str(path),
        tuple(columns[j] for j in kept),
        named,
        np.array(lines),
        tuple(notes),
        delimiter,
        decimal,
    )


def _from_arrays(source: str, arrays: dict[str, np.ndarray]) -> Table:
    """Matrices first, then vectors, so that an archive of points and labels reads as one table."""
    if "meta" in arrays and "durations" in arrays:
        raise ReluodeError(f"{source} is a saved control, not a table of points")
    if len(arrays) == 1 and (fields := (records := next(iter(arrays.values()))).dtype.names):
        arrays = {name: records[name] for name in fields}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or any(
        len(s) not in (1, 2) or 0 in s for s in shapes.values()
    ):
        raise ReluodeError(
            f"{source} must hold vectors or matrices with equally many rows, not {shapes}"
        )
    require_size(sum(array.size for array in arrays.values()), source)
    cells: list[np.ndarray] = []
    names: list[str] = []
    for name, array in sorted(arrays.items(), key=lambda item: item[1].size == len(item[1])):
        if array.dtype.kind not in "biufUS":
            raise ReluodeError(
                f"{source} holds values of type {array.dtype}, not real numbers or text"
            )
        columns = (
            np.array(array, TEXT if array.dtype.kind in "US" else None).reshape(len(array), -1).T
        )
        cells.extend(columns)
        names.extend([name] if len(columns) == 1 else [""] * len(columns))
    named = tuple(names) if all(names) else None
    return Table(source, tuple(cells), named, np.arange(1, len(cells[0]) + 1))
