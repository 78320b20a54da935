"""Closed-form models, and the pure functions under them."""

from jaxcca.linear.canonical import CCA
from jaxcca.linear.diagonal import diagonal_cca
from jaxcca.linear.functions import Canonical, cca, gcca, pcca
from jaxcca.linear.partial import PCCA

__all__ = ["CCA", "PCCA", "Canonical", "cca", "diagonal_cca", "gcca", "pcca"]
