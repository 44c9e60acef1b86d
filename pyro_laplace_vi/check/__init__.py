"""Checking an approximation against the posterior."""
