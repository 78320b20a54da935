"""Deep CCA by nonlinear orthogonal iterations."""

from typing import NamedTuple

from jax import Array

from jaxcca.deep.networks import first_rows
from jaxcca.deep.noi import NOIModel, Running, track
from jaxcca.protocol import Batch, Params, register


class NOIStats(NamedTuple):
    f: Running
    g: Running


@register("dcca-noi", "Deep CCA trained by nonlinear orthogonal iterations, on batches of any size")
class DCCANOI(NOIModel):
    """Maximise corr(F(X), G(Y)) for networks F and G (Wang, Arora, Livescu and Srebro 2015).

    Each step minimises |F - Σ_GG^(-1/2) G|² + |G - Σ_FF^(-1/2) F|² with the whitened targets held
    fixed. The covariances are running averages, so a batch may be smaller than `n_components`.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.DCCANOI(n_components=4, hidden=(32,)), (left, right), epochs=2)
    >>> fitted.transform(right, view=1).shape
    (1797, 4)
    """

    def init(self, key: Array, batch: Batch) -> tuple[Params, NOIStats]:
        params = self.init_encoders(key, batch)
        return params, NOIStats(*map(Running.of, self.outputs(params, first_rows(batch))))

    def loss(self, params: Params, stats: NOIStats, batch: Batch, key: Array) -> tuple[Array, NOIStats]:
        f, g = self.outputs(params, batch, key)
        rho = self.memory(len(f))
        f, f_stats = track(stats.f, f, rho)
        g, g_stats = track(stats.g, g, rho)
        return self.noi_loss(f, g, f_stats.covariance, g_stats.covariance), NOIStats(f_stats, g_stats)
