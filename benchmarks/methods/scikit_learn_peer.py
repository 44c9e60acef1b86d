"""Laplace's approximation by hand: scikit-learn's Newton solver, and then one covariance."""

from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from benchmarks.methods import Fit, Fitted
from benchmarks.problems import Problem
from benchmarks.scores import Moments


def laplace(problem: Problem, **options: float) -> Fit:
    """The L2 penalties are the models' standard normal prior."""
    x, y = problem.args
    settings = {"solver": "newton-cholesky", "fit_intercept": False, **options}
    # Each has its estimator, and the variance of a row's outcome given its linear predictor.
    regression, variance = {
        "logistic": (LogisticRegression(C=1.0, **settings), _bernoulli_variance),
        # This one penalises the mean of the rows' losses, not their sum.
        "poisson": (PoissonRegressor(alpha=1 / len(y), **settings), np.exp),
    }[problem.model]

    def fit(seed: int) -> Fitted:
        mode = regression.fit(x, y).coef_.ravel()
        # NumPy sees the product of a matrix with its own transpose, and does half of the work.
        weighted = x * np.sqrt(variance(x @ mode))[:, None]
        covariance = np.linalg.inv(weighted.T @ weighted + np.eye(len(mode)))
        return Fitted(None, moments={"beta": Moments(mode, np.sqrt(covariance.diagonal()))})

    return fit


# This is the reference, since the default tolerance does not shrink with the posterior's sds.
exact_laplace = partial(laplace, tol=1e-10)


def _bernoulli_variance(logits: np.ndarray) -> np.ndarray:
    probability = expit(logits)
    return probability * (1 - probability)
