"""The Lie algebra of polynomial fields, explored length by length in exact arithmetic."""

import math
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import equinox as eqx

from reluode._base.checks import require_count, require_positive
from reluode._base.errors import ReluodeError
from reluode._base.results import Result
from reluode.fields.affine.polynomials import PolynomialField
from reluode.fields.affine.systems import VectorFields
from reluode.lie.brackets import generators
from reluode.lie.words import Word

if TYPE_CHECKING:
    import flint

# A field W is held as the one polynomial Σ W_i(x) e_i, in the variables x and then e.
Polynomial: TypeAlias = "flint.fmpq_mpoly | flint.nmod_mpoly"
Verdict = Literal["full", "deficient", "undecided"]

MAX_TERMS = 50_000_000  # A basis with this many terms takes about 1 GB.


class Element(NamedTuple):
    """A bracket, plus some combination of the brackets that came before it.

    Any first k elements therefore span what their k words span, as fields and at any points.
    """

    word: Word
    field: Polynomial


def residue(value: Fraction, prime: int) -> int:
    return value.numerator * pow(value.denominator, -1, prime) % prime


class Algebra:
    """A basis in echelon form, over the rationals or modulo a prime.

    Fields above `max_degree` are set aside, and what is found is still in the algebra. It is
    `closed` once the basis is complete, and `exhausted` if the deadline or `max_terms` came first.
    """

    def __init__(
        self,
        fields: Sequence[PolynomialField],
        prime: int | None = None,
        deadline: float = math.inf,
        max_degree: float = math.inf,
        max_terms: int = MAX_TERMS,
    ) -> None:
        import flint

        self.m = len(fields[0].components)
        self.prime = prime
        self.deadline = deadline
        self.max_degree = max_degree
        self.terms_left = max_terms
        variables = ("x", 2 * self.m)
        if prime is None:
            self.ring = flint.fmpq_mpoly_ctx.get(variables, ordering="deglex")
        else:
            self.ring = flint.nmod_mpoly_ctx.get(variables, modulus=prime, ordering="deglex")
        self.generators = [self._polynomial(v) for v in fields]
        self.basis: dict[tuple[int, ...], Polynomial] = {}
        self.closed = self.truncated = self.exhausted = False

    def number(self, value: Fraction) -> "int | flint.fmpq":
        import flint

        return residue(value, self.prime) if self.prime else flint.fmpq(*value.as_integer_ratio())

    def _polynomial(self, field: PolynomialField) -> Polynomial:
        units = [tuple(int(i == j) for j in range(self.m)) for i in range(self.m)]
        pairs = zip(units, field.components, strict=True)
        return self.ring.from_dict(
            {e + unit: self.number(c) for unit, terms in pairs for e, c in terms}
        )

    def _parts(self, field: Polynomial) -> tuple[list[Polynomial], list[Polynomial]]:
        """The partial derivatives ∂_j W, and the components W_j."""
        derivatives = [field.derivative(j) for j in range(2 * self.m)]
        return derivatives[: self.m], derivatives[self.m :]

    def _insert(self, word: Word, field: Polynomial) -> list[Element]:
        """Reduce the field by the basis, and keep and return what is left, if anything."""
        while not field.is_zero():
            if (lead := field.monomial(0)) in self.basis:
                field = field - self.basis[lead] * field.leading_coefficient()
            elif int(sum(lead)) - 1 > self.max_degree:
                self.truncated = True
                break
            else:
                self.basis[lead] = field / field.leading_coefficient()
                self.terms_left -= len(field)
                return [Element(word, self.basis[lead])]
        return []

    def levels(self) -> Iterator[list[Element]]:
        """The new elements of each length. Brackets [V_i, W] with new W are enough, so the cost
        follows the dimension of the algebra and not the number of words. A length that is cut
        short is not given out."""
        letters = [self._parts(v) for v in self.generators]
        zero = self.ring.from_dict({})
        level = [new for i, v in enumerate(self.generators) for new in self._insert((i,), v)]
        while level:
            yield level
            parents = level
            level = []
            for parent in parents:
                if time.monotonic() > self.deadline or self.terms_left < 0:
                    self.exhausted = True
                    return
                dw, w = self._parts(parent.field)
                for i, (dv, v) in enumerate(letters):
                    bracket = sum((dw[j] * v[j] - dv[j] * w[j] for j in range(self.m)), zero)
                    level += self._insert((i, *parent.word), bracket)
        self.closed = not self.truncated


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
    require_count(highest := 10**6 if max_degree is None else max_degree, "max_degree", degree)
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
            found = max(found, sum(sum(lead) - 1 <= degree for lead in algebra.basis))
            if found == dimension:
                return Generation("full", found, dimension)
        if algebra.closed or algebra.exhausted or working == highest or time.monotonic() > deadline:
            return Generation("deficient" if algebra.closed else "undecided", found, dimension)
        working = min(working + 1 + working // 4, highest)
