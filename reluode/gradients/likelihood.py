"""The objective that trains a control as a normalising flow."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import as_array
from reluode.control import Control
from reluode.flows import Integrator
from reluode.flows.log_det import log_density, require_bandwidth
from reluode.gradients.objective import Batch, Objective


@jax.tree_util.register_pytree_with_keys_class
class Likelihood(Objective):
    """J = −mean_n log p(x_n) + Σ_k h_k (l2·|θ_k|² + l1·|θ_k|₁), where p is `Density(control)`.

    It takes no targets. Its gradient includes the boundary term of `flow_and_log_det`.

    Args:
        l2: The weight of the squared parameters, or None to leave that term out.
        l1: The weight of their absolute values, or None.
        bandwidth: The distance from a hyperplane within which a point counts towards the boundary
            term. By default it is chosen from the points of each step.
    """

    bandwidth: float | None
    pointwise: ClassVar[bool] = False

    def __init__(
        self,
        *,
        l2: ArrayLike | None = None,
        l1: ArrayLike | None = None,
        bandwidth: float | None = None,
    ) -> None:
        super().__init__(l2=l2, l1=l1)
        require_bandwidth(bandwidth)
        vars(self).update(bandwidth=None if bandwidth is None else float(bandwidth))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        weights, losses = super().tree_flatten_with_keys()
        return weights, (losses, self.bandwidth)

    @classmethod
    def tree_unflatten(cls, static: Any, weights: tuple[Any, ...]) -> Self:
        self = super().tree_unflatten(static[0], weights)
        vars(self).update(bandwidth=static[1])
        return self

    def batch(self, control: Control, x: Any, y: Any) -> Batch:
        if np.ndim(y) and np.size(y):
            raise ReluodeError("a likelihood takes no targets; pass None for them")
        x = as_array(x)
        return super().batch(control, x, np.zeros(x.shape[:1]))._replace(y=np.zeros((len(x), 0)))  # type: ignore[arg-type]

    def mean_loss(
        self, control: Control, batch: Batch, integrator: Integrator | None
    ) -> Float[Array, ""]:
        return batch.mean(-log_density(control, batch.x, integrator, self.bandwidth))

    def __repr__(self) -> str:
        return f"Likelihood(l2={self.l2}, l1={self.l1}, bandwidth={self.bandwidth})"
