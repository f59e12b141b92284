"""Invariants, or first integrals: functions I of one point with DI·V = 0 for every field V.

Every bracket then has DI·W = 0 too. So k invariants with independent gradients at a point leave
at most m − k directions there, and no longer brackets are needed once those are found.
"""

import functools
import itertools
import math
import operator
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from reluode._base.checks import Points, require_float64
from reluode._base.errors import ReluodeError
from reluode.fields.affine.polynomials import Polynomial, PolynomialField, terms_of
from reluode.fields.affine.systems import Invariant, VectorField
from reluode.lie.balls.enclosures import Enclosure, Table, expand
from reluode.lie.balls.proof import independent
from reluode.lie.exact.rank import PRIMES, moving, point_pivots
from reluode.lie.formulas import Formula, Formulas, formulas, powers
from reluode.lie.readings.points import Reading

# Invariants are sought up to the highest of these degrees that has at most so many monomials.
MONOMIALS = {4: 130, 3: 130, 2: 2500, 1: math.inf}
MAX_WORK = 5e7  # Finding the invariants may handle this many exponents.
TOLERANCE = 1e-9  # This fraction of the terms of DI·V may be left over from rounding.
# DI·V is tried at each point, and at these relative distances from it, since it may vanish nearby.
DISTANCES = (0, *np.geomspace(1e-6, 1, 15))

Counts = Int[np.ndarray, " N"]


class Limits(NamedTuple):
    """How many directions each point has at most. `given` counts only the given invariants, and
    `certain` only what is proved. `found` lists the invariants that were found, and
    `proved` says whether the given ones are known to be invariants without a tolerance."""

    given: Counts
    certain: Counts
    found: tuple[str, ...]
    proved: bool


def limits(
    fields: Sequence[VectorField],
    read: Sequence[Formulas],
    invariants: Sequence[Invariant],
    exact: Sequence[Reading],
    points: Enclosure,
    deadline: float,
) -> Limits:
    """Check the given invariants, and find others from the fields' formulas, `read`."""
    n, m = points.mid.shape
    given = np.full(n, m)
    certain = np.full(n, m)
    proved = True
    if invariants:
        given, proved = _given(fields, invariants, exact, points)
        certain = given if proved else certain
    names: list[str] = []
    if read:
        free = []
        for reading in read:
            found = _found(reading, deadline)
            pivots = [point_pivots([_gradient(p, m) for p in found], x) for x in exact]
            free += [[m - len(each) for each in per_point] for per_point in pivots]
            needed = sorted({k for each in pivots[0] for k in each})
            names = [str(PolynomialField.of([found[k]])) for k in needed]
        certain = np.minimum(certain, np.max(free, 0))
    if all(isinstance(v, PolynomialField) for v in fields):
        # Where every field vanishes, so does every bracket.
        certain = certain * np.any([moving(fields, x) for x in exact], 0)  # type: ignore[arg-type]
    return Limits(given, certain, tuple(names), proved)


def _gradient(polynomial: Polynomial, m: int) -> PolynomialField:
    return PolynomialField.of(
        [
            {(*e[:j], e[j] - 1, *e[j + 1 :]): c * e[j] for e, c in polynomial.items() if e[j]}
            for j in range(m)
        ]
    )


def _found(read: Formulas, deadline: float) -> list[Polynomial]:
    """A basis of the polynomial invariants of low degree.

    A monomial p is held as p + Σ e_i Dp·V_i, with a new variable e_i for each field. Eliminating
    the terms that have an e_i leaves the invariants.
    """
    import flint

    q = len(read.fields)
    m = len(read.fields[0])
    coefficients = [c for field in read.fields for part in field for c in part.terms.values()]
    work = len(coefficients) * (q + read.variables) / m
    most = MAX_WORK / max(work, 1)
    affordable = (d for d in MONOMIALS if math.comb(m + d, d) <= min(MONOMIALS[d], most))
    degree = max(affordable, default=0)
    if not degree:
        return []
    scale = math.lcm(*(c.denominator for c in coefficients))
    # Rate j is Σ e_i V_iʲ, in whole numbers, which serve both rings.
    rates = [
        {
            powers((i,), q) + powers(monomial, read.variables): int(c * scale)
            for i, field in enumerate(read.fields)
            for monomial, c in field[j].terms.items()
        }
        for j in range(m)
    ]
    variables = ("x", q + read.variables)
    # Most systems have no invariant, which a prime shows much sooner than the rationals do.
    for ring in (
        flint.nmod_mpoly_ctx.get(variables, modulus=PRIMES[0], ordering="lex"),
        flint.fmpq_mpoly_ctx.get(variables, ordering="lex"),
    ):
        x = ring.gens()[q : q + m]
        velocity = list(map(ring.from_dict, rates))
        choices = (itertools.combinations_with_replacement(range(m), d + 1) for d in range(degree))
        basis = {}  # type: ignore[var-annotated]
        found = []  # type: ignore[var-annotated]
        for monomial in itertools.chain(*choices):
            if time.monotonic() > deadline:
                return []
            p = functools.reduce(operator.mul, (x[j] for j in monomial))
            p += sum(p.derivative(q + j) * velocity[j] for j in set(monomial))
            while (lead := p.monomial(0)) in basis:
                p -= basis[lead] * p.leading_coefficient()
            if any(lead[:q]):
                basis[lead] = p / p.leading_coefficient()
            else:
                found.append(p / p.leading_coefficient())
        if not found:
            break
    return [{e[q : q + m]: c for e, c in terms_of(p).items()} for p in found]


def _given(
    fields: Sequence[VectorField],
    invariants: Sequence[Invariant],
    exact: Sequence[Reading],
    points: Enclosure,
) -> tuple[Counts, bool]:
    """The directions that the invariants leave to each point, and whether that is proved."""
    m = points.mid.shape[1]
    q = len(fields)
    gradients = [g for k, each in enumerate(invariants) for g in _gradients(each, k, m)]
    read = formulas([*fields, *(g for _, g in gradients)], m)
    proved = bool(read)
    for place, (k, gradient) in enumerate(gradients, q):
        changes = [_change(r.fields[place], v) for r in read for v in r.fields[:q]]
        if not read or any(change.terms for change in changes):
            # Only a polynomial with exact constants is known to be nonzero from its formula.
            decided = read and read[0].exact and read[0].variables == m
            if decided or _changes_nearby(gradient, fields, points.mid):
                raise ReluodeError(f"invariant {k + 1} is not one: the fields change its value")
            proved = False
    polynomials = [r.polynomials(slice(q, None)) for r in read]
    if polynomials and all(polynomials):
        ranks = [list(map(len, point_pivots(each, x))) for each in polynomials for x in exact]
        return m - np.min(ranks, 0), proved
    functions = [g for _, g in gradients]
    if read:
        values = expand(functions, points, range(m), 0)
        mid, radius = (part[0].transpose(2, 0, 1) for part in values)
    else:
        mid = np.stack([jax.vmap(g)(jnp.asarray(points.mid)) for g in functions], 2)
        radius = TOLERANCE * np.abs(mid)
    return m - np.array(list(map(_least_rank, mid, radius))), proved


def _gradients(invariant: Invariant, k: int, m: int) -> list[tuple[int, VectorField]]:
    """The gradient of each number that invariant k gives, beside k."""
    if isinstance(invariant, str):
        terms = PolynomialField.parse([invariant, *["0"] * (m - 1)]).components[0]
        return [(k, _gradient(dict(terms), m))]
    if not callable(invariant):
        raise ReluodeError(f"invariant {k + 1} must be a function or text, not {invariant!r}")
    require_float64("Checking an invariant")

    def values(x: jax.Array) -> jax.Array:
        return jnp.asarray(invariant(x), float).ravel()

    count = jax.eval_shape(values, np.zeros(m)).size
    return [(k, jax.grad(lambda x, i=i: values(x)[i])) for i in range(count)]


def _change(gradient: Sequence[Formula], field: Sequence[Formula]) -> Formula:
    first, *others = (g * v for g, v in zip(gradient, field, strict=True))
    return sum(others, first)


def _changes_nearby(gradient: VectorField, fields: Sequence[VectorField], x: Points) -> bool:
    """Whether DI·V is more than rounding, at the points or at random ones near them."""

    def terms(z: jax.Array) -> jax.Array:
        return jnp.stack([gradient(z) * jnp.asarray(v(z), float) for v in fields])

    steps = np.multiply.outer(DISTANCES, np.where(x == 0, 1, x))
    near = x + steps * np.random.default_rng(0).uniform(-1, 1, steps.shape)
    found = np.asarray(jax.jit(jax.vmap(jax.vmap(terms)))(near))
    found = np.where(np.isfinite(found).all(-1, keepdims=True), found, 0)
    # The terms may all vanish at one point, so their size is taken over its neighbourhood.
    return bool((np.abs(found.sum(-1)) > TOLERANCE * np.abs(found).max((0, -1))).any())


def _least_rank(mid: Table, radius: Table) -> int:
    """A number of columns that are independent throughout the enclosure."""
    chosen: list[int] = []
    for k in range(mid.shape[1]):
        columns = [*chosen, k]
        if len(chosen) < len(mid) and independent(Enclosure(mid[:, columns], radius[:, columns])):
            chosen = columns
    return len(chosen)
