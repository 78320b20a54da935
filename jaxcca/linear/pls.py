"""Partial least squares."""

from jaxcca._core.errors import InputError
from jaxcca._core.model import register, static
from jaxcca.linear._spectral import SpectralModel


@register("pls", "Partial least squares: greatest covariance, stable with few rows")
class PLS(SpectralModel):
    """Maximise cov(Xa, Yb) for |a| = |b| = 1, on standardised columns: the SVD of the cross-correlations.

    This is CCA with an infinite ridge. Components are numbered by their covariance, so a later one may have the
    higher correlation. A view's scores need not be uncorrelated.

    Args:
        n_components: At most the smaller rank.
        standardize: False keeps the columns' own units, which is maximum covariance analysis.
        pca: As in `CCA`.
        partial: Whether Z's effect comes off both views. By default it does if there is a Z. A `Stream`
            whose chunks end with Z needs True.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        spline_dof: As in `PCCA`.
        tuned: As in `CCA`.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.PLS(n_components=2), (left, right)).weights(view=0).shape
    (32, 2)
    """

    standardize: bool = static(default=True, kw_only=True)

    def validate(self) -> None:
        super().validate()
        if not self.standardize and self.pca is not None:
            raise InputError("pca takes the components of standardised columns; leave out pca or standardize=False")
