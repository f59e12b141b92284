"""Ending work that has no best effort to offer when the time budget is spent."""

import time
from collections.abc import Callable

from reluode._base.errors import ReluodeError

# A control that was found in time may be verified for this many seconds beyond the budget.
GRACE = 5.0


class OutOfTime(ReluodeError):
    """The budget ended before there was a verified control."""


def watching(deadline: float, work: str) -> Callable[[], None]:
    """A function that raises `OutOfTime` once the deadline has passed."""

    def watch() -> None:
        if time.monotonic() > deadline:
            raise OutOfTime(f"the time budget ended before {work}; give a larger budget")

    return watch
