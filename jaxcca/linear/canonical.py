"""Canonical correlation analysis."""

from jaxcca._core.model import Traits, register
from jaxcca.linear._spectral import SpectralModel


@register("cca", "Linear CCA, with an optional ridge")
class CCA(SpectralModel):
    """Maximise corr(Xa, Yb), each pair (a, b) uncorrelated with the earlier ones (Hotelling 1936).

    Args:
        n_components: At most the smaller rank.
        ridge: Added to the diagonal of each view's correlation matrix. By default there is none, unless
            correlations of 1 would be forced: then cross-validation chooses it. For text and sparse views it is a
            share of the mean variance, by default 2 × columns / rows, which held-out rows then adjust for a wide
            table. A pair gives each view its own.
        pca: Use only this many principal components of each standardised view; or under 1, those that explain that
            share of its variance. A pair gives each view its own, with None for all.
        partial: True makes it `PCCA`.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        spline_dof: As in `PCCA`.
        tuned: The settings that this model was chosen from. `inference.tune` fills it in, so that
            `inference.permutation_test` can allow for the choice.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.CCA(n_components=2), (left, right)).correlations.round(2)
    array([0.82, 0.8 ], dtype=float32)
    """

    ridge: float | tuple[float, float] | None = None

    @property
    def traits(self) -> Traits:
        """Plain CCA refuses a Z, where the other penalised models would remove it."""
        return super().traits._replace(given_as="confound" if self.needs_given else None)
