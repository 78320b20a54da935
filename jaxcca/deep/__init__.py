"""Models trained by gradient steps: the base class, the networks, then one model a file."""
