"""Deep partial CCA whose regression on Z is corrected in each step, not solved again."""

from jaxcca._core.model import register
from jaxcca.deep.partial_noi import PartialNOI
from jaxcca.deep.regression import OnlineRegression


@register("dpcca-online", "Variant A of deep partial CCA for a wide Z: no solve in a step, and any batch size")
class OnlineDPCCA(PartialNOI):
    """Maximise corr(F(X), G(Y) | Z) by NOI on F - Z B_F and G - Z B_G, as `DPCCA` Variant A does.

    Z is data, so Σ_ZZ is inverted once. Each step then moves B by the share 1 - ρ of Σ_ZZ⁻¹ Zᵀ(residuals) / |batch|,
    which is the normalised least-mean-squares rule. Like Variant A, it removes linear effects of Z only.

    It has the settings of `DCCANOI`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.OnlineDPCCA(n_components=4, hidden=(32,)), (left, right), given=digit, epochs=2)
    >>> fitted.transform(left, view=0, given=digit).shape
    (1797, 4)
    """

    @property
    def _regression(self) -> OnlineRegression:
        return OnlineRegression(self.ridge)
