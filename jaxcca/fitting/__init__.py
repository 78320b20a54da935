"""`fit` and its stages, and the fitted model."""
