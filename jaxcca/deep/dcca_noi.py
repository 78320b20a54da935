"""Deep CCA by nonlinear orthogonal iterations."""

from typing import NamedTuple

from jax import Array

from jaxcca._core.batch import Batch
from jaxcca._core.model import Traits, register
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.base import Outputs
from jaxcca.deep.dcca import whitened_rate
from jaxcca.deep.noi import EarlierStats, NOIModel
from jaxcca.deep.regression import mean_product
from jaxcca.stats import Moments, moments, running


class NOIStats(NamedTuple):
    """The running moments of the two views' outputs."""

    f: Moments
    g: Moments
    earlier: EarlierStats | None = None  # if the model is `distinct`


@register("dcca-noi", "Deep CCA trained by nonlinear orthogonal iterations, on batches of any size")
class DCCANOI(NOIModel):
    """Maximise corr(F(X), G(Y)) for networks F and G (Wang, Arora, Livescu and Srebro 2015).

    Each step minimises |F - Σ_GG^(-1/2) G|² + |G - Σ_FF^(-1/2) F|² with the whitened targets held
    fixed. The covariances are running averages, so a batch may be smaller than `n_components`.

    It has the settings of `DeepModel`, and these.

    Args:
        rho: The share of the running statistics that each step keeps. By default as little as the batch size
            allows, and at least 0.75 for the predictive variant of `DPCCA`.
        ridge: A share of each output's mean variance to add to its diagonal.
        whitening: "newton" for the published symmetric inverse square root from matrix products, "eigh" for the same
            by eigendecomposition, or "cholesky", which differs by a rotation and costs least.
        contrast: The weight, for each component, of `losses.contrastive` on the same outputs. By default 10 with
            tables, and else 0. With any, `embed` gives the centred outputs themselves.
        distinct: Whether no score may be predictable from the earlier ones, by any function. Otherwise they are only
            uncorrelated, and may be several shapes of one factor. By default it is on for `DPCCA` of dense tables, with
            up to 10 components.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.DCCANOI(n_components=4, hidden=(32,)), (left, right), epochs=2)
    >>> fitted.transform(right, view=1).shape
    (1797, 4)
    """

    def loss(self, params: Params, stats: NOIStats, batch: Batch, key: Array) -> tuple[Array, NOIStats]:
        """Update the running moments, and return the error of each output against the other's whitened one."""
        rho = self._rho(len(batch.views[0]), stats)
        f, g = self.outputs(params, batch, key)  # F(X), G(Y)
        f, f_moments = _track(stats.f, f, rho)
        g, g_moments = _track(stats.g, g, rho)
        stats = stats._replace(f=f_moments, g=g_moments)
        return self._noi_loss(params, stats, batch, f, g, f_moments.covariance, g_moments.covariance)

    def init_stats(self, params: Params, batch: Batch) -> NOIStats:
        f, g = self.outputs(params, batch)
        return NOIStats(moments(f), moments(g), self._init_earlier(params, batch, f, g))

    @property
    def traits(self) -> Traits:
        if self.distinct:  # a regression on the earlier components could not keep up with a higher rate
            return super().traits
        return super().traits._replace(learning_rate=whitened_rate(self))

    @property
    def _suits_tables(self) -> bool:
        return True


def _track(old: Moments, outputs: Outputs, rho: Scalar) -> tuple[Outputs, Moments]:
    """Return a batch centred on the new running mean, and the new running moments, as the paper has them."""
    mean = running(old.mean, outputs.mean(0), rho)
    centred = outputs - mean[None]
    covariance = running(old.covariance, mean_product(centred, centred), rho)
    return centred, old._replace(mean=mean, covariance=covariance)
