"""A latent field with a sparse precision, integrated out given the few globals that scale it."""
