"""Estimators of the ELBO and its derivatives."""
