"""Targets whose ELBO has a closed form, differentiated by autograd in local coordinates."""

import math

import torch

DIM = 3
PRECISION = torch.tensor([[2.0, 0.8, 0.1], [0.8, 1.5, -0.4], [0.1, -0.4, 1.0]], dtype=torch.float64)
CENTRE = torch.tensor([0.3, -0.5, 0.8], dtype=torch.float64)
RATES = torch.tensor([[0.7, -0.4, 0.2], [0.1, 0.5, -0.8]], dtype=torch.float64)


def log_density(x, skew):
    """A Gaussian, less `skew` times a sum of exponentials."""
    return -(x - CENTRE) @ PRECISION @ (x - CENTRE) / 2 - skew * (RATES @ x).exp().sum()


def elbo(mean, covariance, skew):
    quadratic = (mean - CENTRE) @ PRECISION @ (mean - CENTRE) + (PRECISION * covariance).sum()
    exponentials = (RATES @ mean + ((RATES @ covariance) * RATES).sum(1) / 2).exp().sum()
    entropy = (covariance.logdet() + DIM * math.log(2 * math.pi * math.e)) / 2
    return -quadratic / 2 - skew * exponentials + entropy


def local_derivatives(gaussian, skew):
    """The ELBO, its gradient and its Hessian at the origin of the exponential coordinates."""

    def at(step):
        mean, square = gaussian.unpack(step)
        square, factor = square.diag() if square.dim() == 1 else square, gaussian.scale_tril
        covariance = factor @ torch.linalg.matrix_exp(2**0.5 * square) @ factor.T
        return elbo(gaussian.loc + factor @ mean, covariance, skew)

    origin = torch.zeros(gaussian.size)
    functional = torch.autograd.functional
    return at(origin).item(), functional.jacobian(at, origin), functional.hessian(at, origin)
