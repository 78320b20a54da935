"""Bridge correlational networks."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import require_range
from jaxcca._core.model import Params, Stats, register
from jaxcca.deep.base import DeepModel, add_network, to_rebuild
from jaxcca.deep.networks import MLP
from jaxcca.deep.pivot import PivotModel, both_present


@register("bcn", "Bridge correlational network: links views through a pivot, with no direct pairs")
class BCN(PivotModel):
    """For each view and the pivot: rebuild both from either one's code and from their joint code, and correlate them.

    (Rajendran, Khapra, Chandar and Ravindran 2016.) A code is the tanh of an encoder's output, or of the sum
    of two. Two views that are not the pivot are never compared, even in rows that have both. `hidden=()`
    gives the paper's one layer.

    It has the settings of `DeepModel`, and these.

    Args:
        pivot: A view's number, by default the last. Z, if given, is the last view.
        correlation: Weighs the codes' mean correlation against the mean squared error.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.BCN(n_components=4, hidden=()), (left, right, digit), epochs=2).ranks
    (4, 4, 4)
    """

    correlation: float = 0.5

    def validate(self) -> None:
        super().validate()
        require_range("correlation", self.correlation, 0)

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        inputs = [
            DeepModel.encode(self, params, x, view, jax.random.fold_in(key, view)) for view, x in enumerate(batch.views)
        ]
        terms = []
        for pair in self.pairs(len(inputs)):
            (a, b), rows = (inputs[view] for view in pair), both_present(batch, pair)
            codes = jnp.tanh(a), jnp.tanh(b), jnp.tanh(a + b)
            terms.append(self.correlation * losses.correlation(codes[0], codes[1], rows))
            for view, x in ((view, to_rebuild(batch.views[view])) for view in pair):
                rebuilt = self.run(params, f"decoder{view}", self._decoder(x), jnp.vstack(codes))
                terms += [losses.reconstruction(own, x, rows) / 6 for own in jnp.split(rebuilt, 3)]
        return jnp.stack(terms).sum(), stats

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
        return jnp.tanh(super().encode(params, x, view, key))

    def init_params(self, key: Array, batch: Batch) -> Params:
        key, *keys = jax.random.split(key, 1 + len(batch.views))
        params = super().init_params(key, batch)
        for view, x in enumerate(map(to_rebuild, batch.views)):
            code, name = jnp.zeros((1, self.n_components), x.dtype), f"decoder{view}"
            params = add_network(params, name, self._decoder(x), keys[view], code)
            # Decoders start small, so that their first errors do not undo a linear start.
            params[name] = jax.tree.map(lambda w: 0.1 * w, params[name])
        return params

    def _decoder(self, x: Array) -> MLP:
        return MLP((), x[0].size, self.activation)
