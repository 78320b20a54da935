"""Deep partial CCA whose regression on Z is corrected in each step, not solved again."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier, stop_gradient
from jaxtyping import Float

from jaxcca._core.model import register
from jaxcca._core.types import Scalar, Stats
from jaxcca.deep.base import Outputs
from jaxcca.deep.partial_noi import PartialNOI
from jaxcca.deep.regression import Partial, Regressors, Shifted, mean_product
from jaxcca.linalg import matmul
from jaxcca.stats import Moments, moments
from jaxcca.stats.whitening import WhiteRegression

# A row's leverage limits its pull by this much, so a wide Z or a rare category cannot make the slopes overshoot.
_LEVERAGE_WEIGHT = 4


class OnlineStats(NamedTuple):
    """The running moments of the residuals, the slopes so far, and the fixed moments of Z."""

    f: Moments  # of F|Z
    g: Moments  # of G|Z
    coefficients: Float[Array, "regressors 2*components"]  # [B_F, B_G]
    z_mean: Float[Array, "1 regressors"]
    z_precision: Float[Array, "regressors regressors"]  # Σ_ZZ⁻¹
    earlier: Stats = None  # of the regression on earlier components, if the model is `distinct`


class OnlineRegression(NamedTuple):
    """A regression that inverts Σ_ZZ once, and corrects its slopes by the normalised least-mean-squares rule."""

    ridge: Scalar

    def init(self, f: Outputs, g: Outputs, z: Regressors) -> OnlineStats:
        """Solve the regression on the first rows."""
        z_moments = moments(z)
        z = z - z_moments.mean[None]
        outputs = jnp.hstack([f, g])
        on_z = WhiteRegression.of(z_moments.covariance, mean_product(z, outputs), self.ridge)
        slopes = on_z.slopes
        precision = matmul(on_z.root, on_z.root.T)
        f_rest, g_rest = jnp.hsplit(outputs - matmul(z, slopes), 2)
        return OnlineStats(moments(f_rest), moments(g_rest), slopes, z_moments.mean[None], precision)

    def update(
        self, old: OnlineStats, f: Outputs, g: Outputs, z: Regressors, rho: Scalar
    ) -> tuple[Partial, OnlineStats]:
        """Return a batch's residuals under the old slopes, and the stats with the slopes corrected."""
        z = z - old.z_mean
        outputs = jnp.hstack([f, g])
        f_rest, g_rest = jnp.hsplit(outputs - matmul(z, old.coefficients), 2)
        f_batch, g_batch = optimization_barrier((Shifted.of(f_rest, old.f), Shifted.of(g_rest, old.g)))
        f_rest, f_moments = f_batch.track(old.f, rho)
        g_rest, g_moments = g_batch.track(old.g, rho)

        gain = matmul(z, old.z_precision)
        effective_rows = len(z) / (1 - rho)
        leverage = (gain * z).sum(1, keepdims=True)
        gain /= effective_rows + _LEVERAGE_WEIGHT * leverage
        slopes = old.coefficients + matmul(gain.T, stop_gradient(jnp.hstack([f_rest, g_rest])))
        partial = Partial(f_rest, g_rest, f_moments.covariance, g_moments.covariance, outputs, z, slopes)
        return partial, old._replace(f=f_moments, g=g_moments, coefficients=slopes)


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
