"""Deep CCA with a stochastic decorrelation loss."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcca.deep.losses import mean_square, standardized
from jaxcca.deep.networks import EncoderModel, first_rows
from jaxcca.errors import require_range
from jaxcca.linalg import matmul
from jaxcca.protocol import Batch, Params, Stats, register


@register("dcca-sdl", "Deep CCA with a soft decorrelation penalty in place of whitening")
class DCCASDL(EncoderModel):
    """Minimise ½|F - G|² of standardised outputs, plus an L1 penalty on their correlations within each view.

    (Chang, Xiang and Hospedales 2017.) The penalty is `decorrelation` / √n_components times the off-diagonal
    entries of running correlation matrices, which keep the share `rho` at each step. Nothing is inverted.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.DCCASDL(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    decorrelation: float = 0.4
    rho: float = 0.1

    def validate(self) -> None:
        super().validate()
        require_range("decorrelation", self.decorrelation, 0)
        require_range("rho", self.rho, 0, 1)

    def init(self, key: Array, batch: Batch) -> tuple[Params, Stats]:
        params = self.init_encoders(key, batch)
        return params, self._correlations([standardized(x) for x in self.outputs(params, first_rows(batch))])

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        f, g = map(standardized, self.outputs(params, batch, key))
        current = self._correlations([f, g])
        # The running matrices set the signs, and the batch carries the whole gradient.
        running = current + stop_gradient(self.rho * (stats - current))
        penalty = (jnp.abs(running) * (1 - jnp.eye(self.n_components))[None]).sum()
        return mean_square(f - g) / 2 + self.decorrelation / self.n_components**0.5 * penalty, running

    def _correlations(self, outputs: list[Array]) -> Array:
        return jnp.stack([matmul(x.T, x) / len(x) for x in outputs])
