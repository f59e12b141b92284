"""The Lie algebra of polynomial fields, explored length by length in exact arithmetic."""

import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from reluode.fields.polynomials import PolynomialField
from reluode.lie.words import Bracket

MAX_TERMS = 50_000_000  # held in one basis: about 1 GB


class Element(NamedTuple):
    """A bracket, plus some combination of the brackets that came before it.

    Any first k elements therefore span what their k words span, as fields and at any points.
    The field is one polynomial Σ W_i(x) e_i, in the variables x and then e.
    """

    word: Bracket
    field: Any


class Algebra:
    """A basis in echelon form, over the rationals or modulo a prime.

    Fields of a degree above `cap` are set aside; what is found is still in the algebra.
    """

    def __init__(
        self,
        fields: Sequence[PolynomialField],
        prime: int | None,
        deadline: float,
        cap: int | None = None,
    ) -> None:
        import flint

        self.m, self.prime, self.deadline, self.cap = (
            len(fields[0].components),
            prime,
            deadline,
            cap,
        )
        variables = ("x", 2 * self.m)
        if prime is None:
            self.ring = flint.fmpq_mpoly_ctx.get(variables, ordering="deglex")
        else:
            self.ring = flint.nmod_mpoly_ctx.get(variables, modulus=prime, ordering="deglex")
        self.generators = [self._polynomial(v) for v in fields]
        self.basis: dict[tuple[int, ...], Any] = {}
        self.terms = 0
        self.closed = self.capped = self.exhausted = False

    def number(self, value: Fraction) -> Any:
        import flint

        if self.prime is None:
            return flint.fmpq(value.numerator, value.denominator)
        return value.numerator * pow(value.denominator, -1, self.prime) % self.prime

    def _polynomial(self, field: PolynomialField) -> Any:
        units = [tuple(int(i == j) for j in range(self.m)) for i in range(self.m)]
        pairs = zip(units, field.components, strict=True)
        return self.ring.from_dict(
            {e + unit: self.number(c) for unit, terms in pairs for e, c in terms}
        )

    def _parts(self, field: Any) -> tuple[list[Any], list[Any]]:
        """The partial derivatives ∂_j W, and the components W_j."""
        derivatives = [field.derivative(j) for j in range(2 * self.m)]
        return derivatives[: self.m], derivatives[self.m :]

    def _insert(self, field: Any) -> Any:
        """Reduce the field by the basis; keep and return what is left, if anything."""
        while not field.is_zero():
            lead = field.monomial(0)
            if lead not in self.basis:
                if self.cap is not None and sum(lead) - 1 > self.cap:
                    self.capped = True
                    return None
                self.basis[lead] = field = field / field.leading_coefficient()
                self.terms += len(field)
                return field
            field = field - self.basis[lead] * field.leading_coefficient()
        return None

    def levels(self) -> Iterator[list[Element]]:
        """The new elements of each length. Brackets [V_i, W] with new W are enough, so the cost
        follows the dimension of the algebra and not the number of words."""
        generators = [self._parts(v) for v in self.generators]
        level = [
            Element(i, new)
            for i, v in enumerate(self.generators)
            if (new := self._insert(v)) is not None
        ]
        while level:
            yield level
            parents, level = level, []
            for parent in parents:
                if time.monotonic() > self.deadline or self.terms > MAX_TERMS:
                    self.exhausted = True
                    yield level
                    return
                dw, w = self._parts(parent.field)
                for i, (dv, v) in enumerate(generators):
                    bracket = sum(
                        (dw[j] * v[j] - dv[j] * w[j] for j in range(self.m)),
                        self.ring.from_dict({}),
                    )
                    if (new := self._insert(bracket)) is not None:
                        level.append(Element((i, parent.word), new))
        self.closed = not self.capped
