"""Covariances and partial statistics. Rows are samples; every function works under jit, vmap and grad, on any mesh."""

from jaxcca.stats.covariances import Moments, center, correlation, covariance, merge, moments, running
from jaxcca.stats.partial import Conditional, condition, conditional_covariance, regress, residuals, whitener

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
