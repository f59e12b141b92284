"""Collecting neurons that are written in standard units, as a control on the user's coordinates."""

import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points
from reluode._base.scales import Units
from reluode.construct.frames import Vector
from reluode.construct.profiles import moved
from reluode.control import Control
from reluode.fit.classifier.scores import affine
from reluode.ridges import RidgeChain, stages, writing
from reluode.ridges.stages import Stage

# An affine map is a neuron on each side of a hyperplane. That lies this many ranges away from the
# rows, so that no proof about them meets it.
FAR = 32
# The states are moved back to the origin before an offset of this size can cost them digits.
LARGEST_OFFSET = 2.0**14
# One neuron shrinks the first coordinate by at most this factor, which keeps twelve digits of it.
STRONGEST_SHRINK = 2.0**-8
# A coordinate that is overwritten keeps at least this much of the others, so the map is invertible.
LEAST_PIVOT = 2.0**-10
# An oblique shear's vectors lie on this grid, so that a·u is exactly 0.
GRID = 2.0**-11

Form = Float[np.ndarray, " d+1"]


class Builder:
    """A control under construction. `z` is where it has taken the rows so far, in standard units.

    A true state is `scale`·(z + `offset`). The scales are powers of two, so a change of units is
    exact and needs no layer. `forms` are affine functions of the rows that the caller needs later;
    every affine step rewrites them in the new coordinates.
    """

    def __init__(self, x: Points, units: Units, width: int) -> None:
        self.scale = np.exp2(np.round(np.log2(units.scale)))
        self.offset, self.z = units.centre / self.scale, (x - units.centre) / self.scale
        self.axes = np.eye(x.shape[1], x.shape[1] + 1)
        self.forms = np.zeros((0, x.shape[1] + 1))
        self.width = width
        self._x = x
        self._parts: list[Control] = []
        self._pending: list[Stage] = []
        self._limit_offset()

    @property
    def layers(self) -> int:
        settled = sum(len(part.durations) for part in self._parts)
        return settled + stages.layer_count(self._pending, self.width)

    def true_forms(self, forms: Float[np.ndarray, "m d+1"]) -> Float[np.ndarray, "m d+1"]:
        """Affine functions of z, as functions of the true state."""
        return np.column_stack([forms[:, :-1] / self.scale, affine(forms, -self.offset[None])[0]])

    def _add(self, stage: Stage) -> None:
        """Append a stage that acts on z + `offset`."""
        direction = None if stage.direction is None else stage.direction * self.scale
        true = stage._replace(a=stage.a / self.scale, push=stage.push * self.scale)
        self._pending.append(true._replace(direction=direction))

    def _add_neuron(self, form: Form, knot: float, move: Vector) -> None:
        """Append z ↦ z + move·σ(form(z) − knot), and leave `z` as it is."""
        bias = affine(form, -self.offset[None]) - knot
        self._add(Stage.moving(form[:-1], bias, move[None]))

    def neuron(self, form: Form, move: Vector) -> None:
        """z ↦ z + move·σ(form(z))."""
        self._add_neuron(form, 0, move)
        self.z += np.maximum(affine(form, self.z), 0)[:, None] * move

    def squash(self, axis: int, side: int, knot: float, factors: list[float]) -> None:
        """On one side (±1) of a knot, multiply a coordinate's distance from it by these factors."""
        form = side * self.axes[axis]
        form[-1] = -side * knot
        for factor in factors:
            self.neuron(form, (factor - 1) * form[:-1])

    def steps(self, axis: int, knots: Vector, slope_changes: Float[np.ndarray, "n d"]) -> None:
        """A piecewise-linear displacement, by the height along an axis that it does not move.
        `z` is left for the caller to update, who knows the displacement without any rounding."""
        self._add(Stage(self.axes[axis, :-1], -self.offset[axis] - knots, slope_changes))

    def shear(self, a: Vector, u: Vector, knots: Vector, profile: Vector) -> None:
        """z ↦ z + u D(a·z), with a ⊥ u, where D interpolates the profile and is constant outside.
        The rounding moves the rows a little, so `settle` must follow before `z` is used."""
        pivot = np.abs(a).argmax()
        height = abs(a[pivot])
        length = np.abs(u).max()
        a, u = (np.round(v / GRID) * GRID for v in (a / height, u / length))
        u[pivot] -= (a @ u) * a[pivot]
        knots = knots / height
        profile = profile * length
        ridge = RidgeChain.of_knots(a, knots, knots, np.outer(profile, u))
        shears, self.offset = writing.stages_of(ridge, self.offset)
        for stage in shears:
            self._add(stage._replace(direction=u))

    def _affine(self, form: Form, move: Vector) -> None:
        """z ↦ z + move·form(z)."""
        values = affine(form, self.z)
        lift = FAR * max(np.ptp(values), np.linalg.norm(form[:-1])) - values.min()
        for side in (1, -1):
            self._add_neuron(side * form, -side * lift, side * move)
        self.z += values[:, None] * move
        self.offset = self.offset + lift * move
        self.forms -= np.outer(self.forms[:, :-1] @ move, form) / (1 + form[:-1] @ move)
        self._limit_offset()

    def overwrite(self, axis: int, form: Form) -> None:
        """Replace a coordinate by an affine function that increases with it."""
        self._affine(form - self.axes[axis], self.axes[axis, :-1])

    def assign(self, axis: int, index: int, spare: list[int]) -> None:
        """Make a coordinate equal to one of the `forms`, changing only the `spare` ones besides.

        A flow keeps orientation, so the form must be made to increase with that coordinate.
        """
        weights = self.forms[index]
        e = self.axes[:, :-1]
        pivot = max(spare, key=lambda k: abs(weights[k]))
        if -weights[axis] > 4 * abs(weights[pivot]):
            self._affine(self.axes[pivot], e[axis])
        weights = self.forms[index].copy()
        size = abs(weights[pivot])
        if max(size, weights[axis]) < LEAST_PIVOT:
            weights[axis] = LEAST_PIVOT
        also = 0 if 4 * weights[axis] >= size else (size - weights[axis]) / weights[pivot]
        self._affine(weights - self.axes[axis], e[axis] + also * e[pivot])

    def standardise_first(self) -> None:
        """Give the first coordinate the scale 1, which is that of the strips."""
        while self.scale[0] != 1:
            factor = np.clip(1 / self.scale[0], STRONGEST_SHRINK, 1 / STRONGEST_SHRINK)
            self.overwrite(0, factor * self.axes[0])
            for values, power in ((self.scale, 1), (self.offset, -1), (self.z.T, -1)):
                values[0] *= factor**power
            self._limit_offset()

    def _limit_offset(self) -> None:
        if np.abs(self.offset).max() > LARGEST_OFFSET:
            self.centre()

    def centre(self) -> None:
        """Translate the states, so that they have no offset."""
        if self.offset.any():
            self._add(stages.translation(-self.offset))
            self.offset = 0 * self.offset

    def _pack(self, time: float) -> Control:
        """The pending stages, in layers that last so long together."""
        control = stages.control_of(self._pending, self.width, time)
        self._pending = []
        return control

    def settle(self, time: float) -> None:
        """Fix the neurons so far, and take `z` from what their stored numbers really do."""
        if self._pending:
            self._parts.append(self._pack(time))
        self.z = moved(self._x, *self._parts) / self.scale - self.offset

    def finish(self, horizon: float) -> Control:
        self.centre()
        used = sum(part.horizon for part in self._parts)
        return Control.concatenate(*self._parts, self._pack(horizon - used))
