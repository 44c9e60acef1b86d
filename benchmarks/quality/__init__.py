"""The tables of the `quality` command, one module each."""
