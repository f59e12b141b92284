"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    Path, Argument(help="A table: delimited text, .xlsx, .parquet, .npy or .npz; - for stdin.")
]
Saved = Annotated[Path, Argument(help="A saved control.")]
Out = Annotated[Path, Option(help="Where to save the control (.npz).")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Label = Annotated[
    str | None, Option(help="The label column, by name or number from 1. Default: the last.")
]
Columns = Annotated[
    str | None, Option(help="The coordinate columns, comma-separated. Default: all the rest.")
]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether a row names the columns.")
]
Decimal = Annotated[
    str | None, Option(help="The decimal mark, '.' or ',', if the file is ambiguous.")
]
Encoding = Annotated[str, Option(help="The encoding of text files, such as cp1252 or utf-16.")]
Width = Annotated[int, Option(help="Neurons in a layer.")]
Horizon = Annotated[float, Option(help="The total time.")]
Added = Annotated[int, Option(help="Zero coordinates appended to every point.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of every random choice.")]
