"""Closed-form models, and the pure functions under them."""

from jaxcca.linear.diagonal import diagonal_cca
from jaxcca.linear.functions import Canonical, cca, gcca, pcca
from jaxcca.linear.iterative import Iterated, iterative_cca

__all__ = ["Canonical", "Iterated", "cca", "diagonal_cca", "gcca", "iterative_cca", "pcca"]
