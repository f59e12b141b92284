"""Scores that are affine in the coordinates: logistic regression, with a chosen penalty."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize

from reluode.fit.classifier.evidence import Sample, Table
from reluode.fit.classifier.scores import Scores
from reluode.models.calibration import fit_gain, log_softmax

PENALTIES = (10.0, 1.0, 0.1)  # Each multiplies half the squared weights, against the summed loss.
ITERATIONS = 100

Weights = Float[np.ndarray, "fits M d+1"]


def _fit(
    sample: Sample, used: Bool[np.ndarray, "fits N"], penalty: float, start: Weights
) -> Weights:
    """Several regressions, each on the rows that it uses, as one problem."""
    z = np.vstack([sample.z.T, np.ones(len(sample))])
    # A slight penalty keeps the constant term finite for a class that a fold lacks.
    penalties = np.append(np.full(len(z) - 1, penalty), 1e-2)
    wanted = sample.one_hot.T
    weights = used[:, None].astype(float)

    def value_and_grad(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(-1, len(z))
        logs = log_softmax((w @ z).reshape(*start.shape[:2], -1), 1)
        grad = ((np.exp(logs) - wanted) * weights).reshape(len(w), -1) @ z.T + penalties * w
        value = (penalties * w * w).sum() / 2 - (logs * weights * wanted).sum()
        return value, grad.ravel()

    options = {"maxiter": ITERATIONS, "ftol": 1e-6}
    found = minimize(value_and_grad, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(start.shape)


def _scores(weights: Float[np.ndarray, "M d+1"]) -> Scores:
    return Scores(None, weights[1:] - weights[0])


class Linear:
    """`held_out` scores each row of the sample by a regression that has not seen it."""

    def __init__(self, sample: Sample) -> None:
        weights = np.zeros((len(sample.held_out), sample.count, sample.z.shape[1] + 1))
        tried = []
        for penalty in PENALTIES:
            weights = _fit(sample, ~sample.held_out, penalty, weights)
            scores: Table = np.zeros(sample.one_hot.shape)
            for rows, w in zip(sample.held_out, weights, strict=True):
                scores[rows] = _scores(w)(sample.z[rows])
            tried.append((fit_gain(scores, sample.classes).loss, penalty, scores, weights))
        _, self._penalty, self.held_out, weights = min(tried, key=lambda entry: entry[0])
        self._start = weights.mean(0, keepdims=True)

    def refit(self, rows: Sample) -> Scores:
        return _scores(_fit(rows, np.ones((1, len(rows)), bool), self._penalty, self._start)[0])
