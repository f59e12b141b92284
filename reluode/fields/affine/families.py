"""Families of vector fields: written polynomials, the five and the two, and random ones."""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.checks import require_count, require_positive, require_size
from reluode._base.floats import Numbers, is_traced
from reluode._base.keys import Key, as_key
from reluode.fields.affine.five import FiveFlow
from reluode.fields.affine.polynomials import MAX_TERMS, PolynomialField
from reluode.fields.affine.systems import MAX_DIMENSION, VectorFields
from reluode.fields.base import State

SATURATED = 1e-3  # This near the ends of a cutoff's shell, its weight rounds to 0 or 1.
# The spreads of α, β and γ fall, so that the unbounded terms do not swamp tanh at ordinary points.
MIX_SPREADS = (1, 0.5, 0.25)


def polynomial_fields(
    fields: Sequence[str | Sequence[str]], drift: str | None = None
) -> VectorFields:
    """Polynomial fields that are written down. Their coefficients are exact rationals.

    Args:
        fields: One text for each field, with commas between its components, as in
            ["x2, 0", "x1^2 - 1/3, x1*x2"]. A list of components may stand for a text.
        drift: The drift, written in the same way.

    Returns:
        The system.
    """
    parsed = tuple(map(PolynomialField.parse, fields))
    require_count(len(parsed), "the number of fields")
    m = len(parsed[0].components)
    # Any of the five fields keep their closed-form flows, so a saved control stays the same map.
    if 2 <= m <= MAX_DIMENSION:
        five = five_fields(m)
        if set(parsed) <= set(five.functions):
            return five.subset([five.functions.index(v) for v in parsed]).with_drift(drift)
    return VectorFields(parsed, m).with_drift(drift)


def _require_dimension(m: int, least: int) -> None:
    require_count(m, "the dimension", least)
    require_size(m, "a point of this family", MAX_DIMENSION, "coordinates")


@dataclass(frozen=True)
class _CutOff:
    field: PolynomialField
    radius: float

    def __call__(self, x: Array) -> Array:
        # This runs from 0 at the radius to 1 at twice the radius.
        s = (jnp.sum(jnp.asarray(x) ** 2) / self.radius**2 - 1) / 3
        between = (s > SATURATED) & (s < 1 - SATURATED)
        safe = jnp.where(between, s, 0.5)
        weight = jnp.where(between, jax.nn.sigmoid(1 / safe - 1 / (1 - safe)), s < 0.5)
        return weight * self.field(x)


@functools.lru_cache(64)
def five_fields(m: int, cutoff: float | None = None) -> VectorFields:
    """Ax, Bx, e_m, (xᵐ)² e₁ and xᵐ·x, whose brackets generate all polynomial fields on Rᵐ.

    The matrix A has ones above the diagonal, and B has 1, …, m − 1 below it. xᵐ is the last
    coordinate, and e_i is the unit vector along coordinate i.

    Args:
        m: The dimension of the state, which is at least 2.
        cutoff: A radius. The fields are then multiplied by a smooth function that is 1 up to that
            radius and 0 beyond twice that. By default they stay polynomials, and have closed-form
            flows.

    Returns:
        The system of the five fields.
    """
    _require_dimension(m, 2)
    x = [f"x{i + 1}" for i in range(m)]
    zeros = ["0"] * (m - 1)
    written = [
        [*x[1:], "0"],
        ["0", *(f"{i + 1}*{v}" for i, v in enumerate(x[:-1]))],
        [*zeros, "1"],
        [f"{x[-1]}^2", *zeros],
        [f"{x[-1]}*{v}" for v in x],
    ]
    fields = tuple(map(PolynomialField.parse, written))
    m = int(m)
    recipe = json.dumps({"field": "five", "m": m, "cutoff": cutoff and float(cutoff)})
    if cutoff is None:
        return VectorFields(fields, m, tuple(map(FiveFlow, range(5))), recipe=recipe)
    require_positive(cutoff, "the cutoff")
    bounded = tuple(_CutOff(v, float(cutoff)) for v in fields)
    return VectorFields(bounded, m, None, fields, float(cutoff), recipe)


def two_fields(m: int) -> VectorFields:
    """e₁ and Σ_i (xⁱ)³ e_{i+1 mod m} + (xᵐ)² e_m.

    Here xⁱ is coordinate i, and e_i is the unit vector along it.

    Args:
        m: The dimension of the state, which is at least 2.

    Returns:
        The system of the two fields.
    """
    _require_dimension(m, 2)
    cubes = [f"x{(i - 1) % m + 1}^3" for i in range(m)]
    return polynomial_fields([["1"] + ["0"] * (m - 1), [*cubes[:-1], f"{cubes[-1]} + x{m}^2"]])


def random_polynomial_fields(key: Key, m: int, count: int = 5, degree: int = 2) -> VectorFields:
    """Polynomial fields with independent Gaussian coefficients.

    Args:
        key: A JAX key or an integer, for the random draws.
        m: The dimension of the state.
        count: The number of fields.
        degree: The greatest total degree of a term.

    Returns:
        The system. Its coefficients are exact rationals, unless the key is traced.
    """
    _require_dimension(m, 1)
    require_count(count, "the number of fields")
    require_count(degree, "the degree", 0)
    require_size(math.comb(m + degree, m), "each component", MAX_TERMS, "terms")
    choices = itertools.combinations_with_replacement(range(m + 1), degree)
    exponents = [tuple(choice.count(i) for i in range(m)) for choice in choices]
    draws = jax.random.normal(as_key(key), (count, m, len(exponents))) / math.sqrt(len(exponents))
    if is_traced(draws):
        monomials = PolynomialField.of([{e: Fraction(1)} for e in exponents])
        return VectorFields(tuple(lambda x, c=c: (c * monomials(x)[None]).sum(1) for c in draws), m)
    fields = [[dict(zip(exponents, row, strict=True)) for row in field] for field in draws.tolist()]
    return VectorFields(tuple(map(PolynomialField.of, fields)), m)


def random_neural_fields(key: Key, m: int, count: int = 7) -> VectorFields:
    """σ_i(C_i x + b_i) with σ_i(r) = α_i tanh r + β_i r + γ_i r², all parameters Gaussian.

    Args:
        key: A JAX key or an integer, for the random draws.
        m: The dimension of the state.
        count: The number of fields.

    Returns:
        The system, with one field for each i.
    """
    c, b, mix = _draw(key, m, count)
    return activated_fields("neural", c, b, mix * jnp.array([MIX_SPREADS]))


def random_tanh_fields(key: Key, m: int, count: int = 5) -> VectorFields:
    """Fields tanh(C_i x + b_i), with Gaussian matrices C_i and vectors b_i.

    They usually reach full rank, but unlike `random_neural_fields` they have no theorem to say so.

    Args:
        key: A JAX key or an integer, for the random draws.
        m: The dimension of the state.
        count: The number of fields.

    Returns:
        The system, with one field for each i.
    """
    c, b, mix = _draw(key, m, count)
    return activated_fields("tanh", c, b, jnp.zeros_like(mix).at[:, 0].set(1))


def _draw(key: Key, m: int, count: int) -> tuple[Array, Array, Array]:
    _require_dimension(m, 1)
    require_count(count, "the number of fields")
    c_key, b_key, mix_key = jax.random.split(as_key(key), 3)
    c = jax.random.normal(c_key, (count, m, m)) * math.sqrt(2 / m)  # This is He's scaling.
    b = jax.random.normal(b_key, (count, m))
    mix = jax.random.normal(mix_key, (count, 3))
    return c, b, mix


@dataclass(frozen=True, eq=False)
class _Activated:
    """The fields σ_i(C_i x + b_i), where `mix` holds α, β and γ of each σ_i."""

    name: str
    c: Float[Numbers, "q m m"]
    b: Float[Numbers, "q m"]
    mix: Float[Numbers, "q 3"]

    def __call__(self, x: State, which: slice = slice(None)) -> Float[Array, "q m N"]:
        c, b, mix = (v[which].astype(x.dtype)[..., None] for v in (self.c, self.b, self.mix))
        r = sum((c[:, :, j] * x[None, None, j] for j in range(len(x))), b)
        alpha, beta, gamma = (mix[:, k, None] for k in range(3))
        return jnp.tanh(r) if self.name == "tanh" else alpha * jnp.tanh(r) + r * (beta + gamma * r)

    def field(self, i: int, x: Array) -> Array:
        return self(jnp.asarray(x)[:, None] * 1.0, slice(i, i + 1))[0, :, 0]


def activated_fields(name: str, c: Numbers, b: Numbers, mix: Numbers) -> VectorFields:
    """The family "neural" or "tanh", with these parameters."""
    recipe = None
    if not is_traced(c):
        c, b, mix = (np.asarray(v, float) for v in (c, b, mix))
        recipe = json.dumps({"field": name, "C": c.tolist(), "b": b.tolist(), "mix": mix.tolist()})
    batched = _Activated(name, c, b, mix)
    functions = tuple(functools.partial(batched.field, i) for i in range(len(c)))
    return VectorFields(functions, c.shape[1], recipe=recipe, batched=batched)
