"""The cost of a control over all the points at once."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError, RowError
from reluode._base.floats import as_array, is_traced
from reluode.control import Control
from reluode.flows import Euler, Integrator, flow
from reluode.learn.losses import Logistic, Loss, as_loss


class Batch(NamedTuple):
    """Points [N, d], their targets [N, ...], and weights that sum to 1; None if equal."""

    x: Any
    y: Any
    weights: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Objective:
    """J = mean_n [Φ_n(x_K) + running·Σ_k h_k ℓ_n(x_k)] + Σ_k h_k (l2·|θ_k|² + l1·|θ_k|₁).

    Φ is `loss` and ℓ is `running_loss`, which defaults to Φ; either may be a function of one
    state and its target. θ_k is all of layer k's parameters. A weight of None drops its term.
    """

    loss: Any = field(default=Logistic(), metadata={"static": True})
    running: Any = None
    l2: Any = None
    l1: Any = None
    running_loss: Any = field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", as_loss(self.loss))

    @property
    def along(self) -> Loss:
        """The loss ℓ of the running cost."""
        return self.loss if self.running_loss is None else as_loss(self.running_loss)

    def __call__(
        self, control: Control, x: Any, y: Any, integrator: Integrator | None = None
    ) -> Float[Array, ""]:
        """J through `flow`, for autodiff to differentiate."""
        return self.on(control, self.batch(control, x, y), integrator)

    def batch(self, control: Control, x: Any, y: Any) -> Batch:
        """The data with equal weights, checked as far as a trace allows."""
        x, y = as_array(x), as_array(y)
        if x.shape[1:] != (control.dimension,) or y.shape[:1] != x.shape[:1] or not x.size:
            raise ReluodeError(
                f"need points [N, {control.dimension}] and N targets, not {x.shape} and {y.shape}"
            )
        if isinstance(self.loss, Logistic):
            if y.size != x.shape[0] or y.dtype.kind not in "biuf":
                raise ReluodeError("the logistic loss takes one class number for each point")
            y = y if y.ndim == 1 else y.reshape(-1)
            if not is_traced(y):
                _require_classes(np.asarray(y), max(self.loss.classes, 2))
        return Batch(x, y, None)

    def on(self, control: Control, batch: Batch, integrator: Integrator | None) -> Float[Array, ""]:
        x, y, weights = batch
        y = jnp.moveaxis(jnp.asarray(y), 0, -1)
        if self.running is None:
            losses = self.loss.values(flow(control, x, integrator).T, y)
        else:
            steps, integrator = single_steps(control, integrator)
            path = flow(steps, x, integrator, trajectory=True).mT
            along = jax.vmap(self.along.values, (0, None))(path[:-1], y)
            integral = (steps.durations[:, None] * along).sum(0)
            losses = self.loss.values(path[-1], y) + self.running * integral
        mean = losses.mean() if weights is None else (weights * losses).sum()
        return mean + self.penalty(control)[0]

    def penalty(self, control: Control) -> tuple[Array, Control]:
        """The control cost, and its gradient by hand."""
        l2, l1 = (0 if weight is None else weight for weight in (self.l2, self.l1))
        h, rates, gradient = control.durations, jnp.zeros_like(control.durations), {}
        for name, theta in control.params.items():
            axes = tuple(range(1, theta.ndim))
            sign = jnp.sign(theta)  # θ·sign θ has slope 0 at 0, where `abs` has slope 1
            rates += (l2 * theta**2 + l1 * sign * theta).sum(axes)
            gradient[name] = jnp.expand_dims(h, axes) * (2 * l2 * theta + l1 * sign)
        return (h * rates).sum(), control.replace(params=gradient, durations=rates)


def single_steps(control: Control, integrator: Integrator | None) -> tuple[Control, Any]:
    """The same map with one integrator step a layer, as the running cost is summed over steps."""
    if isinstance(integrator, Euler) and integrator.steps > 1:
        return control.refine(integrator.steps), Euler()
    return control, integrator


def _require_classes(y: np.ndarray, count: int) -> None:
    valid = y == y.astype(bool) if count == 2 else (y >= 0) & (y < count) & (y % 1 == 0)
    if np.count_nonzero(valid) < len(y):
        row = valid.argmin()
        raise RowError(
            [row], f"{y[row]} is not a class from 0 to {count - 1}; see Logistic(classes=)"
        )
