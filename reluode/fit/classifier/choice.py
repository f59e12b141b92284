"""The default of `classify`: the simplest control that does as well on rows it has not seen."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
from jaxtyping import Int
from threadpoolctl import threadpool_limits

from reluode._backend.devices import thread_pool
from reluode._base.errors import ReluodeError
from reluode._base.keys import generator
from reluode._base.labels import Classes
from reluode._base.scales import Units
from reluode.construct.job import Classification, Job
from reluode.construct.problem import Problem
from reluode.construct.runs import Runs
from reluode.fit.classifier.evidence import Sample, Table, pattern_in, significance
from reluode.fit.classifier.linear import Linear
from reluode.fit.classifier.realisation import CLIP, realise
from reluode.fit.classifier.repeats import new_rows
from reluode.fit.classifier.scores import Scores, summary_size
from reluode.models.calibration import Calibration, fit_gain
from reluode.stats import Estimate
from reluode.tabular.survey import Survey

# Cross-validation uses at most this many rows, and the final fit at most this many numbers.
SAMPLE = 4096
FIT_ENTRIES = 2**21
# With fewer rows, or with more classes, nothing is fitted.
LEAST_ROWS = 10
MOST_CLASSES = 512
# These are in standard errors: by how much a fit must beat the classes' shares, a pattern in its
# residuals stand out, and the nearest row beat a linear fit.
SIGNAL = 2.0
PATTERN = 3.0
NEAREST = 1.7
# One direction can be found from the data only if there are this many rows for each coordinate.
ROWS_PER_COORDINATE = 20

Construct = Callable[[Problem], Classification]


class Learner(Protocol):
    """A kind of scores, after its cross-validation."""

    held_out: Table

    def refit(self, rows: Sample) -> Scores: ...


def generalising(problem: Problem, shortest: Construct) -> Classification:
    """A verified classifier with its estimate and its probabilities: a fitted one, if that is
    better on new rows than the `shortest`."""
    trial = Trial(problem)
    # The products are small, and idle threads of BLAS would spin on the cores that training needs.
    with threadpool_limits(1, "blas"):
        for result in trial.results() if trial.is_learnable else ():
            if result:
                return result
    # Much of either job is compilation, which another core can do meanwhile.
    with thread_pool(1) as thread:
        predicted = thread.submit(trial.cross_validate, shortest)
        return trial.described(shortest(problem), predicted.result())


def _runs(problem: Problem) -> Classification:
    return Job(problem).attempt(Runs()).result()


class Trial:
    """A cross-validation on a random sample of a problem's rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rng = generator(problem.key)
        self.size, self.d = problem.x.shape
        self.count = len(problem.labels)
        rows = max(SAMPLE, FIT_ENTRIES // (self.d * self.count))
        self.rows = self.rng.choice(self.size, min(rows, self.size), replace=False)
        survey = Survey.of(problem.x[self.rows], wild_points="squashed")
        self.squashes = survey.squashes
        self.units = Units.of(survey.near)
        z = np.clip(self.units.standard(survey.near), -CLIP, CLIP)
        self.all = Sample(z, problem.classes[self.rows], self.count)
        self.sample = self.all[:SAMPLE]

    @property
    def is_learnable(self) -> bool:
        # If every row is a class of its own, no held-out row can be labelled rightly.
        few_classes = 2 <= self.count <= min(MOST_CLASSES, self.size - 1)
        return self.d > 1 and self.size >= LEAST_ROWS and few_classes

    def results(self) -> Iterator[Classification | None]:
        """The controls that are worth building, best first. None is one that did not verify."""
        sample, linear = self.sample, Linear(self.sample)
        informative = self._has_signal(linear)
        wrong = self._errors(linear)
        residuals = sample.one_hot - fit_gain(linear.held_out, sample.classes).probabilities
        # A small table shows no pattern clearly, yet its nearest rows may be plainly better.
        nearest = sample.classes[sample.neighbours[:, 0]] != sample.classes
        curved = pattern_in(residuals, sample) > PATTERN or (
            informative and significance(wrong - nearest) > NEAREST
        )
        if not (informative or curved):
            return

        if len(sample) >= ROWS_PER_COORDINATE * self.d:
            outvoted = sample.votes(sample.best_voters).argmax(1) != sample.classes
            predicted = self.cross_validate(_runs)
            errors = min(outvoted, wrong, key=np.sum)
            if predicted is not None and self._does_as_well(predicted, errors, curved):
                short = Job(self.problem).attempt(Runs()).best
                yield short and self.described(short, predicted)

        # Where there are too few coordinates to hold linear scores, a chain imitates them.
        has_room = summary_size(self.d, self.count) == self.count - 1
        learners: list[Learner] = [linear] if informative and has_room else []
        if not learners or (curved and wrong.mean() > 0.005):
            from reluode.fit.classifier.chain import Chain  # Only a chain needs optax.

            chain = Chain(sample, self.rng, None if curved else linear)
            if self._has_signal(chain):
                learners.insert(0 if learners and self._beats(chain, linear) else 1, chain)
        yield from map(self._realised, learners)

    def _errors(self, learner: Learner) -> Int[np.ndarray, " N"]:
        return (learner.held_out.argmax(1) != self.sample.classes).astype(int)

    def _has_signal(self, learner: Learner) -> bool:
        """Whether its probabilities beat the classes' shares. It is their squared error that is
        compared, as one confident mistake would swamp a logarithmic loss."""
        truth = self.sample.one_hot
        fitted = fit_gain(learner.held_out, self.sample.classes).probabilities
        return significance(((truth - truth.mean(0)) ** 2 - (truth - fitted) ** 2).sum(1)) > SIGNAL

    def _beats(self, chain: Learner, linear: Learner) -> bool:
        """A chain is longer and its robustness is harder to prove, so it must gain 1.5 points of
        accuracy, or halve the errors."""
        gains = self._errors(linear) - self._errors(chain)
        enough = min(0.015, self._errors(linear).mean() / 2)
        return bool(gains.mean() >= enough) and significance(gains) > 1

    def _does_as_well(self, predicted: Classes, errors: np.ndarray, curved: bool) -> bool:
        """Two classes that a line parts as well as anything may lose a point of accuracy and a
        standard error. Nothing else may lose a row."""
        losses = (predicted != self.sample.classes).astype(int) - errors
        allowed = 0.01 * len(losses) + np.linalg.norm(losses)
        return bool(losses.sum() <= (0 if curved or self.count > 2 else allowed))

    def _realised(self, learner: Learner) -> Classification | None:
        scores = learner.refit(self.all)
        with np.errstate(all="ignore"):  # Verification refuses whatever has overflowed.
            control, layer, readout, mended = realise(
                scores, self.problem, self.units, self.squashes
            )
        job = Job(self.problem)
        if not job.offer("linear" if scores.shears is None else "chain", control, deep=True):
            return None
        calibration = Calibration.of_scores(layer, readout, learner.held_out, self.sample.classes)
        result = job.result().replace(mended=mended)
        result = self.described(result, learner.held_out.argmax(1), calibration)
        if self.count == 2 or result.calibration is None:  # One score needs no comparing.
            return result
        return result.replace(calibration=replace(result.calibration, compared=readout))

    def cross_validate(self, construct: Construct) -> Classes | None:
        """Each row's class under a construction that has not seen it, if all folds can be built."""
        problem = self.problem
        rows = self.rows[:SAMPLE]
        if len(rows) < 2:
            return None
        predicted = np.zeros(len(rows), int)
        for held in self.sample.held_out:
            kept = {name: getattr(problem, name)[rows[~held]] for name in ("x", "classes", "rows")}
            try:
                model = construct(
                    replace(problem, **kept, added_dimensions=0, columns=None, given=None)
                )
                predicted[held] = model.classes(problem.x[rows[held]])
            except ReluodeError:
                return None
        return predicted

    def described(
        self,
        result: Classification,
        predicted: Classes | None,
        calibration: Calibration | None = None,
    ) -> Classification:
        """The result with its estimate and its probabilities, from the sample's held-out classes.
        The `calibration` of fitted scores describes points that repeat no given row."""
        if predicted is None:
            return result
        new = new_rows(self.problem, self.rows[:SAMPLE], predicted, self.rng)
        if calibration is None or new.repeats.mean() > 0.5:
            taught = self.problem.classes[new.point]
            given = np.where(new.repeats, taught, new.predicted)
            calibration = Calibration.of_predictions(given, taught, self.count)
        estimate = Estimate.of(new.predicted, new.classes)
        return result.replace(estimate=estimate, calibration=calibration)
