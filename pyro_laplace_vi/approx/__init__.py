"""Approximations to a posterior, as immutable values. Nothing here calls Pyro."""
