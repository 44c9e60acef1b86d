"""Files that hold runs, checkpoints and results."""
