"""Curves: training, predictions, sweeps, gradient checks and rank growth."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reluode._base.scales import Units
from reluode.lie.words import witt
from reluode.models.regressor import Regressor, r_squared
from reluode.plot import style
from reluode.plot.views import MAX_NAMED

if TYPE_CHECKING:
    from reluode.gradients.gradcheck import GradientCheck
    from reluode.lie.rank import Rank
    from reluode.sweeps.results import Sweep
    from reluode.training.results import Fitted


def history(result: "Fitted", *, ax: Axes | None = None) -> Axes:
    """The objective at every step, the validation loss, and the step whose control was kept.

    Args:
        result: A result of `train`, `regress` or `optimise`.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    ax = style.axes(ax, "step", "loss", title="Training")
    record = result.history
    ax.semilogy(record.objective, linewidth=0.7, label="objective")
    if np.isfinite(record.validation_loss).any():
        ax.semilogy(record.steps, record.validation_loss, label="validation loss")
    if result.step < len(record.objective):
        ax.axvline(result.step, label="step kept", **style.DASHED)
    style.legend(ax)
    return ax


def predictions(model: Regressor, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Predicted against true targets. An exact model puts every point on the diagonal.

    Args:
        model: A result of `regress`, or a loaded one.
        x: The points.
        y: Their true targets. If there are several, each is drawn in its own standard units.
        ax: The axes to draw on.

    Returns:
        The axes.
    """
    predicted = np.reshape(model.predict(x), (-1, model.offset.size))
    true = model.targets(y, len(predicted))
    title = f"R² = {r_squared(predicted, true):.3f}"
    names = model.target_columns
    names = names or tuple(f"target {j + 1}" for j in range(true.shape[1]))
    what = style.literal(names[0])
    if len(names) > 1:
        what = "targets, standardised"
        units = Units.of(true)
        true = units.standard(true)
        predicted = units.standard(predicted)
    ax = style.axes(ax, f"true {what}", f"predicted {what}", title=title)
    handles = [
        ax.scatter(*pair, s=10, color=style.colour(j), marker=style.marker(j))
        for j, pair in enumerate(zip(true.T, predicted.T, strict=True))
    ]
    diagonal = ax.axline((true[0, 0], true[0, 0]), slope=1, color=style.INK, linewidth=0.8)
    named = zip(map(style.literal, names), handles, strict=True)
    entries = dict(named) if 1 < len(names) <= MAX_NAMED else {}
    style.legend(ax, entries | {"exact prediction": diagonal})
    return ax


def sweep_curves(result: "Sweep", by: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Each member's objective, coloured by one axis of the grid. A cross marks a divergence.

    Args:
        result: A result of `sweep`.
        by: The name of the grid's axis that sets the colour. The default is the first.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    ax = style.axes(ax, "step", "objective", title="Sweep")
    by = by or next(iter(result.points[0]))
    values = list(dict.fromkeys(point[by] for point in result.points))
    handles = {}
    tops = [1e-300]
    for point, member in zip(result.points, result.results, strict=True):
        curve = member.history.objective
        colour = style.colour(values.index(point[by]))
        (handles[point[by]],) = ax.semilogy(curve, color=colour, linewidth=0.9, alpha=0.8)
        if member.status == "diverged":
            ax.plot(len(curve), 0.98, "x", color=colour, transform=ax.get_xaxis_transform())
        tops.append(
            curve.max(initial=0) if member.status != "diverged" else curve[:1].max(initial=0)
        )
    ax.set_ylim(top=5 * max(tops))
    entries = {style.literal(k): v for k, v in handles.items() if len(handles) <= MAX_NAMED}
    if any(member.status == "diverged" for member in result.results):
        entries["diverged"] = style.symbol("x")
    style.legend(ax, entries, [style.literal(by)])
    return ax


def taylor_slope(
    check: "GradientCheck", *, name: str = "remainder", ax: Axes | None = None
) -> Axes:
    """The Taylor remainder against the step: slope 2 for a right gradient, 1 for a wrong one.

    Args:
        check: A result of `check_gradient`.
        name: The curve's name in the legend. Several checks can share one set of axes.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    ax = style.axes(ax, "step ε", "|f(θ + εv) − f(θ) − ε g·v|", title="Gradient check")
    label = f"{style.literal(name)}, slope {check.slope:.2f}"
    ax.loglog(
        check.steps,
        np.where(check.remainders > 0, check.remainders, np.nan),
        label=label,
        markersize=4,
        **style.next_look(ax),
    )
    style.legend(ax)
    return ax


def rank_growth(
    rank: "Rank", *, name: str = "rank", generators: int | None = None, ax: Axes | None = None
) -> Axes:
    """The rank against bracket length; with `generators`, beside Witt's bound for that many.

    Args:
        rank: A result of `hormander_rank`.
        name: The curve's name in the legend. Several ranks can share one set of axes.
        generators: The number of fields. Witt's bound is the number of independent brackets that
            so many fields can have up to each length.
        ax: The matplotlib axes to draw on.

    Returns:
        The axes that hold the picture.
    """
    ax = style.axes(ax, "bracket length", "rank", title="Growth of the rank")
    lengths = np.arange(1, len(rank.growth) + 1)
    look = style.next_look(ax)
    ax.plot(lengths, rank.growth, label=style.literal(name), markersize=4, **look)
    if generators is not None:
        bound = [
            min(sum(witt(generators, k) for k in range(1, n + 1)), rank.dimension) for n in lengths
        ]
        ax.plot(
            lengths, bound, ":", color=look["color"], label=f"Witt's bound, {generators} fields"
        )
    ax.axhline(rank.dimension, label="full rank", **style.DASHED)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.legend(ax)
    return ax
