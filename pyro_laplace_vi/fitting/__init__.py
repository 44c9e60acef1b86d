"""The stages of `fit` up to the check: the analysis, the routes and their record."""
