"""Matching the columns of data frames by name, wherever two tables meet."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from reluode._base.errors import ReluodeError
from reluode._base.spreadsheets import unguarded

Names = tuple[str, ...]


def column_names(x: Any) -> Names | None:
    """A data frame's column names as text, or None if they cannot identify its columns."""
    names = tuple(map(str, getattr(x, "columns", ())))
    return names if names and len(set(names)) == len(names) else None


def numbered(names: Sequence[str]) -> bool:
    """Whether these are the names 0, 1, … that pandas gives to columns that have none."""
    return list(names) == [str(j) for j in range(len(names))]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", unguarded(name)).strip().casefold()


def places_of(name: str, names: Sequence[str]) -> list[int]:
    """Where the name stands exactly, or else but for case, outer spaces and a formula's guard."""
    exact = [j for j, other in enumerate(names) if other == name]
    return exact or [j for j, other in enumerate(names) if _folded(other) == _folded(name)]


def select(x: Any, names: Names | None) -> Any:
    """The named columns of a data frame, or of one row as a series. Arrays pass through."""
    if names and hasattr(x, "keys") and getattr(x, "ndim", 0) == 1:
        # With one coordinate, a series is a column of points unless its index names that column.
        if len(names) == 1 and (numbered(names) or names[0] not in x):
            return x
        return select(x.to_frame().T, names).iloc[0]
    labels = list(getattr(x, "columns", ()))
    given = list(map(str, labels))
    if not names or not given or tuple(given) == names:
        return x
    places = [places_of(name, given) for name in names]
    if not any(places) and (numbered(given) or numbered(names)):
        return x
    if missing := [name for name, found in zip(names, places, strict=True) if not found]:
        raise ReluodeError(f"the points lack the columns {missing}")
    if repeated := [name for name, found in zip(names, places, strict=True) if len(found) > 1]:
        raise ReluodeError(f"the points have more than one column for each of {repeated}")
    return x[[labels[j] for (j,) in places]]


def aligned(x: Any, y: Any) -> Any:
    """The table y with its columns in the order of those of x. If no name says otherwise, the
    columns correspond by position."""
    return by_names(y, column_names(x))


def by_names(y: Any, names: Names | None) -> Any:
    """`aligned`, for a first table of which only the names are known."""
    return y if order_by_names(column_names(y), names) is None else select(y, names)


def order_by_names(others: Names | None, names: Names | None) -> list[int] | None:
    """Where each name stands among the others, or None if the columns correspond by position."""
    if not names or not others:
        return None
    places = [places_of(name, others) for name in names]
    if all(found in ([], [j]) for j, found in enumerate(places)):
        return None
    order = [found[0] for found in places if len(found) == 1]
    if len(order) != len(names) or sorted(order) != list(range(len(others))):
        raise ReluodeError(
            f"the columns {list(names)} and {list(others)} match neither by name nor by position"
        )
    return order
