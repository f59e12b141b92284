"""Estimators for scikit-learn's pipelines, cross-validation and searches.

This is the only module that imports scikit-learn, and `import reluode` does not load it.
"""

import numbers
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from reluode._base.checks import Points, first_equal_row
from reluode._base.errors import ReluodeError
from reluode._base.labels import Classes
from reluode.classification import solve
from reluode.construct.problem import Construction, Problem
from reluode.fields import ActivationLike
from reluode.flows import Integrator
from reluode.gradients.losses import Logistic
from reluode.models.calibration import Calibration, favouring
from reluode.models.classifier import Classifier
from reluode.tabular.rounding import precision_of, without_rounding
from reluode.training.results import Fitted
from reluode.training.settings import Optimiser
from reluode.training.train import regress, train

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'reluode.estimators needs scikit-learn 1.6 or later: pip install "reluode[sklearn]"'
    ) from error

__all__ = ["ConstructedClassifier", "Estimator", "TrainedClassifier", "TrainedRegressor"]

Labels = np.ndarray
RandomState = int | np.random.RandomState | None
Trained = TypeVar("Trained", bound=Fitted)


class Estimator(BaseEstimator, ABC):
    """What every estimator shares: checked input, a seed, and float64 whatever JAX's setting is.

    A subclass has a parameter `random_state`, builds its model in `_build`, and calls the model's
    methods through `_apply`.

    Attributes:
        model_: The reluode model, which can be saved, certified and drawn.
    """

    random_state: RandomState

    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the model.

        Args:
            X: The points, of shape [N, d], as an array or a data frame.
            y: One label or target for each point, if the estimator needs them.

        Returns:
            This estimator.
        """
        several = {"multi_output": True} if self.__sklearn_tags__().target_tags.multi_output else {}
        # Points in float32 keep their type, which tells the model what is only rounding.
        checked = validate_data(self, X, y, dtype=[np.float64, np.float32], **several)
        x, y = (checked, None) if y is None else checked
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        with jax.enable_x64(True):
            model = self._build(x, y, int(seed))  # type: ignore[arg-type]
            model = model.replace(columns=getattr(self, "feature_names_in_", None))
        # A process without x64 would round JAX's arrays to float32 when it unpickles them.
        self.model_ = jax.tree.map(
            lambda v: np.asarray(v) if isinstance(v, jax.Array) else v, model
        )
        return self

    @abstractmethod
    def _build(self, x: Points, y: Any, seed: int) -> Any:
        """The model of these checked data."""

    def _apply(self, method: str, X: Any) -> np.ndarray:
        """What a method of the model gives for these points."""
        check_is_fitted(self, "model_")
        x = validate_data(self, X, dtype=np.float64, reset=False)
        with jax.enable_x64(True):
            return np.asarray(getattr(self.model_, method)(x))


class _Classifier(ClassifierMixin, Estimator):
    """The model's class k is `classes_[_places[k]]`, because the model orders labels in its own
    way and may lack some. `_shares[k]` shares out the probability of that class."""

    added_dimensions: int | None

    def _build(self, x: Points, y: Any, seed: int) -> Classifier:
        check_classification_targets(y)
        self.classes_, classes = np.unique(y, return_inverse=True)
        # A flow on the line keeps order, so one feature needs a second coordinate.
        added = int(x.shape[1] == 1) if self.added_dimensions is None else self.added_dimensions
        taught = self._taught(x, classes)
        model = self._classify(x, self.classes_[taught], y, seed, added)
        place = {label: k for k, label in enumerate(self.classes_.tolist())}
        self._places = np.array([place[label] for label in model.labels])
        counts = np.zeros((len(place), len(place)))
        np.add.at(counts, (taught, classes), 1)
        self._shares = counts[self._places] / counts[self._places].sum(1, keepdims=True)
        if model.calibration is None:  # No row could be held out, so only the prior is left.
            none = np.zeros(0, int)
            prior = Calibration.of_predictions(none, none, len(model.labels))
            return model.replace(calibration=prior)
        return model

    def _taught(self, x: Points, classes: Classes) -> Classes:
        """The class that the model is to give each row."""
        return classes

    @abstractmethod
    def _classify(self, x: Points, taught: Labels, y: Labels, key: int, added: int) -> Classifier:
        """The classifier that gives these rows the `taught` labels, where their own are y."""

    def predict(self, X: Any) -> np.ndarray:
        """The labels of new points.

        Args:
            X: The points, with the columns that `fit` was given.

        Returns:
            One of `classes_` for each point.
        """
        classes = self._apply("classes", X)
        return self.classes_[self._places[classes]]

    def predict_proba(self, X: Any) -> Float[np.ndarray, "N M"]:
        """The calibrated probability of each label at new points.

        Args:
            X: The points, with the columns that `fit` was given.

        Returns:
            One row for each point, in the order of `classes_`. The greatest entry is that of the
            label that `predict` gives.
        """
        table = self._apply("predict_proba", X)
        return favouring(table @ self._shares, self._places[table.argmax(1)])


class ConstructedClassifier(_Classifier):
    """`reluode.classify` as an estimator: a closed-form flow that is verified on its rows.

    No flow can part rows that are equal up to rounding, so they all get their most frequent label.
    A tie goes to the label that is more frequent in the whole table. The probabilities and the
    estimate allow for the outvoted rows.

    Args:
        method: "auto" fits a flow that generalises. The other methods of `classify` memorise.
        width: The number of neurons in a layer.
        horizon: The total time.
        added_dimensions: How many zero coordinates to append to the points. By default one is
            appended to a single feature, and none to more.
        random_state: An integer seed, a NumPy `RandomState`, or None for NumPy's global one.
    """

    def __init__(
        self,
        method: str | Construction = "auto",
        *,
        width: int = 1,
        horizon: float = 1.0,
        added_dimensions: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.method = method
        self.width = width
        self.horizon = horizon
        self.added_dimensions = added_dimensions
        self.random_state = random_state

    def _taught(self, x: Points, classes: Classes) -> Classes:
        first = first_equal_row(_in_float64(x))
        sizes = np.bincount(classes)
        _, pair, votes = np.unique(
            first * len(sizes) + classes, return_inverse=True, return_counts=True
        )
        order = np.lexsort((classes, -sizes[classes], -votes[pair], first))
        return classes[order[np.searchsorted(first[order], first)]]

    def _classify(self, x: Points, taught: Labels, y: Labels, key: int, added: int) -> Classifier:
        problem = Problem.of(x, taught, key, self.width, self.horizon, added)
        assert problem.given is not None
        # The estimate must count the outvoted rows as errors, even those of a label that is lost.
        order = dict.fromkeys([*problem.labels, *self.classes_.tolist()])
        place = {label: k for k, label in enumerate(order)}
        own = np.array([place[label] for label in y.tolist()])
        return solve(replace(problem, given=problem.given._replace(classes=own)), self.method)


class TrainedClassifier(_Classifier):
    """`reluode.train` as an estimator: a ResNet or a flow, trained by gradient descent.

    A training that diverges raises a `ReluodeError`. None stands for the default of `train`.

    Args:
        layers: The number of layers.
        width: The number of neurons in a layer.
        horizon: The total time.
        activation: The name of an activation, or your own.
        integrator: `Euler()`, `Exact()`, `Diffrax()` or your own.
        added_dimensions: How many zero coordinates to append to the points. By default one is
            appended to a single feature, and none to more.
        standardise: Whether to optimise in standard units.
        running: The weight of the running cost.
        l2: The weight of the control's squared norm.
        l1: The weight of the control's 1-norm.
        noise: The deviation of the noise that is added to the points at each step.
        optimiser: An optax optimiser, or a function from the learning rate to one.
        learning_rate: The size of the optimiser's steps.
        steps: The number of the optimiser's steps.
        batch_size: The number of rows drawn at each step.
        validation: The share of the rows to hold out, for the probabilities and for `patience`.
        patience: Stop after this many steps without a better validation loss.
        random_state: An integer seed, a NumPy `RandomState`, or None for NumPy's global one.
    """

    def __init__(
        self,
        *,
        layers: int | None = None,
        width: int | None = None,
        horizon: float | None = None,
        activation: ActivationLike = "relu",
        integrator: Integrator | None = None,
        added_dimensions: int | None = None,
        standardise: bool = True,
        running: float = 0.0,
        l2: float = 0.0,
        l1: float = 0.0,
        noise: float | None = None,
        optimiser: Optimiser | None = None,
        learning_rate: float | None = None,
        steps: int = 3000,
        batch_size: int | None = None,
        validation: float | None = None,
        patience: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.layers = layers
        self.width = width
        self.horizon = horizon
        self.activation = activation
        self.integrator = integrator
        self.added_dimensions = added_dimensions
        self.standardise = standardise
        self.running = running
        self.l2 = l2
        self.l1 = l1
        self.noise = noise
        self.optimiser = optimiser
        self.learning_rate = learning_rate
        self.steps = steps
        self.batch_size = batch_size
        self.validation = validation
        self.patience = patience
        self.random_state = random_state

    def _classify(self, x: Points, taught: Labels, y: Labels, key: int, added: int) -> Classifier:
        settings = self.get_params(deep=False) | {"key": key, "added_dimensions": added}
        del settings["random_state"]
        return _undiverged(train(_in_float64(x), y, loss=Logistic(len(self.classes_)), **settings))


class TrainedRegressor(RegressorMixin, Estimator):
    """`reluode.regress` as an estimator, for one target or several.

    A training that diverges raises a `ReluodeError`. None stands for the default of `regress`.

    Args:
        layers: The number of layers.
        width: The number of neurons in a layer.
        horizon: The total time.
        activation: The name of an activation, or your own.
        integrator: `Euler()`, `Exact()`, `Diffrax()` or your own.
        l2: The weight of the control's squared norm.
        l1: The weight of the control's 1-norm.
        optimiser: An optax optimiser, or a function from the learning rate to one.
        learning_rate: The size of the optimiser's steps.
        steps: The greatest number of the optimiser's steps.
        batch_size: The number of rows drawn at each step.
        early_stopping: Whether to hold rows out, and keep the control that does best on them.
        validation: The share of the rows to hold out.
        patience: Stop after this many steps without a better validation loss.
        random_state: An integer seed, a NumPy `RandomState`, or None for NumPy's global one.
    """

    def __init__(
        self,
        *,
        layers: int | None = None,
        width: int | None = None,
        horizon: float | None = None,
        activation: ActivationLike = "relu",
        integrator: Integrator | None = None,
        l2: float | None = None,
        l1: float | None = None,
        optimiser: Optimiser | None = None,
        learning_rate: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        early_stopping: bool = True,
        validation: float | None = None,
        patience: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.layers = layers
        self.width = width
        self.horizon = horizon
        self.activation = activation
        self.integrator = integrator
        self.l2 = l2
        self.l1 = l1
        self.optimiser = optimiser
        self.learning_rate = learning_rate
        self.steps = steps
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.validation = validation
        self.patience = patience
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _build(self, x: Points, y: Any, seed: int) -> Fitted:
        settings = {k: v for k, v in self.get_params(deep=False).items() if v is not None}
        settings.pop("random_state", None)
        if not settings.pop("early_stopping"):
            settings |= {"validation": None, "patience": None}
        return _undiverged(regress(_in_float64(x), y, key=seed, **settings))

    def predict(self, X: Any) -> np.ndarray:
        """The targets of new points.

        Args:
            X: The points, with the columns that `fit` was given.

        Returns:
            Each point's targets, in the shape and the units that `fit` was given.
        """
        return self._apply("predict", X)


def _in_float64(x: Points) -> Points:
    """The points in float64, where the rounding of their own type could no longer be told."""
    return without_rounding(x.astype(np.float64, copy=False), precision_of(x))


def _undiverged(result: Trained) -> Trained:
    """A search must be able to score a poor model, so only a useless control is refused."""
    if result.diverged:
        raise ReluodeError(f"training diverged by step {result.step}; lower the learning rate")
    return result
