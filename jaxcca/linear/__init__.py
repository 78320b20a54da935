"""Closed-form models, and the pure functions under them."""

from jaxcca.linear.diagonal import diagonal_cca
from jaxcca.linear.functions import Canonical, cca, gcca, pcca

__all__ = ["Canonical", "cca", "diagonal_cca", "gcca", "pcca"]
