"""Probabilities of the classes, fitted on rows that a classifier was not built from."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from reluode._base.checks import require_count
from reluode._base.floats import Numbers, backend
from reluode._base.labels import Classes
from reluode._base.results import Module

GAINS = np.geomspace(1 / 32, 4, 29)  # Scores that are already log-odds need a factor near 1.

Table = Float[Numbers, "... M"]


def log_softmax(scores: Table, axis: int = -1) -> Table:
    xp, scores = backend(scores)
    scores = scores - scores.max(axis, keepdims=True)
    return scores - xp.log(xp.exp(scores).sum(axis, keepdims=True))


def strip_scores(count: int, dimension: int) -> Float[np.ndarray, "M d+1"]:
    """Affine scores of a final state, of which that of its strip is the greatest."""
    k, readout = np.arange(count), np.zeros((count, dimension + 1))
    readout[:, 0], readout[:, -1] = k, -k * (k + 1) / 2
    return readout


def _humility(rows: int, count: int) -> Float[np.ndarray, "M M"]:
    """So many rows cannot show that a class is impossible, so each keeps a little probability."""
    return (rows * np.eye(count) + 1 / count) / (rows + 1)


class Gain(NamedTuple):
    """A factor for scores, with the probabilities and the mean logarithmic loss that it gives."""

    factor: float
    probabilities: Float[np.ndarray, "N M"]
    loss: float


def fit_gain(scores: Table, classes: Classes, gains: Float[np.ndarray, " n"] = GAINS) -> Gain:
    """The factor under which softmax(factor·scores) best predicts the classes."""
    humility = _humility(*scores.shape)

    def at(factor: float) -> Gain:
        probabilities = np.exp(log_softmax(factor * scores)) @ humility
        return Gain(
            factor, probabilities, -np.log(probabilities[np.arange(len(scores)), classes]).mean()
        )

    return min(map(at, gains), key=lambda gain: gain.loss)


class Calibration(Module):
    """How a classifier's probabilities are read.

    With a `readout`, the scores are that affine function of the state after `layer` layers, and a
    point starts from their softmax. Without one, it starts from certainty of its predicted class.
    `mixing[k]` then shares the weight of class k among the classes that such points prove to have.
    """

    mixing: Float[Numbers, "M M"]
    readout: Float[Numbers, "M d+1"] | None = None
    layer: int = eqx.field(default=0, static=True)

    @classmethod
    def of_scores(
        cls,
        layer: int,
        readout: Float[np.ndarray, "M d+1"],
        scores: Table,
        classes: Classes,
        gains: Float[np.ndarray, " n"] = GAINS,
    ) -> "Calibration":
        """From the scores of held-out rows, and their true classes."""
        return cls(
            _humility(*scores.shape), fit_gain(scores, classes, gains).factor * readout, layer
        )

    @classmethod
    def of_predictions(cls, predicted: Classes, classes: Classes, count: int) -> "Calibration":
        """From the predicted and the true classes of held-out rows."""
        # One more row for each class is right by half, and otherwise of any class.
        table = (np.eye(count) + 1 / count) / 2
        np.add.at(table, (predicted, classes), 1)
        return cls(table / table.sum(1, keepdims=True))

    def describe(self) -> dict[str, Any]:
        """What a saved file holds, as plain numbers and lists."""
        readout = None if self.readout is None else np.asarray(self.readout).tolist()
        return {"mixing": np.asarray(self.mixing).tolist(), "readout": readout, "layer": self.layer}

    @classmethod
    def from_description(cls, described: dict[str, Any], count: int) -> "Calibration":
        mixing, readout = np.array(described["mixing"], float), described["readout"]
        readout = None if readout is None else np.array(readout, float).reshape(count, -1)
        require_count(described["layer"], "the layer of the calibration", 0)
        return cls(mixing.reshape(count, count), readout, described["layer"])
