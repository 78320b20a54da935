"""Models trained by gradient steps: the base classes, then one model a file."""
