"""The exceptions by which reluode refuses an input or reports an unmet goal."""

from collections.abc import Iterable, Sequence
from typing import Any


class ReluodeError(ValueError):
    """A refusal. The message names the cause."""


class RowError(ReluodeError):
    """A refusal caused by particular rows of the data, which `rows` counts from 0."""

    def __init__(self, rows: Iterable[Any], cause: str) -> None:
        super().__init__(rows, cause)
        self.rows, self.cause = tuple(int(row) for row in rows), cause

    def naming(self, unit: str, numbers: Sequence[int]) -> str:
        """The message with the rows renumbered, for instance as the lines of a file."""
        plural = "s" if len(numbers) > 1 else ""
        return f"{unit}{plural} {' and '.join(map(str, numbers))}: {self.cause}"

    def __str__(self) -> str:
        return self.naming("row", self.rows)
