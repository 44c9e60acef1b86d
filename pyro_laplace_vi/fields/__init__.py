"""Sparse precision matrices of a latent field, and their factorisations."""
