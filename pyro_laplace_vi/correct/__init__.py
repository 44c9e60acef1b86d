"""Going on from a fitted guide to draws from the posterior itself."""
