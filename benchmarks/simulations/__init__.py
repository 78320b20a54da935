"""Simulations that are too long for the tests. `make simulations` runs them, and each asserts its stated rate."""
