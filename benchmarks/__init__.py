"""Time and errors of pyro_laplace_vi beside its peers. See ``python -m benchmarks --help``."""
