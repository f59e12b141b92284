"""The files of controls that commands load, and the files that they may overwrite."""

from pathlib import Path
from typing import TYPE_CHECKING

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli.terminal import note
from reluode.io.atomic import require_writable

if TYPE_CHECKING:
    from reluode.models.base import Map


def require_output(out: Path, *inputs: Path | None) -> None:
    if require_writable(out) in [path.resolve() for path in inputs if path]:
        raise ReluodeError(f"writing {out} would overwrite an input")


def require_control_output(out: Path, *inputs: Path | None) -> None:
    """Refuse, before the work starts, to put a control in the place of any other kind of file."""
    from reluode.io.archives import holds_control

    require_output(out, *inputs)
    if out.exists() and out.stat().st_size and not holds_control(out):
        raise ReluodeError(f"{out} exists and is not a saved control; remove it, or name another")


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
