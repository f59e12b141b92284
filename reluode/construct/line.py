"""Classification on the line, where a flow is an increasing map."""

from collections.abc import Iterator

import numpy as np

from reluode._base.errors import RowError
from reluode.construct.problem import Candidate, Problem
from reluode.control.packing import pack


class Monotone:
    """Scale pieces of the line, one neuron for each end of a class, until each is in its strip."""

    name = "monotone"

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        order = np.argsort(problem.x[:, 0])
        x = problem.x[order, 0]
        classes = problem.classes[order]
        if (descents := np.flatnonzero(np.diff(classes) < 0)).size:
            pair = descents[0] + np.arange(2)
            left, right = (problem.labels[k] for k in classes[pair])
            raise RowError(
                problem.rows[order[pair]],
                f"label {left!r} lies to the left of label {right!r}, but its strip lies to the "
                "right, and a flow on the line keeps order. One more coordinate cures this: "
                "added_dimensions=1, or --added-dimensions 1",
            )
        changes = np.flatnonzero(np.diff(classes))
        # The points on either side of each change get a goal. A lone class has only its right end.
        ends = np.stack([changes, changes + 1], 1).ravel() if len(changes) else np.array([-1])
        goals = classes[ends] + np.resize([0.75, 0.25], len(ends))
        distinct = np.diff(x[ends], prepend=-np.inf) > 0
        nodes = x[ends][distinct]
        goals = goals[distinct]

        far = min(x[0], goals[0]) - 2 * max(np.ptp(x), abs(nodes[0] - goals[0]), 1)
        pivots = np.append(far, goals[:-1])
        duration = problem.horizon / len(nodes)
        slopes = (goals - pivots) / np.diff(nodes, prepend=far)
        # Each neuron scales all that lies to its right, so the slopes multiply.
        rates = np.diff(np.log(slopes), prepend=0) / duration
        yield Candidate(pack(rates[:, None], np.ones(1), -pivots, 1, duration))
