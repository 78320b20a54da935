"""The running regression of both views' outputs on Z, in two forms: exact, and online."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcca import stats
from jaxcca._core.types import Scalar
from jaxcca.linalg import matmul
from jaxcca.losses import mean_square
from jaxcca.stats import Moments
from jaxcca.stats.functions import OnWhite

Hold = Callable[[Array], Array]  # `stop_gradient`, or a function that lets the gradient pass


def mean_product(a: Array, b: Array) -> Array:
    return matmul(a.T, b) / len(a)


class Shifted(NamedTuple):
    """A batch less the running mean as it was, with its mean and mean product. Neither has to wait for the other."""

    rows: Array
    mean: Array
    square: Array

    @classmethod
    def of(cls, rows: Array, old: Moments, hold: Hold = stop_gradient) -> "Shifted":
        rows -= old.mean[None]
        return cls(rows, rows.mean(0), mean_product(hold(rows), hold(rows)))

    def track(self, old: Moments, rho: Scalar) -> tuple[Array, Moments]:
        """What `noi.track` gives."""
        covariance = stats.running(old.covariance, _recentred(self.square, self.mean, self.mean, rho), rho)
        return _centred(self.rows, self.mean, rho), Moments(old.weight, old.mean + (1 - rho) * self.mean, covariance)


def _centred(rows: Array, mean: Array, rho: Scalar) -> Array:
    """Shifted rows, less the new running mean."""
    return rows - (1 - rho) * mean[None]


def _recentred(product: Array, first_mean: Array, second_mean: Array, rho: Scalar) -> Array:
    """A mean product of shifted rows, as that of rows less the new running mean."""
    return product - (1 - rho**2) * jnp.outer(first_mean, second_mean)


# Cards that split a batch then exchange all these sums in one all-reduce, and their gradients in one more.
_together = jax.lax.optimization_barrier


class Partial(NamedTuple):
    """A batch, once it has been regressed on Z."""

    f: Array  # F|Z
    g: Array  # G|Z
    ff: Array  # Σ_FF|Z
    gg: Array  # Σ_GG|Z
    outputs: Array  # [F, G]
    z: Array  # centred
    slopes: Array  # Σ_ZZ⁻¹ [Σ_ZF, Σ_ZG]

    def explained_square(self) -> Array:
        """The mean square of what Z explains, in a form whose gradient needs only this batch."""
        explained = stop_gradient(self.outputs - jnp.hstack([self.f, self.g]))
        return mean_square(self.outputs) - mean_square(self.outputs - explained)

    def prediction_error(self) -> Array:
        """A loss that trains only the network of Z, to predict F and G."""
        return mean_square(stop_gradient(self.outputs) - matmul(self.z, stop_gradient(self.slopes)))


class ExactStats(NamedTuple):
    """All blocks average the same rows with the same weights, which keeps Σ_FF|Z and Σ_GG|Z positive."""

    f: Moments
    g: Moments
    z: Moments
    cross: Array  # [Σ_ZF, Σ_ZG]
    earlier: Any = None  # of the regression on earlier components, if the model is `distinct`


class ExactRegression(NamedTuple):
    """Solve it in every step. The holds say where the gradient passes on to a network of Z."""

    ridge: Scalar
    hold_z: Hold = stop_gradient
    hold_zz: Hold = stop_gradient

    def init(self, f: Array, g: Array, z: Array) -> ExactStats:
        cross = stats.covariance(z, jnp.hstack([f, g]), ddof=0)
        return ExactStats(stats.moments(f), stats.moments(g), stats.moments(z), cross)

    def update(self, old: ExactStats, f: Array, g: Array, z: Array, rho: Scalar) -> tuple[Partial, ExactStats]:
        # Update covariances: Σ ← ρ Σ + (1 - ρ) A Bᵀ / |batch|.
        a, b, c = Shifted.of(f, old.f), Shifted.of(g, old.g), Shifted.of(z, old.z, self.hold_zz)
        a, b, c, cross = _together((a, b, c, mean_product(self.hold_z(c.rows), jnp.hstack([a.rows, b.rows]))))
        (f, ff), (g, gg), (z, zz) = a.track(old.f, rho), b.track(old.g, rho), c.track(old.z, rho)
        cross = stats.running(old.cross, _recentred(cross, self.hold_z(c.mean), jnp.hstack([a.mean, b.mean]), rho), rho)
        # This is `stats.condition` by blocks: Σ_FG is not kept, and a gradient through Σ_ZZ may be spared.
        on_z = OnWhite.of(self.hold_zz(zz.covariance), cross, self.ridge)
        white_z = _centred(matmul(self.hold_z(c.rows), on_z.root), matmul(self.hold_z(c.mean), on_z.root), rho)
        outputs, width = jnp.hstack([f, g]), f.shape[1]
        # Update conditional variables: F|Z ← F - Σ_FZ Σ_ZZ⁻¹ Z and Σ_FF|Z ← Σ_FF - Σ_FZ Σ_ZZ⁻¹ Σ_ZF; G likewise.
        f_rest, g_rest = jnp.hsplit(outputs - matmul(white_z, on_z.cross), 2)
        ff_rest = ff.covariance - on_z.explained(slice(width))
        gg_rest = gg.covariance - on_z.explained(slice(width, None))
        partial = Partial(f_rest, g_rest, ff_rest, gg_rest, outputs, z, on_z.slopes)
        return partial, old._replace(f=ff, g=gg, z=zz, cross=cross)


class OnlineStats(NamedTuple):
    f: Moments  # of F|Z
    g: Moments
    coefficients: Array  # [B_F, B_G]
    z_mean: Array
    z_precision: Array
    earlier: Any = None


class OnlineRegression(NamedTuple):
    """Invert Σ_ZZ once, and correct the slopes in each step by the normalised least-mean-squares rule."""

    ridge: Scalar

    def init(self, f: Array, g: Array, z: Array) -> OnlineStats:
        _, mean, zz = stats.moments(z)
        z, outputs = z - mean[None], jnp.hstack([f, g])
        on_z = OnWhite.of(zz, mean_product(z, outputs), self.ridge)
        slopes, precision = on_z.slopes, matmul(on_z.root, on_z.root.T)
        f_rest, g_rest = jnp.hsplit(outputs - matmul(z, slopes), 2)
        return OnlineStats(stats.moments(f_rest), stats.moments(g_rest), slopes, mean[None], precision)

    def update(self, old: OnlineStats, f: Array, g: Array, z: Array, rho: Scalar) -> tuple[Partial, OnlineStats]:
        z, outputs = z - old.z_mean, jnp.hstack([f, g])
        f, g = jnp.hsplit(outputs - matmul(z, old.coefficients), 2)
        a, b = _together((Shifted.of(f, old.f), Shifted.of(g, old.g)))
        (f, ff), (g, gg) = a.track(old.f, rho), b.track(old.g, rho)
        gain = matmul(z, old.z_precision)
        # A row's leverage limits its pull, so a wide Z or a rare category cannot make the slopes overshoot.
        gain /= len(z) / (1 - rho) + 4 * (gain * z).sum(1, keepdims=True)
        slopes = old.coefficients + matmul(gain.T, stop_gradient(jnp.hstack([f, g])))
        partial = Partial(f, g, ff.covariance, gg.covariance, outputs, z, slopes)
        return partial, old._replace(f=ff, g=gg, coefficients=slopes)
