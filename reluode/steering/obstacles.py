"""Reasons why a system of polynomial fields cannot reach given targets."""

import functools

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode.fields.affine.polynomials import PolynomialField
from reluode.fields.affine.systems import VectorFields
from reluode.lie.exact.algebra import Algebra
from reluode.lie.rank import hormander_rank

CLEAR = 1e-6  # A relative size above this is no rounding.
MIXED = 1e-11  # Targets that were computed may be off by this share of their widest range.
MAX_TERMS = 1000  # Ranks are compared only if the algebra closes within this many terms.


def obstacle(
    fields: VectorFields, x: Points, y: Points, allowed: Float[np.ndarray, " m"]
) -> str | None:
    """An invariant of the fields that the targets break by more than the `allowed` miss, if any.

    A low rank alone is no obstacle, since a deficient system still reaches some targets.
    """
    if (
        (polynomials := fields.polynomials) is None
        or fields.radius < np.inf
        or not fields.driftless
    ):
        return None
    allowed = allowed + 4 * np.spacing(np.abs(y).max(0))
    for i in np.flatnonzero((np.abs(x - y) > allowed).any(0)):
        if not any(v.components[i] for v in polynomials):
            return f"no field moves coordinate {i + 1}, which the targets change"
    if all(map(_projective, polynomials)):
        # Such maps mix the coordinates, so a refusal must allow each the rounding of the widest.
        allowed = np.maximum(allowed, MIXED * np.ptp(y, axis=0).max())
        degrees = {sum(e) for v in polynomials for terms in v.components for e, _ in terms}
        kind = "linear" if degrees <= {1} else "affine" if degrees <= {0, 1} else "projective"
        # In these units no coordinate exceeds 1, and none may miss by more than CLEAR.
        source, target = (p if kind == "linear" else p - p.mean(0) for p in (x, y))
        source_unit = np.maximum(np.abs(source).max(0), 1e-300)
        target_unit = np.maximum(np.abs(target).max(0), allowed / CLEAR)
        source = source / source_unit
        target = target / target_unit
        slack = 2 * np.sqrt(x.size) * (allowed / target_unit).max()
        if _misfit(kind, source, target) > slack * np.sqrt(fields.m + 1):
            return (
                f"every flow of these fields is a {kind} map, "
                "and none takes the sources to the targets"
            )
        matrix, _, rank, spread = np.linalg.lstsq(source, target, CLEAR)
        # The matrix must be known so well that its determinant is, to one part in a thousand.
        known = np.linalg.norm(matrix, -2) * spread[-1] > 2e3 * fields.m * slack
        if kind != "projective" and rank == fields.m and known:
            determinant = np.linalg.det(matrix) * (target_unit / source_unit).prod()
            keeps_volume = all(map(_traceless, polynomials))
            if determinant < 0 or (keeps_volume and abs(determinant - 1) > 1e-3):
                return (
                    f"only a {kind} map of determinant {determinant:.3g} takes the "
                    "sources to the targets, and no flow of these fields has it"
                )
    return _rank_change(fields, x, y) if _closes(polynomials) else None


@functools.lru_cache(64)
def _closes(polynomials: tuple[PolynomialField, ...]) -> bool:
    algebra = Algebra(polynomials, max_terms=MAX_TERMS)
    list(algebra.levels())
    return algebra.closed


def _rank_change(fields: VectorFields, x: Points, y: Points) -> str | None:
    """The rank is constant along every trajectory, and exact where the algebra closes."""
    before = hormander_rank(fields, x)
    after = hormander_rank(fields, y)
    (low, _), (high, points) = sorted([(before, x), (after, y)], key=lambda pair: pair[0].rank)
    if not low.proved or low.rank == high.rank:
        return None
    # Rounding alone can raise an exact rank, so the higher one must also be clear numerically.
    sizes = hormander_rank(fields, points, "numerical", max_length=len(high.growth)).singular_values
    if sizes is None or (sizes > CLEAR * sizes[0]).sum() <= low.rank:
        return None
    return (
        f"the brackets have rank {before.rank} at the sources "
        f"and {after.rank} at the targets, and flows keep rank"
    )


def _projective(field: PolynomialField) -> bool:
    """Whether the field is b + Ax + ℓ(x)·x, for a linear form ℓ."""
    forms = []
    for i, terms in enumerate(field.components):
        if any(sum(e) > 2 or (sum(e) == 2 and not e[i]) for e, _ in terms):
            return False
        forms.append(
            {tuple(n - (j == i) for j, n in enumerate(e)): c for e, c in terms if sum(e) == 2}
        )
    return all(form == forms[0] for form in forms)


def _traceless(field: PolynomialField) -> bool:
    return sum(c for i, terms in enumerate(field.components) for e, c in terms if e[i]) == 0


def _misfit(kind: str, x: Points, y: Points) -> float:
    """The least singular value of the equations y·(c·x + γ) = Ax + b, which is 0 if a map fits."""
    n, m = x.shape
    lifted = np.c_[x, np.ones(len(x))]
    numerator = x if kind == "linear" else lifted
    denominator = lifted if kind == "projective" else lifted[:, -1:]
    equations = np.c_[
        np.kron(numerator, np.eye(m)), (y[:, :, None] * denominator[:, None]).reshape(n * m, -1)
    ]
    return float(np.linalg.norm(equations, -2)) if len(equations) >= equations.shape[1] else 0.0
