"""A control that stands for a probability density."""

from typing import Any

import jax
from jaxtyping import Float

from reluode._base.checks import require_count, require_size
from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend
from reluode._base.keys import Key, as_key
from reluode.control import Control, own_precision
from reluode.flows.driver import carried_flow
from reluode.flows.log_det import EULER, log_density, require_onto
from reluode.models.base import Model, States


class Density(Model):
    """The law that a control carries to the standard normal one: `Density(control)`."""

    def __check_init__(self) -> None:
        if not isinstance(self.control, Control):
            raise ReluodeError(f"a density takes a Control, not a {type(self.control).__name__}")
        if self.control.scheme == "euler":
            raise ReluodeError(EULER)
        if self.added_dimensions:
            raise ReluodeError("points with added zeros lie in a hyperplane, and have no density")
        require_onto(self.control)

    def log_prob(self, x: Any, *, bandwidth: float | None = None) -> Float[Numbers, "..."]:
        """The logarithm of the density, log N(Φ(x)) + log det DΦ(x), where Φ is the flow.

        Args:
            x: The points, of shape [..., d], or a data frame.
            bandwidth: The reach of the boundary term in derivatives, as in `flow_and_log_det`.

        Returns:
            One number for each point. It is −∞ for a point so far out that its image overflows.
        """
        return log_density(self.control, self.states(x), None, bandwidth, self._carried)

    def score(self, x: Any) -> States:
        """The gradient of `log_prob` at each point, which ignores the jumps between the points.

        Args:
            x: The points, of shape [..., d], or a data frame.

        Returns:
            The gradients, of shape [..., d].
        """
        with own_precision(self.control):
            gradient = jax.grad(
                lambda x: log_density(self.control, x, None, 0, self._carried).sum()
            )
            return backend(gradient(self.states(x)))[1]

    def sample(self, key: Key, n: int) -> Float[Numbers, "n d"]:
        """Independent points of the law, which are normal ones carried back along the flow.

        Args:
            key: A JAX key or an integer.
            n: The number of points.

        Returns:
            The points, of shape [n, d].
        """
        require_count(n, "the number of samples", 0)
        require_size(n * self.features, "these samples")
        with own_precision(self.control):
            dtype = self.control.amplitudes.dtype
            normal = jax.random.normal(as_key(key), (n, self.features), dtype)
            return backend(
                carried_flow(self.control, self._carried, normal, True) if n else normal
            )[1]

    def predict(self, x: Any) -> States:
        """The same as `log_prob`.

        Args:
            x: The points, of shape [..., features], or a data frame.
        """
        return self.log_prob(x)
