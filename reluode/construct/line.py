"""Classification on the line, where a flow is an increasing map."""

import numpy as np

from reluode._base.errors import RowError
from reluode.control import Control


def monotone(x: np.ndarray, classes: np.ndarray, labels: tuple, horizon: float) -> Control:
    """Stretch the line, one neuron for each end of a class, until the classes fill their strips."""
    order = np.argsort(x, kind="stable")
    x, classes = x[order], classes[order]
    if (descents := np.flatnonzero(np.diff(classes) < 0)).size:
        i = descents[0]
        raise RowError(
            order[i : i + 2],
            f"label {labels[classes[i]]!r} lies to the left of label {labels[classes[i + 1]]!r}, "
            "but its strip lies to the right, and a flow on the line keeps order. One more "
            "coordinate cures this: added_dimensions=1, or --added-dimensions 1",
        )
    changes = np.flatnonzero(np.diff(classes))
    # The points on either side of each change; alone, a class is held by its right end.
    ends = np.stack([changes, changes + 1], 1).ravel() if len(changes) else np.array([-1])
    goals = classes[ends] + np.resize([0.75, 0.25], len(ends))
    distinct = np.diff(x[ends], prepend=-np.inf) > 0
    nodes, goals = x[ends][distinct], goals[distinct]

    far = min(x[0], goals[0]) - 2 * max(np.ptp(x), abs(nodes[0] - goals[0]), 1)
    pivots = np.append(far, goals[:-1])
    slopes = (goals - pivots) / np.diff(nodes, prepend=far)
    # Each neuron stretches all that lies to its right, so the slopes multiply.
    rates = np.diff(np.log(slopes), prepend=0) * len(nodes) / horizon
    return Control.neurons(rates[:, None], np.ones((len(nodes), 1)), -pivots, horizon / len(nodes))
