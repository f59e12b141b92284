"""Polynomial vector fields with exact rational coefficients."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction

import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError

MAX_DEGREE = 100
MAX_TERMS = 2000

Exponents = tuple[int, ...]
Polynomial = dict[Exponents, Fraction]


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
        exponents = {e for terms in self.components for e, _ in terms}
        powers = {
            pair: x[pair[0]] ** pair[1]
            for pair in sorted({p for e in exponents for p in enumerate(e) if p[1]})
        }
        monomials = {
            e: math.prod(powers[p] for p in enumerate(e) if p[1]) for e in sorted(exponents)
        }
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


def _add(p: Polynomial, q: Polynomial, sign: int) -> Polynomial:
    return p | {e: p.get(e, 0) + sign * c for e, c in q.items()}


def _multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    if len(p) * len(q) > 100 * MAX_TERMS:
        raise ReluodeError(f"it has more than {MAX_TERMS} terms")
    product: Polynomial = {}
    for e, c in p.items():
        for f, d in q.items():
            key = tuple(map(sum, zip(e, f, strict=True)))
            product[key] = product.get(key, 0) + c * d
    if len(product) > MAX_TERMS or any(
        sum(e) > MAX_DEGREE or c.denominator.bit_length() + c.numerator.bit_length() > 10**4
        for e, c in product.items()
    ):
        raise ReluodeError(
            f"it passes degree {MAX_DEGREE}, {MAX_TERMS} terms or the range of floats"
        )
    return product


def _parse(text: str, m: int) -> Polynomial:
    """Python's parser reads the text, which is never evaluated."""
    one = (0,) * m
    source = " ".join(text.replace("−", "-").replace("^", "**").split())
    encoded = source.encode()  # The parser counts its positions in bytes.
    variables = {f"x{i + 1}": i for i in range(m)} | (
        dict(zip("xyz", range(m), strict=False)) if m <= 3 else {}
    )

    def read(node: ast.expr) -> Polynomial:
        summands = []  # A long sum is a deep tree, so it is walked without recursion.
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            summands.append((node.right, 1 if isinstance(node.op, ast.Add) else -1))
            node = node.left
        total = product(node)
        for summand, sign in summands:
            total = _add(total, read(summand), sign)
        return total

    def product(node: ast.expr) -> Polynomial:
        match node:
            case ast.Constant(int() | float()):
                # The digits count as written, and not as Python would round them.
                number = Decimal(encoded[node.col_offset : node.end_col_offset].decode())
                if abs(number.adjusted()) > 1000:
                    raise ReluodeError(f"{number} is far outside the range of floats")
                return {one: Fraction(number)}
            case ast.Name(name) if name in variables:
                return {tuple(int(i == variables[name]) for i in range(m)): Fraction(1)}
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                return _add({}, read(operand), -1 if isinstance(op, ast.USub) else 1)
            case ast.BinOp(left, ast.Mult(), right):
                return _multiply(read(left), read(right))
            case ast.BinOp(left, ast.Div(), right) if (
                list(divisor := read(right)) == [one] and divisor[one]
            ):
                return _multiply(read(left), {one: 1 / divisor[one]})
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() as n)) if n <= MAX_DEGREE:
                base = read(left)
                power = {one: Fraction(1)}
                for _ in range(n):
                    power = _multiply(power, base)
                return power
        raise ReluodeError(f"{ast.unparse(node)!r} is not a polynomial in x1 to x{m}")

    try:
        return read(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, InvalidOperation) as error:
        cause = "write products with *, as in 2*x1^2" if isinstance(error, SyntaxError) else error
        raise ReluodeError(f"cannot read the polynomial {text.strip()[:80]!r}: {cause}") from error
