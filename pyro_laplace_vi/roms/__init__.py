"""Reduced-order models: cheap stand-ins for a simulator's outputs, learned from its runs."""
