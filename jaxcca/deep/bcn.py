"""Bridge correlational networks."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca.deep.losses import standardized
from jaxcca.deep.networks import MLP, init_network, run_network
from jaxcca.deep.pivot import PivotModel, both_present
from jaxcca.errors import require_range
from jaxcca.protocol import Batch, Params, Stats, register


@register("bcn", "Bridge correlational network: links views through a pivot, with no direct pairs")
class BCN(PivotModel):
    """For each view and the pivot: rebuild both from either one's code and from their joint code, and correlate them.

    (Rajendran, Khapra, Chandar and Ravindran 2016.) A code is the tanh of an encoder's output, or of the sum
    of two. Two views that are not the pivot are never compared, even in rows that have both. `correlation`
    weighs the codes' mean correlation against the mean squared error. `hidden=()` gives the paper's one layer.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.BCN(n_components=4, hidden=()), (left, right, digit), epochs=2).ranks
    (4, 4, 4)
    """

    correlation: float = 0.5

    def validate(self) -> None:
        super().validate()
        require_range("correlation", self.correlation, 0)

    def init(self, key: Array, batch: Batch) -> tuple[Params, Stats]:
        key, *keys = jax.random.split(key, 1 + len(batch.views))
        params, code = self.init_encoders(key, batch), jnp.zeros((1, self.n_components))
        for view, x in enumerate(batch.views):
            # Decoders start small, so that their first errors do not undo a linear start.
            weights = init_network(self._decoder(x), keys[view], code)
            params[f"decoder{view}"] = jax.tree.map(lambda w: 0.1 * w, weights)
        return params, ()

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
        return jnp.tanh(super().encode(params, x, view, key))

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        inputs = [
            PivotModel.encode(self, params, x, view, jax.random.fold_in(key, view))
            for view, x in enumerate(batch.views)
        ]
        total = jnp.zeros(())
        for pair in self.pairs(len(inputs)):
            (a, b), rows = (inputs[view] for view in pair), both_present(batch, pair)
            codes = jnp.tanh(jnp.stack([a, b, a + b]))
            cost = -self.correlation * (standardized(codes[0], rows) * standardized(codes[1], rows)).mean(1)
            for view in pair:
                x = batch.views[view]
                rebuilt = run_network(self._decoder(x), params[f"decoder{view}"], codes)
                cost += jnp.square(rebuilt - x[None]).mean((0, 2)) / 2
            total += (rows * cost).sum() / jnp.maximum(rows.sum(), 1)
        return total, stats

    def _decoder(self, x: Array) -> MLP:
        return MLP((), x.shape[1], self.activation)
