"""One module a sub-command, each with a ``main(argv)``."""
