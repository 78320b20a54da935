"""Algorithm 1 of the DPCCA supplement, and its regression on Z in two forms: exact, and online."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcca import stats
from jaxcca._core.batch import Batch
from jaxcca._core.types import Params, Scalar, Stats
from jaxcca.deep.noi import NOIModel, mean_product, track
from jaxcca.encoders._modules import flat
from jaxcca.linalg import inv_cholesky, matmul
from jaxcca.stats import Moments


class Partial(NamedTuple):
    """A batch, once it has been regressed on Z."""

    f: Array  # F|Z
    g: Array  # G|Z
    ff: Array  # Σ_FF|Z
    gg: Array  # Σ_GG|Z
    outputs: Array  # [F, G]
    z: Array  # centred
    slopes: Array  # Σ_ZZ⁻¹ [Σ_ZF, Σ_ZG]


class ExactStats(NamedTuple):
    """All blocks average the same rows with the same weights, which keeps Σ_FF|Z and Σ_GG|Z positive."""

    f: Moments
    g: Moments
    z: Moments
    cross: Array  # [Σ_ZF, Σ_ZG]


class ExactRegression(NamedTuple):
    """Solve it in every step. Each `hold` is `stop_gradient`, or passes the gradient on to a network of Z."""

    ridge: Scalar
    hold_z: Callable[[Array], Array] = stop_gradient
    hold_zz: Callable[[Array], Array] = stop_gradient

    def init(self, f: Array, g: Array, z: Array) -> ExactStats:
        cross = stats.covariance(z, jnp.hstack([f, g]), ddof=0)
        return ExactStats(stats.moments(f), stats.moments(g), stats.moments(z), cross)

    def update(self, old: ExactStats, f: Array, g: Array, z: Array, rho: Scalar) -> tuple[Partial, ExactStats]:
        # Update covariances: Σ ← ρ Σ + (1 - ρ) A Bᵀ / |batch|.
        (f, ff), (g, gg), (z, zz) = track(old.f, f, rho), track(old.g, g, rho), track(old.z, z, rho)
        outputs = jnp.hstack([f, g])
        cross = stats.running(old.cross, mean_product(self.hold_z(z), outputs), rho)
        # Σ_ZZ⁻¹ = W Wᵀ. For the white Z W, the covariances are the slopes.
        w = inv_cholesky(self.hold_zz(zz.covariance), self.ridge)
        white_z, white_cross = matmul(self.hold_z(z), w), matmul(w.T, cross)
        # Update conditional variables: F|Z ← F - Σ_FZ Σ_ZZ⁻¹ Z and Σ_FF|Z ← Σ_FF - Σ_FZ Σ_ZZ⁻¹ Σ_ZF; G likewise.
        f_rest, g_rest = jnp.hsplit(outputs - matmul(white_z, white_cross), 2)
        zf, zg = jnp.hsplit(white_cross, 2)
        ff_rest, gg_rest = ff.covariance - matmul(zf.T, zf), gg.covariance - matmul(zg.T, zg)
        partial = Partial(f_rest, g_rest, ff_rest, gg_rest, outputs, z, matmul(w, white_cross))
        return partial, ExactStats(ff, gg, zz, cross)


class PartialNOI(NOIModel):
    """NOI on what a regression on Z leaves of the outputs. A subclass gives the regression, and any network of Z."""

    needs_given: ClassVar[bool] = True

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Algorithm 1. The optimiser then takes the step."""
        key, given_key = jax.random.split(key)
        f, g = self.outputs(params, batch, key)  # F(X), G(Y)
        z = self._regressors(params, batch.given, given_key)  # Z, or H(Z)
        partial, stats = self._regression.update(stats, f, g, z, self._rho(len(f), stats))
        # Fix Σ_GG|Z^(-1/2) G|Z, and regress F|Z on it; and the reverse.
        loss = self._noi_loss(partial.f, partial.g, partial.ff, partial.gg, batch.groups)
        return loss + self._penalties(partial), stats

    def init_stats(self, params: Params, batch: Batch) -> Stats:
        f, g = self.outputs(params, batch)
        return self._regression.init(f, g, self._regressors(params, batch.given))

    @property
    def _regression(self) -> "ExactRegression | OnlineRegression":
        raise NotImplementedError

    def _regressors(self, params: Params, given: Array, key: Array | None = None) -> Array:
        return flat(given)

    def _penalties(self, partial: Partial) -> Scalar:
        """The paper has none."""
        return 0.0


class OnlineStats(NamedTuple):
    f: Moments  # of F|Z
    g: Moments
    coefficients: Array  # [B_F, B_G]
    z_mean: Array
    z_precision: Array


class OnlineRegression(NamedTuple):
    """Invert Σ_ZZ once, and correct the slopes in each step by the normalised least-mean-squares rule."""

    ridge: Scalar

    def init(self, f: Array, g: Array, z: Array) -> OnlineStats:
        _, mean, zz = stats.moments(z)
        z, outputs, w = z - mean[None], jnp.hstack([f, g]), inv_cholesky(zz, self.ridge)
        precision = matmul(w, w.T)
        slopes = matmul(precision, mean_product(z, outputs))
        f_rest, g_rest = jnp.hsplit(outputs - matmul(z, slopes), 2)
        return OnlineStats(stats.moments(f_rest), stats.moments(g_rest), slopes, mean[None], precision)

    def update(self, old: OnlineStats, f: Array, g: Array, z: Array, rho: Scalar) -> tuple[Partial, OnlineStats]:
        z, outputs = z - old.z_mean, jnp.hstack([f, g])
        f, g = jnp.hsplit(outputs - matmul(z, old.coefficients), 2)
        (f, ff), (g, gg) = track(old.f, f, rho), track(old.g, g, rho)
        gain = matmul(z, old.z_precision)
        # A row's leverage limits its pull, so a wide Z or a rare category cannot make the slopes overshoot.
        gain /= len(z) / (1 - rho) + 4 * (gain * z).sum(1, keepdims=True)
        slopes = old.coefficients + matmul(gain.T, stop_gradient(jnp.hstack([f, g])))
        partial = Partial(f, g, ff.covariance, gg.covariance, outputs, z, slopes)
        return partial, old._replace(f=ff, g=gg, coefficients=slopes)
