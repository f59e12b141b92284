"""From settings to trained models: the one route of `train`, `regress` and `sweep`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import Int

from reluode._backend.devices import working_on
from reluode._base.errors import RowWarning
from reluode._base.progress import reporting
from reluode._base.results import Module
from reluode.training.groups.execution import Progress, execute
from reluode.training.groups.members import groups_of
from reluode.training.groups.trained import Trained
from reluode.training.results import Regression, Training

FILLED = "a cell lies far beyond the rest of its column, so training takes that of a similar row"

Member = Training | Regression


class Results(Module, Sequence):
    """The members' models, each made when it is asked for. `where` is its group and its row."""

    groups: tuple[Trained, ...]
    where: Int[np.ndarray, "members 2"]

    def __len__(self) -> int:
        return len(self.where)

    @overload
    def __getitem__(self, index: int) -> Member: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Member, ...]: ...

    def __getitem__(self, index: int | slice) -> Member | tuple[Member, ...]:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        group, row = self.where[index]
        return self.groups[group].member(row)

    def any_ok(self) -> bool:
        return any(self.groups[group].is_ok(row) for group, row in self.where)

    def columns(self, parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Each group's columns joined, in the order of the grid."""
        order = np.argsort(np.concatenate([group.places for group in self.groups]))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def train_grid(
    settings: dict[str, Any],
    axes: Mapping[str, Sequence[Any]],
    progress: bool | Progress,
    checkpoint: str | os.PathLike[str] | None,
    devices: Sequence[jax.Device] | None,
) -> Results:
    """Train a member for each point of the grid. The setting or the axis "data" holds (x, y)."""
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
