"""The exceptions by which reluode refuses an input or reports an unmet goal."""

from collections.abc import Iterable, Sequence
from typing import SupportsInt

# A message lists at most this many rows.
LISTED = 10


class ReluodeError(ValueError):
    """A refusal. The message names the cause."""


class AboutRows(Exception):
    """A message about particular rows of the data, which `rows` counts from 0."""

    def __init__(self, rows: Iterable[SupportsInt], cause: str) -> None:
        self.rows = tuple(int(row) for row in rows)
        self.cause = cause
        super().__init__(self.rows, cause)

    def naming(self, unit: str, numbers: Sequence[int]) -> str:
        """The message with the rows renumbered, for instance as the lines of a file."""
        more = [f"{len(numbers) - LISTED} more"] if len(numbers) > LISTED else []
        *first, last = [*map(str, numbers[:LISTED]), *more]
        listed = f"{unit}s {', '.join(first)} and {last}" if first else f"{unit} {last}"
        return f"{listed}: {self.cause}"

    def __str__(self) -> str:
        return self.naming("row", self.rows)


class RowError(AboutRows, ReluodeError):
    """A refusal that these rows caused."""


class RowWarning(AboutRows, UserWarning):
    """A notice that these rows were not taken as they stand."""
