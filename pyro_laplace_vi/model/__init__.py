"""A Pyro model as one batched function from flat unconstrained latents to the log joint."""
