"""Algorithm 1 of the DPCCA supplement (Rotman, Vulić and Reichart 2018), which every partial deep model follows."""

from typing import ClassVar, Protocol

import jax
from jax import Array

from jaxcca._core.batch import Batch
from jaxcca._core.types import Params, Scalar, Stats
from jaxcca.deep.base import Outputs
from jaxcca.deep.noi import NOIModel
from jaxcca.deep.regression import Partial, Regressors
from jaxcca.encoders.encoder import flat
from jaxcca.stats import correlation


class Regression(Protocol):
    """A running regression of the outputs on Z, such as `ExactRegression`."""

    def init(self, f: Outputs, g: Outputs, z: Regressors) -> Stats: ...

    def update(self, old: Stats, f: Outputs, g: Outputs, z: Regressors, rho: Scalar) -> tuple[Partial, Stats]: ...


class PartialNOI(NOIModel):
    """NOI on what a regression on Z leaves of the outputs. A subclass gives the regression, and any network of Z."""

    needs_given: ClassVar[bool] = True

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the loss of Algorithm 1. The optimiser then takes the step."""
        partial, stats = self._given_z(params, stats, batch, key)
        # Fix Σ_GG|Z^(-1/2) G|Z, and regress F|Z on it; and the reverse.
        loss, stats = self._noi_loss(params, stats, batch, partial.f, partial.g, partial.ff, partial.gg)
        return loss + self._penalties(partial), stats

    def _given_z(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Partial, Stats]:
        """Update the running covariances, and regress the outputs on Z."""
        key, given_key = jax.random.split(key)
        f, g = self.outputs(params, batch, key)  # F(X), G(Y)
        z = self._regressors(params, batch.given, given_key)  # Z, or H(Z)
        return self._regression.update(stats, f, g, z, self._rho(len(f), stats))

    def correlations(self, params: Params, stats: Stats, batch: Batch, key: Array) -> Array:
        partial, _ = self._given_z(params, stats, batch, key)
        return correlation(partial.f, partial.g)

    def init_stats(self, params: Params, batch: Batch) -> Stats:
        f, g = self.outputs(params, batch)
        stats = self._regression.init(f, g, self._regressors(params, batch.given))
        return stats._replace(earlier=self._init_earlier(params, batch, f, g))

    @property
    def _regression(self) -> Regression:
        raise NotImplementedError

    def _regressors(self, params: Params, given: Array, key: Array | None = None) -> Regressors:
        """Return what the outputs are regressed on, which by default is Z itself."""
        return flat(given)

    def _penalties(self, partial: Partial) -> Scalar:
        """Return any further terms of the loss. The paper has none."""
        return 0.0
