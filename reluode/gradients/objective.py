"""The cost of a control over all the points at once."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree, Shaped

from reluode._base.columns import aligned
from reluode._base.errors import ReluodeError
from reluode._base.floats import as_array, is_traced
from reluode.control import Control, require_control
from reluode.fields import Params, State
from reluode.flows import Integrator, flow, trainable
from reluode.flows.integrator import points_last
from reluode.gradients.losses import Logistic, Loss, LossLike, are_classes, as_loss, losses_of

WEIGHTS = ("running", "l2", "l1")


class Batch(NamedTuple):
    """Points, their targets, and weights that sum to 1, or None if they are equal."""

    x: Float[Array, "N d"]
    y: Shaped[Array, "N ..."]
    weights: Float[Array, " N"] | None

    def mean(self, values: Float[Array, " N"]) -> Float[Array, ""]:
        return values.mean() if self.weights is None else (self.weights * values).sum()


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Objective:
    """The cost J of a control, which training lowers.

    J = mean_n [Φ_n(x_K) + running·Σ_k h_k ℓ_n(x_k)] + Σ_k h_k (l2·|θ_k|² + l1·|θ_k|₁).

    Here n counts the points and k the layers. Layer k has the duration h_k and the parameters θ_k,
    x_k is the state before it, and x_K is the final state. Through `Diffrax`, the running cost is
    the integral of ℓ and not this sum.

    Args:
        loss: The final loss Φ, as a `Loss` or as a function of one state and its target. The
            default is `Logistic()`.
        running: The weight of the running cost, or None to leave that term out.
        l2: The weight of the squared parameters, or None.
        l1: The weight of their absolute values, or None.
        running_loss: The loss ℓ along the way. The default is Φ.
    """

    loss: Loss
    running: ArrayLike | None
    l2: ArrayLike | None
    l1: ArrayLike | None
    running_loss: Loss

    pointwise: ClassVar[bool] = True
    """Whether each point's share of the gradient depends on no other point."""

    def __init__(
        self,
        loss: LossLike | None = None,
        running: ArrayLike | None = None,
        l2: ArrayLike | None = None,
        l1: ArrayLike | None = None,
        running_loss: LossLike | None = None,
    ) -> None:
        final = Logistic() if loss is None else as_loss(loss)
        along = final if running_loss is None else as_loss(running_loss)
        vars(self).update(loss=final, running=running, l2=l2, l1=l1, running_loss=along)
        for name in WEIGHTS:
            _require_weight(getattr(self, name), name)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Loss, Loss]]:
        weights = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in WEIGHTS]
        return weights, (self.loss, self.running_loss)

    @classmethod
    def tree_unflatten(cls, losses: tuple[Loss, Loss], weights: tuple[Any, ...]) -> Self:
        """JAX also builds trees of gradients, axes and placeholders, which are not checked."""
        self = object.__new__(cls)
        vars(self).update(zip((*WEIGHTS, "loss", "running_loss"), (*weights, *losses), strict=True))
        return self

    def __call__(
        self, control: Control, x: Any, y: Any = None, integrator: Integrator | None = None
    ) -> Float[Array, ""]:
        """J through `flow`, for autodiff to differentiate.

        Args:
            control: The control to be judged.
            x: The points, of shape [N, d].
            y: One target for each point: a class number from 0 for the logistic loss, or a point
                for the squared loss. A `Likelihood` takes none.
            integrator: How the points are moved. The default is the map that the control stands
                for.

        Returns:
            The number J.
        """
        batch = self.batch(control, x, y)
        # Marking the control reaches the gradient of even a neuron that no point activates.
        return marked(self, self.on(marked(self, control, batch), batch, integrator), batch)

    def batch(self, control: Control, x: Any, y: Any) -> Batch:
        """The data with equal weights, checked as far as a trace allows.

        Args:
            control: The control whose dimension the points must have.
            x: The points, of shape [N, d].
            y: One target for each point: a class number from 0 for the logistic loss, or a point
                for the squared loss. A `Likelihood` takes none.
        """
        require_control(control)
        y = as_array(aligned(x, y) if hasattr(y, "columns") else y)
        x = as_array(x)
        if x.shape[1:] != (control.dimension,) or y.shape[:1] != x.shape[:1] or not x.size:
            raise ReluodeError(
                f"need points [N, {control.dimension}] and N targets, not {x.shape} and {y.shape}"
            )
        y = self.loss.checked(y, control.dimension)
        if self.running is not None and self.running_loss.classes:
            self.running_loss.checked(y, control.dimension)
        return Batch(x, y, None)

    def on(self, control: Control, batch: Batch, integrator: Integrator | None) -> Float[Array, ""]:
        """J for data that have been checked already.

        Args:
            control: The control to be judged.
            batch: The data, from the method `batch`.
            integrator: How the points are moved, or None for the map that the control stands for.
        """
        mean = self.mean_loss(control, batch, integrator)
        return mean if self.l2 is None and self.l1 is None else mean + self.penalty(control)[0]

    def mean_loss(
        self, control: Control, batch: Batch, integrator: Integrator | None
    ) -> Float[Array, ""]:
        """J without the control costs, which are its l2 and l1 terms.

        Args:
            control: The control to be judged.
            batch: The data, from the method `batch`.
            integrator: How the points are moved, or None for the map that the control stands for.
        """
        y = jnp.moveaxis(jnp.asarray(batch.y), 0, -1)
        if self.running is None:
            losses = losses_of(self.loss, flow(control, batch.x, integrator).T, y)
        else:
            steps, stepper = (integrator or trainable(control)).single_steps(control)
            end, integral = _with_running_cost(stepper, self.running_loss, steps, batch.x, y)
            losses = losses_of(self.loss, end, y) + self.running * integral
        return batch.mean(losses)

    def penalty(self, control: Control) -> tuple[Float[Array, ""], Control]:
        """The l2 and l1 terms of J, and their gradient as a `Control` of the same shape.

        Args:
            control: The control to be judged.
        """
        l2, l1 = (0 if weight is None else weight for weight in (self.l2, self.l1))
        h = jnp.abs(control.durations)
        rates = jnp.zeros_like(control.durations)
        gradient = {}
        for name, theta in control.params.items():
            axes = tuple(range(1, theta.ndim))
            sign = jnp.sign(theta)  # θ·sign θ has slope 0 at 0, where `abs` has slope 1.
            rates += (l2 * theta**2 + l1 * sign * theta).sum(axes)
            gradient[name] = jnp.expand_dims(h, axes) * (2 * l2 * theta + l1 * sign)
        to_h = jnp.where(control.durations < 0, -rates, rates)
        return (h * rates).sum(), as_gradient(control, gradient, to_h)


def marked(objective: Objective, tree: PyTree, batch: Batch) -> PyTree:
    """The tree, whose traced numbers become NaN if a traced label is out of range.

    Such a label cannot be refused. A NaN among the points would not do, since a solver leaves
    those points out of its gradient.
    """
    used = [objective.loss] + [objective.running_loss] * (objective.running is not None)
    counts = [loss.classes for loss in used if loss.classes]
    if not counts or not is_traced(batch.y):
        return tree
    factor = jnp.where(are_classes(batch.y, min(counts)).all(), 1.0, np.nan)
    return jax.tree.map(lambda v: v * factor.astype(v.dtype) if is_traced(v) else v, tree)


def _require_weight(weight: ArrayLike | None, name: str) -> None:
    """A negative weight would reward the cost, and leave the objective without a minimum."""
    if weight is None or is_traced(weight):
        return
    value = np.asarray(weight)
    if value.dtype.kind in "OSUc" or not (np.isfinite(value) & (value >= 0)).all():
        raise ReluodeError(f"{name} must be a finite number that is not negative, not {weight!r}")


def as_objective(objective: Objective | LossLike | None) -> Objective:
    """A bare loss stands for the objective that has no other term."""
    return objective if isinstance(objective, Objective) else Objective(objective)


def as_gradient(control: Control, to_params: Params, to_durations: Array) -> Control:
    """A tree like the control, as `jax.grad` would give it. Held durations have no gradient."""
    return control.replace(params=to_params, free=None if control.held else to_durations)


@jax.jit(static_argnums=(0, 1))
def _with_running_cost(
    integrator: Integrator, loss: Loss, control: Control, x: Array, y: Array
) -> tuple[State, Float[Array, " N"]]:
    control, start = points_last(control, x)

    def advance(carry: tuple[State, Array], layer: Params) -> tuple[tuple[State, Array], None]:
        state, cost = integrator.accumulate(
            control.field, layer, carry[0], y, lambda x, y: losses_of(loss, x, y)
        )
        return (state, carry[1] + cost.astype(state.dtype)), None

    return jax.lax.scan(advance, (start, jnp.zeros_like(start[0])), integrator.prepare(control))[0]
