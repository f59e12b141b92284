"""The rows that training sees and those that it holds out, after the survey of their table."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from reluode._base.checks import Points
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers
from reluode.gradients.objective import Batch
from reluode.tabular.outliers import Squash, squashed
from reluode.tabular.rounding import DOUBLE, Precision
from reluode.tabular.survey import Survey, WildPoints


class Table(NamedTuple):
    """A user's rows, with the precision of their columns. Their targets are classes, numbers, or
    of a `kind` that only the user's own loss can read."""

    rows: Batch
    kind: Literal["classes", "numbers", "opaque"]
    precision: Precision
    target_precision: Precision = DOUBLE

    def survey(self, wild_points: WildPoints) -> Survey:
        x, y = (np.asarray(part) for part in self.rows[:2])
        return Survey.of(
            x,
            y if self.kind == "numbers" else None,
            classes=y if self.kind == "classes" else None,
            precision=self.precision,
            target_precision=self.target_precision,
            wild_points=wild_points,
        )


class Part(NamedTuple):
    """Some rows of a table.

    Attributes:
        read: The rows as the survey has read them.
        scored: The rows as they were given, without those whose wild cell is a lone one.
        is_original: Which of the `read` rows are no copies.
    """

    read: Batch
    scored: Batch
    is_original: Bool[np.ndarray, " N"]

    @classmethod
    def of(cls, given: Batch, survey: Survey, rows: Bool[np.ndarray, " N"] | None = None) -> "Part":
        """The marked rows, or by default all."""
        chosen = slice(None) if rows is None else rows
        x: Numbers = survey.x[chosen]
        y: Numbers = (survey.y if survey.y.size else given.y)[chosen]
        scored = ~survey.lone if rows is None else rows & ~survey.lone
        scored_rows = Batch(given.x[scored], given.y[scored], None)
        return cls(Batch(x, y, None), scored_rows, survey.is_original[chosen])

    def near(self, squashes: tuple[Squash, ...]) -> Batch:
        """The `read` rows after these squashes."""
        return self.read._replace(x=squashed(np.asarray(self.read.x), squashes))  # type: ignore[arg-type]


class Preparation(NamedTuple):
    """What a trained model must know of how its rows were prepared.

    Attributes:
        squashes: What was done to the points, and must be done by the model's first layers.
        points: The training points before that, or None if there are no squashes.
        is_original: Which training rows are no copies.
        filled: The rows of the user's table in which a wild cell was replaced.
    """

    squashes: tuple[Squash, ...]
    points: Points | None
    is_original: Bool[np.ndarray, " N"]
    filled: Int[np.ndarray, " rows"]


def hold_out(given: Batch, survey: Survey, share: float, strata: Numbers) -> tuple[Part, Part]:
    """The training rows and the validation rows. The split is the same for every key, so that the
    members of a sweep are compared on the same points."""
    if not 0 < share < 1:
        raise ReluodeError(
            f"validation must be (x, y), or a share that leaves points on both sides, not {share}"
        )
    held = survey.held_out(share, np.random.default_rng(0), strata)
    if not held.any():
        raise ReluodeError(
            f"{survey.is_original.sum()} samples are too few to hold out a share of {share:g}; "
            "give more rows, or fit them all with no validation"
        )
    return Part.of(given, survey, ~held), Part.of(given, survey, held)


def beside(table: Table, validation: Batch, wild_points: WildPoints) -> Part:
    """Validation rows that the user gave. A few rows do not show what is rare but real, so their
    cells are judged together with the table's. All of them are scored, as they stand."""
    x: Numbers = np.concatenate([table.rows.x, validation.x])
    y: Numbers = np.concatenate([table.rows.y, validation.y])
    both = table._replace(rows=Batch(x, y, None))
    # No squash is built for these rows, so a wild cell of theirs can only be filled.
    survey = both.survey("kept" if wild_points == "kept" else "filled")
    own = np.arange(len(x)) >= len(table.rows.x)
    is_original = np.zeros(len(validation.x), bool)
    is_original[np.unique(survey.original[own], return_index=True)[1]] = True
    return Part(Part.of(both.rows, survey, own).read, validation, is_original)


def bands(targets: Points, share: float) -> Int[np.ndarray, " N"]:
    """Strata of similar targets, each of which gives up about one row. Rare large targets then
    reach both sides of the split, where they weigh most in R²."""
    ranks = np.argsort(np.argsort(targets[:, 0], kind="stable"))
    return (ranks * share).astype(int)
