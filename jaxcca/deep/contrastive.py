"""Contrastive learning of a shared space."""

from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, Share, Within
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, Task
from jaxcca.encoders.sparse_rows import is_packed
from jaxcca.retrieval import unit_rows

_EMBEDDING = 256  # columns. A dense view as wide as this beside text is most likely the output of a network already
# Words describe such features loosely, so a model soon memorises them. Both were chosen on held-out photographs.
_WORD_DROPOUT, _FEATURE_DROPOUT = 0.65, 0.3


@register("contrastive", "Each row must pick its partner out of the batch; the first choice for retrieval")
class Contrastive(DeepModel):
    """Minimise `losses.contrastive` over every pair of views. `embed` gives the trained space, at unit length.

    It has the settings of `DeepModel`, and these. Beside an embedding table, dense features of 256 columns or more
    are treated as the table's are: by default they get one linear layer, and some are hidden in each step.

    Args:
        temperature: It divides the cosines. A lower one attends more to the hardest negatives. By default 0.1, or
            0.06 with groups, whose fresh pairs are harder to memorise unless one view is such features.
        sparse_dropout: As in `DeepModel`. By default 0.3, or 0.65 beside such features. The share of the features that
            is hidden is the same, but at most 0.3.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.Contrastive(n_components=8, hidden=(32,)), (left, right), epochs=2).embed(left).shape
    (1797, 8)
    """

    temperature: Annotated[float, Within(1e-3)] | None = None
    sparse_dropout: Share | None = static(default=None, kw_only=True)  # type: ignore[assignment]

    many_views: ClassVar[bool] = True

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        if self.tables and self.hidden == ():
            batch = batch._replace(views=tuple(self._dropped(x, key, view) for view, x in enumerate(batch.views)))
        outputs = self.outputs(params, batch, key)
        pairs = self.pairs(len(outputs))
        temperature = (0.1 if batch.groups is None else 0.06) if self.temperature is None else self.temperature
        terms = [losses.contrastive(outputs[i], outputs[j], temperature, batch.groups) for i, j in pairs]
        return jnp.stack(terms).mean(), stats

    def _dropped(self, x: Array, key: Array, view: int) -> Array:
        if is_packed(x):  # `fit` has hidden some of its entries already
            return x
        kept = 1 - (_FEATURE_DROPOUT if self.sparse_dropout is None else min(self.sparse_dropout, _FEATURE_DROPOUT))
        return x * jax.random.bernoulli(jax.random.fold_in(jax.random.split(key)[0], view), kept, x.shape) / kept

    def settle(self, task: Task) -> Self:
        model = super().settle(task)
        has_features = model.tables and task.dense_columns >= _EMBEDDING and task.is_flat
        if not has_features or model.hidden is not None or model.encoders:
            return model._with_defaults(sparse_dropout=DeepModel.sparse_dropout)
        if task.start and task.start.hidden != ():
            return model._with_defaults(hidden=task.start.hidden, sparse_dropout=DeepModel.sparse_dropout)
        return model._with_defaults(hidden=(), temperature=0.1, sparse_dropout=_WORD_DROPOUT)

    def _with_defaults(self, **defaults: Any) -> Self:
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
        output = super().encode(params, x, view, key)
        return unit_rows(output) if key is None else output  # the loss takes cosines itself

    @property
    def traits(self) -> Traits:
        embeds_sparse = self.linear_start is None if self.tables is None else self.tables
        return super().traits._replace(embeds_sparse=embeds_sparse, similarity="cosine")

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        if batch_size < 2:
            raise InputError("a batch of 1 row has no negatives; use batch_size >= 2, and hundreds if you can")
