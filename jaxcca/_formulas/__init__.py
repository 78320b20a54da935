"""Moments, whitening, regression, CCA and GCCA, each written once, under both the pure functions and `fit`.

A formula takes NumPy or JAX arrays: see `jaxcca._runtime.arrays`. No shape depends on a value, so a direction
with no variance is a column of zeros, placed last.
"""
