"""The settings of a training run."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import optax
from jaxtyping import ArrayLike

from reluode._base import checks
from reluode._base.errors import ReluodeError
from reluode._base.keys import Key
from reluode.control import Control
from reluode.fields import ActivationLike
from reluode.fields.activations import as_activation
from reluode.flows import Integrator
from reluode.gradients.losses import LossLike
from reluode.models.base import Model
from reluode.models.regressor import Regressor

Optimiser: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
LEARNING_RATE = 0.02  # This is the default, for Adam in standard units.

# These make the defaults of a regression.
HELD_SHARE = 0.15  # So much is held out, which leaves most rows to learn from.
MOST_HELD = 2000  # More held-out rows would cost time, and hardly sharpen the choice of a step.
STEPS_PER_ROOT_ROW = 50  # More rows support a finer fit, so the steps grow with their square root.
LEAST_STEPS = 1000
MOST_STEPS = 20_000
TOTAL_L1 = 0.5  # The penalty's weight against the summed loss, so that more rows outweigh it.
SMALL_BATCH = 64  # The noise of small batches keeps a small table from being memorised.
BATCH = 256  # From LARGE_TABLE rows on, the batches have this size, as do those of `train`.
LARGE_TABLE = 4096

# The settings that are whole numbers, with the least value of each.
COUNTS = {
    "steps": 0,
    "added_dimensions": 0,
    "layers": 1,
    "width": 1,
    "batch_size": 1,
    "patience": 1,
}


@dataclass(frozen=True, eq=False)
class Settings:
    """What `train`, `regress` and `sweep` take as keywords.

    The defaults below are those of `train`. A regression chooses `validation`, `steps`, `l1`,
    `batch_size` and `patience` from the number of rows.

    Args:
        key: A JAX key or an integer, for the initial control, the minibatches and the noise.
        start: A control or a model to go on from, which is called a warm start. It fixes `layers`,
            `width`, `horizon` and `activation`. By default training starts from a random control.
        layers: The number of layers. The default is 8, or 4 for a regression, or 64 with `Exact()`.
        width: The number of neurons in a layer. The default is the dimension, but at least 32 and
            at most 256. With `Exact()` it is 1.
        horizon: The total time, which the layers share equally. The default is 2, or 16 with
            `Exact()`.
        activation: The function σ: "relu", "tanh", "sigmoid", "softplus", a power from "relu^2" to
            "relu^9", an `Activation`, or any elementwise JAX function.
        added_dimensions: How many zeros to append to each point, which gives the points more room
            to pass each other.
        integrator: How the points are moved in training. The default is `Euler()`, which trains a
            ResNet, or for a warm start the map that it stands for. `Exact()` and `Diffrax()` train
            a true flow.
        standardise: Whether to optimise in standard units, in which each column has mean 0 and
            deviation 1. The control costs are then measured in them too. The result always takes
            your own units.
        loss: "logistic" for labels, or "squared" for target points. It may also be a `Loss`, or a
            function of one state and its target. In `sweep`, "regression" makes each member a call
            of `regress`.
        running: The weight of the running cost, which is the loss integrated over time. It rewards
            points for arriving early.
        l2: The weight of the squared parameters, integrated over time. It keeps them small.
        l1: The weight of the parameters' absolute values, integrated over time. It pushes them to
            0.
        noise: The standard deviation of noise that is added to the points at each step, in the
            units of training. The default is 0, except that classifying from scratch with the
            default optimiser takes a share of the usual distance between classes, since the strips
            generalise poorly without.
        optimiser: An optax optimiser, or a function from the learning rate to one, such as
            `optax.adam`. The default is Adam with clipped gradients and a rate that decays along a
            cosine.
        learning_rate: The size of the optimiser's steps, which is 0.02 by default. An optax
            schedule takes the place of the default optimiser's cosine.
        steps: The number of steps of the optimiser, unless training stops early.
        batch_size: The number of rows that are drawn for each step. The default is all of them,
            except that the default optimiser takes 256 out of more than 1024.
        validation: Rows that are scored but not trained on: a pair (x, y), or the share of the data
            to hold out, which is the same for every key. By default there are none.
        patience: Stop after this many steps without a better validation loss. It needs
            `validation`. By default training goes on.
        keep_best: Whether to return the best control that was met, and not the last. It is judged
            by the validation loss under `patience`, and otherwise by the objective. The default is
            true with `patience` or a warm start.
        target_accuracy: Stop once the training accuracy has reached this share, which is at most 1.
            By default training goes on.
    """

    key: Key = 0

    start: Control | Model | None = None
    layers: int | None = None
    width: int | None = None
    horizon: float | None = None
    activation: ActivationLike = "relu"
    added_dimensions: int = 0
    integrator: Integrator | None = None
    standardise: bool = True

    loss: str | LossLike = "logistic"
    running: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    noise: float | None = None

    optimiser: Optimiser | None = None
    learning_rate: float | optax.Schedule | None = None
    steps: int = 3000
    batch_size: int | None = None
    validation: tuple[ArrayLike, ArrayLike] | float | None = None
    patience: int | None = None
    keep_best: bool | None = None
    target_accuracy: float | None = None

    @classmethod
    def of(cls, options: dict[str, Any], rows: int) -> "Settings":
        """The checked settings for a table of so many rows.

        Args:
            options: The settings that were given, by name.
            rows: The number of rows that are no copies. A regression chooses its defaults by it.
        """
        for name, value in options.items():
            check_setting(name, value)
        fixed = {"layers", "width", "horizon", "activation"} & set(options)
        if options.get("start") is not None and fixed:
            raise ReluodeError(f"a warm start fixes {', '.join(sorted(fixed))}")
        if options.get("loss") == "regression":
            options = _regression_defaults(options, rows) | options
        return cls(**options)

    @property
    def regression(self) -> bool:
        """Whether these settings ask for a regression."""
        return self.loss == "regression"

    @property
    def squashes(self) -> bool:
        """Whether layers in front can bring far values near, which takes ReLU neurons."""
        return self.standardise and as_activation(self.activation).power == 1

    def __post_init__(self) -> None:
        if not isinstance(self.start, Control | Model | None):
            raise ReluodeError(f"a warm start must be a control or a model, not {type(self.start)}")
        if self.regression and (self.start is not None or not self.standardise):
            raise ReluodeError(
                "a regression starts from the linear model in standard units, so it takes neither "
                "start nor standardise=False"
            )
        if getattr(self.start, "gain", None) is not None:
            raise ReluodeError("training has no readout with a gain; pass start=model.control")
        if isinstance(self.start, Regressor) and not self.start.reads_leading:
            raise ReluodeError("training would lose this model's readout; pass start=model.control")
        if self.learning_rate is not None and hasattr(self.optimiser, "update"):
            raise ReluodeError(
                "this optimiser has its learning rate built in; to set the rate here, pass "
                "the function that builds it, such as optimiser=optax.adam"
            )
        if self.patience is not None and self.validation is None:
            raise ReluodeError("patience needs validation data")


NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def _regression_defaults(options: dict[str, Any], rows: int) -> dict[str, Any]:
    """More rows support a longer training and need less of a penalty."""
    defaults: dict[str, Any] = {
        "validation": min(HELD_SHARE, MOST_HELD / max(rows, 1)),
        "steps": int(min(max(STEPS_PER_ROOT_ROW * math.sqrt(rows), LEAST_STEPS), MOST_STEPS)),
        "l1": TOTAL_L1 / max(rows, 1),
    }
    if options.get("optimiser") is None:
        defaults["batch_size"] = SMALL_BATCH if rows < LARGE_TABLE else BATCH
    if options.get("validation", True) is not None:
        defaults["patience"] = max(options.get("steps", defaults["steps"]) // 2, 1)
    return defaults


def check_setting(name: str, value: Any) -> None:
    """Refuse a value that is wrong whatever the other settings are."""
    checks.require_choice(name, "a setting", NAMES)
    if name in COUNTS and (value is not None or COUNTS[name] == 0):
        checks.require_count(value, name, COUNTS[name])
        if value > checks.MAX_ENTRIES:
            hint = "; leave it out never to stop early" if name == "patience" else ""
            raise ReluodeError(f"{name} can be at most {checks.MAX_ENTRIES:,}, not {value}{hint}")
    elif value is None or (name == "learning_rate" and callable(value)):
        return
    elif name in ("horizon", "learning_rate", "running", "l2", "l1", "noise", "target_accuracy"):
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise ReluodeError(f"{name} must be a number, not {value!r}")
        if name in ("horizon", "learning_rate"):
            checks.require_positive(value, f"the {name.replace('_', ' ')}")
        elif name == "target_accuracy" and not 0 < value <= 1:
            raise ReluodeError(f"target_accuracy must lie in (0, 1], not {value}")
        elif not 0 <= value < math.inf:
            raise ReluodeError(f"{name} must be finite and not negative, not {value}")
