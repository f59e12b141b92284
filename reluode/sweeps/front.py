"""`sweep` trains a grid of settings and data sets, and `train` is the sweep of one member."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from reluode._backend.devices import working_on
from reluode._base.checks import require_choice
from reluode._base.errors import ReluodeError, RowWarning
from reluode._base.progress import reporting
from reluode._base.results import Module, Result
from reluode.sweeps.execution import Progress, execute
from reluode.sweeps.members import groups_of
from reluode.sweeps.results import SCORES, Regression, Trained, Training

if TYPE_CHECKING:
    import pandas as pd

MAX_MEMBERS = 100_000
FILLED = "a cell lies far beyond the rest of its column, so training takes that of a similar row"


class Results(Module, Sequence):
    """The members' models, each made when it is asked for. `where` is its group and its row."""

    groups: tuple[Trained, ...]
    where: Int[np.ndarray, "members 2"]

    def __len__(self) -> int:
        return len(self.where)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        group, row = self.where[index]
        return self.groups[group].member(row)

    def columns(self, parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Each group's columns joined, in the order of the grid."""
        order = np.argsort(np.concatenate([group.places for group in self.groups]))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


class Sweep(Result):
    """The result of `sweep`, which holds one trained model, or member, for each point of a grid.

    Attributes:
        axes: The name of each axis of the grid, with the names of its values.
        results: The members, as a sequence. `results[i]` was trained at the grid point `points[i]`.
    """

    axes: tuple[tuple[str, tuple[Hashable, ...]], ...] = eqx.field(static=True)
    results: Results

    @functools.cached_property
    def points(self) -> tuple[dict[str, Hashable], ...]:
        """The grid point of each member, as a dictionary from axes to the names of their values."""
        axes = dict(self.axes)
        return tuple(dict(zip(axes, v, strict=True)) for v in itertools.product(*axes.values()))

    @property
    def _figures(self) -> dict[str, np.ndarray]:
        return self.results.columns([group.figures() for group in self.results.groups])

    @property
    def ok(self) -> bool:
        """Whether at least one member did not diverge."""
        return bool((self._figures["status"] != "diverged").any())

    @property
    def table(self) -> "pd.DataFrame":
        """A pandas data frame with a row for each member: its grid point and its figures."""
        return self._frame(self._figures)

    @property
    def flow_checks(self) -> "pd.DataFrame":
        """A pandas data frame with a row for each member: its grid point and its `flow_check`."""
        names = ("is_flow", "folds", "flips", "failures", "drift", "relative_drift")
        checks = [group.flow_checks() for group in self.results.groups]
        return self._frame(
            self.results.columns([{n: getattr(c, n) for n in names} for c in checks])
        )

    def _frame(self, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        import pandas as pd

        # An axis such as "loss" would otherwise be overwritten by the figure of that name.
        axes = {name: f"{name}_setting" for name in columns}
        return pd.DataFrame(list(self.points)).rename(columns=axes).assign(**columns)

    def best(self, by: str = "validation_loss") -> int:
        """The index of the best member, of those that did not diverge.

        Args:
            by: The figure to compare. The least wins for "loss", "validation_loss" and "step". The
                greatest wins for "train_accuracy" and "validation_accuracy".

        Returns:
            An index into `results` and `points`.
        """
        require_choice(by, "the figure", (*SCORES, "step"))
        figures = self._figures
        sign = -1 if by.endswith("accuracy") else 1
        scores = np.where(figures["status"] == "diverged", np.nan, sign * figures[by])
        if np.isnan(scores).all():
            cause = 'there are no such data; try best("loss")' if self.ok else "all diverged"
            raise ReluodeError(f"no member has a {by}: {cause}")
        return int(np.nanargmin(scores))

    def __repr__(self) -> str:
        return repr(self.table)


def train(
    x: Any,
    y: Any,
    *,
    progress: bool | Progress = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    **settings: Any,
) -> Training:
    """Train one control on all the points, by gradient descent.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point, or with `loss="squared"` one target point.
        progress: True draws a progress bar on stderr. A function is called from time to time with
            the steps done, the steps in all and the objective. By default nothing is shown.
        checkpoint: A file in which the state of training is saved as it goes. If the file exists,
            the same call resumes from it. By default nothing is saved.
        devices: The JAX devices among which the points are shared. By default they are not shared
            out, unless x is sharded already.
        **settings: Any of the keywords that `Settings` lists, such as `layers` and `steps`.
            Training from scratch needs `key`.

    Returns:
        The trained model, with its losses, accuracies and history.
    """
    return _train({**settings, "data": (x, y)}, {}, progress, checkpoint, devices)[0]


def regress(
    x: Any,
    y: Any,
    *,
    progress: bool | Progress = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    **settings: Any,
) -> Regression:
    """Learn to predict numbers from points, in any units.

    Training starts from the linear model, and keeps the control that does best on held-out rows.
    To sweep regressions, pass `loss="regression"` to `sweep`.

    Args:
        x: The points, of shape [N, d] or [N], as an array or a data frame.
        y: Their targets, of shape [N] or [N, m], as an array, a series or a data frame.
        progress: As for `train`.
        checkpoint: As for `train`.
        devices: As for `train`.
        **settings: The keywords of `train`, of which `key` is needed. `validation=None` trains on
            every row, with no early stopping. `loss`, `start` and `standardise` do not apply.

    Returns:
        A model whose `predict` has the shape and the units of y. Its `r2` is the held-out R².
    """
    if "loss" in settings:
        raise ReluodeError("regress minimises squared misses; for another loss, use train")
    options = {**settings, "loss": "regression", "data": (x, y)}
    return _train(options, {}, progress, checkpoint, devices)[0]


def sweep(
    x: Any = None,
    y: Any = None,
    *,
    grid: Mapping[str, Iterable[Any] | Mapping[Hashable, Any]],
    progress: bool | Progress = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    **settings: Any,
) -> Sweep:
    """Train one model, or member, for every combination of the values in a grid.

    Members of one shape share one compilation, and are trained in batches that fit in memory.

    Args:
        x: The points, of shape [N, d], as an array or a data frame. Leave out x and y if the grid
            has an axis "data".
        y: One label or target for each point, as for `train`.
        grid: The values to try on each axis, as in `{"key": range(4), "layers": [4, 8]}`. An axis
            is any setting of `train`, or "data", whose values are pairs (x, y). A dictionary in
            place of a list gives the values names in the table.
        progress: True draws a progress bar on stderr. A function is called from time to time with
            the steps done, the steps in all and the objective. By default nothing is shown.
        checkpoint: A file in which the state of training is saved as it goes. If the file exists,
            the same call resumes from it. By default nothing is saved.
        devices: The JAX devices among which the members are shared. By default they are not shared
            out.
        **settings: The keywords of `Settings` that all members share.

    Returns:
        The members, with a `table` of their figures.
    """
    if both := set(grid) & set(settings):
        raise ReluodeError(f"{', '.join(sorted(both))} is both an axis of the grid and a setting")
    if ("data" in grid) == (x is not None):
        raise ReluodeError('give either x and y, or an axis "data" of pairs (x, y)')
    named = {axis: _named(axis, values) for axis, values in grid.items()}
    for name, pair in zip(*named.get("data", ((), ())), strict=True):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or np.isscalar(pair[0]):
            raise ReluodeError(
                'the axis data must list pairs, as in {"data": [(x1, y1), (x2, y2)]}, but its '
                f"entry {name!r} is no pair (x, y)"
            )
    if not 0 < (count := math.prod(len(names) for names, _ in named.values())) <= MAX_MEMBERS:
        raise ReluodeError(f"the grid has {count} members; it needs from 1 to {MAX_MEMBERS}")
    axes = {axis: values for axis, (_, values) in named.items()}
    results = _train({**settings, "data": (x, y)}, axes, progress, checkpoint, devices)
    return Sweep(tuple((axis, names) for axis, (names, _) in named.items()), results)


def _train(
    settings: dict[str, Any],
    axes: Mapping[str, Sequence[Any]],
    progress: bool | Progress,
    checkpoint: str | os.PathLike[str] | None,
    devices: Sequence[jax.Device] | None,
) -> Results:
    with working_on(devices, settings["data"][0]) as mesh:
        groups = groups_of(settings, axes)
        for dataset in dict.fromkeys(v.dataset for group in groups for v in group.variants):
            if len(rows := dataset.preparation.filled):
                warnings.warn(RowWarning(rows, FILLED), stacklevel=3)
        double = any(group.shared.data.spread.dtype == np.float64 for group in groups)
        with (
            jax.enable_x64(double or jax.enable_x64.value),
            reporting(progress, "training") as report,
        ):
            answers = execute(groups, mesh, checkpoint, report)
    trained = tuple(Trained.of(g, *answer) for g, answer in zip(groups, answers, strict=True))
    where = np.empty((sum(len(group.places) for group in trained), 2), int)
    for index, group in enumerate(trained):
        where[group.places, 0] = index
        where[group.places, 1] = np.arange(len(group.places))
    return Results(trained, where)


def _named(axis: str, values: Any) -> tuple[tuple[Hashable, ...], Any]:
    """The names in the table, and the values. Plain values name themselves; others are numbered."""
    if isinstance(values, Mapping):
        return tuple(values), list(values.values())
    array = getattr(values, "shape", None), getattr(values, "dtype", None)
    single = array[0] == () or (axis == "key" and array == ((2,), np.uint32))
    if single or isinstance(values, str) or not isinstance(values, Iterable):
        raise ReluodeError(f"the axis {axis} must list its values, not be {values!r}")
    if isinstance(values, jax.Array):
        if axis == "key":
            return tuple(range(len(values))), values
        values = np.asarray(values)
    listed = (
        v.item() if isinstance(v, np.generic) else v
        for v in itertools.islice(values, MAX_MEMBERS + 1)
    )
    plain = [v.item() if getattr(v, "shape", None) == () and axis != "key" else v for v in listed]
    return tuple(v if v is None or np.isscalar(v) else i for i, v in enumerate(plain)), plain
