"""Models that read a label from the final states."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import Numbers, backend, is_traced
from reluode._base.labels import Classes, Label, classes_of, margins, strip_of
from reluode.models.base import Map, Model, States, require_finite
from reluode.models.calibration import Calibration, read_scores, strip_scores
from reluode.models.regions import Region, depths

# `calibrate` tries these factors on scores that are scaled to a usual range of 1.
RELATIVE_GAINS = np.geomspace(1e-2, 1e2, 41)
# The layers that find the greatest score lose more digits the more classes there are. They are
# safe while a score times the number of classes stays below this.
GREATEST_SCORE = 2.0**28


def _plain(labels: Iterable[Any]) -> tuple[Label, ...]:
    """Python's own numbers and strings, which can be hashed and saved."""
    return tuple(label.item() if hasattr(label, "item") else label for label in labels)


def _regions(regions: Iterable[Region] | None) -> tuple[Region, ...] | None:
    return tuple(regions or ()) or None


class Labeller(Map):
    """A map that reads a label from the final state of each point.

    Attributes:
        labels: The labels in order. Label k owns the strip k < x¹ < k + 1 of final states, where x¹
            is the first coordinate. The first and the last strip are unbounded.
        regions: A `Ball`, `Box` or `HalfSpace` for each label, in place of the strips, or None.
        label_column: The name of the column from which the labels came, if they came from a file.
        calibration: What `predict_proba` needs to give probabilities, or None. `calibrate` fits it.
    """

    labels: tuple[Label, ...] = eqx.field(static=True, converter=_plain)
    regions: tuple[Region, ...] | None = eqx.field(
        default=None, static=True, kw_only=True, converter=_regions
    )
    label_column: str | None = eqx.field(default=None, static=True, kw_only=True)
    calibration: Calibration | None = eqx.field(default=None, kw_only=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields. A calibration describes one control and its regions, so a copy
        with others has none, unless it is passed too.

        Args:
            **changes: The new values, by the names of the attributes.
        """
        if changes.keys() & {"control", "regions"}:
            changes.setdefault("calibration", None)
        return super().replace(**changes)

    def classes(self, x: Any) -> Classes:
        """The index in `labels` of each point's label. Outside all regions, the nearest wins.

        A point whose final state is not finite is refused, and so is one too far out for its scores
        to be compared. Under a trace, either gets the class −1.

        Args:
            x: The points, of shape [..., features], or a data frame.
        """
        return self._classes_at(self.transform(x))

    def _classes_at(self, ends: States) -> Classes:
        if not self.labels:
            raise ReluodeError("this control was trained without labels; use transform")
        xp, ends = backend(ends)
        read = ends if self.regions else ends[..., :1]
        require_finite(read)
        if self.regions:
            found = xp.stack([region.depth(ends) for region in self.regions]).argmax(0)
        else:
            found = strip_of(ends[..., 0], len(self.labels))
        beyond = self._beyond_rounding(ends)
        if xp is not np:
            return xp.where(xp.isfinite(read).all(-1) & ~beyond, found, -1)
        if beyond.any():
            raise RowError(
                np.flatnonzero(beyond),
                "the point lies so far from the fitted rows that float64 cannot compare its scores",
            )
        return found

    def _beyond_rounding(self, ends: States) -> Numbers:
        """Whether rounding would decide which of the flow's scores is greatest."""
        xp, ends = backend(ends)
        if self.calibration is None or self.calibration.compared is None:
            return xp.zeros(ends.shape[:-1], bool)
        scores = read_scores(self.calibration.compared, ends)
        return abs(scores).max(-1) * len(self.labels) > GREATEST_SCORE

    def predict(self, x: Any) -> Numbers:
        """The labels of new points, of the type that the training labels had.

        Under a trace they must be numbers, and the class −1 gives NaN, the least integer or False.

        Args:
            x: The points, of shape [..., features], or a data frame.
        """
        classes = self.classes(x)
        labels = np.array(self.labels)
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
            given 0.8 for a label, about eight in ten have it. The greatest is always that of the
            label that `predict` gives.
        """
        classes, states = self._classes_and_states(x)
        if self.calibration is None:
            raise ReluodeError(
                "this classifier has not been tried on held-out rows, so it has no probabilities; "
                "use model.calibrate(x, y) with rows that it was not built from"
            )
        table = self.calibration.probabilities(classes, states)
        return table if isinstance(x, jax.Array) or is_traced(table) else np.atleast_2d(table)

    def _classes_and_states(self, x: Any) -> tuple[Classes, States]:
        """The classes of the points, and the states from which their scores are read."""
        states = self.transform(x)
        classes = self._classes_at(states)
        calibration = self.calibration
        if calibration and calibration.readout is not None and calibration.layer is not None:
            states = self._state_after(calibration.layer, x)
        require_finite(states)
        return classes, states

    def _state_after(self, layer: int, x: Any) -> States:
        raise ReluodeError("a model without a control has no states between its layers")

    def calibrate(self, x: Any, y: Any) -> Self:
        """A copy whose `predict_proba` is fitted to rows that the classifier was not built from.

        Args:
            x: The held-out points.
            y: Their labels.

        Returns:
            The same classifier, with the same predictions and new probabilities.
        """
        predicted, states = self._classes_and_states(x)
        predicted = np.ravel(predicted)
        states = states.reshape(-1, states.shape[-1])
        count = len(self.labels)
        classes = classes_of(y, len(predicted), self.labels)
        options = [Calibration.of_predictions(predicted, classes, count)]
        layer = None
        readout = None if self.regions else strip_scores(count, states.shape[1])
        if self.calibration and self.calibration.readout is not None:
            layer = self.calibration.layer
            readout = np.asarray(self.calibration.readout)
        if readout is not None:
            scores = read_scores(readout, states)
            gains = RELATIVE_GAINS / (np.median(np.ptp(scores, axis=1)) or 1)
            options.append(Calibration.of_scores(layer, readout, scores, classes, gains))

        def likelihood(option: Calibration) -> float:
            table = option.probabilities(predicted, states)
            return np.log(table[np.arange(len(classes)), classes]).sum()

        compared = self.calibration and self.calibration.compared
        best = dataclasses.replace(max(options, key=likelihood), compared=compared)
        return self.replace(calibration=best)

    def require_sound(self) -> None:
        if self.calibration is not None:
            self.calibration.require_sound(len(self.labels), *self._extent)

    @property
    def _extent(self) -> tuple[int, int]:
        """The number of layers after which a state can be read, and the dimension of a state."""
        return 0, self.transform(np.zeros((1, self.features))).shape[-1]

    def accuracy(self, x: Any, y: Any) -> float:
        """The share of the points that are given their true label, from 0 to 1.

        Args:
            x: The points, of shape [..., features], or a data frame.
            y: Their true labels.
        """
        predicted = np.ravel(self.classes(x))
        return float(np.mean(predicted == classes_of(y, len(predicted), self.labels)))

    def margins(self, ends: States, classes: Classes) -> Float[np.ndarray, " N"]:
        """How deep each final state lies in the strip or region of its class.

        Args:
            ends: The final states, of shape [N, d], as `transform` gives them.
            classes: For each point, the index in `labels` of its true label.

        Returns:
            One distance for each point, which is negative if the point lies outside.
        """
        if self.regions:
            return depths(self.regions, classes, ends)
        return margins(ends[:, 0], classes, len(self.labels))


class Classifier(Labeller, Model):
    """A control and its labels: `Classifier(control, labels)`.

    Label k owns the strip k < x¹ < k + 1 of final states, where x¹ is the first coordinate. The
    first and the last strip are unbounded.
    """

    def _state_after(self, layer: int, x: Any) -> States:
        if not layer:
            return self.states(x)
        return Classifier(self.control[:layer], self.labels).transform(self.states(x))

    @property
    def _extent(self) -> tuple[int, int]:
        return len(self.control.durations), self.control.dimension
