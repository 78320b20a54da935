"""Is a correlation real, and how sure is it?"""

from jaxcca.inference.columns import importance
from jaxcca.inference.held_out import held_out_test, leak
from jaxcca.inference.intervals import Intervals, bootstrap, stability
from jaxcca.inference.labels import confusion
from jaxcca.inference.permutation import Permutations, permutation_test
from jaxcca.inference.validation import choose_ridge, cross_validate, tune

__all__ = [
    "Intervals",
    "Permutations",
    "bootstrap",
    "choose_ridge",
    "confusion",
    "cross_validate",
    "held_out_test",
    "importance",
    "leak",
    "permutation_test",
    "stability",
    "tune",
]
