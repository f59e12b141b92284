"""`generates_polynomials`: do the brackets span every polynomial field up to a degree?"""

import math
import time
from typing import Literal

import equinox as eqx

from reluode._base.checks import require_count, require_positive
from reluode._base.errors import ReluodeError
from reluode._base.results import Result
from reluode.fields.affine.systems import VectorFields
from reluode.lie.brackets import generators
from reluode.lie.exact.algebra import Algebra, degree_of
from reluode.lie.span import UNLIMITED

Verdict = Literal["full", "deficient", "undecided"]

# Each working degree starts afresh, so it passes the last one by 1 and by this share.
GROWTH = 1 / 4


class Generation(Result):
    """The result of `generates_polynomials`, which is true if the verdict is "full".

    Attributes:
        verdict: "full" if the brackets span all the fields that were sought, "deficient" if they
            provably give nothing more, and otherwise "undecided".
        found: How many independent fields of those sought are proved to lie in that span.
        dimension: How many independent polynomial fields there are up to the degree.
    """

    verdict: Verdict = eqx.field(static=True)
    found: int = eqx.field(static=True)
    dimension: int = eqx.field(static=True)

    @property
    def ok(self) -> bool:
        """Whether every field that was sought is proved to lie in the span of the brackets."""
        return self.verdict == "full"

    def __bool__(self) -> bool:
        return self.ok


def generates_polynomials(
    fields: VectorFields, degree: int, *, max_degree: int | None = None, budget: float = 60.0
) -> Generation:
    """Whether the brackets span every polynomial field up to this degree, over the rationals.
    For fields with a cutoff, the answer holds inside it.

    Low degrees may need brackets of higher ones, so the working degree rises until the answer is
    known, it has reached `max_degree`, or `budget` seconds have passed.

    Args:
        fields: A system of polynomial fields. A drift counts as one more field.
        degree: The greatest degree of the fields that are sought.
        max_degree: The greatest degree of the brackets to work with. By default there is no limit.
        budget: The seconds after which no new brackets are begun.

    Returns:
        The `verdict`, and how many of the `dimension` fields were `found`.
    """
    require_count(degree, "the degree", 0)
    highest = UNLIMITED if max_degree is None else max_degree
    require_count(highest, "max_degree", degree)
    require_positive(budget, "the time budget")
    polynomials = generators(fields).polynomials if isinstance(fields, VectorFields) else None
    if polynomials is None:
        raise ReluodeError("this check needs polynomial fields: see polynomial_fields")
    dimension = fields.m * math.comb(fields.m + degree, degree)
    deadline = time.monotonic() + budget
    working = degree
    found = 0
    while True:
        algebra = Algebra(polynomials, None, deadline, working)
        for _ in algebra.levels():
            # In echelon form by degree, the low leading terms count the low-degree fields.
            found = max(found, sum(degree_of(lead) <= degree for lead in algebra.basis))
            if found == dimension:
                return Generation("full", found, dimension)
        if algebra.closed:
            return Generation("deficient", found, dimension)
        if algebra.exhausted or working == highest or time.monotonic() > deadline:
            return Generation("undecided", found, dimension)
        working = min(working + 1 + int(GROWTH * working), highest)
