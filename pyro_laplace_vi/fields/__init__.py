"""Sparse precision matrices of a latent field, and their factorisations.

SciPy's parts are reached as attributes of `scipy`, which loads each at its first use. Loading them
takes longer than a small fit does.
"""
