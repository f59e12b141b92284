"""Reading .npz archives without pickle and within the size limit."""

import lzma
import os
import zipfile
import zlib
from tokenize import TokenError

import numpy as np

from reluode._base.checks import MAX_ENTRIES, require_size
from reluode._base.errors import ReluodeError

# NumPy parses an array's header as Python, so a damaged one raises the parser's errors.
BAD_HEADER = (SyntaxError, TokenError, TypeError, OverflowError)
BAD_STREAM = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
DAMAGE = (*BAD_HEADER, *BAD_STREAM, ValueError, MemoryError)


def read_archive(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            return _arrays(zipfile.ZipFile(file), str(path))
        except ReluodeError:
            raise
        except (*DAMAGE, OSError) as error:  # A damaged offset makes a seek fail.
            raise ReluodeError(
                f"{path} is truncated, or is not a plain .npz archive ({error})"
            ) from error


def _arrays(archive: zipfile.ZipFile, name: str) -> dict[str, np.ndarray]:
    require_size(sum(m.file_size for m in archive.infolist()) / 8, name, 3 * MAX_ENTRIES)
    # NumPy reads only as far as a header says, which may be short of the checksum.
    if (broken := archive.testzip()) is not None:
        raise ReluodeError(f"{name} is damaged: its entry {broken!r} fails its checksum")
    members = [member for member in archive.namelist() if member.endswith(".npy")]
    return {member[:-4]: np.lib.format.read_array(archive.open(member)) for member in members}


def holds_control(path: str | os.PathLike[str]) -> bool:
    """Whether this file has the entries of a saved control or network."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except DAMAGE:
        return False
    return "meta.npy" in names and ("durations.npy" in names or "offsets.npy" in names)
