"""Reasons why a system of polynomial fields cannot reach given targets."""

import numpy as np

from reluode.fields.polynomials import PolynomialField
from reluode.fields.systems import VectorFields
from reluode.lie.rank import hormander_rank

CLEAR = 1e-6  # a relative misfit above this is no rounding


def obstacle(fields: VectorFields, x: np.ndarray, y: np.ndarray) -> str | None:
    """A deficient system still reaches some targets, so only a broken invariant is an obstacle."""
    if fields.polynomials is None or fields.radius < np.inf:
        return None
    m, polynomials = fields.m, fields.polynomials
    for i in range(m):
        if not any(v.components[i] for v in polynomials) and (x[:, i] != y[:, i]).any():
            return f"no field moves coordinate {i + 1}, which the targets change"
    if all(map(_projective, polynomials)):
        degrees = {sum(e) for v in polynomials for terms in v.components for e, _ in terms}
        kind = "linear" if degrees <= {1} else "affine" if degrees <= {0, 1} else "projective"
        if _misfit(kind, x, y) > CLEAR:
            return (
                f"every flow of these fields is a {kind} map, "
                "and none takes the sources to the targets"
            )
        source, target = (np.c_[p, np.ones(len(p))] if kind == "affine" else p for p in (x, y))
        if kind != "projective" and np.linalg.matrix_rank(source, rtol=CLEAR) == source.shape[1]:
            determinant = np.linalg.det(np.linalg.lstsq(source, target)[0])
            if determinant <= 0 or (
                all(map(_traceless, polynomials)) and abs(determinant - 1) > 1e-3
            ):
                return (
                    f"only a {kind} map of determinant {determinant:.3g} takes the "
                    "sources to the targets, and no flow of these fields has it"
                )
    # The rank is constant along every trajectory. It is exact where the algebra closes.
    before = hormander_rank(fields, x, budget=0.5)
    after = hormander_rank(fields, y, budget=0.5)
    if before.proved and after.proved and before.rank != after.rank:
        return (
            f"the brackets have rank {before.rank} at the sources "
            f"and {after.rank} at the targets, and flows keep rank"
        )
    return None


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


def _misfit(kind: str, x: np.ndarray, y: np.ndarray) -> float:
    """The least singular value of the equations y·(c·x + γ) = Ax + b; 0 if a map can fit."""
    if kind != "linear":
        x, y = (p - p.mean(0) for p in (x, y))
    x, y = (p / np.maximum(np.abs(p).max(0), 1e-300) for p in (x, y))
    (n, m), lifted = x.shape, np.c_[x, np.ones(len(x))]
    numerator = x if kind == "linear" else lifted
    denominator = lifted if kind == "projective" else lifted[:, -1:]
    equations = np.c_[
        np.kron(numerator, np.eye(m)), (y[:, :, None] * denominator[:, None]).reshape(n * m, -1)
    ]
    return (
        0.0
        if len(equations) < equations.shape[1]
        else float(np.linalg.svd(equations, compute_uv=False)[-1])
    )
