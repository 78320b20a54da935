"""Contrastive learning of a shared space."""

from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, Share, Within
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, Outputs, Task
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.retrieval import unit_rows

_TEMPERATURE = 0.1
_GROUPS_TEMPERATURE = 0.06  # pairs that are drawn afresh in each epoch are harder to memorise
_FEATURE_COLUMNS = 256  # a dense view as wide as this beside text is most likely the output of a network already
# Words describe such features loosely, so a model soon memorises them. Both shares were chosen on held-out photographs.
_WORD_DROPOUT = 0.65
_FEATURE_DROPOUT = 0.3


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
        """Return the contrastive loss of the outputs, as the mean over the pairs of views."""
        if self.tables and self.hidden == ():
            views = tuple(self._with_dropout(x, key, view) for view, x in enumerate(batch.views))
            batch = batch._replace(views=views)
        outputs = self.outputs(params, batch, key)
        temperature = self.temperature
        if temperature is None:
            temperature = _TEMPERATURE if batch.groups is None else _GROUPS_TEMPERATURE
        pairs = self.pairs(len(outputs))
        terms = [losses.contrastive(outputs[i], outputs[j], temperature, batch.groups) for i, j in pairs]
        return jnp.stack(terms).mean(), stats

    def _with_dropout(self, x: Array | SparseRows, key: Array, view: int) -> Array | SparseRows:
        """Hide some entries of a dense view. `fit` has hidden some of a sparse view's already."""
        if isinstance(x, SparseRows):
            return x
        hidden_share = _FEATURE_DROPOUT
        if self.sparse_dropout is not None:
            hidden_share = min(self.sparse_dropout, _FEATURE_DROPOUT)
        kept_share = 1 - hidden_share
        view_key = jax.random.fold_in(jax.random.split(key)[0], view)
        mask = jax.random.bernoulli(view_key, kept_share, x.shape)
        return x * mask / kept_share

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Outputs:
        outputs = super().encode(params, x, view, key)
        return unit_rows(outputs) if key is None else outputs  # in training, the loss takes cosines itself

    def settle(self, task: Task) -> Self:
        """Fill in the defaults, which differ if an embedding table is paired with a network's features."""
        model = super().settle(task)
        has_features = model.tables and task.dense_columns >= _FEATURE_COLUMNS and task.is_flat
        if has_features and model.hidden is None and not model.encoders:
            if task.start and task.start.hidden != ():
                model = model.replace(hidden=task.start.hidden)
            else:
                model = model._with_defaults(hidden=(), temperature=_TEMPERATURE, sparse_dropout=_WORD_DROPOUT)
        return model._with_defaults(sparse_dropout=DeepModel.sparse_dropout)

    @property
    def traits(self) -> Traits:
        embeds_sparse = self.tables
        if embeds_sparse is None:
            embeds_sparse = self.linear_start is None
        return super().traits._replace(embeds_sparse=embeds_sparse, similarity="cosine")

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        if batch_size < 2:
            raise InputError("a batch of 1 row has no negatives; use batch_size >= 2, and hundreds if you can")
