"""The ELBO of AutoLaplaceFamily, and of Pyro's AutoLaplaceApproximation at its exact mode."""

from collections.abc import Iterator
from pathlib import Path

import pyro
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoLaplaceApproximation
from torch import Tensor

from benchmarks.output import Record
from benchmarks.problems.in_pyro import Args, Model, load_posterior
from benchmarks.problems.posteriordb import POSTERIORS
from benchmarks.quality.fits import fresh_fit
from pyro_laplace_vi import AutoLaplaceFamily
from pyro_laplace_vi.gaussian.corrections import covariance_factor
from pyro_laplace_vi.gaussian.families import FullGaussian, Gaussian
from pyro_laplace_vi.model.density import Density
from pyro_laplace_vi.model.information import Information
from pyro_laplace_vi.model.joint import Joint
from pyro_laplace_vi.model.program import Program

NUM_DRAWS = 4096
MODE_TOLERANCE = 1e-4  # on the gradient, per sd


def rows(root: Path) -> Iterator[Record]:
    for name in POSTERIORS:
        model, args, _ = load_posterior(root, name)
        guide = fresh_fit(model, args, 0, AutoLaplaceFamily).guide
        ours = guide.gaussian()
        target = Joint.of(Program(model, args, {}), guide.layout, ours.loc)
        mode = _mode(target, ours)
        # Pyro's guide freezes garch's moving support, so there the same Laplace Gaussian is built
        # on our target.
        peer = _laplace(target, mode) if name == "garch" else _pyros(model, args, target, mode)
        z = torch.randn(NUM_DRAWS, ours.dim, generator=torch.Generator().manual_seed(0))
        # The draws are shared, so the gain has less noise than either ELBO.
        family, laplace = (target.log_joint(q.unwhiten(z)) - q.log_density(z) for q in (ours, peer))
        yield {
            "posterior": name,
            "Laplace family": _estimate(family),
            "Laplace at the mode": _estimate(laplace),
            "gain": _estimate(family - laplace),
        }


def _mode(target: Density, near: Gaussian) -> Tensor:
    """L-BFGS from the mean of `near`, in the coordinates that whiten it."""
    z = torch.zeros(1, near.dim, requires_grad=True)
    lbfgs = torch.optim.LBFGS(
        [z], max_iter=200, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        values, gradients, _ = target.evaluate(near.unwhiten(z.detach()))
        z.grad = -near.pull(gradients)
        return -values[0]

    lbfgs.step(loss)
    loss()
    assert z.grad.abs().max() < MODE_TOLERANCE, "L-BFGS stopped short of the mode."
    return near.unwhiten(z.detach())[0]


def _laplace(target: Density, mode: Tensor) -> Gaussian:
    return FullGaussian(mode, covariance_factor(Information()(target, mode, torch.eye(len(mode)))))


def _pyros(model: Model, args: Args, target: Density, mode: Tensor) -> Gaussian:
    pyro.clear_param_store()
    guide = AutoLaplaceApproximation(model)
    guide(*args)
    guide.loc.data.copy_(mode)
    # Our target may score Pyro's Gaussian only if the two unconstrained spaces are the same.
    torch.testing.assert_close(
        -Trace_ELBO().loss(model, guide, *args), target.log_joint(mode[None]).item()
    )
    posterior = guide.laplace_approximation(*args).get_posterior()
    return FullGaussian(posterior.loc.detach(), posterior.scale_tril.detach())


def _estimate(log_ratios: Tensor) -> str:
    return f"{log_ratios.mean():.3f} ± {log_ratios.std() / len(log_ratios) ** 0.5:.3f}"
