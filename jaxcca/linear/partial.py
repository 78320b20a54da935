"""Partial canonical correlation analysis."""

from typing import ClassVar

from jaxcca._core.model import register
from jaxcca.linear.canonical import CCA


@register("pcca", "Partial CCA: linear CCA of what Z does not explain")
class PCCA(CCA):
    """Maximise corr(Xa, Yb | Z): CCA of both views' residuals after regression on Z (Rao 1969).

    Args:
        n_components: At most the smaller rank, once Z is removed.
        ridge: As in `CCA`. It does not apply to Z, whose linear effect is removed in full.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.PCCA(n_components=2), (left, right), given=digit)
    >>> fitted.transform(left, view=0, given=digit).shape
    (1797, 2)
    """

    needs_given: ClassVar[bool] = True
