"""Optimisers: a direction proposes a step, and a control sizes and takes it."""
