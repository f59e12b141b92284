"""The tolerance of a numerical rank, from computing every bracket twice.

The second *twin* comes from points and series that are shaken by the relative amount `SHAKE`. To
first order, the twins then differ by SHAKE/EPS times what rounding does to either. That gives an
estimate E of the errors in the matrix of the brackets. By Weyl's inequality no singular value is
off by more than ‖E‖, so those well above it are counted.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from reluode._base.floats import EPS, Numbers, backend
from reluode.fields.affine.systems import VectorFields
from reluode.lie import series
from reluode.lie.numerical.rounding import noise, rounding_size
from reluode.lie.numerical.taylor import taylor

SHAKE = 2.0**-36  # This perturbation is far above rounding, and small enough to act linearly.
SAFETY = 30  # The tolerance is this many times the norm of the estimated rounding errors.
SMALLEST = 1e-300  # A series that is all zero is scaled by this, and so stays zero.

# The series of some brackets at N points. Twins have a last axis for the plain and shaken copies.
Jets = Float[Numbers, "n m words N ..."]
Twins = Float[Numbers, "rows columns 2"]
Matrix = Float[Numbers, "rows columns"]


def jets_of(fields: VectorFields, points: Numbers, order: int) -> Jets:
    """The Taylor series of each field at each point."""
    return jax.vmap(lambda x: taylor(fields.values, x, order).mT, out_axes=-1)(points)


def shaken(points: Numbers) -> Numbers:
    """The points moved a little, which shows what depends on their rounding."""
    return points * (1 + SHAKE * noise(points.shape))


def bulk(jets: Jets, points: Numbers, variables: int, order: int, least: Jets | float = 0) -> Jets:
    """The size of the numbers whose rounding each coefficient may hold. Even one that should be 0
    may hold that of the field's value and slope, as at a point that was turned onto an axis.
    The size is no less than `least` for the value."""
    xp, jets, points = backend(jets, points)
    degrees = series.exponents(variables, order).sum(1)[:, None, None, None]
    reach = xp.maximum(xp.abs(points).max(), 1)
    units = reach ** -degrees.astype(float)
    affine = slice(1 + variables)  # These are the coefficients of the value and the slope.
    sizes = xp.abs(jets[affine] / units[affine]).max((0, 1), keepdims=True)
    return xp.maximum(sizes, least) * units


def twin_series(fields: VectorFields, points: Numbers, order: int) -> Jets:
    """The series of each field scaled to size 1, beside its shaken copy."""
    both = jets_of(fields, jnp.concatenate([points, shaken(points)]), order)
    jets, moved = jnp.split(both, 2, -1)
    scale = jnp.abs(jets).max((0, 1, 3), keepdims=True, where=jnp.isfinite(jets), initial=SMALLEST)
    reach = jnp.maximum(jnp.abs(points).max(), 1)
    hidden = jax.vmap(lambda x: rounding_size(fields.values, x, reach).max(1), out_axes=-1)(points)
    sizes = jnp.abs(jets) + bulk(jets, points, fields.m, order, hidden[None, None])
    shake = SHAKE * noise(jets.shape) * sizes
    return jnp.stack([jets / scale, (moved + shake) / scale], -1)


def balanced(twins: Twins) -> tuple[Matrix, Matrix]:
    """The matrix and its rounding errors, with the columns and then the rows
    scaled to equal error. A bracket that is only rounding thus stays negligible."""
    xp, twins = backend(twins)
    values = twins[..., 0]
    errors = (twins[..., 1] - values) * (EPS / SHAKE)
    for axis in (0, 1):
        size = (xp.abs(errors) / EPS + xp.abs(values)).max(axis, keepdims=True)
        size = xp.where(size > 0, size, 1)
        values = values / size
        errors = errors / size
    return values, errors


def spectrum(twins: Twins) -> tuple[Float[Numbers, " r"], Float[Numbers, ""]]:
    """The singular values of the balanced matrix, and the tolerance below which they are noise."""
    xp, values, errors = backend(*balanced(twins))
    singular = xp.linalg.svd(values, compute_uv=False)
    error_norm = xp.linalg.svd(errors, compute_uv=False)[0]
    return singular, SAFETY * (error_norm + EPS * singular[0])


def as_columns(jets: Jets) -> Twins:
    """The values of the brackets, with a column for each."""
    xp, values = backend(jets[0])
    m, words, n, *twins = values.shape
    return xp.moveaxis(values, 2, 0).reshape(n * m, words, *twins)
