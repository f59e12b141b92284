"""From a command's files and options to points, labels and classifiers."""

import contextlib
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError, RowError
from reluode.cli.terminal import note
from reluode.io.atomic import require_writable
from reluode.io.controls import load
from reluode.io.tables import Table, read_table
from reluode.models.classifier import Classifier, Labeller, Map
from reluode.models.transport import Transport


def open_table(path: Path, header: bool | None, decimal: str | None) -> Table:
    table = read_table(path, header=header, decimal=decimal)
    for text in table.notes:
        note(f"{path}: {text}")
    return table


def require_output(out: Path, *inputs: Path) -> None:
    if require_writable(out) in [path.resolve() for path in inputs]:
        raise ReluodeError(f"writing {out} would overwrite an input")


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


def names_of(table: Table, positions: list[int]) -> tuple[str, ...] | None:
    """The columns' names, if each can be found again by its name."""
    names = tuple(table.names[j] for j in positions) if table.names else ()
    return names if names and all(names) and len(set(names)) == len(names) else None


def labelled(
    table: Table, label: str | None, columns: str | None
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...] | None]:
    """Points, labels and coordinate names of a training table."""
    j = len(table.cells) - 1 if label is None else table.position(label)
    positions = chosen(table, columns, j)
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
        if missing := [name for name in model.columns if name not in table.names]:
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
    sources: Path, targets: Path, columns: str | None, header: bool | None, decimal: str | None
) -> tuple[Table, np.ndarray, np.ndarray, tuple[str, ...] | None]:
    """The sources' table, both sets of points, and their names. Shared names match columns."""
    first, second = (open_table(path, header, decimal) for path in (sources, targets))
    left, right = chosen(first, columns), chosen(second, columns)
    names, others = names_of(first, left), names_of(second, right)
    if names and others and set(names) == set(others):
        right = [second.position(name) for name in names]
    return first, first.points(left), second.points(right), names


@contextlib.contextmanager
def rows_of(table: Table) -> Iterator[None]:
    """Reword refusals so that they count rows as the file does."""
    try:
        yield
    except RowError as error:
        rows = table.lines[list(error.rows)].tolist()
        raise ReluodeError(f"{table.source}, {error.naming('row', rows)}") from error
