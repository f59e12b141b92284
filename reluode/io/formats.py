"""Reading a table from each kind of file."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reluode._base.checks import require_size
from reluode._base.errors import ReluodeError
from reluode.io.archives import DAMAGE, holds_control, read_archive
from reluode.io.layout import MAX_CELLS, find_table
from reluode.io.tables import TEXT, Table
from reluode.io.text import delimiter_of, read_lines, split, tidy


def read_table(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    """Read a table from delimited text, .xlsx, .parquet, .npy or .npz.

    Args:
        path: The file, whose suffix says what kind it is. "-" reads text from standard input.
        header: Whether the first row of a text file or a workbook names the columns. By default the
            cells decide, and a table that leaves it unclear is refused.
        decimal: The decimal mark, "." or ",". By default the numbers decide, or else the delimiter.
        encoding: The encoding of a text file.

    Returns:
        A table with the columns' `names`, or None for them if it has no header.
        `table.points([0, 1])` gives the first two columns as numbers, and `table.labels(2)` gives
        the third as labels. `table.position(name)` finds a column's index.
    """
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise ReluodeError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    match path.suffix.lower():
        case ".npz":
            if holds_control(path):
                raise ReluodeError(f"{path} is a saved control, not a table of points")
            table = _from_arrays(path, read_archive(path))
        case ".npy":
            with _blaming(path):
                array = np.lib.format.open_memmap(path, mode="r")
            table = _from_arrays(path, {"": array})
        case ".parquet":
            table = _from_arrays(path, _parquet_columns(path))
        case ".xlsx":
            table = _from_workbook(path, header)
        case _:
            table = _from_text(path, read_lines(path, encoding), header)
    return dataclasses.replace(table, decimal=decimal)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turn a reader's failure into a refusal that names the file."""
    try:
        yield
    except ImportError as error:
        raise ReluodeError(
            f"reading {path} needs the extra named tables; in reluode's folder, run: "
            'pip install ".[tables]"'
        ) from error
    except ReluodeError as error:
        raise ReluodeError(f"{path}: {error}") from error
    except (*DAMAGE, KeyError) as error:
        raise ReluodeError(f"{path} is damaged, or is no {path.suffix} file ({error})") from error


def _from_text(path: Path, lines: list[str], header: bool | None) -> Table:
    delimiter = delimiter_of(lines)
    with _blaming(path):
        table = find_table(str(path), split(lines, delimiter), len(lines), header)
    return dataclasses.replace(table, usual_decimal={",": ".", ";": ","}.get(delimiter))


def _from_workbook(path: Path, header: bool | None) -> Table:
    import pandas as pd

    with _blaming(path), pd.ExcelFile(path, engine="openpyxl") as file:
        sheet, *others = file.book.worksheets
        require_size((sheet.max_row or 0) * (sheet.max_column or 0), "its sheet", MAX_CELLS)
        # pandas would turn an error value such as #N/A into NaN, so the sheet itself is read.
        sheet.reset_dimensions()  # The stated size may be too small.
        cells = [list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True)]
        width = max(map(len, cells), default=0)
        rows = (row + [""] * (width - len(row)) for row in cells)
        table = find_table(str(path), enumerate(rows, 1), len(cells), header)
    notes = (f"read only the first of its sheets, {sheet.title!r}",) if others else ()
    return dataclasses.replace(table, notes=notes + table.notes, usual_decimal=".")


def _cell_text(cell: object) -> str:
    """A workbook's cell as it is shown. Its numbers are all floats, so 1.0 is the label 1."""
    if cell is None:
        return ""
    return tidy(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


def _value_text(value: object) -> str:
    """Any value as text, so that a column which is never used cannot stop the reading."""
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def _parquet_columns(path: Path) -> dict[str, np.ndarray]:
    import pandas as pd

    with _blaming(path):
        from pyarrow.parquet import read_metadata

        size = read_metadata(path)
        require_size(size.num_rows * size.num_columns, "its table")
        frame = pd.read_parquet(path)
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        frame = frame.reset_index(levels)
    columns = {}
    for name, column in frame.items():
        values = column.to_numpy()
        if values.dtype.kind not in "biuf":
            values = np.array(list(map(_value_text, column)), TEXT)
            values[column.isna().to_numpy()] = ""
        columns[str(name)] = values
    return columns


def _from_arrays(path: Path, arrays: dict[str, np.ndarray]) -> Table:
    """Matrices first, then vectors, so that an archive of points and labels reads as one table."""
    if len(arrays) == 1 and (fields := (records := next(iter(arrays.values()))).dtype.names):
        arrays = {name: records[name] for name in fields}
    shapes = {name: array.shape for name, array in arrays.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or any(len(s) not in (1, 2) or 0 in s for s in shapes.values()):
        raise ReluodeError(
            f"{path} must hold vectors or matrices with equally many rows, not {shapes}"
        )
    require_size(sum(array.size for array in arrays.values()), str(path))
    cells: list[np.ndarray] = []
    names: list[str] = []
    for name, array in sorted(arrays.items(), key=lambda item: item[1].size == len(item[1])):
        if array.dtype.kind in "Mm":
            array = array.astype(str)  # Times are no coordinates, but may stand beside them.
        if array.dtype.kind not in "biufUST":
            raise ReluodeError(f"{path} holds values of type {array.dtype}, not numbers or text")
        with _blaming(path):
            decoded = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        columns = np.array(decoded, TEXT if decoded.dtype.kind == "U" else None)
        cells.extend(columns.reshape(len(array), -1).T)
        names.extend([name] if array.size == len(array) else [""] * array.shape[1])
    named = tuple(names) if all(names) else None
    return Table(str(path), tuple(cells), named, np.arange(1, len(cells[0]) + 1), usual_decimal=".")
