"""What commands print: results on stdout, and notes on stderr."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import typer

from reluode._base.errors import ReluodeError
from reluode._base.spreadsheets import guarded

# These JSON keys are too short to say what was measured, so they are printed in full.
WORDS = {
    "accuracy": "training accuracy",
    "estimated_accuracy": "accuracy to expect on new rows",
    "estimate_interval": "its 95% interval",
    "majority_rate": "that of the commonest label",
    "held_out": "mean log-density of held-out rows",
    "r2": "R² on held-out rows",
    "linear_r2": "that of a linear model",
    "train_r2": "R² on training rows",
    "outliers": "rows with a wild cell",
    "loss": "training loss",
    "margin": "margin in output space",
    "error": "largest error on these points",
    "predict_error": "the same in float64",
    "checked": "is flow compares",
    "failures": "points with no finite image",
    "folds": "points at a fold",
    "flips": "labels that flip",
    "rows_wrong": "rows refuted",
    "rows_missed": "of those, with a wrong label",
    "rows_not_robust": "of those, right but not robust",
}


class Report(NamedTuple):
    """A command's figures, the cause if it missed its goal, and any text to print for them."""

    figures: Mapping[str, object]
    failure: str | None = None
    text: str | None = None

    def show(self, as_json: bool) -> None:
        if as_json or self.text is None:
            report(self.figures, as_json)
        else:
            typer.echo(self.text.encode(), nl=False)  # As bytes, it is UTF-8 in any locale.
        if self.failure:
            raise ReluodeError(self.failure)


def attributes(result: object, names: str) -> dict[str, object]:
    """The figures of a result that have these space-separated names, unless they are None."""
    return {name: value for name in names.split() if (value := getattr(result, name)) is not None}


def as_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """A table in which text stays text: a cell that a spreadsheet would run gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [guarded(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def note(text: str) -> None:
    typer.echo(text, err=True)


def report(figures: Mapping[str, object], as_json: bool) -> None:
    """Print one JSON object, or one figure a line."""
    if as_json:
        typer.echo(json.dumps({name: _finite(value) for name, value in figures.items()}))
        return
    lines = {WORDS.get(name, name.replace("_", " ")): value for name, value in figures.items()}
    for words, value in lines.items():
        typer.echo(f"{words:<{max(map(len, lines))}}  {_text(value)}")


def _finite(value: object) -> object:
    """The value with None for infinity and NaN, which JSON lacks."""
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        more = f", … ({len(value)} in all)" if len(value) > 20 else ""
        return ", ".join(map(_text, value[:20])) + more or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
