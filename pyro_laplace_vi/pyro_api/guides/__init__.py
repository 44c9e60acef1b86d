"""The variational families, as Pyro autoguides."""
