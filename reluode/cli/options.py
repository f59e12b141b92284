"""Arguments, options and groups of options that several commands take."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError, RowError, RowWarning
from reluode.cli.terminal import note

if TYPE_CHECKING:
    from reluode._base.checks import Points
    from reluode.cli.inputs import Input
    from reluode.control.bounds import BoundsLike

Data = Annotated[Path, Argument(help="A table: text, .xlsx, .parquet, .npy, .npz, or - for stdin.")]
Saved = Annotated[Path, Argument(help="A saved control.")]
Out = Annotated[Path, Option(help="Where to save the control (.npz).")]
Label = Annotated[
    str | None,
    Option(help="The label column, by name or number from 1. Default: as saved, or the last."),
]
Width = Annotated[int, Option(help="Neurons in a layer.")]
Horizon = Annotated[float, Option(help="The total time.")]
Added = Annotated[int, Option(help="Zero coordinates appended to every point.")]
Budget = Annotated[float, Option(help="The seconds that a search may take.")]
Bounds = Annotated[
    tuple[str, str] | None,
    Option(
        metavar="LOW HIGH",
        help="The least and the greatest input: one number each, or lists such as 0,-1 2,1",
    ),
]
Scale = Annotated[
    str | None,
    Option(help="The unit of a radius in each column: deviation, or a list such as 1,0.5,0"),
]
Tolerance = Annotated[
    str | None,
    Option(help="The miss allowed: one number, or one for each column, such as 1e-3,1e-6"),
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of every random choice.")]


def bounds_of(words: tuple[str, str] | None) -> "BoundsLike":
    """The numbers that `--bounds` lists."""
    import numpy as np

    if words is None:
        return None
    try:
        low, high = (np.array(word.split(","), float) for word in words)
    except ValueError:
        raise ReluodeError(
            f"--bounds takes numbers separated by commas, not {' '.join(words)!r}"
        ) from None
    return low, high


def tolerance_of(text: str | None) -> list[float] | None:
    """The numbers that `--tolerance` lists."""
    try:
        return None if text is None else list(map(float, text.split(",")))
    except ValueError:
        raise ReluodeError(f"--tolerance takes numbers separated by commas, not {text!r}") from None


def scale_of(text: str | None, x: "Points") -> list[float] | None:
    """The lengths that `--scale` lists, or the standard deviations of the points' columns."""
    if text is None:
        return None
    try:
        return x.std(0).tolist() if text == "deviation" else list(map(float, text.split(",")))
    except ValueError:
        raise ReluodeError(
            f"--scale takes the word deviation, or numbers separated by commas, not {text!r}"
        ) from None


@dataclass(frozen=True)
class Reading:
    """The options of every command that reads a table."""

    columns: Annotated[
        str | None, Option(help="The coordinate columns, comma-separated. Default: all the rest.")
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a row names the columns.")
    ] = None
    decimal: Annotated[
        str | None, Option(help="The decimal mark, '.' or ',', if the file is ambiguous.")
    ] = None
    encoding: Annotated[str, Option(help="That of text files, such as cp1252 or utf-16.")] = "utf-8"

    def read(self, path: Path, label: str | None = None) -> "Input":
        from reluode.cli.inputs import Input

        table = reluode.read_table(
            path, header=self.header, decimal=self.decimal, encoding=self.encoding
        )
        for text in table.notes:
            note(f"{path}: {text}")
        return Input(table, self.columns, label)

    @contextlib.contextmanager
    def open(self, path: Path, label: str | None = None) -> Iterator["Input"]:
        """Read a table, and make the messages within the block count rows as its file does."""
        given = self.read(path, label)

        def show(message: Warning | str, *_: object) -> None:
            if isinstance(message, RowWarning):
                message = f"{path}, {message.naming('row', given.lines(message.rows))}"
            note(f"warning: {message}")

        try:
            with warnings.catch_warnings():
                warnings.showwarning = show  # type: ignore[assignment]
                yield given
        except RowError as error:
            rows = given.lines(error.rows)
            raise ReluodeError(f"{path}, {error.naming('row', rows)}") from error
