"""Black-box solvers inside models: running them, and remembering their runs."""
