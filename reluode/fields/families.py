"""Families of vector fields."""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reluode._base.checks import require_choice, require_count, require_positive, require_size
from reluode._base.floats import is_traced
from reluode.fields import State
from reluode.fields.polynomials import MAX_TERMS, PolynomialField
from reluode.fields.systems import VectorField, VectorFields

MAX_DIMENSION = 200


def polynomial_fields(fields: Sequence[str | Sequence[str]]) -> VectorFields:
    """Fields written down: ["x2, 0", "x1^2 - 1/3, x1*x2"]. Coefficients are exact rationals."""
    parsed = tuple(map(PolynomialField.parse, fields))
    require_count(len(parsed), "the number of fields")
    return VectorFields(parsed, len(parsed[0].components))


def _require_dimension(m: int, least: int) -> None:
    require_count(m, "the dimension", least)
    require_size(m, "a point of this family", MAX_DIMENSION)


def _nilpotent_flow(diagonal: np.ndarray, offset: int, t: Array, x: State) -> State:
    """exp(tM)x, for the matrix M with this one diagonal: its series ends."""
    rows, term = list(x), dict(enumerate(x))
    for k in range(1, len(x)):
        term = {
            j - offset: t * (diagonal[min(j, j - offset)] / k).item() * v
            for j, v in term.items()
            if 0 <= j - offset < len(x)
        }
        for i, v in term.items():
            rows[i] = rows[i] + v
    return jnp.stack(rows)


@functools.cache
def five_fields(m: int, cutoff: float | None = None) -> VectorFields:
    """Ax, Bx, e_m, (xᵐ)² e₁ and xᵐ·x, which generate all polynomial fields on Rᵐ.

    A has ones above the diagonal, and B has 1, …, m − 1 below it. With a `cutoff` they are
    multiplied by a smooth function that is 1 up to that radius and 0 beyond twice that.
    """
    _require_dimension(m, 2)
    x, zeros = [f"x{i + 1}" for i in range(m)], ["0"] * (m - 1)
    written = [
        [*x[1:], "0"],
        ["0", *(f"{i + 1}*{v}" for i, v in enumerate(x[:-1]))],
        [*zeros, "1"],
        [f"{x[-1]}^2", *zeros],
        [f"{x[-1]}*{v}" for v in x],
    ]
    fields = tuple(map(PolynomialField.parse, written))
    recipe = json.dumps({"field": "five", "m": int(m), "cutoff": cutoff})
    if cutoff is not None:
        require_positive(cutoff, "the cutoff")
        return VectorFields(
            tuple(_cut_off(v, cutoff) for v in fields), m, None, fields, cutoff, recipe
        )
    flows = (
        functools.partial(_nilpotent_flow, np.ones(m - 1), 1),
        functools.partial(_nilpotent_flow, np.arange(1.0, m), -1),
        lambda t, x: jnp.stack([*x[:-1], x[-1] + t]),
        lambda t, x: jnp.stack([x[0] + t * x[-1] ** 2, *x[1:]]),
        # No flow passes the pole.
        lambda t, x: x / jnp.where(t * x[-1] < 1, 1 - t * x[-1], jnp.nan),
    )
    return VectorFields(fields, m, flows, recipe=recipe)


def _cut_off(field: VectorField, radius: float) -> VectorField:
    def bounded(x: Array) -> Array:
        # From 0 at the radius to 1 at twice it.
        s = (jnp.sum(jnp.asarray(x) ** 2) / radius**2 - 1) / 3
        between = (s > 1e-3) & (s < 1 - 1e-3)  # outside this, the weight is 0 or 1 in floats
        safe = jnp.where(between, s, 0.5)
        return jnp.where(between, jax.nn.sigmoid(1 / safe - 1 / (1 - safe)), s < 0.5) * field(x)

    return bounded


def two_fields(m: int) -> VectorFields:
    """e₁ and Σ_i (xⁱ)³ e_{i+1 mod m} + (xᵐ)² e_m."""
    _require_dimension(m, 2)
    cubes = [f"x{(i - 1) % m + 1}^3" for i in range(m)]
    return polynomial_fields([["1"] + ["0"] * (m - 1), [*cubes[:-1], f"{cubes[-1]} + x{m}^2"]])


def random_polynomial_fields(
    key: PRNGKeyArray, m: int, count: int = 5, degree: int = 2
) -> VectorFields:
    """Fields with independent Gaussian coefficients, exact unless the key is traced."""
    _require_dimension(m, 1)
    require_count(count, "the number of fields")
    require_count(degree, "the degree", 0)
    require_size(math.comb(m + degree, m), "each component", MAX_TERMS)
    choices = itertools.combinations_with_replacement(range(m + 1), degree)
    exponents = [tuple(choice.count(i) for i in range(m)) for choice in choices]
    draws = jax.random.normal(key, (count, m, len(exponents))) / math.sqrt(len(exponents))
    if is_traced(draws):
        monomials = PolynomialField.of([{e: Fraction(1)} for e in exponents])
        return VectorFields(tuple(lambda x, c=c: (c * monomials(x)).sum(1) for c in draws), m)
    fields = [[dict(zip(exponents, row, strict=True)) for row in field] for field in draws.tolist()]
    return VectorFields(tuple(map(PolynomialField.of, fields)), m)


def random_neural_fields(key: PRNGKeyArray, m: int, count: int = 7) -> VectorFields:
    """σ_i(C_i x + b_i) with σ_i(r) = α_i tanh r + β_i r + γ_i r², all parameters Gaussian."""
    c, b, mix = _draw(key, m, count)
    return _ridge_fields("neural", c, b, mix * jnp.array([1, 0.5, 0.25]))


def random_tanh_fields(key: PRNGKeyArray, m: int, count: int = 5) -> VectorFields:
    """tanh(C_i x + b_i). They usually reach full rank, but the theorem does not cover them."""
    c, b, mix = _draw(key, m, count)
    return _ridge_fields("tanh", c, b, jnp.zeros_like(mix).at[:, 0].set(1))


def _draw(key: PRNGKeyArray, m: int, count: int) -> tuple[Array, Array, Array]:
    _require_dimension(m, 1)
    require_count(count, "the number of fields")
    c, b, mix = map(
        jax.random.normal, jax.random.split(key, 3), [(count, m, m), (count, m), (count, 3)]
    )
    return c * math.sqrt(2 / m), b, mix


def _ridge_fields(name: str, c: Any, b: Any, mix: Any) -> VectorFields:
    recipe = None
    if not is_traced(c):
        c, b, mix = (np.asarray(v, float) for v in (c, b, mix))
        recipe = json.dumps({"field": name, "C": c.tolist(), "b": b.tolist(), "mix": mix.tolist()})

    def batched(x: State, which: slice = slice(None)) -> Array:
        matrix, offset, weights = (v[which].astype(x.dtype)[..., None] for v in (c, b, mix))
        r = sum((matrix[:, :, j] * x[j] for j in range(len(x))), offset)
        alpha, beta, gamma = (weights[:, k, None] for k in range(3))
        return jnp.tanh(r) if name == "tanh" else alpha * jnp.tanh(r) + r * (beta + gamma * r)

    def field(i: int, x: Array) -> Array:
        return batched(jnp.asarray(x)[:, None] * 1.0, slice(i, i + 1))[0, :, 0]

    functions = tuple(functools.partial(field, i) for i in range(len(c)))
    return VectorFields(functions, c.shape[1], recipe=recipe, batched=batched)


def from_recipe(recipe: dict[str, Any]) -> VectorFields:
    """The fields that a control file describes."""
    require_choice(recipe["field"], "the field", ("five", "polynomial", "neural", "tanh"))
    if recipe["field"] == "five":
        return five_fields(recipe["m"], *([] if recipe["cutoff"] is None else [recipe["cutoff"]]))
    if recipe["field"] == "polynomial":
        return polynomial_fields(recipe["polynomials"])
    return _ridge_fields(recipe["field"], recipe["C"], recipe["b"], recipe["mix"])
