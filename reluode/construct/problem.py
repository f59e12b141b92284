"""A validated classification problem, and the protocol of the constructions that solve it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from reluode._base import checks
from reluode._base.columns import Names, column_names
from reluode._base.errors import ReluodeError, RowError
from reluode._base.keys import Key, generator
from reluode._base.labels import Classes, Label, encode
from reluode._base.scales import spreads
from reluode.construct import directions
from reluode.construct.frames import Frame, Vector, frame, require_plane, unit
from reluode.control import Control
from reluode.models.base import lift
from reluode.tabular.rounding import precision_of, without_rounding

# Oblique shears lose the square of the condition to rounding, so none verifies beyond this one.
OBLIQUE_CONDITION = 1e8


class Candidate(NamedTuple):
    """A control that a construction proposes, and that is not yet verified.

    Attributes:
        control: The control. It may have any horizon, and any width up to the problem's.
        direction: The direction along which it measures heights, or by default None.
    """

    control: Control
    direction: Vector | None = None


class Failure(NamedTuple):
    """A control that did not verify, and the row that it placed worst."""

    method: str
    layers: int
    row: int


class Given(NamedTuple):
    """All the rows of the user's table, repeats included.

    Attributes:
        point: The index of each row's point in `Problem.x`.
        classes: Each row's own class. It differs from its point's if its copies have outvoted it.
        exact: The rows' coordinates, if any differ from those of their points by rounding.
    """

    point: Int[np.ndarray, " rows"]
    classes: Classes
    exact: checks.Points | None


@runtime_checkable
class Construction(Protocol):
    """A way to build a classifier. Pass one to `classify` as its method."""

    @property
    def name(self) -> str:
        """What the result reports as its `method`."""

    def propose(self, problem: "Problem") -> Iterable[Candidate]:
        """Controls meant to take each point into the strip of its class, best first.

        `classify` keeps the first that verifies, padded to the width and rescaled to the horizon.

        Args:
            problem: The points, their classes, and what the caller asked for.

        Returns:
            A `Candidate` for each control.
        """


@dataclass(frozen=True, eq=False)
class Problem:
    """Distinct points with their classes, and what is asked of the control.

    Args:
        x: The distinct points, of shape [N, d], with any added zeros. They are read-only.
        classes: For each point, the index of its label in `labels`.
        rows: The place of each point in the user's data.
        labels: The distinct labels, in order.
        columns: The names of the user's coordinates, or None.
        key: The JAX key or integer for all random choices.
        width: The most neurons that a layer may have.
        horizon: The total time to which the control will be rescaled.
        added_dimensions: How many of the last coordinates of x are added zeros.
        direction: The direction of the heights that the user gave, if any.
        fewest: The number of layers of the best control so far. Another is of use only if it has
            fewer.
        given: How the user's rows map to the points, or None if they are the same.
    """

    x: checks.Points
    classes: Classes
    rows: Int[np.ndarray, " N"]
    labels: tuple[Label, ...]
    columns: Names | None
    key: Key
    width: int
    horizon: float
    added_dimensions: int
    direction: Vector | None = None
    fewest: float = math.inf
    given: Given | None = None

    @classmethod
    def of(
        cls, x: Any, y: Any, key: Key, width: int = 1, horizon: float = 1.0, added: int = 0
    ) -> "Problem":
        """The checked problem of a user's data. Points that agree up to rounding are kept once.

        Args:
            x: The points, of shape [N, d], as an array or a data frame.
            y: One label for each point: numbers, strings or booleans.
            key: A JAX key or an integer, for all random choices.
            width: The most neurons that a layer may have.
            horizon: The total time of the control.
            added: How many zero coordinates to append to the points.
        """
        points = checks.as_points(x)
        checks.require_count(width, "the width")
        checks.require_positive(horizon, "the horizon")
        checks.require_count(added, "added_dimensions", 0)
        size = (len(points) + width) * (points.shape[1] + added)
        checks.require_size(size, f"a control of width {width}")
        classes, labels = encode(y, len(points))
        plain = without_rounding(points, precision_of(x))
        constant = (plain == plain[0]).all(0)
        read = np.where(constant, plain, points) if plain is not points else points
        first = checks.first_equal_row(read)
        if (clashes := np.flatnonzero(classes != classes[first])).size:
            i = first[clashes[0]]
            j = clashes[0]
            rounded = ", up to rounding," * bool((points[i] != points[j]).any())
            raise RowError(
                [i, j],
                f"the same point{rounded} has the labels {labels[classes[i]]!r} and "
                f"{labels[classes[j]]!r}, and no control can separate a point from itself",
            )
        if plain is not points:
            first = checks.first_equal_row(np.column_stack([plain, classes]))
        rows = np.flatnonzero(first == np.arange(len(points)))
        distinct = lift(read[rows], added)
        # Where rounding was removed, a control must be verified on the numbers as they were given.
        exact = None if plain is points else lift(points, added)
        given = Given(np.searchsorted(rows, first), classes, exact)
        classes = classes[rows]
        # A construction must not be able to change the data on which it is verified.
        distinct.flags.writeable = classes.flags.writeable = False
        settings = key, int(width), float(horizon), added
        return cls(distinct, classes, rows, labels, column_names(x), *settings, given=given)

    @property
    def to_verify(self) -> tuple[checks.Points, Classes, Int[np.ndarray, " N"]]:
        """The points that a control must get right, their classes and their rows."""
        if self.given is None or self.given.exact is None:
            return self.x, self.classes, self.rows
        point = self.given.point
        return self.given.exact, self.classes[point], np.arange(len(point))

    def projections(self, by_class: bool) -> Iterator[directions.Projection]:
        """Directions along which the points have distinct heights, best first.

        Args:
            by_class: Whether only points of different classes need different heights, with as few
                changes of label as possible. Otherwise all the points do, with gaps as wide as
                possible.
        """
        require_plane(self.x)
        rng = generator(self.key)
        start = self.direction
        keys = self.classes if by_class else np.arange(len(self.x))
        if start is None:
            search = directions.fewest_changes if by_class else directions.widest_gaps
            found = search(self.x, keys, rng)
            yield from found
            start = found[0].direction
        yield from directions.nearby(self.x, keys, start, rng)

    def frames(
        self, by_class: bool, oblique: bool = True, lifted: bool = True
    ) -> Iterator[tuple[Frame, Vector]]:
        """The frames of each untied direction: oblique, which saves a layer, and then lifted.

        Args:
            by_class: Whether only points of different classes need different heights.
            oblique: Whether to offer frames whose motion is shared between x¹ and another
                coordinate.
            lifted: Whether to offer frames that take one more layer, and then move along x¹ alone.

        Returns:
            Pairs of a frame and the unit direction of its heights.
        """
        scale = spreads(self.x)
        for p in (p for p in self.projections(by_class) if p.condition < math.inf):
            if p.direction[0] == 0 or (oblique and p.condition < OBLIQUE_CONDITION):
                yield frame(p.direction, scale), unit(p.direction)
            if p.direction[0] != 0 and lifted:
                yield frame(p.direction, scale, lifted=True), unit(p.direction)

    def unresolved(self, last: "Failure | None" = None) -> ReluodeError:
        """The error to raise when no control verified.

        It names the pair of points that is hardest to part, or if even that is easy, the row at
        which the last control failed.

        Args:
            last: The method, the number of layers and the worst row of the last control that was
                tried, or None if there was none.
        """
        found = directions.widest_gaps(self.x, self.classes, generator(self.key))
        pair = list(found[0].closest)
        if pair[0] == pair[1]:
            return ReluodeError("the coordinates are too large for float64 to land them in a strip")
        if last and found[0].condition < OBLIQUE_CONDITION:
            return RowError(
                [last.row],
                f"no control verified: after the {last.layers} layers of {last.method}, float64 "
                "cannot place this point in its strip for certain; try another method",
            )
        return RowError(
            self.rows[pair],
            "no control verified: float64 cannot part the heights of these points, "
            f"{math.dist(*self.x[pair]):.3g} apart among coordinates up to "
            f"{np.abs(self.x).max():.3g}, and land them in their strips",
        )
