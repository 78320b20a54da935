"""Image pivoting: sentences in several languages are ranked against the image that they describe."""

import itertools
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import Count, InputError, NonNegative
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Pair, Params, Stats
from jaxcca.deep.base import Outputs, Task, both_present
from jaxcca.deep.pivot import PivotModel
from jaxcca.encoders.lstm import LSTM, as_a_sum

_MARGINS = {"cosine": 0.4, "order": 0.2}  # chosen on held-out Multi30K sentences
_AUTHORS_MARGINS = {"cosine": 0.2, "order": 0.05}
_CORNER = 0.01  # of a row's mean square. It rounds the corner of |x|, so that no output is 0 in every row
_TINY_SQUARE = 1e-12  # keeps the root of a row of zeros differentiable


@register("img-pivot", "Image pivoting with LSTM sentence encoders and a ranking loss: PARALLEL-SYM")
@register("img-pivot-asym", "The same, scored by order violation: PARALLEL-ASYM", similarity="order")
class ImagePivot(PivotModel):
    """Rank each row's own partner above the rest of its batch by a `margin` (Gella, Sennrich, Keller and Lapata 2017).

    Sentences go through an LSTM, and the pivot through a linear map. Other numeric views get an MLP. `embed` gives
    the trained space.

    It has the settings of `DeepModel`, and these.

    Args:
        pivot: A view's number, by default the last. Z, if given, is the last view.
        margin: By default 0.4 for "cosine" and 0.2 for "order"; with `like_authors`, 0.2 and 0.05.
        similarity: "cosine" (SYM) or "order" (ASYM).
        parallel: Rank the views against each other too, and not only against the pivot.
        width: The LSTM's units.
        vocabularies: `fit` fills this in: each view's number of words, or 0 for a numeric one.
        like_authors: Start the LSTM at random, and for "order" take each output's size. By default the LSTM starts as
            a sum of small word vectors, and half the outputs each become a positive and a negative part. Both learn
            far better.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.ImagePivot(n_components=8), (left, right), epochs=2).embed(left).shape
    (1797, 8)
    """

    margin: NonNegative | None = None
    similarity: Literal["cosine", "order"] = static(default="cosine")
    parallel: bool = static(default=True)
    width: Count = static(default=128)
    vocabularies: tuple[int, ...] = static(default=())
    like_authors: bool = static(default=False, kw_only=True)

    paper: ClassVar[dict[str, Any]] = {"width": 1024, "like_authors": True}

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the ranking loss, summed over the pairs of views that the pivot links."""
        outputs = self.outputs(params, batch, key)
        margin = self.margin
        if margin is None:
            margins = _AUTHORS_MARGINS if self.like_authors else _MARGINS
            margin = margins[self.similarity]
        terms = [
            losses.ranking(outputs[i], outputs[j], margin, self.similarity, both_present(batch, (i, j)))
            for i, j in self.pairs(len(outputs))
        ]
        return jnp.stack(terms).sum(), stats

    def pairs(self, n_views: int) -> list[Pair]:
        """Return the pairs of views that are ranked. Under "order", the first of a pair is the more specific."""
        pairs = super().pairs(n_views)
        if self.parallel:
            other_views = [view for _, view in pairs]
            pairs += itertools.combinations(other_views, 2)
        return pairs

    def network(self, view: int) -> nn.Module:
        """Return an LSTM for sentences, a linear map for an image beside them, and otherwise the usual network."""
        if self.encoders or not any(self.vocabularies):
            return super().network(view)
        if self.vocabularies[view]:
            return LSTM(self.vocabularies[view], max(self.width, self.n_components), self.n_components, self.dtype)
        is_image = view == self.pivot % len(self.vocabularies)
        if is_image and self.hidden is None:
            return super().network(view).clone(hidden=())
        return super().network(view)

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return the encoders' parameters. Unlike the authors', each LSTM starts as the sum of its words."""
        params = super().init_params(key, batch)
        for view in range(len(batch.views)):
            if isinstance(self.network(view), LSTM) and not self.like_authors:
                encoder = params[f"view{view}"]
                encoder["network"] = as_a_sum(encoder["network"])
        return params

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Outputs:
        """Return a view's outputs at unit length. For the order similarity they are also non-negative."""
        outputs = super().encode(params, x, view, key)
        # With two components or fewer, the two parts of one output would keep only its sign, once at unit length.
        if self.similarity == "order" and not self.like_authors and self.n_components > 2:
            outputs = _positive_and_negative_parts(outputs)
        outputs *= rsqrt(jnp.square(outputs).sum(1, keepdims=True) + _TINY_SQUARE)
        return jnp.abs(outputs) if self.similarity == "order" else outputs

    @property
    def traits(self) -> Traits:
        return super().traits._replace(strings_as="tokens", similarity=self.similarity)

    def settle(self, task: Task) -> Self:
        vocabularies = task.start.vocabularies if isinstance(task.start, ImagePivot) else task.vocabularies
        return super().settle(task).replace(vocabularies=vocabularies, linear_start=False)

    def validate(self) -> None:
        super().validate()
        if self.linear_start or self.tied:
            raise InputError("ImagePivot has no linear start, and an encoder a view; leave out linear_start and tied")


def _positive_and_negative_parts(outputs: Outputs) -> Outputs:
    """Return |x| + x beside |x| - x, for x the first half of the outputs. None is negative, and no sign is lost."""
    count = outputs.shape[1]
    half = outputs[:, : (count + 1) // 2]
    size = jnp.sqrt(jnp.square(half) + _CORNER * jnp.square(half).mean(1, keepdims=True) + _TINY_SQUARE)
    return jnp.hstack([size + half, size - half])[:, :count]
