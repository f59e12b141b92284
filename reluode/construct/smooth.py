"""The gentlest displacement profile that reaches a margin, by linear programming."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy.optimize
import scipy.sparse as sparse

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.labels import classes_of, encode, margins, strip_bounds
from reluode._base.scales import spreads
from reluode.construct import directions, profiles
from reluode.construct.frames import Frame, frame, unit
from reluode.construct.problem import Problem
from reluode.control import Control
from reluode.models.classifier import Classifier

PRICES = 10.0 ** np.arange(-0.5, 4.1, 0.5)
KNOTS = 100  # with slack; without, there is one at every height
SAME_KNOT = 1e-7  # in deviations of the heights
FOLDS = 5
MAX_POINTS = 20_000


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothClassification(Classifier):
    """With slack some training points are given up: `train_accuracy` is replayed, not promised.
    `validation_errors` maps each price that was tried to its error rate."""

    price: float
    train_accuracy: float
    validation_errors: dict[float, float]
    direction: np.ndarray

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
    validation: Any = None,
    margin: float = 0.25,
    width: int = 1,
    horizon: float = 1.0,
    seed: int = 0,
) -> SmoothClassification:
    """Shears along one direction that minimise ∫|w| + price·(mean shortfall from the margin).

    A price of infinity allows no shortfall, and the result is verified like `classify`. By
    default the price is chosen on `validation`, a pair (x, y), or else by cross-validation.
    ∫|w| is measured with the heights scaled to unit deviation.
    """
    checks.require_float64("A construction")
    checks.require_count(width, "the width")
    checks.require_positive(horizon, "the horizon")
    if not 0 < margin <= 0.5 or not (price is None or price > 0):
        raise ReluodeError(f"need 0 < margin ≤ 0.5 and a positive price, not {margin} and {price}")
    points, rng = checks.as_points(x), np.random.default_rng(seed)
    checks.require_size(len(points), "this linear program", MAX_POINTS)
    if points.shape[1] < 2:
        raise ReluodeError("shears need dimension 2 or more; append a coordinate of zeros")
    classes, labels = encode(y, len(points))
    hard = Problem.of(x, y) if price == np.inf else None
    direction = (
        directions.fewest_changes(hard.x, hard.classes, rng)[0].direction
        if hard
        else directions.discriminant(points, classes, rng)
    )
    # D can cancel x¹ only on average, so a wide x¹ is first squeezed.
    squeezed = len(labels) > 2 or np.ptp(points[:, 0]) > 10
    axes = frame(direction, spreads(points), lifted=squeezed or hard is not None)
    opening, moved = jax.device_get(
        profiles.open_with(jax.device_put(points), axes, 0.05 if squeezed else None)
    )
    sample = _Sample(moved @ axes.a, moved[:, 0], classes, len(labels), margin)

    errors = {}
    if price is None:
        if validation is None:
            folds = list(sample.folds(rng))
        else:
            new = checks.as_points(checks.select(validation[0], checks.column_names(x)))
            if opening is not None:
                new = new + opening.gain * np.maximum(new[:, :1] - opening.pivot, 0)
            folds = [
                (
                    sample,
                    _Sample(
                        new @ axes.a,
                        new[:, 0],
                        classes_of(validation[1], len(new), labels),
                        len(labels),
                        margin,
                    ),
                )
            ]
        errors = {
            float(p): float(
                np.mean(np.concatenate([held.wrong(*fit.solve(p)) for fit, held in folds]))
            )
            for p in PRICES
        }
        # The gentlest profile that is within one standard error of the best.
        best, count = min(errors.values()), sum(len(held.h) for _, held in folds)
        price = min(
            p for p, e in errors.items() if e <= best + np.sqrt(best * (1 - best) / count) / 2
        )

    control = _control(*sample.solve(price), axes, opening, width, horizon)
    if hard and not hard.margins(control).min() > 0:
        raise hard.unresolved(directions.project(hard.x, hard.classes, direction))
    model = Classifier(control, labels)
    return SmoothClassification(
        control,
        labels,
        columns=checks.column_names(x),
        price=price,
        train_accuracy=float(np.mean(model.classes(points) == classes)),
        validation_errors=errors,
        direction=unit(direction),
    )


@dataclass(frozen=True)
class _Sample:
    h: np.ndarray
    x1: np.ndarray
    classes: np.ndarray
    count: int
    margin: float

    def folds(self, rng: np.random.Generator) -> Iterator[tuple["_Sample", "_Sample"]]:
        if len(self.h) < 2 * FOLDS:
            raise ReluodeError(f"cross-validation needs {2 * FOLDS} points; give a price")
        fold = rng.permutation(len(self.h)) % FOLDS
        for k in range(FOLDS):
            fit, held = (
                _Sample(self.h[r], self.x1[r], self.classes[r], self.count, self.margin)
                for r in (fold != k, fold == k)
            )
            yield fit, held

    def wrong(self, knots: np.ndarray, rates: np.ndarray) -> np.ndarray:
        return (
            margins(
                self.x1 + np.maximum(self.h[:, None] - knots, 0) @ rates, self.classes, self.count
            )
            <= 0
        )

    def solve(self, price: float) -> tuple[np.ndarray, np.ndarray]:
        """The knots and slope changes of the best profile. Its unknowns are the values at the
        knots, which keeps the program sparse."""
        unit_length = self.h.std() or 1.0
        z = (self.h - self.h.min()) / unit_length
        order = np.argsort(z)
        if price < np.inf:
            order = order[np.linspace(0, len(z) - 1, KNOTS).round().astype(int)]
        # Near-equal knots are one, unless they must part two classes.
        parts = (np.diff(self.classes[order]) != 0) & (price == np.inf)
        nodes = z[order][np.append(np.diff(z[order]) > np.where(parts, 0, SAME_KNOT), True)]
        nodes = np.append(-profiles.REACH * max(nodes[-1], 1), nodes)  # D is 0 at the first
        k, n, lengths = len(nodes) - 1, len(z), np.diff(nodes)
        difference = sparse.eye_array(k) - sparse.eye_array(k, k=-1)
        bends = difference @ sparse.diags_array(1 / lengths) @ difference
        piece = np.searchsorted(nodes, z) - 1
        share, rows = (z - nodes[piece]) / lengths[piece], np.tile(np.arange(n), 2)
        reading = sparse.csr_array(
            (np.append(1 - share, share), (rows, np.append(piece, piece + 1))), (n, k + 1)
        )[:, 1:]
        lower, upper = strip_bounds(self.classes, self.count)
        # Unknowns: the values, the bends upwards and downwards, and each point's two shortfalls.
        matrix = sparse.block_array(
            [
                [bends, -sparse.eye_array(k), sparse.eye_array(k), None, None],
                [reading, None, None, sparse.eye_array(n), -sparse.eye_array(n)],
            ]
        )
        low, high = (
            np.append(np.zeros(k), edge - self.x1)
            for edge in (lower + self.margin, upper - self.margin)
        )
        slack = price < np.inf
        solution = scipy.optimize.milp(
            np.repeat([0, 1, price / n if slack else 0], [k, 2 * k, 2 * n]),
            constraints=scipy.optimize.LinearConstraint(matrix, low, high),
            bounds=scipy.optimize.Bounds(
                np.repeat([-np.inf, 0], [k, 2 * (k + n)]),
                np.repeat([np.inf, np.inf if slack else 0], [3 * k, 2 * n]),
            ),
        )
        if not solution.success:
            raise ReluodeError(
                "the linear program failed, as heights nearly "
                f"tie; allow slack ({solution.message})"
            )
        rates = solution.x[k : 2 * k] - solution.x[2 * k : 3 * k]
        used = np.abs(rates) > 1e-9
        return self.h.min() + unit_length * nodes[:-1][used], rates[used] / unit_length


def _control(
    knots: np.ndarray, rates: np.ndarray, axes: Frame, opening: Any, width: int, horizon: float
) -> Control:
    knots, rates = (knots, rates) if len(knots) else (np.zeros(1), np.zeros(1))
    duration = horizon / (-(-len(knots) // width) + (opening is not None))
    v = np.asarray(profiles.shorten(rates / (duration * axes.u[0]), axes.bits))
    return profiles.opened(
        opening, profiles.layered(np.outer(v, axes.u), axes.a, knots, width, duration), duration
    )
