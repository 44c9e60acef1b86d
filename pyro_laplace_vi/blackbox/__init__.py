"""How `fit` spends the runs of a simulator."""
