"""From a command's files and options to points, labels and classifiers."""

import contextlib
import csv
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError, RowError
from reluode.cli.terminal import note
from reluode.io.archives import holds_control
from reluode.io.atomic import require_writable
from reluode.io.controls import load
from reluode.io.formats import read_table
from reluode.io.tables import TEXT, Table, parse
from reluode.models.classifier import Classifier, Labeller, Map
from reluode.models.transport import Transport

IDENTIFIER = re.compile(r"(?i:(.*[ _.])?id|index|idx|row|no\.?|nr\.?|#)|.*[a-z]I[dD]")


def open_table(path: Path, header: bool | None, decimal: str | None, encoding: str) -> Table:
    table = read_table(path, header=header, decimal=decimal, encoding=encoding)
    for text in table.notes:
        note(f"{path}: {text}")
    return table


def require_output(out: Path, *inputs: Path | None) -> None:
    if require_writable(out) in [path.resolve() for path in inputs if path]:
        raise ReluodeError(f"writing {out} would overwrite an input")


def require_control_output(out: Path, *inputs: Path | None) -> None:
    """Refuse, before the work starts, to put a control in the place of any other kind of file."""
    require_output(out, *inputs)
    if out.exists() and out.stat().st_size and not holds_control(out):
        raise ReluodeError(f"{out} exists and is not a saved control; remove it, or name another")


def load_map(path: Path) -> Any:
    model = load(path)
    if not getattr(model, "converged", True):
        note(f"warning: {path} is a best effort that missed its targets")
    return model if isinstance(model, Map) else Transport(model)


def load_classifier(path: Path) -> Classifier:
    model = load(path)
    if not isinstance(model, Classifier):
        raise ReluodeError(f"{path} does not hold a control with labels")
    return model


def chosen(table: Table, columns: str | None, without: int | None = None) -> list[int]:
    """The coordinate columns: those listed, or all but the label."""
    if columns is None:
        return [j for j in range(len(table.cells)) if j != without]
    positions = [table.position(name) for name in next(csv.reader([columns]))]
    if without in positions or len(set(positions)) < len(positions):
        raise ReluodeError("--columns lists the label, or lists a column twice")
    return positions


def fresh(table: Table, columns: str | None, label: int | None = None) -> list[int]:
    """The coordinate columns where no model prescribes them. Row numbers are no coordinate."""
    positions = chosen(table, columns, label)
    for j in positions if columns is None and len(positions) > 1 else ():
        cells, fix = table.cells[j], "choose the coordinates with --columns"
        if table.names and IDENTIFIER.fullmatch(table.names[j]) and len(set(cells)) == len(cells):
            raise ReluodeError(f"{table.source}: {table.describe(j)} identifies the rows; {fix}")
        counts = (map(str, range(start, start + len(cells))) for start in (0, 1))
        if len(cells) > 4 and any(all(map(operator.eq, map(str, cells), c)) for c in counts):
            note(f"warning: {table.describe(j)} counts the rows; if it is no coordinate, {fix}")
    return positions


def _require_plain_label(table: Table) -> None:
    """Refuse to take the last column as the label if it is only the last of a one-hot group."""
    ones = 0
    for j in range(len(table.cells) - 1, 0, -1):
        values = (
            parse(table.cells[j].tolist(), ".") if table.cells[j].dtype == TEXT else table.cells[j]
        )
        if not np.isin(values, (0, 1)).all():
            return
        ones = ones + values
        if np.all(ones == 1) and 1 < len(table.cells) - j <= len(values) / 2:
            raise ReluodeError(
                f"{table.source}: columns {j + 1} to {len(table.cells)} look like one-hot labels; "
                "give the labels as one column, or name the label with --label"
            )


def names_of(table: Table, positions: list[int]) -> tuple[str, ...] | None:
    """The columns' names, if each can be found again by its name."""
    names = tuple(table.names[j] for j in positions) if table.names else ()
    return names if names and all(names) and len(set(names)) == len(names) else None


def labelled(
    table: Table, label: str | None, columns: str | None
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...] | None]:
    """Points, labels and coordinate names of a training table."""
    j = len(table.cells) - 1 if label is None else table.position(label)
    if label is None:
        _require_plain_label(table)
    positions = fresh(table, columns, j)
    x, y = table.points(positions), table.labels(j)
    count = len(np.unique(y))
    if label is None and (count == 1 or count > max(5, len(y) / 2)):
        note(
            f"warning: the last column has {count} distinct values in {len(y)} rows; "
            "if it is not the label, name that with --label"
        )
    return x, y, names_of(table, positions)


def matched(model: Map, table: Table, columns: str | None, label: int | None = None) -> list[int]:
    """The columns that hold the model's coordinates: by name where both sides have names."""
    if columns is None and model.columns and table.names:
        if missing := [name for name in model.columns if table.find(name) is None]:
            raise ReluodeError(
                f"{table.source} lacks the columns {', '.join(missing)}; "
                "if it names them otherwise, list them in order with --columns"
            )
        return [table.position(name) for name in model.columns]
    positions = chosen(table, columns, label)
    unnamed = isinstance(model, Labeller) and columns is None and label is None
    if unnamed and len(positions) == model.features + 1:
        # Without names, an extra column could be an index in front as well as a label behind.
        last = set(map(str, table.labels(positions[-1]).tolist()))
        if last <= set(map(str, getattr(model, "labels", ()))):
            return positions[:-1]
    if len(positions) != model.features:
        raise ReluodeError(
            f"the control takes {model.features} coordinates, but {table.source} gives "
            f"{len(positions)}; choose them with --columns"
        )
    return positions


def matched_labelled(
    model: Labeller, table: Table, label: str | None, columns: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Points and labels for a known model. The label is the last column that is no coordinate."""
    j = None if label is None else table.position(label)
    by_name = columns is not None or bool(model.columns and table.names)
    positions = matched(
        model, table, columns, j if by_name or j is not None else len(table.cells) - 1
    )
    rest = [k for k in range(len(table.cells)) if k not in positions]
    if j is None and not rest:
        raise ReluodeError(f"{table.source} has no column of labels")
    return table.points(positions), table.labels(rest[-1] if j is None else j)


def paired(
    sources: Path,
    targets: Path,
    columns: str | None,
    header: bool | None,
    decimal: str | None,
    encoding: str,
) -> tuple[Table, np.ndarray, np.ndarray, tuple[str, ...] | None]:
    """The sources' table, both sets of points, and their names. Shared names match columns."""
    first, second = (open_table(path, header, decimal, encoding) for path in (sources, targets))
    left, right = fresh(first, columns), fresh(second, columns)
    names = names_of(first, left)
    found = [second.find(name) for name in names or ()]
    if names and None not in found:
        right = [second.position(name) for name in names]
    elif any(j not in (None, k) for j, k in zip(found, right, strict=False)):
        raise ReluodeError(
            f"the columns of {sources} and {targets} match neither by name nor by position"
        )
    return first, first.points(left), second.points(right), names


@contextlib.contextmanager
def rows_of(table: Table) -> Iterator[None]:
    """Reword refusals so that they count rows as the file does."""
    try:
        yield
    except RowError as error:
        rows = table.lines[list(error.rows)].tolist()
        raise ReluodeError(f"{table.source}, {error.naming('row', rows)}") from error
