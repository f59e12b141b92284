"""Writing a file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from reluode._base.errors import ReluodeError


def require_writable(path: str | os.PathLike[str]) -> Path:
    """The resolved path, so that long work can fail before it starts."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ReluodeError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ReluodeError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise ReluodeError(f"cannot write {path}: the folder {Path(path).parent} is read-only")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose contents replace the file only once the block has succeeded."""
    target = require_writable(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
