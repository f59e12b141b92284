"""The files of controls that commands load, and the files that they may overwrite."""

from pathlib import Path
from typing import TYPE_CHECKING

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli.terminal import note
from reluode.io.atomic import require_writable

if TYPE_CHECKING:
    from reluode.models.base import Map

# These endings promise a format that is no delimited text, and programs choose a reader by them.
_OTHER_FORMATS = """
    xlsx xlsm xlsb xls ods numbers parquet pq feather arrow orc npy npz h5 hdf5 nc mat pkl pickle
    dta sav rds sqlite db json jsonl xml html gz bz2 xz zst zip tar pdf png svg
"""
OTHER_FORMATS = frozenset(f".{ending}" for ending in _OTHER_FORMATS.split())


def require_output(out: Path, *inputs: Path | None) -> None:
    if require_writable(out) in [path.resolve() for path in inputs if path]:
        raise ReluodeError(f"writing {out} would overwrite an input")


def require_control_output(out: Path, *inputs: Path | None) -> None:
    """Refuse, before the work starts, to put a control in the place of any other kind of file."""
    from reluode.io.archives import holds_control

    require_output(out, *inputs)
    if out.exists() and out.stat().st_size and not holds_control(out):
        raise ReluodeError(f"{out} exists and is not a saved control; remove it, or name another")


def best_effort_output(out: Path, *inputs: Path | None) -> Path:
    """The file for a control that missed its goal, which must never replace one that met it."""
    beside = out.with_suffix(".unconverged.npz")
    require_control_output(beside, *inputs)
    return beside


def require_text_output(out: Path) -> None:
    """Refuse to write a table over any file, or under the name of another format."""
    if out.suffix.lower() in OTHER_FORMATS:
        raise ReluodeError(
            f"cannot write {out}: the table is text, not {out.suffix}; end the name in .csv or .tsv"
        )
    if require_writable(out).exists():
        raise ReluodeError(f"{out} exists; remove it, or name another")


def load_map(path: Path) -> "Map":
    """A saved model. A bare control stands for its map of points."""
    model = reluode.load(path)
    if not getattr(model, "converged", True):
        note(f"warning: {path} is a best effort that missed its targets")
    return reluode.Transport(model) if isinstance(model, reluode.Control) else model


def load_classifier(path: Path) -> "reluode.Classifier":
    if not isinstance(model := reluode.load(path), reluode.Classifier):
        raise ReluodeError(f"{path} does not hold a control with labels")
    return model
