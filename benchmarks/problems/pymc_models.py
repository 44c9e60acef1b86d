"""PyMC twins of ``pyro_models``, with the same sites. Call one inside a ``pm.Model``.

The data are constants, which the compiler can fold, and the flat priors are PyMC's own.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def kidiq(x: np.ndarray, y: np.ndarray) -> None:
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


def sblrc(x: np.ndarray, y: np.ndarray) -> None:
    beta = pm.Normal("beta", 0.0, 10.0, shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfNormal("sigma", 10.0), observed=y)


def diamonds(x: np.ndarray, y: np.ndarray) -> None:
    b = pm.Normal("b", 0.0, 1.0, shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3.0, mu=8.0, sigma=10.0)
    sigma = pm.HalfStudentT("sigma", nu=3.0, sigma=10.0)
    pm.Normal("y", intercept + pt.dot(x, b), sigma, observed=y)


def ark(lags: np.ndarray, y: np.ndarray) -> None:
    alpha = pm.Normal("alpha", 0.0, 10.0)
    beta = pm.Normal("beta", 0.0, 10.0, shape=lags.shape[1])
    pm.Normal("y", alpha + pt.dot(lags, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


def mesquite(x: np.ndarray, y: np.ndarray) -> None:
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfFlat("sigma"), observed=y)


def garch(sigma1: np.ndarray, y: np.ndarray) -> None:
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Beta("alpha1", 1.0, 2.0)
    beta1 = pm.Uniform("beta1", 0.0, 1.0 - alpha1)
    first = pt.as_tensor(sigma1**2)
    # Only the recursion itself is in the loop, and the rest is vectorised.
    later = pytensor.scan(
        lambda shock, variance, decay: shock + decay * variance,
        sequences=[alpha0 + alpha1 * (y[:-1] - mu) ** 2],
        outputs_info=[first],
        non_sequences=[beta1],
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def eight_schools(sigma: np.ndarray, y: np.ndarray) -> None:
    mu = pm.Normal("mu", 0.0, 5.0)
    tau = pm.HalfCauchy("tau", 5.0)
    z = pm.Normal("z", 0.0, 1.0, shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def radon(group: np.ndarray, x: np.ndarray, y: np.ndarray, groups: int) -> None:
    mu = pm.Normal("mu_alpha", 0.0, 10.0)
    beta = pm.Normal("beta", 0.0, 10.0)
    alpha = pm.Normal("alpha", mu, pm.HalfNormal("sigma_alpha", 1.0), shape=groups)
    pm.Normal("y", alpha[group] + beta * x, pm.HalfNormal("sigma_y", 1.0), observed=y)
