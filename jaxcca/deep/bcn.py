"""Bridge correlational networks."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, both_present, to_rebuild
from jaxcca.deep.pivot import PivotModel
from jaxcca.encoders.modules import MLP


@register("bcn", "Bridge correlational network: links views through a pivot, with no direct pairs")
class BCN(PivotModel):
    """For each view and the pivot: rebuild both from either one's code and from their joint code, and correlate them.

    (Rajendran, Khapra, Chandar and Ravindran 2016.) A code is the tanh of an encoder's output, or of the sum
    of two. Two views that are not the pivot are never compared, even in rows that have both.

    It has the settings of `DeepModel`, and these.

    Args:
        pivot: A view's number, by default the last. Z, if given, is the last view.
        correlation: Weighs the codes' mean correlation against the mean squared error.
        like_authors: The authors' objective. A code is a sigmoid with a bias that all views share, decoders have a bias
            too, and errors and correlations are summed where the default averages them.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.BCN(n_components=4, hidden=()), (left, right, digit), epochs=2).ranks
    (4, 4, 4)
    """

    correlation: NonNegative = 0.5
    like_authors: bool = static(default=False, kw_only=True)

    paper: ClassVar[dict[str, Any]] = {"hidden": (), "linear_start": False, "correlation": 5.0, "like_authors": True}

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        inputs = [
            DeepModel.encode(self, params, x, view, jax.random.fold_in(key, view)) for view, x in enumerate(batch.views)
        ]
        terms, weight = [], self.correlation * (self.n_components if self.like_authors else 1)
        for pair in self.pairs(len(inputs)):
            (a, b), rows = (inputs[view] for view in pair), both_present(batch, pair)
            codes = [self._code(params, own) for own in (a, b, a + b)]
            terms.append(weight * losses.correlation(codes[0], codes[1], rows))
            for view, x in ((view, to_rebuild(batch.views[view])) for view in pair):
                rebuilt, share = self.run(params, f"decoder{view}", self.decoder(x), jnp.vstack(codes)), 1 / 6
                if self.like_authors:
                    rebuilt, share = rebuilt + params["biases"][f"decoder{view}"], x[0].size
                terms += [share * losses.reconstruction(own, x, rows) for own in jnp.split(rebuilt, 3)]
        return jnp.stack(terms).sum(), stats

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
        return self._code(params, super().encode(params, x, view, key))

    def _code(self, params: Params, x: Array) -> Array:
        return jax.nn.sigmoid(x + params["biases"]["code"]) if self.like_authors else jnp.tanh(x)

    def decoder(self, x: Array) -> MLP:
        return MLP((), x[0].size, self.activation, self.dtype)

    def init_params(self, key: Array, batch: Batch) -> Params:
        key, *keys = jax.random.split(key, 1 + len(batch.views))
        params = self.add_decoders(super().init_params(key, batch), keys, batch, self.n_components)
        widths = {f"decoder{view}": x[0].size for view, x in enumerate(map(to_rebuild, batch.views))}
        # Decoders start small, so that their first errors do not undo a linear start.
        params |= jax.tree.map(lambda w: 0.1 * w, {name: params[name] for name in widths})
        if self.like_authors:
            sizes, dtype = widths | {"code": self.n_components}, batch.views[0].dtype
            params["biases"] = {name: jnp.zeros((1, size), dtype) for name, size in sizes.items()}
        return params
