"""`sweep`: one trained model for each point of a grid of settings and data sets."""

import itertools
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from reluode._base.errors import ReluodeError
from reluode.sweeps.results import Sweep
from reluode.training.groups.execution import Progress
from reluode.training.groups.run import train_grid

MAX_MEMBERS = 100_000  # A larger grid is more likely a slip than a plan, and would exhaust memory.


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
    count = math.prod(len(names) for names, _ in named.values())
    if not 0 < count <= MAX_MEMBERS:
        raise ReluodeError(f"the grid has {count} members; it needs from 1 to {MAX_MEMBERS}")
    axes = {axis: values for axis, (_, values) in named.items()}
    results = train_grid({**settings, "data": (x, y)}, axes, progress, checkpoint, devices)
    return Sweep(tuple((axis, names) for axis, (names, _) in named.items()), results)


def _named(axis: str, values: Any) -> tuple[tuple[Hashable, ...], Any]:
    """The names in the table, and the values. Plain values name themselves; others are numbered."""
    if isinstance(values, Mapping):
        return tuple(values), list(values.values())
    shape = getattr(values, "shape", None)
    is_raw_key = axis == "key" and shape == (2,) and getattr(values, "dtype", None) == np.uint32
    single = shape == () or is_raw_key
    if single or isinstance(values, str) or not isinstance(values, Iterable):
        raise ReluodeError(f"the axis {axis} must list its values, not be {values!r}")
    if isinstance(values, jax.Array):
        if axis == "key":
            return tuple(range(len(values))), values
        values = np.asarray(values)
    # The axis may be an endless iterator, and one value too many is enough to refuse the grid.
    plain = [_plain(axis, value) for value in itertools.islice(values, MAX_MEMBERS + 1)]
    names = tuple(v if v is None or np.isscalar(v) else i for i, v in enumerate(plain))
    return names, plain


def _plain(axis: str, value: Any) -> Any:
    """Python's own number for a scalar of NumPy or JAX. A JAX key has none."""
    if isinstance(value, np.generic) or (getattr(value, "shape", None) == () and axis != "key"):
        return value.item()
    return value
