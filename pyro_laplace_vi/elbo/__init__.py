"""Estimators of the ELBO and its derivatives, as Pyro losses."""
