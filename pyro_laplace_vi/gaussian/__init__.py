"""Tensor maths for Gaussian approximations. Nothing here knows Pyro."""
