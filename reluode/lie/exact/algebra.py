"""The Lie algebra of polynomial fields, explored length by length in exact arithmetic."""

import math
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from reluode.fields.affine.polynomials import PolynomialField
from reluode.lie.words import Word

if TYPE_CHECKING:
    import flint

# A field W is held as the one polynomial Σ W_i(x) e_i, in the variables x and then e.
Polynomial: TypeAlias = "flint.fmpq_mpoly | flint.nmod_mpoly"

MAX_TERMS = 50_000_000  # A basis with this many terms takes about 1 GB.


class Element(NamedTuple):
    """A bracket, plus some combination of the brackets that came before it.

    Any first k elements therefore span what their k words span, as fields and at any points.
    """

    word: Word
    field: Polynomial


def residue(value: Fraction, prime: int) -> int:
    return value.numerator * pow(value.denominator, -1, prime) % prime


def degree_of(monomial: tuple[int, ...]) -> int:
    """The degree in x of a term of a field, which has one factor e_i besides."""
    return int(sum(monomial)) - 1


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
        self.closed = False
        self.truncated = False
        self.exhausted = False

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
            lead = field.monomial(0)
            if lead in self.basis:
                field = field - self.basis[lead] * field.leading_coefficient()
            elif degree_of(lead) > self.max_degree:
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
