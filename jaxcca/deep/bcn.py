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
from jaxcca.deep.base import DeepModel, Outputs, both_present, decoder_target
from jaxcca.deep.pivot import PivotModel
from jaxcca.encoders.encoder import MLP

_ERRORS_PER_PAIR = 6  # each of two views is rebuilt from each of three codes
_DECODER_SCALE = 0.1  # decoders start small, so that their first errors do not undo a linear start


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
        """Return the errors of rebuilding each view from the codes, with a reward for codes that correlate."""
        outputs = [
            DeepModel.encode(self, params, x, view, jax.random.fold_in(key, view)) for view, x in enumerate(batch.views)
        ]
        correlation_weight = self.correlation * (self.n_components if self.like_authors else 1)
        terms = []
        for pair in self.pairs(len(outputs)):
            f = outputs[pair[0]]
            g = outputs[pair[1]]
            weights = both_present(batch, pair)
            codes = [self._code(params, output) for output in (f, g, f + g)]
            terms.append(correlation_weight * losses.correlation(codes[0], codes[1], weights))
            for view in pair:
                terms += self._rebuilding_errors(params, codes, batch, view, weights)
        return jnp.stack(terms).sum(), stats

    def _rebuilding_errors(
        self, params: Params, codes: list[Outputs], batch: Batch, view: int, weights: Array | None
    ) -> list[Array]:
        """Return the loss's term for rebuilding a view from each of the codes."""
        target = decoder_target(batch.views[view])
        rebuilt = self.run(params, f"decoder{view}", self.decoder(target), jnp.vstack(codes))
        scale = 1 / _ERRORS_PER_PAIR
        if self.like_authors:
            rebuilt += params["biases"][f"decoder{view}"]
            scale = target[0].size
        return [scale * losses.reconstruction(rows, target, weights) for rows in jnp.split(rebuilt, len(codes))]

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Outputs:
        return self._code(params, super().encode(params, x, view, key))

    def _code(self, params: Params, outputs: Outputs) -> Outputs:
        """Squash an encoder's outputs, or the sum of two encoders', into a code."""
        if self.like_authors:
            return jax.nn.sigmoid(outputs + params["biases"]["code"])
        return jnp.tanh(outputs)

    def decoder(self, x: Array) -> MLP:
        """Return a linear decoder, whatever layers the encoders have."""
        return MLP((), x[0].size, self.activation, self.dtype)

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return the encoders' parameters, with a small decoder and a bias for each view."""
        key, *decoder_keys = jax.random.split(key, 1 + len(batch.views))
        params = self.add_decoders(super().init_params(key, batch), decoder_keys, batch, self.n_components)
        widths = {f"decoder{view}": decoder_target(x)[0].size for view, x in enumerate(batch.views)}
        for name in widths:
            params[name] = jax.tree.map(lambda weights: _DECODER_SCALE * weights, params[name])
        if self.like_authors:
            widths["code"] = self.n_components
            params["biases"] = {name: jnp.zeros((1, width), batch.views[0].dtype) for name, width in widths.items()}
        return params
