"""Partial canonical correlation analysis."""

from typing import ClassVar

from jaxcca._core.model import register
from jaxcca.linear.canonical import CCA


@register("pcca", "Partial CCA: linear CCA of what Z does not explain")
class PCCA(CCA):
    """Maximise corr(Xa, Yb | Z): CCA of both views' residuals after regression on Z (Rao 1969).

    It has the settings of `CCA`.

    Args:
        n_components: At most the smaller rank, once Z is removed.
        ridge: As in `CCA`. It does not apply to Z, whose linear effect is removed in full.
        splines: Columns of Z, by name or by position from 0, whose curved effect is removed too. `fit` adds any
            other curves, interactions and offsets by which Z still predicts both views. () asks for none at all.
        terms: The terms of Z to remove, and no others, as in "s(age) + sex*age + site". A formula has columns,
            `s(x)` or `s(x, dof)`, `step(x, value)` and `C(x)`, joined by `+`, `*` and `:`.
        spline_dof: The degrees of freedom of each natural cubic spline. Its knots are at quantiles, as with R's `ns`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.PCCA(n_components=2), (left, right), given=digit)
    >>> fitted.transform(left, view=0, given=digit).shape
    (1797, 2)
    """

    needs_given: ClassVar[bool] = True
