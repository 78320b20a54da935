"""Deep partial CCA whose regression on Z is corrected in each step, not solved again."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcca._core.batch import Batch
from jaxcca._core.model import Params, register
from jaxcca.deep.networks import flat
from jaxcca.deep.noi import NOIModel, Running, track
from jaxcca.linalg import inv_cholesky, matmul


class OnlineStats(NamedTuple):
    f: Running  # of F|Z
    g: Running
    coefficients: Array  # [B_F, B_G]
    z_mean: Array
    z_precision: Array


@register("dpcca-online", "Variant A of deep partial CCA for a wide Z: no solve in a step, and any batch size")
class OnlineDPCCA(NOIModel):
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

    needs_given: ClassVar[bool] = True

    def init_stats(self, params: Params, batch: Batch) -> OnlineStats:
        mean, zz = Running.of(flat(batch.given))
        z, root = flat(batch.given) - mean, inv_cholesky(zz, self.ridge)
        precision, both = matmul(root, root.T), jnp.hstack(self.outputs(params, batch))
        coefficients = matmul(precision, matmul(z.T, both)) / len(z)
        f, g = jnp.hsplit(both - matmul(z, coefficients), 2)
        return OnlineStats(Running.of(f), Running.of(g), coefficients, mean, precision)

    def loss(self, params: Params, stats: OnlineStats, batch: Batch, key: Array) -> tuple[Array, OnlineStats]:
        z, rho = flat(batch.given) - stats.z_mean, self.memory(len(batch.views[0]))
        f, g = jnp.hsplit(jnp.hstack(self.outputs(params, batch, key)) - matmul(z, stats.coefficients), 2)
        f, f_stats = track(stats.f, f, rho)
        g, g_stats = track(stats.g, g, rho)

        gain = matmul(z, stats.z_precision)
        # A row's leverage limits its pull, so a wide Z or a rare category cannot make B overshoot.
        gain /= len(z) / (1 - rho) + 4 * (gain * z).sum(1, keepdims=True)
        coefficients = stats.coefficients + matmul(gain.T, stop_gradient(jnp.hstack([f, g])))
        loss = self.noi_loss(f, g, f_stats.covariance, g_stats.covariance, batch.groups)
        return loss, stats._replace(f=f_stats, g=g_stats, coefficients=coefficients)
