"""The settings of a training run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode.fields import Activation
from reluode.flows import Integrator


@dataclass(frozen=True, eq=False)
class Settings:
    """What `train` and `sweep` take as keywords."""

    key: Any = None
    """A JAX key or an integer seed, for the initial control and the minibatches."""

    start: Any = None
    """A control or a result to start from, which then fixes the architecture."""
    layers: int | None = None
    """8, or 64 for the closed form, whose layers have one neuron."""
    width: int | None = None
    """The dimension, but from 32 to 256; 1 for the closed form."""
    horizon: float | None = None
    """2, or 16 for the closed form."""
    activation: str | Activation = "relu"
    added_dimensions: int = 0
    integrator: Integrator | None = None
    """Euler(), or for a warm start the map that it stands for."""
    standardise: bool = True
    """Optimise in standard units. The control cost is then measured in them too."""

    loss: Any = "logistic"
    """"logistic" for labels; "squared" for target points; or a loss of a state and its target."""
    running: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    noise: float | None = None
    """The deviation of noise added to the points at each step, in the units of training. It is
    0, except that classifying from scratch with the default optimiser takes a share of the
    usual distance between classes: the strips generalise poorly without."""

    optimiser: Any = None
    """An optax optimiser, or a function from the learning rate to one, such as `optax.adam`.
    The default is Adam with clipped gradients and a rate that decays along a cosine."""
    learning_rate: float | None = None
    steps: int = 3000
    batch_size: int | None = None
    """All the points, except that the default optimiser takes 256 out of more than 1024."""
    validation: Any = None
    """A pair (x, y), or the share of the data to hold out."""
    patience: int | None = None
    """Stop after this many steps without a better validation loss."""
    keep_best: bool | None = None
    """Return the best control met, by validation loss under `patience` and else by objective,
    and not the last. The default with `patience` or a warm start."""
    target_accuracy: float | None = None
    """Stop once the training accuracy has reached this."""

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            checks.require_choice(name, "a setting", names)
        fixed = {"layers", "width", "horizon", "activation"} & set(options)
        if options.get("start") is not None and fixed:
            raise ReluodeError(f"a warm start fixes {', '.join(sorted(fixed))}")
        return cls(**options)

    def __post_init__(self) -> None:
        checks.require_count(self.steps, "steps", 0)
        checks.require_size(self.steps, "the history of these steps")
        checks.require_count(self.added_dimensions, "added_dimensions", 0)
        if self.horizon is not None:
            checks.require_positive(self.horizon, "the horizon")
        for name in ("layers", "width", "batch_size", "patience"):
            if getattr(self, name) is not None:
                checks.require_count(getattr(self, name), name)
        for name in ("running", "l2", "l1", "noise"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ReluodeError(
                    f"{name} must be finite and not negative, not {getattr(self, name)}"
                )
        if self.learning_rate is not None:
            checks.require_positive(self.learning_rate, "the learning rate")
            if hasattr(self.optimiser, "update"):
                raise ReluodeError(
                    "this optimiser has its learning rate built in; to set the rate here, pass "
                    "the function that builds it, such as optimiser=optax.adam"
                )
        if self.patience is not None and self.validation is None:
            raise ReluodeError("patience needs validation data")
        if self.target_accuracy is not None and not 0 < self.target_accuracy <= 1:
            raise ReluodeError(f"target_accuracy must lie in (0, 1], not {self.target_accuracy}")
