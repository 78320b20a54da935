"""Closed-form models, and the pure functions under them.

Each model is one file. The files whose names begin with an underscore are what they share: `_base.py` has the classes
that they build on, `_solution.py` what they return, and `_spectral.py` chooses among the solvers.
"""

from jaxcca.linear.functions import Canonical, Iterated, cca, diagonal_cca, gcca, iterative_cca, pcca

__all__ = ["Canonical", "Iterated", "cca", "diagonal_cca", "gcca", "iterative_cca", "pcca"]
