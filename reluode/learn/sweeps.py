"""`sweep`: train a grid of settings and data sets as vmapped programs."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from reluode._base.errors import ReluodeError
from reluode._base.progress import reporting
from reluode.learn.members import Member, prepare
from reluode.learn.schedule import Progress, execute
from reluode.learn.settings import Settings
from reluode.learn.training import Training, conclude

MAX_MEMBERS = 100_000
FIGURES = ("status", "step", "loss", "train_accuracy", "validation_loss", "validation_accuracy")


@dataclass(frozen=True, eq=False)
class Sweep:
    """`results[i]` was trained at the grid point `points[i]`."""

    points: tuple[dict[str, Any], ...]
    results: tuple[Training, ...]

    @property
    def table(self) -> Any:
        """A pandas data frame with a row for each member."""
        import pandas as pd

        pairs = zip(self.points, self.results, strict=True)
        return pd.DataFrame(
            [point | {name: getattr(r, name) for name in FIGURES} for point, r in pairs]
        )

    def best(self, by: str = "validation_loss") -> int:
        """The index of the member with the least loss or greatest accuracy, of those that did
        not diverge."""
        sign = -1 if by.endswith("accuracy") else 1
        scores = [np.nan if r.status == "diverged" else sign * getattr(r, by) for r in self.results]
        if np.isnan(scores).all():
            raise ReluodeError(f"no member has a {by}: all diverged, or there are no such data")
        return int(np.nanargmin(scores))

    def __repr__(self) -> str:
        return repr(self.table)


def sweep(
    x: Any = None,
    y: Any = None,
    *,
    grid: Mapping[str, Iterable[Any] | Mapping[Any, Any]],
    progress: bool | Progress = False,
    checkpoint: Any = None,
    devices: Sequence[Any] | None = None,
    **settings: Any,
) -> Sweep:
    """Train every combination of the values in `grid`, with the other `settings` shared.

    An axis of the grid is any setting of `train`, or "data", whose values are pairs (x, y). A
    mapping names its values in the table. Members of one shape share one compilation, run in
    batches that fit in memory, and are shared out over `devices`.
    """
    if both := set(grid) & set(settings):
        raise ReluodeError(f"{', '.join(sorted(both))} is both an axis of the grid and a setting")
    if ("data" in grid) == (x is not None):
        raise ReluodeError('give either x and y, or an axis "data" of pairs (x, y)')
    axes = [_named(name, values) for name, values in grid.items()]
    if not 0 < (count := math.prod(map(len, axes))) <= MAX_MEMBERS:
        raise ReluodeError(f"the grid has {count} members; it needs from 1 to {MAX_MEMBERS}")
    points, members = [], []
    arrays: dict[Any, np.ndarray] = {}
    for choice in itertools.product(*axes):
        options = settings | {axis: value for axis, (_, value) in zip(grid, choice, strict=True)}
        data = options.pop("data", (x, y))
        members.append(_sharing(prepare(data[0], data[1], Settings.of(options)), arrays))
        points.append({axis: name for axis, (name, _) in zip(grid, choice, strict=True)})
    with reporting(progress, "sweeping") as report:
        outcomes = execute(members, devices, checkpoint, report)
    depth = max(len(member.task.start.durations) for member in members)
    return Sweep(
        tuple(points), tuple(conclude(*pair, depth) for pair in zip(members, outcomes, strict=True))
    )


def _sharing(member: Member, arrays: dict[Any, np.ndarray]) -> Member:
    """The member with its data replaced by equal arrays that earlier members hold."""

    def shared(array: np.ndarray) -> np.ndarray:
        return arrays.setdefault(
            (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()), array
        )

    task = member.task
    data, validation, batch, held = jax.tree.map(
        shared, (member.data, member.validation, task.data, task.validation)
    )
    return replace(
        member, data=data, validation=validation, task=task._replace(data=batch, validation=held)
    )


def _named(axis: str, values: Any) -> list[tuple[Any, Any]]:
    """(name in the table, value): plain values name themselves, and others are numbered."""
    if isinstance(values, Mapping):
        return list(values.items())
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ReluodeError(f"the axis {axis} must list its values, not be {values!r}")
    listed = itertools.islice(values, MAX_MEMBERS + 1)
    plain = (v.item() if getattr(v, "shape", None) == () and axis != "key" else v for v in listed)
    return [(v if v is None or np.isscalar(v) else i, v) for i, v in enumerate(plain)]
