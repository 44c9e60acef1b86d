"""The guides, losses and optimisers that let Pyro drive `approx` and `infer`."""
