"""Reading .npz archives without pickle and within the size limit."""

import os
import zipfile
import zlib

import numpy as np

from reluode._base.checks import MAX_ENTRIES, require_size
from reluode._base.errors import ReluodeError

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError)


def read_archive(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            require_size(sum(m.file_size for m in members) / 8, str(path), 3 * MAX_ENTRIES)
            return {m.filename[:-4]: np.lib.format.read_array(archive.open(m)) for m in members}
    except ReluodeError:
        raise
    except DAMAGE as error:
        raise ReluodeError(
            f"{path} is truncated, or is not a plain .npz archive ({error})"
        ) from error


def holds_control(path: str | os.PathLike[str]) -> bool:
    """Whether this file has the entries of a saved control or network."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return False
    return "meta.npy" in names and ("durations.npy" in names or "offsets.npy" in names)
