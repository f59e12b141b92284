"""Text files, read as lines and cut into rows of cells.

The cells are cut by `csv`, because pandas pads a short row, reads on through a stray quote and
keeps no line numbers, so its faults could be neither noticed nor located.
"""

import csv
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from reluode._base.errors import ReluodeError

MAX_TEXT_BYTES = 500_000_000
MAX_LINES = 10_000_000
SAMPLE = 200  # This many rows at the top decide a table's layout.
is_number = re.compile(r"[+\-−]?(\d[\d.,' \u202f]*|[.,]\d+)([eE][+\-−]?\d+)?").fullmatch

Row = tuple[int, list[str]]  # The line on which a row begins, counted from 1, and its cells.


def tidy(text: str) -> str:
    """One spelling for texts that look alike, which would otherwise be two labels or names."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\ufeff", "")


def read_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """The lines of a file, or of standard input if the path is `-`."""
    if str(path) == "-":
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    else:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ReluodeError(f"{path} has more than {MAX_TEXT_BYTES:,} bytes, the limit for text")
    try:
        stream = io.TextIOWrapper(io.BytesIO(data), encoding)
        lines = list(map(tidy, itertools.islice(stream, MAX_LINES + 1)))
    except LookupError as error:
        raise ReluodeError(f"{encoding!r} is not the name of a text encoding") from error
    except UnicodeError as error:
        raise ReluodeError(
            f"{path} is not {encoding.upper()} text; name its encoding with --encoding "
            "(encoding= in Python), such as cp1252 or utf-16"
        ) from error
    if len(lines) > MAX_LINES:
        raise ReluodeError(f"{path} has more than {MAX_LINES:,} lines, the limit for text")
    return lines


def delimiter_of(lines: list[str]) -> str:
    """The first of tab, semicolon, bar, comma and space that cuts a number out of most rows.

    A file of one column is given the tab, which cuts nothing and implies no decimal mark.
    """
    for delimiter in "\t;|, ":
        rows = [cells for _, cells in split(lines[:SAMPLE], delimiter, False) if not blank(cells)]
        cut = [len(cells) > 1 and any(is_number(c.strip()) for c in cells) for cells in rows]
        if any(cut) and (cut[-1] or 2 * sum(cut) >= len(cut)):
            return delimiter
    return "\t"


def blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def split(lines: list[str], delimiter: str, check_quotes: bool = True) -> Iterator[Row]:
    """The rows of these lines. A space as the delimiter stands for any run of spaces."""
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    # With a blank line added, a quote left open on the last line also runs into a next line.
    reader = csv.reader([*lines, ""], delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            if check_quotes and reader.line_num > start + 1:
                # A cell may span lines, but only if its quote is properly closed.
                next(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            yield start + 1, cells
            start = reader.line_num
    except csv.Error as error:
        if check_quotes:
            raise ReluodeError(
                f"line {start + 1} opens a quote that is not closed, or has too long a cell"
            ) from error
