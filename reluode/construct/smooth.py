"""The gentlest displacement profile that reaches a margin, by linear programming."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import numpy as np
import scipy.optimize
import scipy.sparse as sparse
from jaxtyping import Float

from reluode._base import checks
from reluode._base.checks import Points
from reluode._base.columns import column_names, select
from reluode._base.errors import ReluodeError
from reluode._base.keys import Key, generator
from reluode._base.labels import Classes, classes_of, encode, margins, strip_bounds
from reluode._base.results import Result
from reluode._base.scales import spreads
from reluode.construct import directions, profiles
from reluode.construct.frames import Frame, Vector, frame, require_plane, unit
from reluode.construct.job import Job
from reluode.construct.problem import Candidate, Problem
from reluode.construct.runs import SQUEEZED
from reluode.control import Control
from reluode.control.packing import pack
from reluode.models.classifier import Classifier
from reluode.ridges import stages

PRICES = 10.0 ** np.arange(-0.5, 4.1, 0.5)
KNOTS = 100  # A profile with slack has this many knots. One without has a knot at every height.
SAME_KNOT = 1e-7  # Knots that are closer than this share of the heights' deviation are one.
FOLDS = 5
MAX_POINTS = 20_000


class SmoothClassification(Classifier, Result):
    """The result of `classify_smoothly`, which may give up some rows.

    Attributes:
        price: What a unit of mean shortfall cost.
        train_accuracy: The share of the rows that get their label, by a replay.
        majority_rate: The accuracy of always giving the commonest label.
        validation_errors: The error rate on held-out rows of each price that was tried.
        direction: The direction along which the heights are measured, if there is just one.
    """

    price: float = eqx.field(kw_only=True)
    train_accuracy: float = eqx.field(kw_only=True)
    majority_rate: float = eqx.field(kw_only=True)
    validation_errors: dict[float, float] = eqx.field(kw_only=True)
    direction: Vector | None = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether more rows get their label than by always giving the commonest, or all do."""
        return (self.train_accuracy > self.majority_rate) | (self.train_accuracy == 1)

    def __repr__(self) -> str:
        return (
            f"SmoothClassification(layers={self.layers}, price={self.price:.3g}, "
            f"l1_cost={self.control.l1_cost:.4g}, train_accuracy={self.train_accuracy:.4g})"
        )


def classify_smoothly(
    x: Any,
    y: Any,
    *,
    price: float | None = None,
    validation: tuple[Any, Any] | None = None,
    margin: float = 0.25,
    width: int = 1,
    horizon: float = 1.0,
    key: Key = 0,
) -> SmoothClassification:
    """Shears along one direction that minimise ∫|w| + price·(mean shortfall from the margin).

    A point's shortfall is the distance by which it fails to end `margin` deep in its strip. ∫|w| is
    measured with the heights scaled to unit deviation.

    Args:
        x: The points, of shape [N, d], as an array or a data frame.
        y: One label for each point: numbers, strings or booleans.
        price: What a unit of mean shortfall costs. A low price gives a gentle control, which may
            give up some rows. Infinity allows no shortfall, and the result is then verified like
            that of `classify`. By default the price is chosen on held-out rows.
        validation: A pair (x, y) on which to choose the price. The default is cross-validation.
        margin: How deep in its strip each point should end. It is above 0 and at most 0.5.
        width: The number of neurons in a layer. A greater width needs fewer layers.
        horizon: The total time of the control. A shorter one needs greater speeds.
        key: A JAX key or an integer, for all random choices.

    Returns:
        A classifier with its `price`, its `train_accuracy`, the `direction` of its heights, and the
        `validation_errors` of the prices that were tried.
    """
    checks.require_float64("A construction")
    checks.require_count(width, "the width")
    checks.require_positive(horizon, "the horizon")
    if not 0 < margin <= 0.5 or not (price is None or price > 0):
        raise ReluodeError(f"need 0 < margin ≤ 0.5 and a positive price, not {margin} and {price}")
    points = checks.as_points(x)
    columns = column_names(x)
    checks.require_size(len(points), "this linear program", MAX_POINTS, "points")
    require_plane(points)
    classes, labels = encode(y, len(points))
    rng = generator(key)
    errors: dict[float, float] = {}
    if price == np.inf:
        exact = Job(Problem.of(x, y, key, width, horizon)).attempt(_WithoutSlack(margin)).result()
        control = exact.control
        direction = exact.direction
    else:
        direction = unit(directions.discriminant(points, classes, rng))
        program = _Program.along(direction, points, classes, len(labels), margin)
        if price is None:
            if validation is None:
                folds = list(program.folds(rng))
            else:
                new = checks.as_points(select(validation[0], columns), "the validation points")
                if new.shape[1] != points.shape[1]:
                    raise ReluodeError(f"the validation points need {points.shape[1]} coordinates")
                folds = [(program, program.on(new, classes_of(validation[1], len(new), labels)))]
            price, errors = _best_price(folds)
        control = program.control(price, width).rescale(horizon)
    return SmoothClassification(
        control,
        labels,
        columns=columns,
        price=price,
        train_accuracy=float(np.mean(Classifier(control, labels).classes(points) == classes)),
        majority_rate=float(np.bincount(classes).max() / len(classes)),
        validation_errors=errors,
        direction=direction,
    )


@dataclass(frozen=True)
class _WithoutSlack:
    margin: float
    name = "smooth"

    def propose(self, problem: Problem) -> Iterator[Candidate]:
        x = problem.x
        count = len(problem.labels)
        # Points of one height move together, so they need a strip with room for their range.
        found = problem.projections(by_class=count <= 2 or 2 * self.margin + SQUEEZED < 1)
        for p in itertools.islice((p for p in found if p.condition < np.inf), 3):
            program = _Program.along(p.direction, x, problem.classes, count, self.margin, True)
            yield Candidate(program.control(np.inf, problem.width), unit(p.direction))


def _best_price(folds: list[tuple["_Program", "_Program"]]) -> tuple[float, dict[float, float]]:
    """The least price whose error is within half a standard error of the best, and all errors."""
    count = sum(len(held.x) for _, held in folds)
    errors = {
        p: sum(held.mistakes(*fit.solve(p)) for fit, held in folds) / count for p in PRICES.tolist()
    }
    best = min(errors.values())
    enough = best + np.sqrt(best * (1 - best) / count) / 2
    return min(p for p, error in errors.items() if error <= enough), errors


@dataclass(frozen=True)
class _Program:
    """The linear program of the points `x`, as the `opening` layers leave them."""

    opening: list[Control]
    axes: Frame
    x: Points
    classes: Classes
    count: int
    margin: float

    @classmethod
    def along(
        cls, v: Vector, x: Points, classes: Classes, count: int, margin: float, lifted: bool = False
    ) -> "_Program":
        # A profile cancels x¹ only on average, so a wide x¹ is first squeezed. Oblique motion
        # would swamp a narrow one, and a distant one is shifted so that it costs no slope.
        squeezed = count > 2 or np.ptp(x[:, 0]) > 10
        axes = frame(v, spreads(x), lifted=lifted or squeezed or np.ptp(x[:, 0]) < 1e-3)
        first = profiles.open_with(profiles.padded(x)[0], axes, SQUEEZED * squeezed)[0]
        opening = [] if first is None else [first]
        if abs(centre := profiles.moved(x, *opening)[:, 0].mean()) > 1e3:
            shift = stages.translation((1 - centre) * np.eye(x.shape[1])[0])
            opening.append(stages.control_of([shift], 1, 1.0))
        return cls(opening, axes, x, classes, count, margin).on(x, classes)

    def on(self, x: Points, classes: Classes) -> "_Program":
        return replace(self, x=profiles.moved(x, *self.opening), classes=classes)

    def folds(self, rng: np.random.Generator) -> Iterator[tuple["_Program", "_Program"]]:
        """Pairs of points to fit and points held out. A single point serves as both."""
        fold = rng.permutation(len(self.x)) % FOLDS
        for held in (fold == k for k in np.unique(fold)):
            parts = (~held | held.all(), held)
            fit, test = (replace(self, x=self.x[r], classes=self.classes[r]) for r in parts)
            yield fit, test

    def mistakes(self, knots: Float[np.ndarray, " k"], rates: Float[np.ndarray, " k"]) -> int:
        ends = self.x[:, 0] + np.maximum((self.x @ self.axes.a)[:, None] - knots, 0) @ rates
        return int(np.sum(margins(ends, self.classes, self.count) <= 0))

    def control(self, price: float, width: int) -> Control:
        """The opening and the best profile, in layers of unit duration."""
        knots, rates = self.solve(price)
        v = np.asarray(profiles.shorten(rates / self.axes.u[0], self.axes.bits))
        shears = pack(np.outer(v, self.axes.u), self.axes.a, -knots, width, 1.0)
        return Control.concatenate(*self.opening, shears)

    def solve(self, price: float) -> tuple[Float[np.ndarray, " k"], Float[np.ndarray, " k"]]:
        """The knots of the best profile, and the changes of its slope there."""
        h = self.x @ self.axes.a
        slack = price < np.inf
        length = spreads(h[:, None])[0]
        z = (h - h.min()) / length
        order = np.argsort(h)
        if slack:
            order = order[np.linspace(0, len(z) - 1, KNOTS).round().astype(int)]
        # Near-equal knots are one, unless they must part two classes.
        least = np.where(slack | (np.diff(self.classes[order]) == 0), SAME_KNOT, 0)
        nodes = z[order][np.append(np.diff(z[order]) > least, True)]
        nodes = np.append(-profiles.REACH * max(nodes[-1], 1), nodes)  # The profile starts from 0.
        k = len(nodes) - 1
        n = len(z)
        lengths = np.diff(nodes)
        difference = sparse.eye_array(k) - sparse.eye_array(k, k=-1)
        bends = difference @ sparse.diags_array(1 / lengths) @ difference
        piece = np.searchsorted(nodes, z) - 1
        share = (z - nodes[piece]) / lengths[piece]
        rows = np.tile(np.arange(n), 2)
        reading = sparse.csr_array(
            (np.append(1 - share, share), (rows, np.append(piece, piece + 1))), (n, k + 1)
        )[:, 1:]
        # The unknowns are the values at the knots, which keeps the program sparse, the bends
        # upwards and downwards, and each point's two shortfalls.
        matrix = sparse.block_array(
            [
                [bends, -sparse.eye_array(k), sparse.eye_array(k), None, None],
                [reading, None, None, sparse.eye_array(n), -sparse.eye_array(n)],
            ]
        )
        lower, upper = strip_bounds(self.classes, self.count)
        edges = lower + self.margin, upper - self.margin
        low, high = (np.append(np.zeros(k), edge - self.x[:, 0]) for edge in edges)
        solution = scipy.optimize.milp(
            np.repeat([0, 1, price / n if slack else 0], [k, 2 * k, 2 * n]),
            constraints=scipy.optimize.LinearConstraint(matrix, low, high),
            bounds=scipy.optimize.Bounds(
                np.repeat([-np.inf, 0], [k, 2 * (k + n)]),
                np.repeat([np.inf, np.inf if slack else 0], [3 * k, 2 * n]),
            ),
        )
        if not solution.success:
            raise ReluodeError(f"the linear program failed; try a lower price ({solution.message})")
        rates = solution.x[k : 2 * k] - solution.x[2 * k : 3 * k]
        used = np.abs(rates) > 1e-9
        used[0] |= not used.any()  # A control needs at least one layer.
        return h.min() + length * nodes[:-1][used], rates[used] / length
