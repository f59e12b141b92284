"""Reading text files."""

import itertools
from pathlib import Path

from reluode._base.errors import ReluodeError

MAX_TEXT_BYTES = 500_000_000
MAX_LINES = 10_000_000


def read_lines(path: Path) -> list[str]:
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ReluodeError(
            f"{path} has {size:.3g} bytes, past the limit of {MAX_TEXT_BYTES:.3g} for text"
        )
    try:
        with path.open(encoding="utf-8-sig") as stream:
            # A no-break space looks like a space, and would split one label into two.
            lines = [line.replace("\xa0", " ") for line in itertools.islice(stream, MAX_LINES + 1)]
    except UnicodeDecodeError as error:
        raise ReluodeError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, CSV UTF-8)"
        ) from error
    if len(lines) > MAX_LINES:
        raise ReluodeError(f"{path} has more than {MAX_LINES:,} lines, the limit for text")
    return lines
