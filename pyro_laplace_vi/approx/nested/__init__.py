"""Models with groups: finding their locals, and integrating those out given the globals."""
