"""What a route to the rank finds."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from reluode.lie.words import Word

UNLIMITED = 10**6  # No budget lasts to this length or degree, so it stands for no limit.


class Span(NamedTuple):
    """The directions that the brackets give at some points.

    Attributes:
        growth: `growth[k]` is the rank up to length k + 1, for each length that was finished.
        words: Brackets that span that rank.
        stopped: Why no longer ones were tried, unless a limit on the length was the cause.
        closed_dimension: The dimension of the algebra, if it is proved to close.
        ambiguous: Whether the rank is the greatest possible in only some readings of the points.
        singular_values: In floating point, those of the brackets' balanced matrix.
        tolerance: The singular values above this were counted.
    """

    growth: list[int]
    words: list[Word]
    stopped: str | None = None
    closed_dimension: int | None = None
    ambiguous: bool = False
    singular_values: Float[np.ndarray, " r"] | None = None
    tolerance: float | None = None
