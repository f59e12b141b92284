"""Polynomial vector fields with exact rational coefficients."""

import ast
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError

MAX_DEGREE = 100  # Higher powers leave the range of floats at quite ordinary points.
MAX_TERMS = 2000  # A component with more terms takes JAX too long to compile.
MAX_PAIRS = 100 * MAX_TERMS  # A product of more pairs of terms is refused before it is formed.
# Both of these lie far beyond the range of floats, and only keep exact arithmetic quick.
MAX_EXPONENT = 1000  # This limits the power of ten of a written number.
MAX_BITS = 10**4  # This limits a coefficient's numerator and denominator together.
LETTERS = "xyz"  # These name the coordinates too, if there are no more.

Exponents = tuple[int, ...]
Polynomial = dict[Exponents, Fraction]
Rational = Any  # This is FLINT's `fmpq_mpoly`, which is imported only when it is needed.


@dataclass(frozen=True)
class PolynomialField:
    """A JAX function of x, whose `components` list (exponents, coefficient) pairs."""

    components: tuple[tuple[tuple[Exponents, Fraction], ...], ...]

    @classmethod
    def of(cls, components: Sequence[Polynomial]) -> "PolynomialField":
        return cls(
            tuple(tuple(sorted((e, Fraction(c)) for e, c in p.items() if c)) for p in components)
        )

    @classmethod
    def parse(cls, components: str | Sequence[str]) -> "PolynomialField":
        """From expressions in x1, x2, … (or x, y, z), as a list or separated by commas."""
        texts = components.split(",") if isinstance(components, str) else list(map(str, components))
        return cls.of([_parse(text, len(texts)) for text in texts])

    def __call__(self, x: Float[Array, " m"]) -> Float[Array, " m"]:
        x = jnp.asarray(x) * 1.0
        exponents = sorted({e for terms in self.components for e, _ in terms})
        # Each power and each monomial is formed once, and in a fixed order.
        factors = {e: [(j, n) for j, n in enumerate(e) if n] for e in exponents}
        powers = {(j, n): x[j] ** n for j, n in sorted(set().union(*factors.values()))}
        monomials = {e: math.prod(powers[factor] for factor in factors[e]) for e in exponents}
        zero = jnp.zeros((), x.dtype)
        return jnp.stack(
            [sum((float(c) * monomials[e] for e, c in terms), zero) for terms in self.components]
        )

    def __str__(self) -> str:
        """Text that `parse` reads back exactly."""

        def term(exponents: Exponents, c: Fraction) -> str:
            powers = [f"x{i + 1}" + f"^{n}" * (n > 1) for i, n in enumerate(exponents) if n]
            return "*".join(powers if c == 1 and powers else [str(c), *powers])

        return ", ".join(" + ".join(term(*t) for t in terms) or "0" for terms in self.components)


def _parse(text: str, m: int) -> Polynomial:
    """Python's parser reads the text, which is never evaluated, and FLINT does the arithmetic."""
    import flint

    ring = flint.fmpq_mpoly_ctx.get(("x", m), ordering="lex")
    source = " ".join(text.replace("−", "-").replace("^", "**").split())
    encoded = source.encode()  # The parser counts its positions in bytes.
    variables = {f"x{i + 1}": i for i in range(m)}
    if m <= len(LETTERS):
        variables |= dict(zip(LETTERS, range(m), strict=False))

    def read(node: ast.expr) -> Rational:
        summands = []  # A long sum is a deep tree, so it is walked without recursion.
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            summands.append((node.right, 1 if isinstance(node.op, ast.Add) else -1))
            node = node.left
        return sum((sign * read(summand) for summand, sign in summands), product(node))

    def product(node: ast.expr) -> Rational:
        match node:
            case ast.Constant(int() | float()):
                # The digits count as written, and not as Python would round them.
                number = Decimal(encoded[node.col_offset : node.end_col_offset].decode())
                if abs(number.adjusted()) > MAX_EXPONENT:
                    raise ReluodeError(f"{number} is far outside the range of floats")
                return ring.constant(flint.fmpq(*number.as_integer_ratio()))
            case ast.Name(name) if name in variables:
                return ring.gen(variables[name])
            case ast.UnaryOp(ast.UAdd(), operand):
                return read(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, ast.Mult(), right):
                return _limited_product(read(left), read(right))
            # Only a constant other than 0 has the degree 0.
            case ast.BinOp(left, ast.Div(), right) if (divisor := read(right)).total_degree() == 0:
                return _limited_product(read(left), ring.constant(1) / divisor)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() as n)) if n <= MAX_DEGREE:
                return functools.reduce(_limited_product, [read(left)] * n, ring.constant(1))
        raise ReluodeError(f"{ast.unparse(node)!r} is not a polynomial in x1 to x{m}")

    try:
        return terms_of(read(ast.parse(source, mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, InvalidOperation) as error:
        cause = "write products with *, as in 2*x1^2" if isinstance(error, SyntaxError) else error
        raise ReluodeError(f"cannot read the polynomial {text.strip()[:80]!r}: {cause}") from error


def _limited_product(p: Rational, q: Rational) -> Rational:
    """A short text can stand for a vast polynomial, so each product is held to the limits."""
    if len(p) * len(q) > MAX_PAIRS:
        raise ReluodeError(f"it has more than {MAX_TERMS} terms")
    product = p * q
    bits = max((c.p.bit_length() + c.q.bit_length() for c in product.coeffs()), default=0)
    if len(product) > MAX_TERMS or product.total_degree() > MAX_DEGREE or bits > MAX_BITS:
        raise ReluodeError(
            f"it passes degree {MAX_DEGREE}, {MAX_TERMS} terms or the range of floats"
        )
    return product


def terms_of(p: Rational) -> Polynomial:
    """FLINT's polynomial in Python's own numbers, which hash and pickle."""
    return {tuple(map(int, e)): Fraction(int(c.p), int(c.q)) for e, c in p.terms()}
