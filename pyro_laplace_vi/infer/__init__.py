"""Optimising an approximation: its start, one step, and when to stop."""
