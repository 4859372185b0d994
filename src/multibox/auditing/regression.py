"""Regularized generalized linear models, with an intercept for each class."""

from collections.abc import Callable, Sequence
from math import lgamma, log, pi

import numpy as np

# Maps (N,) linear predictors to the log-likelihood's gradients and Fisher information.
Derivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_PRIOR_PRECISION = 2.0  # of the Gaussian prior on each coefficient and class intercept
_MAX_STEP = 1.0  # limits each Newton step, which can overshoot where the likelihood is flat
_STEP_COUNT = 4
_DEGREES_OF_FREEDOM = 3  # of Student's t distribution; box edges have heavy-tailed errors


class LinearModel:
    """A linear predictor for N fixed rows. It stays near its prior where data is scarce.

    Args:
        features: (N,) columns, each with the prior mean of its coefficient.
        intercept: The prior mean of the shared intercept.
        labels: (N,) class index of each row.
    """

    def __init__(
        self, features: Sequence[tuple[np.ndarray, float]], intercept: float, labels: np.ndarray
    ) -> None:
        columns, prior = zip((np.ones(len(labels)), intercept), *features, strict=True)
        self._features, self._labels = np.stack(columns, 1), labels
        self._prior, self._coefficients = np.array(prior, float), np.array(prior, float)
        self._class_intercepts = np.zeros(labels.max(initial=0) + 1)

    def predict(self) -> np.ndarray:
        return self._features @ self._coefficients + self._class_intercepts[self._labels]

    def fit(self, compute_derivatives: Derivatives) -> None:
        """Improve the fit by Fisher scoring, alternating between shared and per-class terms."""
        features, class_count = self._features, len(self._class_intercepts)
        for _ in range(_STEP_COUNT):
            gradients, information = compute_derivatives(self.predict())
            step = np.linalg.solve(
                features.T * information @ features + _PRIOR_PRECISION * np.eye(len(self._prior)),
                gradients @ features - _PRIOR_PRECISION * (self._coefficients - self._prior),
            )
            self._coefficients += step / max(1, abs(step).max() / _MAX_STEP)
            gradients, information = (
                np.bincount(self._labels, values, class_count)
                for values in compute_derivatives(self.predict())
            )
            step = gradients - _PRIOR_PRECISION * self._class_intercepts
            step /= information + _PRIOR_PRECISION
            self._class_intercepts += step.clip(-_MAX_STEP, _MAX_STEP)

    def fit_logits(self, positives: np.ndarray, totals: np.ndarray) -> None:
        """Fit a logistic regression to (N,) fractional counts of `positives` among `totals`."""

        def compute_derivatives(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            probabilities = compute_sigmoid(logits)
            return positives - totals * probabilities, totals * probabilities * (1 - probabilities)

        self.fit(compute_derivatives)

    def fit_log_scales(self, residuals: np.ndarray, weights: np.ndarray) -> None:
        """Fit the log scale of (N, D) independent t-distributed `residuals` with (N,) `weights`."""
        degrees = _DEGREES_OF_FREEDOM
        information = weights * residuals.shape[1] * 2 * degrees / (degrees + 3)

        def compute_derivatives(log_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            squares = np.square(residuals / np.exp(log_scales)[:, None])
            return weights * ((degrees + 1) * squares / (degrees + squares) - 1).sum(1), information

        self.fit(compute_derivatives)


def compute_t_density(residuals: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
    """Return the (N,) joint density of (N, D) independent t-distributed `residuals`."""
    degrees = _DEGREES_OF_FREEDOM
    log_norm = lgamma((degrees + 1) / 2) - lgamma(degrees / 2) - log(degrees * pi) / 2
    log_kernels = -(degrees + 1) / 2 * np.log1p(np.square(residuals / scales) / degrees)
    return np.exp((log_norm + log_kernels - np.log(scales)).sum(1))


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
