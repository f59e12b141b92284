"""`Sweep`: the members of a grid, with a table of their figures."""

import functools
import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np

from reluode._base.checks import require_choice
from reluode._base.errors import ReluodeError
from reluode._base.results import Result
from reluode.training.groups.run import Results
from reluode.training.results import SCORES

if TYPE_CHECKING:
    import pandas as pd


class Sweep(Result):
    """The result of `sweep`, which holds one trained model, or member, for each point of a grid.

    Attributes:
        axes: The name of each axis of the grid, with the names of its values.
        results: The members, as a sequence. `results[i]` was trained at the grid point `points[i]`.
            It is a `Training`, or with `loss="regression"` a `Regression`.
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
        """Whether at least one member is `ok`."""
        return self.results.any_ok()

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
        diverged = figures["status"] == "diverged"
        scores = np.where(diverged, np.nan, sign * figures[by])
        if np.isnan(scores).all():
            cause = "all diverged" if diverged.all() else 'there are no such data; try best("loss")'
            raise ReluodeError(f"no member has a {by}: {cause}")
        return int(np.nanargmin(scores))

    def __repr__(self) -> str:
        return repr(self.table)
