"""Posteriors that no Gaussian fits, in Pyro. Their data are in ``shapes``."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor


def robust(x: Tensor, y: Tensor) -> None:
    """Student-t regression with unknown degrees of freedom."""
    b = vector("b", 4, 5.0)
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    nu = pyro.sample("nu", dist.Gamma(2.0, 0.1))
    pyro.sample("y", dist.StudentT(nu, b[0] + x @ b[1:], sigma).to_event(1), obs=y)


def emax(dose: Tensor, y: Tensor) -> None:
    """A dose-response curve whose plateau the doses do not reach."""
    e0 = pyro.sample("e0", dist.Normal(0.0, 10.0))
    top = pyro.sample("emax", dist.Normal(0.0, 10.0))
    ed50 = pyro.sample("ed50", dist.LogNormal(0.0, 1.5))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    pyro.sample("y", dist.Normal(e0 + top * dose / (ed50 + dose), sigma).to_event(1), obs=y)


def horseshoe(x: Tensor, y: Tensor) -> None:
    """A regularised horseshoe on 40 predictors."""
    tau = pyro.sample("tau", dist.HalfCauchy(0.1))
    scale = tau * pyro.sample("lam", dist.HalfCauchy(1.0).expand([40]).to_event(1))
    beta = pyro.deterministic("beta", vector("z", 40, 1.0) * 2 * scale / (4 + scale**2).sqrt())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    pyro.sample("y", dist.Normal(x @ beta, sigma).to_event(1), obs=y)


def two_decays(t: Tensor, y: Tensor) -> None:
    """A sum of two exponentials, which gives a long curved ridge."""
    a = pyro.sample("a", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    k = pyro.sample("k", dist.LogNormal(-1.0, 1.0))
    gap = pyro.sample("gap", dist.LogNormal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(0.5))
    mean = a[0] * torch.exp(-(k + gap) * t) + a[1] * torch.exp(-k * t)
    pyro.sample("y", dist.Normal(mean, sigma).to_event(1), obs=y)


def truncated_poisson(y: Tensor) -> None:
    """Zero-truncated counts in six populations, one of which has only ones."""
    rate = torch.exp(vector("log_rate", 6, 5.0))[:, None]
    pyro.sample("y", dist.Poisson(rate).expand([6, 15]).to_event(2), obs=y)
    pyro.factor("truncation", -15 * torch.log(-torch.expm1(-rate)).sum())


def von_mises(y: Tensor) -> None:
    """A mean direction near pi. Its copies 2 pi apart are one mode."""
    angle = pyro.sample("angle", dist.VonMises(0.0, 0.1))
    kappa = pyro.sample("kappa", dist.Gamma(2.0, 0.5))
    pyro.deterministic("cos", torch.cos(angle))
    pyro.deterministic("sin", torch.sin(angle))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.VonMises(angle, kappa), obs=y)


def sparse_dirichlet(y: Tensor) -> None:
    """A flat Dirichlet on 30 categories, with 20 counts in all."""
    p = pyro.sample("p", dist.Dirichlet(torch.ones(30)))
    pyro.sample("y", dist.Multinomial(20, p), obs=y)


def latent_ar1(y: Tensor) -> None:
    """A latent AR(1) series, non-centred, seen with noise."""
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    phi = pyro.sample("phi", dist.Uniform(-1.0, 1.0))
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    z = vector("z", len(y), 1.0)
    states = [z[0]]
    for t in range(1, len(y)):
        states.append(phi * states[-1] + (1 - phi**2).sqrt() * z[t])
    pyro.sample("y", dist.Normal(mu + tau * torch.stack(states), sigma).to_event(1), obs=y)


def changepoint(t: Tensor, y: Tensor) -> None:
    """A continuous switch time that enters through a hard comparison."""
    switch = pyro.sample("switch", dist.Uniform(0.0, 100.0))
    early = pyro.sample("early", dist.Exponential(0.5))
    late = pyro.sample("late", dist.Exponential(0.5))
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Poisson(torch.where(t < switch, early, late)), obs=y)


def binary_panel(treated: Tensor, visit: Tensor, y: Tensor) -> None:
    """Seven binary visits for each of 150 patients who differ widely."""
    beta = vector("beta", 3, 5.0)
    tau = pyro.sample("tau", dist.HalfNormal(5.0))
    with pyro.plate("patients", len(y)):
        u = pyro.sample("u", dist.Normal(0.0, tau))
        logits = beta[0] + beta[1] * treated + beta[2] * visit + u[:, None]
        pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)


def gp_pois_regr(squared_gap: Tensor, k: Tensor) -> None:
    """Counts under a non-centred Gaussian process."""
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    white = vector("f_tilde", len(k), 1.0)
    cov = alpha**2 * torch.exp(-0.5 * squared_gap / rho**2) + 1e-10 * torch.eye(len(k))
    f = pyro.deterministic("f", torch.linalg.cholesky(cov) @ white)
    with pyro.plate("rows", len(k)):
        pyro.sample("k", dist.Poisson(torch.exp(f)), obs=k)


def one_compartment(dose: int, volume: int, y: Tensor) -> None:
    """A drug's saturable elimination, with heavy-tailed priors. It is measured every half day."""
    names = "k_a", "K_m", "V_m", "sigma"
    k_a, k_m, v_m, sigma = (pyro.sample(name, dist.HalfCauchy(1.0)) for name in names)

    def rate(t: float, c: Tensor) -> Tensor:
        return (dose * k_a * torch.exp(-k_a * t) - v_m * c / (k_m + c)) / volume

    h, c, path = 0.125, torch.tensor(0.0), []
    for step in range(4 * len(y)):
        t = step * h
        k1 = rate(t, c)
        k2 = rate(t + h / 2, c + h / 2 * k1)
        k3 = rate(t + h / 2, c + h / 2 * k2)
        k4 = rate(t + h, c + h * k3)
        c = c + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(c)
    with pyro.plate("times", len(y)):
        pyro.sample("C_hat", dist.LogNormal(torch.stack(path[3::4]).log(), sigma), obs=y)


def surgical(operations: Tensor, deaths: Tensor) -> None:
    """Deaths in 12 hospitals, centred."""
    mu = pyro.sample("mu", dist.Normal(0.0, 1000.0))
    variance = pyro.sample("sigmasq", dist.InverseGamma(0.001, 0.001))
    with pyro.plate("hospitals", len(deaths)):
        b = pyro.sample("b", dist.Normal(mu, torch.sqrt(variance)))
        pyro.sample("r", dist.Binomial(operations, logits=b), obs=deaths)


def pilots(group: Tensor, scenario: Tensor, y: Tensor, groups: int, scenarios: int) -> None:
    """Two small crossed factors, centred."""
    mu_a, mu_b = (pyro.sample(f"mu_{k}", dist.Normal(0.0, 1.0)) for k in "ab")
    sigma_a, sigma_b, sigma_y = (pyro.sample(f"sigma_{k}", dist.Uniform(0.0, 100.0)) for k in "aby")
    with pyro.plate("groups", groups):
        a = pyro.sample("a", dist.Normal(10 * mu_a, sigma_a))
    with pyro.plate("scenarios", scenarios):
        b = pyro.sample("b", dist.Normal(10 * mu_b, sigma_b))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(a[group] + b[scenario], sigma_y), obs=y)


def vector(name: str, size: int, sd: float) -> Tensor:
    return pyro.sample(name, dist.Normal(0.0, sd).expand([size]).to_event(1))
