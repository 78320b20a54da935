"""Errors, batches, and what every model provides."""
