"""A function of one point, recorded once and replayed on any number of points."""
