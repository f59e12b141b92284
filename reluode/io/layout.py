"""Finding the table among rows of cells: below any title, and with or without a header."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int, Shaped

from reluode._base.checks import require_size
from reluode._base.errors import ReluodeError
from reluode._base.spreadsheets import is_error
from reluode.io.tables import MISSING, TEXT, Table, parse
from reluode.io.text import SAMPLE, Row, blank, is_number

MAX_CELLS = 50_000_000
BLOCK = 200_000  # About this many cells are held as Python strings at once.


def find_table(source: str, rows: Iterator[Row], count: int, header: bool | None) -> Table:
    """The table in `count` rows. `header` overrides the guess about its first row."""
    top = list(itertools.islice(rows, SAMPLE))
    sample = [(line, [cell.strip() for cell in cells]) for line, cells in top if not blank(cells)]
    if not sample:
        raise ReluodeError("the file holds no rows")
    width, numeric = _shape([cells for _, cells in sample])
    require_size(count * width, "a table of this shape", MAX_CELLS)
    start, first = _below_titles(sample, width, numeric)
    notes = [f"passed over the title above line {start}"] if start > sample[0][0] else []
    below = (row for row in top if row[0] > start)
    grid, lines, empty = _grid(itertools.chain([(start, first)], below, rows), width)

    if header is None and (header := _is_header(grid, numeric)) is None:
        raise ReluodeError(
            f"line {start} ({', '.join(first[:6])}) could be a header or a row of data; "
            "say which with --header or --no-header (header= in Python)"
        )
    names = [first[0].removeprefix("# "), *first[1:]] if header else None
    if header:
        grid = grid[1:]
        lines = lines[1:]
    if not len(grid):
        raise ReluodeError("the file holds no rows of data")

    kept: list[int] = []
    for j, name in enumerate(names or [""] * width):
        if not name and (grid[:, j] == "").all():
            continue  # Spreadsheets pad their rows with empty cells.
        if names and not kept and re.fullmatch(r"(Unnamed: \d+(\.\d+)?)?", name):
            notes.append(f"passed over column {j + 1}, an unnamed index")
        else:
            kept.append(j)
    if not kept:
        raise ReluodeError("the file holds no columns of data")
    named = tuple(names[j] for j in kept) if names else None
    return Table(source, tuple(grid[:, j] for j in kept), named, lines, tuple(notes), empty)


def _shape(rows: list[list[str]]) -> tuple[int, list[int]]:
    """The usual number of cells in a row of data, and the columns that mostly hold numbers."""
    body = [cells for cells in rows if any(map(is_number, cells))] or rows[-1:]
    width = Counter(map(len, body)).most_common(1)[0][0]
    body = [cells for cells in body if len(cells) == width][-SAMPLE // 2 :]
    counts = [sum(bool(is_number(cell)) for cell in column) for column in zip(*body, strict=True)]
    return width, [j for j, count in enumerate(counts) if 2 * count > len(body)]


def _has_names(cells: list[str], numeric: list[int]) -> bool:
    """Whether this row has text in a column of numbers."""
    over_numbers = (cells[j] for j in numeric if j < len(cells))
    return not all(is_number(c) or c.lower() in MISSING or is_error(c) for c in over_numbers)


def _below_titles(sample: list[Row], width: int, numeric: list[int]) -> Row:
    """The table's first row. A title is a lone cell, a comment, or any text above a header."""
    for (line, cells), (next_line, below) in itertools.pairwise(sample):
        filled = set(cells) - {""}
        comment = cells[0].startswith("#")
        if is_number(cells[0]) and not _has_names(cells, numeric):
            return line, cells
        if _has_names(below, numeric) and not any(map(is_number, below)):
            names_all = len(cells) == width and len(filled) >= max(2, sum(map(bool, below)))
            if names_all and not comment and next_line == line + 1:
                raise ReluodeError(
                    f"lines {line} and {next_line} both look like headers, or like a header and "
                    "its units; keep only the row that names the columns"
                )
        elif not (width > 1 and cells[0] and not any(cells[1:])):
            # `np.savetxt` writes "# " before a header, which a space as the delimiter cuts off.
            if cells[0] == "#" and len(cells) == width + 1:
                return line, cells[1:]
            if not comment or len(cells) == width:
                return line, cells
    return sample[-1]


def _grid(
    rows: Iterable[Row], width: int
) -> tuple[Shaped[np.ndarray, "N width"], Int[np.ndarray, " N"], tuple[int, ...]]:
    """The rows that are not blank, their lines, and the lines of the rows of empty cells."""
    blocks = []
    block = []
    lines = []
    empty = []
    for line, cells in rows:
        if len(cells) != width or not cells[0].strip():
            if blank(cells):
                if len(cells) > 1 or width == 1:
                    empty.append(line)
                continue
            if len(cells) != width:
                fault = "missing" if len(cells) < width else "extra"
                raise ReluodeError(
                    f"row {line} has {len(cells)} cells where the others have {width}, so column "
                    f"{min(len(cells), width) + 1} is {fault}; the row begins {cells[0][:30]!r}"
                )
        block += cells
        lines.append(line)
        if len(block) > BLOCK:
            blocks.append(np.array(block, TEXT))
            block = []
    grid = np.strings.strip(np.concatenate([*blocks, np.array(block, TEXT)]))
    return grid.reshape(-1, width), np.array(lines), tuple(empty)


def _is_header(grid: Shaped[np.ndarray, "N width"], numeric: list[int]) -> bool | None:
    """Whether the first row names the columns, or None if it could as well be data."""
    first = grid[0].tolist()
    rest = grid[1:]
    numbered = [j for j in numeric if is_number(first[j])]
    if not numeric or _has_names(first, numeric):
        return None if numbered else True
    if not len(rest):
        return False

    # Names can be numbers too, such as years or wavelengths. A column of text betrays such a
    # header if its first cell never comes again.
    texts = [j for j, cell in enumerate(first) if cell and j not in numeric]
    lone = [j for j in texts if not (rest[:, j] == first[j]).any()]
    if any(2 * len(set(rest[:SAMPLE, j])) <= len(rest[:SAMPLE]) for j in lone):
        return None
    # pandas names the columns 0, 1, 2 and so on, and leaves its index without a name.
    counting = [first[j] for j in numbered] == list(map(str, range(len(numbered))))
    if numbered and counting and lone == texts:
        return True if first[0] == "" else None
    return None if _stands_apart(grid[:SAMPLE, numbered]) else False


def _stands_apart(grid: Shaped[np.ndarray, "N d"]) -> bool:
    """Whether the first row's numbers are in order, as names are, and unlike those below: far
    outside every column's range, or whole where every other row has a fraction."""
    if grid.shape[1] < 2 or grid[1:].size < 6:
        return False  # So few numbers are no evidence.
    values = parse(np.strings.replace(grid, ",", ".").ravel().tolist(), ".").reshape(grid.shape)
    if not np.isfinite(values).all():
        return False
    first = values[0]
    rest = values[1:]
    low = rest.min(0)
    high = rest.max(0)
    far = (np.maximum(low - first, first - high) > high - low).all()
    whole = all(map(str.isdecimal, grid[0])) and (rest % 1).any(1).all()
    return bool((far or whole) and abs(np.sign(np.diff(first)).sum()) == len(first) - 1)
