"""Models that read a label from the final states."""

from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, is_traced
from reluode._base.labels import Classes, Label, classes_of, margins, strip_of
from reluode.models.base import Map, Model, States, require_finite
from reluode.models.calibration import Calibration, log_softmax, strip_scores
from reluode.models.regions import Region, depths


def _plain(labels: Iterable[Any]) -> tuple[Label, ...]:
    """Python's own numbers and strings, which can be hashed and saved."""
    return tuple(label.item() if hasattr(label, "item") else label for label in labels)


def _regions(regions: Iterable[Region] | None) -> tuple[Region, ...] | None:
    return tuple(regions or ()) or None


def _product(rows: Numbers, matrix: Numbers) -> Numbers:
    xp, rows, matrix = backend(rows, matrix)
    return rows @ matrix if xp is np else jnp.matmul(rows, matrix, precision="highest")


class Labeller(Map):
    """`labels[k]` owns the strip k < x¹ < k + 1 of the final states, or else `regions[k]`.

    `label_column` names the column from which the labels came, if they came from a file.
    """

    labels: tuple[Label, ...] = eqx.field(static=True, converter=_plain)
    regions: tuple[Region, ...] | None = eqx.field(
        default=None, static=True, kw_only=True, converter=_regions
    )
    label_column: str | None = eqx.field(default=None, static=True, kw_only=True)
    calibration: Calibration | None = eqx.field(default=None, kw_only=True)

    def classes(self, x: Any) -> Classes:
        """The index in `labels` of each point's label. Outside all regions, the nearest wins.

        A point whose final state is not finite is refused, or under a trace gets the class −1.
        """
        if not self.labels:
            raise ReluodeError("this control was trained without labels; use transform")
        xp, ends = backend(self.transform(x))
        read = ends if self.regions else ends[..., :1]
        require_finite(read)
        if self.regions:
            found = xp.stack([region.depth(ends) for region in self.regions]).argmax(0)
        else:
            found = strip_of(ends[..., 0], len(self.labels))
        return found if xp is np else xp.where(xp.isfinite(read).all(-1), found, -1)

    def predict(self, x: Any) -> Numbers:
        """The labels of new points, of the type that the training labels had.

        Under a trace they must be numbers, and the class −1 gives NaN, the least integer or False.
        """
        classes, labels = self.classes(x), np.array(self.labels)
        if not is_traced(classes):
            # One row of a table has one row of labels, whereas a JAX vector is one point.
            return labels[classes if isinstance(x, jax.Array) else np.atleast_1d(classes)]
        if labels.dtype.kind not in "biuf":
            raise ReluodeError("JAX cannot trace labels that are text; use classes in its place")
        known = jnp.asarray(labels)
        # The class −1 reads the entry that is appended here.
        integer = jnp.issubdtype(known.dtype, jnp.integer)
        lost = jnp.iinfo(known.dtype).min if integer else np.nan if known.dtype != bool else False
        return jnp.append(known, jnp.asarray(lost, known.dtype))[classes]

    def predict_proba(self, x: Any) -> Float[Numbers, "... M"]:
        """The probability of each label at new points, in the order of `labels`.

        Args:
            x: The points.

        Returns:
            One row of probabilities for each point. They are calibrated: among new points that are
            given 0.8 for a label, about eight in ten have it.
        """
        if self.calibration is None:
            raise ReluodeError(
                "this classifier has not been tried on held-out rows, so it has no probabilities; "
                "use model.calibrate(x, y) with rows that it was not built from"
            )
        mixing, readout = self.calibration.mixing, self.calibration.readout
        if readout is None:
            xp, classes = backend(self.classes(x))
            start = xp.where(classes[..., None] < 0, np.nan, xp.eye(len(self.labels))[classes])
        else:
            xp, states = backend(self._state_after(self.calibration.layer, x))
            require_finite(states)
            start = xp.exp(log_softmax(_product(states, readout[:, :-1].T) + readout[:, -1]))
        probabilities = _product(start, mixing)
        return probabilities if isinstance(x, jax.Array) else xp.atleast_2d(probabilities)

    def _state_after(self, layer: int, x: Any) -> States:
        raise ReluodeError("a model without a control has no states between its layers")

    def calibrate(self, x: Any, y: Any) -> Self:
        """A copy whose `predict_proba` is fitted to rows that the classifier was not built from.

        Args:
            x: The held-out points.
            y: Their labels.
        """
        predicted, count = np.ravel(self.classes(x)), len(self.labels)
        classes = classes_of(y, len(predicted), self.labels)
        options = [Calibration.of_predictions(predicted, classes, count)]
        if scores := self._scores():
            layer, readout = scores
            values = np.reshape(self._state_after(layer, x), (len(classes), -1)) @ readout[:, :-1].T
            values += readout[:, -1]
            gains = np.geomspace(1e-2, 1e2, 81) / (np.median(np.ptp(values, axis=1)) or 1)
            options.append(Calibration.of_scores(layer, readout, values, classes, gains))

        def likelihood(model: Self) -> float:
            table = np.reshape(model.predict_proba(x), (len(classes), count))
            return np.log(table[np.arange(len(classes)), classes]).sum()

        return max((self.replace(calibration=option) for option in options), key=likelihood)

    def _scores(self) -> tuple[int, Float[np.ndarray, "M d+1"]] | None:
        """A layer, and affine scores of the state after it whose greatest is the label, if any."""
        return None

    def accuracy(self, x: Any, y: Any) -> float:
        predicted = np.ravel(self.classes(x))
        return float(np.mean(predicted == classes_of(y, len(predicted), self.labels)))

    def margins(self, ends: States, classes: Classes) -> Float[np.ndarray, " N"]:
        """How deep each final state lies in the strip or region of its class."""
        if self.regions:
            return depths(self.regions, classes, ends)
        return margins(ends[:, 0], classes, len(self.labels))


class Classifier(Labeller, Model):
    """A control and its labels: `Classifier(control, labels)`."""

    def _state_after(self, layer: int, x: Any) -> States:
        return self.replace(control=self.control[:layer]).transform(x) if layer else self.states(x)

    def _scores(self) -> tuple[int, Float[np.ndarray, "M d+1"]] | None:
        if self.calibration is not None and self.calibration.readout is not None:
            return self.calibration.layer, np.asarray(self.calibration.readout)
        if self.regions:
            return None
        return len(self.control.durations), strip_scores(len(self.labels), self.control.dimension)
