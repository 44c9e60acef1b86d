"""What `fit` puts around the ordinary SVI step: a choice of parts, a start and a stopping rule."""
