"""Models that read a label from the final states."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, is_traced
from reluode._base.labels import Classes, Label, classes_of, margins, strip_of
from reluode.models.base import Map, Model, States, require_finite
from reluode.models.calibration import Calibration
from reluode.models.regions import Region, depths


def _plain(labels: Iterable[Any]) -> tuple[Label, ...]:
    """Python's own numbers and strings, which can be hashed and saved."""
    return tuple(label.item() if hasattr(label, "item") else label for label in labels)


def _regions(regions: Iterable[Region] | None) -> tuple[Region, ...] | None:
    return tuple(regions or ()) or None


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
