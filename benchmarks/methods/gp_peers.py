"""Our Gaussian process beside two libraries'. Each fits runs, then predicts at new points."""

from collections.abc import Callable

import gpytorch
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, WhiteKernel
from torch import Tensor

from benchmarks.methods import PLAIN_FIT
from pyro_laplace_vi.roms.gp import regress

ADAM_STEPS = 50


def _ours(points: Tensor, outputs: Tensor, new: Tensor) -> Tensor:
    return regress(points, outputs)(new)


def _scikit_learn(points: Tensor, outputs: Tensor, new: Tensor) -> Tensor:
    kernel = 1.0 * DotProduct() + 1.0 * RBF() + WhiteKernel()
    gp = GaussianProcessRegressor(kernel, normalize_y=True).fit(points.numpy(), outputs.numpy())
    return torch.as_tensor(gp.predict(new.numpy()))


def _gpytorch(points: Tensor, outputs: Tensor, new: Tensor) -> Tensor:
    level, spread = outputs.mean(0), outputs.std(0)
    values = (outputs - level) / spread
    kernels = gpytorch.kernels
    kernel = kernels.LinearKernel() + kernels.ScaleKernel(kernels.RBFKernel())
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    adam = torch.optim.Adam([*kernel.parameters(), *likelihood.parameters()], lr=0.1)

    def marginal() -> gpytorch.distributions.MultivariateNormal:
        zero = points.new_zeros(len(points))
        return likelihood(gpytorch.distributions.MultivariateNormal(zero, kernel(points)))

    # This way all outputs share one Cholesky factor, which a batched ExactGP would repeat.
    with gpytorch.settings.fast_computations(log_prob=False):
        for _ in range(ADAM_STEPS):
            adam.zero_grad()
            (-marginal().log_prob(values.T).mean()).backward()
            adam.step()
    with torch.no_grad():
        weights = marginal().lazy_covariance_matrix.solve(values)
        return level + spread * (kernel(new, points) @ weights)


REGRESSORS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    PLAIN_FIT: _ours,
    "scikit-learn": _scikit_learn,
    "GPyTorch": _gpytorch,
}
