"""Probabilities of the classes, fitted on rows that a classifier was not built from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend
from reluode._base.labels import Classes
from reluode._base.results import Module

GAINS = np.geomspace(1 / 32, 4, 29)  # Scores that are already log-odds need a factor near 1.
# Overfitting or wrong labels cause mistakes even at the greatest scores, whatever the factor.
DOUBTS = (0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
# The prior of a table of predictions may weigh as much as so many rows of each class.
PRIOR_ROWS = np.geomspace(1, 1024, 11)

Table = Float[Numbers, "... M"]


def log_softmax(scores: Table, axis: int = -1) -> Table:
    xp, scores = backend(scores)
    scores = scores - scores.max(axis, keepdims=True)
    return scores - xp.log(xp.exp(scores).sum(axis, keepdims=True))


def _product(rows: Numbers, matrix: Numbers) -> Numbers:
    xp, rows, matrix = backend(rows, matrix)
    return rows @ matrix if xp is np else jnp.matmul(rows, matrix, precision="highest")


def read_scores(readout: Float[Numbers, "M d+1"], states: Float[Numbers, "... d"]) -> Table:
    xp, readout, states = backend(readout, states)
    scores = _product(states, readout[:, :-1].T)
    return scores + xp.broadcast_to(readout[:, -1], scores.shape)


def favouring(probabilities: Table, classes: Int[Numbers, "..."]) -> Table:
    """The nearest probabilities whose greatest is that of the given class. The class −1 gives NaN.

    Classes that outweigh the given one pool their weight with it, and all others keep theirs.
    """
    xp, p, classes = backend(probabilities, classes)
    ranks = xp.broadcast_to(xp.arange(p.shape[-1]), p.shape)
    own = ranks == classes[..., None]
    # The given class comes first, and its rivals follow from the greatest to the least.
    ordered = xp.take_along_axis(p, xp.argsort(xp.where(own, -2, -p), -1), -1)
    level = (ordered.cumsum(-1) / (ranks + 1).astype(p.dtype)).max(-1, keepdims=True)
    below = xp.minimum(p, level * (1 - 4 * xp.finfo(p.dtype).eps))
    return xp.where(classes[..., None] < 0, np.nan, xp.where(own, level, below))


def strip_scores(count: int, dimension: int) -> Float[np.ndarray, "M d+1"]:
    """Affine scores of a final state, of which that of its strip is the greatest."""
    k = np.arange(count)
    readout = np.zeros((count, dimension + 1))
    readout[:, 0] = k
    readout[:, -1] = -k * (k + 1) / 2
    return readout


class Gain(NamedTuple):
    """A factor for scores, with the probabilities and the mean logarithmic loss that it gives.
    `doubt` is the share of the probability that is spread evenly over the classes."""

    factor: float
    probabilities: Float[np.ndarray, "N M"]
    loss: float
    doubt: float


def fit_gain(
    scores: Table,
    classes: Classes,
    gains: Float[np.ndarray, " n"] = GAINS,
    doubts: Sequence[float] = (0,),
) -> Gain:
    """The factor and the doubt under which softmax(factor·scores) best predicts the classes."""
    rows, count = scores.shape
    # So many rows cannot show that a class is impossible, so there is always a little doubt.
    shares = np.maximum(doubts, 1 / (rows + 1))[:, None]

    def losses(factor: float) -> Float[np.ndarray, " doubts"]:
        right = np.exp(log_softmax(factor * scores)[np.arange(rows), classes])
        return -np.log((1 - shares) * right + shares / count).mean(1)

    table = np.array([losses(factor) for factor in gains])
    i, j = np.unravel_index(table.argmin(), table.shape)
    factor = gains[i]
    doubt = shares[j, 0]
    probabilities = (1 - doubt) * np.exp(log_softmax(factor * scores)) + doubt / count
    return Gain(factor, probabilities, table[i, j], doubt)


class Calibration(Module):
    """How a classifier's probabilities are read.

    With a `readout`, the scores are that affine function of the state after `layer` layers, or of
    the final state if `layer` is None, and a point starts from their softmax. Without one, it
    starts from certainty of its predicted class. `mixing[k]` then shares the weight of class k
    among the classes that such points prove to have.

    If the flow compares fitted scores, `compared` reads those from the final state.
    """

    mixing: Float[Numbers, "M M"]
    readout: Float[Numbers, "M d+1"] | None = None
    layer: int | None = eqx.field(default=None, static=True)
    compared: Float[Numbers, "M d+1"] | None = None

    def probabilities(
        self, predicted: Int[Numbers, "..."], states: Float[Numbers, "... d"]
    ) -> Table:
        """Those of points with these predicted classes, and these states after `layer` layers."""
        if self.readout is None:
            _, mixing, predicted = backend(self.mixing, predicted)
            return favouring(mixing[predicted], predicted)
        xp, scores = backend(read_scores(self.readout, states))
        return favouring(_product(xp.exp(log_softmax(scores)), self.mixing), predicted)

    @classmethod
    def of_scores(
        cls,
        layer: int | None,
        readout: Float[np.ndarray, "M d+1"],
        scores: Table,
        classes: Classes,
        gains: Float[np.ndarray, " n"] = GAINS,
    ) -> "Calibration":
        """From the scores of held-out rows, and their true classes."""
        gain = fit_gain(scores, classes, gains, DOUBTS)
        count = scores.shape[1]
        mixing = (1 - gain.doubt) * np.eye(count) + gain.doubt / count
        return cls(mixing, gain.factor * readout, layer)

    @classmethod
    def of_predictions(cls, predicted: Classes, classes: Classes, count: int) -> "Calibration":
        """From the predicted and the true classes of held-out rows."""
        counts = np.zeros((count, count))
        np.add.at(counts, (predicted, classes), 1)
        # The prior is right as often as all the predictions are, and is otherwise of any class.
        chance = len(classes) / count
        skill = max(np.trace(counts) - chance + 0.5, 0) / (len(classes) - chance + 1)
        prior = skill * np.eye(count) + (1 - skill) / count
        # Its weight is the one under which the other rows best predict each row.
        weights = PRIOR_ROWS[:, None]
        cells = (predicted, classes)
        others = counts.sum(1)[predicted] - 1
        left_out = (counts[cells] - 1 + weights * prior[cells]) / (others + weights)
        table = counts + PRIOR_ROWS[np.log(left_out).sum(1).argmax()] * prior
        return cls(table / table.sum(1, keepdims=True))

    def describe(self) -> dict[str, Any]:
        """What a saved file holds, as plain numbers and lists."""
        readout = None if self.readout is None else np.asarray(self.readout).tolist()
        found = {
            "mixing": np.asarray(self.mixing).tolist(),
            "readout": readout,
            "layer": self.layer,
        }
        if self.compared is not None:
            found["compared"] = np.asarray(self.compared).tolist()
        return found

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> "Calibration":
        try:
            mixing = np.array(described["mixing"], float)
            readout = described["readout"]
            readout = None if readout is None else np.array(readout, float)
            compared = np.array(described["compared"], float) if "compared" in described else None
            return cls(mixing, readout, described["layer"], compared)
        except KeyError as error:
            raise ReluodeError(f"the calibration lacks {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise ReluodeError(f"the calibration is not made of tables: {error}") from error

    def require_sound(self, count: int, layers: int, dimension: int) -> None:
        """Refuse what cannot give probabilities for a model with so many classes and layers."""
        mixing = np.asarray(self.mixing)
        shares = mixing.shape == (count, count) and ((mixing >= 0) & (mixing <= 1)).all()
        if not shares or not np.allclose(mixing.sum(1), 1):
            raise ReluodeError(
                f"the mixing of the calibration must be {count} rows of {count} probabilities, "
                "and each row must add up to 1"
            )
        shape = count, dimension + 1
        for readout in (v for v in (self.readout, self.compared) if v is not None):
            if readout.shape != shape or not np.isfinite(readout).all():
                raise ReluodeError(
                    f"the readout of the calibration must be finite, of shape {shape}"
                )
        if self.layer is not None:
            require_count(self.layer, "the layer of the calibration", 0)
            if self.layer > layers:
                raise ReluodeError(f"the layer of the calibration is {self.layer}, of {layers}")
