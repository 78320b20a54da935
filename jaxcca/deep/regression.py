"""The running regression of both views' outputs, F and G, on Z. It is the middle of each step of a partial model.

A batch is too small to regress on, so every covariance is a running average: a step keeps the share ρ of the old one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier, stop_gradient
from jaxtyping import Float

from jaxcca import stats
from jaxcca._core.types import Scalar, Stats
from jaxcca.deep.base import Covariance, Outputs
from jaxcca.linalg import matmul
from jaxcca.losses import mean_square
from jaxcca.stats import Moments
from jaxcca.stats.whitening import WhiteRegression

Regressors = Float[Array, "rows regressors"]  # Z, or a network's features of it
Hold = Callable[[Array], Array]  # `stop_gradient`, or a function that lets the gradient pass


def mean_product(a: Float[Array, "rows p"], b: Float[Array, "rows q"]) -> Float[Array, "p q"]:
    """Return aᵀb over the number of rows."""
    return matmul(a.T, b) / len(a)


class Shifted(NamedTuple):
    """A batch less the old running mean, with the mean and the mean product of those rows.

    Neither sum waits for the other, as they would if the rows were centred on the new mean first. So, behind an
    `optimization_barrier`, devices that split a batch exchange all such sums in one all-reduce.
    """

    rows: Float[Array, "rows columns"]
    mean: Float[Array, " columns"]
    square: Float[Array, "columns columns"]

    @classmethod
    def of(cls, rows: Array, old: Moments, hold: Hold = stop_gradient) -> "Shifted":
        """Shift a batch. `hold` says whether a gradient passes through the mean product."""
        rows -= old.mean[None]
        return cls(rows, rows.mean(0), mean_product(hold(rows), hold(rows)))

    def track(self, old: Moments, rho: Scalar) -> tuple[Array, Moments]:
        """Return the batch centred on the new running mean, and the new running moments."""
        covariance = stats.running(old.covariance, _recentred(self.square, self.mean, self.mean, rho), rho)
        centred = _centred(self.rows, self.mean, rho)
        mean = old.mean + (1 - rho) * self.mean
        return centred, Moments(old.weight, mean, covariance)


def _centred(shifted_rows: Array, shifted_mean: Array, rho: Scalar) -> Array:
    """Return shifted rows less the new running mean, which has moved by the share 1 - ρ of their mean."""
    return shifted_rows - (1 - rho) * shifted_mean[None]


def _recentred(product: Array, first_mean: Array, second_mean: Array, rho: Scalar) -> Array:
    """Turn a mean product of shifted rows into that of rows centred on the new running mean."""
    return product - (1 - rho**2) * jnp.outer(first_mean, second_mean)


class Partial(NamedTuple):
    """A batch, once it has been regressed on Z."""

    f: Outputs  # F|Z
    g: Outputs  # G|Z
    ff: Covariance  # Σ_FF|Z
    gg: Covariance  # Σ_GG|Z
    outputs: Float[Array, "rows 2*components"]  # [F, G]
    z: Regressors  # centred
    slopes: Float[Array, "regressors 2*components"]  # Σ_ZZ⁻¹ [Σ_ZF, Σ_ZG]

    def explained_square(self) -> Array:
        """Return the mean square of what Z explains, in a form whose gradient needs only this batch."""
        explained = stop_gradient(self.outputs - jnp.hstack([self.f, self.g]))
        return mean_square(self.outputs) - mean_square(self.outputs - explained)

    def prediction_error(self) -> Array:
        """Return a loss that trains only the network of Z, to predict F and G."""
        return mean_square(stop_gradient(self.outputs) - matmul(self.z, stop_gradient(self.slopes)))


class ExactStats(NamedTuple):
    """The running moments of F, G and Z.

    All blocks average the same rows with the same weights, which keeps Σ_FF|Z and Σ_GG|Z positive.
    """

    f: Moments
    g: Moments
    z: Moments
    cross: Float[Array, "regressors 2*components"]  # [Σ_ZF, Σ_ZG]
    earlier: Stats = None  # of the regression on earlier components, if the model is `distinct`


class ExactRegression(NamedTuple):
    """A regression that is solved again in every step.

    Attributes:
        ridge: A share of the mean variance of Z to add to its diagonal.
        hold_z: Whether a gradient reaches a network of Z through Z and Σ_ZF. By default none does.
        hold_zz: The same, through Σ_ZZ.
    """

    ridge: Scalar
    hold_z: Hold = stop_gradient
    hold_zz: Hold = stop_gradient

    def init(self, f: Outputs, g: Outputs, z: Regressors) -> ExactStats:
        """Return the moments of the first rows."""
        cross = stats.covariance(z, jnp.hstack([f, g]), ddof=0)
        return ExactStats(stats.moments(f), stats.moments(g), stats.moments(z), cross)

    def update(self, old: ExactStats, f: Outputs, g: Outputs, z: Regressors, rho: Scalar) -> tuple[Partial, ExactStats]:
        """Add a batch to the running moments. Return its residuals, and the new moments."""
        # Update covariances: Σ ← ρ Σ + (1 - ρ) A Bᵀ / |batch|.
        f_batch = Shifted.of(f, old.f)
        g_batch = Shifted.of(g, old.g)
        z_batch = Shifted.of(z, old.z, self.hold_zz)
        cross = mean_product(self.hold_z(z_batch.rows), jnp.hstack([f_batch.rows, g_batch.rows]))
        f_batch, g_batch, z_batch, cross = optimization_barrier((f_batch, g_batch, z_batch, cross))
        f, f_moments = f_batch.track(old.f, rho)
        g, g_moments = g_batch.track(old.g, rho)
        z, z_moments = z_batch.track(old.z, rho)
        cross = _recentred(cross, self.hold_z(z_batch.mean), jnp.hstack([f_batch.mean, g_batch.mean]), rho)
        cross = stats.running(old.cross, cross, rho)

        # This is `stats.condition` by blocks: Σ_FG is not kept, and a gradient through Σ_ZZ may be spared.
        on_z = WhiteRegression.of(self.hold_zz(z_moments.covariance), cross, self.ridge)
        white_rows = matmul(self.hold_z(z_batch.rows), on_z.root)
        white_mean = matmul(self.hold_z(z_batch.mean), on_z.root)
        white_z = _centred(white_rows, white_mean, rho)

        # Update conditional variables: F|Z ← F - Σ_FZ Σ_ZZ⁻¹ Z and Σ_FF|Z ← Σ_FF - Σ_FZ Σ_ZZ⁻¹ Σ_ZF; G likewise.
        outputs = jnp.hstack([f, g])
        f_rest, g_rest = jnp.hsplit(outputs - matmul(white_z, on_z.cross), 2)
        ff_rest = f_moments.covariance - on_z.explained(slice(f.shape[1]))
        gg_rest = g_moments.covariance - on_z.explained(slice(f.shape[1], None))
        partial = Partial(f_rest, g_rest, ff_rest, gg_rest, outputs, z, on_z.slopes)
        return partial, old._replace(f=f_moments, g=g_moments, z=z_moments, cross=cross)
