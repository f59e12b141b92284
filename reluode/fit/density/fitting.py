"""`fit_density`, and the transport between two laws."""

from typing import Any

import equinox as eqx
import numpy as np
from threadpoolctl import threadpool_limits

from reluode._base import checks
from reluode._base.columns import Names, by_names, column_names, order_by_names
from reluode._base.errors import ReluodeError
from reluode._base.keys import Key, generator
from reluode._base.results import Result
from reluode._base.scales import spreads
from reluode.fit.density import columns, quantiles
from reluode.fit.density.quantiles import Rows
from reluode.fit.density.slices import control_of, piecewise
from reluode.fit.ridges.smooth import SmoothChain
from reluode.models.density import Density
from reluode.models.transport import Transport
from reluode.ridges import RidgeChain
from reluode.tabular.rounding import precision_of
from reluode.tabular.survey import Survey

LEAST_ROWS = 10
MOST_SLICES = 1000
MOST_COLUMNS = 1024
# Beyond so many rows, or so many numbers, the fit takes a random sample.
MOST_ROWS = 2**17
MOST_ENTRIES = 2**22
MOST_HELD = 1000  # A fifth of the rows is held out up to so many, and never less than a tenth.
# Columns whose combination varies less than this, in standard units, count as dependent.
DEPENDENT = 1e-7
# On normal data the baseline is the best that can be had, so a fit may fall short of it by the cost
# of its further parameters, in nats for each column, and by so many standard errors.
SHORTFALL = 0.05
STANDARD_ERRORS = 2


class FittedDensity(Density, Result):
    """A density that was fitted to a sample.

    Attributes:
        held_out: The mean log-density of rows that were held out of the fit, in the data's units.
            Those rows decided when to stop, so on a small table it is slightly too high.
        baseline: The least `held_out` that is `ok`. It is that of independent normal columns, less
            an allowance for chance.
        slices: The number of slices, each of which moves the points by their height along one
            direction.
        refined: Whether training improved on the explicit construction.
        resolution: For each column, the usual step to which its values were taken to be rounded.
            It is 0 for a column without repeated values.
    """

    held_out: float = eqx.field(kw_only=True)
    baseline: float = eqx.field(kw_only=True)
    slices: int = eqx.field(static=True, kw_only=True)
    refined: bool = eqx.field(static=True, kw_only=True)
    resolution: tuple[float, ...] = eqx.field(static=True, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the held-out rows are about as likely as under independent normal columns, or
        more so."""
        return bool(np.isfinite(self.held_out) and self.held_out >= self.baseline)

    def __repr__(self) -> str:
        return (
            f"FittedDensity(slices={self.slices}, switches={self.switches}, "
            f"held_out={self.held_out:.4g}, refined={self.refined})"
        )


def fit_density(
    x: Any, *, key: Key = 0, slices: int = 32, refine: bool = True, horizon: float = 1.0
) -> FittedDensity:
    """A closed-form ReLU control that carries the law of the rows to the standard normal law.

    It is constructed from quantile maps: along each column, along the principal axes, and then
    along the directions in which the rows are least normal, until held-out rows gain no more. A
    column with repeated values is taken to be rounded, and each is spread over its own gap.

    Args:
        x: The rows, of shape [N, d] or [N], as an array or a data frame, in any units.
        key: A JAX key or an integer, for the held-out rows, the directions and the training.
        slices: The most maps along chosen directions, after those of the columns and the axes.
        refine: Whether to train those maps together afterwards. The trained ones are kept only if
            the held-out rows prefer them. A single column is not trained.
        horizon: The control's total time.

    Returns:
        The density, with `log_prob`, `sample` and `control`.
    """
    checks.require_float64("Fitting a density")
    checks.require_count(slices, "slices", 0)
    checks.require_size(slices, "this density", MOST_SLICES, "slices")
    checks.require_positive(horizon, "the horizon")
    points = checks.as_points(x)
    rng = generator(key)
    checks.require_size(d := points.shape[1], "this density", MOST_COLUMNS, "columns")
    size = min(len(points), MOST_ROWS, max(MOST_ENTRIES // d, 8 * d))
    _require_rows(size, d)
    points = points[rng.choice(len(points), size, replace=False)]
    survey = Survey.of(points, precision=precision_of(x))
    observations = int(survey.is_original.sum())
    _require_rows(observations, d, copied=True)
    _require_spread(survey.near, column_names(x))
    spread, resolution = columns.spread_repeats(survey, rng)

    share = min(0.2, max(0.1, MOST_HELD / observations))
    held = survey.held_out(share, rng)
    fitted_observations = int(survey.is_original[~held].sum())
    rows = Rows(spread[~held], spread[held], np.zeros(held.sum()), fitted_observations)
    with threadpool_limits(1, "blas"):
        maps = [columns.column_map(rows, survey.is_original[~held], j, slices) for j in range(d)]
        rows = rows.through(*(one.slice(j, d) for j, one in enumerate(maps)))
        later, refined = _slices(rows, slices, refine, rng)
    centre = np.array([one.centre for one in maps])
    first = [one.slice(j, d, centre[j]) for j, one in enumerate(maps)]
    control = control_of(RidgeChain.joined(*first, *later), centre, horizon)
    model = Density(control, columns=column_names(x))
    return FittedDensity(
        **vars(model),
        held_out=float(model.log_prob(spread[held]).mean()),
        baseline=_baseline(spread[~held], spread[held]),
        slices=len(first + later),
        refined=refined,
        resolution=tuple(resolution.tolist()),
    )


@np.errstate(all="ignore")
def _baseline(fitted: checks.Points, held: checks.Points) -> float:
    """The held-out rows' mean log-density under independent normal columns, less the allowance."""
    scale = spreads(fitted)
    z = (held - fitted.mean(0)) / scale
    normal = -(z**2 / 2 + np.log(scale) + np.log(2 * np.pi) / 2).sum(1)
    error = np.sqrt(held.shape[1] / 2 / len(held))  # A normal column's log-density has variance ½.
    return float(normal.mean() - SHORTFALL * held.shape[1] - STANDARD_ERRORS * error)


def _slices(
    rows: Rows, count: int, refine: bool, rng: np.random.Generator
) -> tuple[list[RidgeChain], bool]:
    """The slices after those of the columns, and whether they were trained."""
    if rows.fitted.shape[1] == 1:  # The column's map has done the whole job.
        return [], False
    principal = quantiles.whitening(rows)
    rows = rows.through(*principal)
    options = [quantiles.smooth_maps(rows, count, rng)]
    if refine and count:
        from reluode.fit.density import refinement  # Only training needs optax.

        options.append(refinement.refine(rows, options[0], count, rng))
    results = [_piecewise(rows, option) for option in options]
    best = int(np.nanargmax([likelihood for _, likelihood in results]))
    return [*principal, *results[best][0]], best > 0


def _piecewise(rows: Rows, smooth: list[SmoothChain]) -> tuple[list[RidgeChain], float]:
    found = []
    for one in smooth:
        found.append(piecewise(one, rows.fitted))
        rows = rows.through(found[-1])
    return found, rows.likelihood


def _require_rows(size: int, d: int, copied: bool = False) -> None:
    if size < (least := max(LEAST_ROWS, d + d // 4 + 2)):
        raise ReluodeError(
            f"a density in dimension {d} needs {least} rows, and there are {size}"
            + " besides copies" * copied
        )


def _require_spread(x: checks.Points, names: Names | None) -> None:
    """Refuse rows that lie in a hyperplane, where a density would be infinite."""

    def listed(columns: np.ndarray) -> str:
        found = [repr(names[j]) if names else str(j) for j in np.flatnonzero(columns)]
        return ", ".join(found[:12]) + ", …" * (len(found) > 12)

    if (constant := np.ptp(x, axis=0) == 0).any():
        raise ReluodeError(
            f"a constant column has no density; leave out these columns: {listed(constant)}"
        )
    _, sizes, axes = np.linalg.svd((x - x.mean(0)) / spreads(x), full_matrices=False)
    if sizes[-1] < DEPENDENT * sizes[0]:
        raise ReluodeError(
            f"each of the columns {listed(np.abs(axes[-1]) > 1e-4)} is an affine function of the "
            "others, so the rows have no density; leave one of them out"
        )


def transport_law(source: Any, target: Any, *, key: Key = 0, **settings: Any) -> Transport:
    """A control that carries the law of one sample to that of another.

    It is the source's control, followed by the reverse of the target's. It is invertible and has a
    closed form, but it is not the optimal transport.

    Args:
        source: The first sample, of shape [N, d], or a density that is already fitted.
        target: The second sample, which may have another number of rows, or its density.
        key: A JAX key or an integer.
        **settings: Further keywords of `fit_density`.

    Returns:
        The map, whose `predict` takes new points of the first law to points of the second.
    """
    first = source if isinstance(source, Density) else fit_density(source, key=key, **settings)
    if not isinstance(target, Density):
        target = fit_density(by_names(target, first.columns), key=key, **settings)
    if first.features != target.features:
        raise ReluodeError(
            f"a flow keeps the dimension, but these are {first.features} and {target.features}"
        )
    target = _reordered(target, first.columns)
    control = first.control.concatenate(target.control.reverse())
    return Transport(control.rescale(first.control.horizon), columns=first.columns)


def _reordered(density: Density, names: Names | None) -> Density:
    """The same law, with its coordinates in the order of these names."""
    order = order_by_names(density.columns, names)
    if order is None:
        return density
    control = density.control
    if control.field.sigma is None:
        raise ReluodeError(
            f"only a density of neurons can be reordered from {density.columns} to {names}"
        )
    moved = {name: control.params[name][..., np.array(order)] for name in ("w", "a")}
    return Density(control.replace(params=control.params | moved), columns=names)
