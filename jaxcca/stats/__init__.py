"""Covariances and partial statistics. Rows are samples; every function works under jit, vmap and grad, on any mesh."""

from jaxcca.stats.functions import (
    Conditional,
    Moments,
    center,
    condition,
    conditional_covariance,
    correlation,
    covariance,
    merge,
    moments,
    regress,
    residuals,
    running,
    whitener,
)

__all__ = [
    "Conditional",
    "Moments",
    "center",
    "condition",
    "conditional_covariance",
    "correlation",
    "covariance",
    "merge",
    "moments",
    "regress",
    "residuals",
    "running",
    "whitener",
]
