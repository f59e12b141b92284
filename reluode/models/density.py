"""A control that stands for a probability density."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from reluode._base.checks import require_count, require_size
from reluode._base.floats import Numbers
from reluode._base.keys import Key, as_key
from reluode.flows import flow, flow_and_log_det
from reluode.models.base import Model, States


class Density(Model):
    """The law that a control carries to the standard normal one: `Density(control)`."""

    def log_prob(self, x: Any) -> Float[Numbers, "..."]:
        """The logarithm of the density, log N(Φ(x)) + log det DΦ(x), where Φ is the flow.

        Args:
            x: The points, of shape [..., d], or a data frame.
        """
        ends, log_det = flow_and_log_det(self.control, self.states(x))
        return log_det - (ends * ends).sum(-1) / 2 - self.features * np.log(2 * np.pi) / 2

    def sample(self, key: Key, n: int) -> Float[Numbers, "n d"]:
        """Independent points of the law, which are normal ones carried back along the flow.

        Args:
            key: A JAX key or an integer.
            n: The number of points.
        """
        require_count(n, "the number of samples", 0)
        require_size(n * self.features, "these samples")
        normal = jax.random.normal(as_key(key), (n, self.features), self.control.amplitudes.dtype)
        return flow(self.control.reverse(), normal)

    def predict(self, x: Any) -> States:
        """The same as `log_prob`."""
        return self.log_prob(x)
