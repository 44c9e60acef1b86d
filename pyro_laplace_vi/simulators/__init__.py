"""Black-box solvers inside models: running them, remembering their runs, and standing in for them."""
