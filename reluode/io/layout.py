"""The layout of a text table: its delimiter, and where its header and its data begin."""

import csv
import re
from collections import Counter
from typing import Any, NamedTuple

from reluode._base.errors import ReluodeError

SAMPLE = 200  # lines that decide the layout
NUMBER = re.compile(r"[+\-−]?(\d[\d.,' \u00a0\u202f]*|[.,]\d+)([eE][+\-−]?\d+)?")
# A cell like these is a value gone missing, and no evidence that its row is a header.
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}


class Layout(NamedTuple):
    delimiter: str
    width: int  # cells in a row
    titles: int  # lines above the table
    header: bool


def split(lines: list[str], delimiter: str) -> Any:
    """Rows of cells. A space as the delimiter stands for any run of spaces."""
    return csv.reader(
        (line.strip() for line in lines) if delimiter == " " else lines,
        delimiter=delimiter,
        skipinitialspace=True,
    )


def _numeric(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of lines before it."""
    reader, rows, before = split(lines, delimiter), [], 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            rows.append((before, cells))
        before = reader.line_num
    return rows


def _delimiter(lines: list[str]) -> str:
    """The first of tab, semicolon, bar, comma and space that cuts a number out of most rows."""
    for delimiter in "\t;|, ":
        rows = [cells for _, cells in _rows(lines, delimiter)]
        cut = [len(cells) > 1 and any(map(_numeric, cells)) for cells in rows]
        if any(cut) and (cut[-1] or 2 * sum(cut) >= len(cut)):
            return delimiter
    return ","


def layout(lines: list[str], header: bool | None) -> Layout:
    """Read the layout off the first lines. `header` overrides the guess about the first row."""
    lines = lines[:SAMPLE]
    delimiter = _delimiter(lines)
    rows = _rows(lines, delimiter)
    if not rows:
        raise ReluodeError("the file holds no rows")
    body = [cells for _, cells in rows if any(map(_numeric, cells))] or [rows[-1][1]]
    width = Counter(map(len, body)).most_common(1)[0][0]
    body = [cells for cells in body if len(cells) == width][-SAMPLE // 2 :]
    numeric = [j for j in range(width) if 2 * sum(_numeric(cells[j]) for cells in body) > len(body)]

    def names_columns(cells: list[str]) -> bool:
        """Whether text stands over the numeric columns."""
        return any(
            not _numeric(cells[j]) and cells[j].lower() not in MISSING
            for j in numeric
            if j < len(cells)
        )

    def is_title(cells: list[str], below: list[str]) -> bool:
        if _numeric(cells[0]) and not names_columns(cells):
            return False
        alone = sum(map(bool, cells)) == 1 and width > 1 and bool(cells[0])
        return (
            alone
            or cells[0].startswith("#")
            and len(cells) != width
            or names_columns(below)
            and not any(map(_numeric, below))
        )

    while len(rows) > 1 and is_title(rows[0][1], rows[1][1]):
        del rows[0]
    titles, first = rows[0]
    if header is None:
        header = _is_header(
            first, [cells for _, cells in rows[1:]], numeric, names_columns(first), titles + 1
        )
    return Layout(delimiter, width, titles, header)


def _is_header(
    first: list[str], rest: list[list[str]], numeric: list[int], named: bool, line: int
) -> bool:
    numbers = [first[j] for j in numeric if j < len(first) and _numeric(first[j])]
    counting = numbers == [str(j) for j in range(len(numbers))]  # pandas names columns 0, 1, …
    if (named and not numbers) or not numeric:
        return True
    if len(first) != len(rest[0] if rest else first):
        return False  # a ragged row, which the reader reports
    if counting and numbers and first[0] == "":
        return True
    fractional = rest and all(any(re.search(r"\d[.,]\d", cell) for cell in cells) for cells in rest)
    if named or (counting and len(numbers) > 1 and fractional):
        raise ReluodeError(
            f"line {line} ({', '.join(first[:6])}) could be a header or a row of data; "
            "say which with --header or --no-header (header= in Python)"
        )
    return False
