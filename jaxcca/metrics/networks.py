"""Comparing every layer of one network with every layer of another.

`layers` reads the activations, `products` gathers their sums of products, and `alignment` and `canonical` hold the
measures.
"""

from typing import Any, Literal

import numpy as np

from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.errors import require_choice
from jaxcca.metrics import alignment, canonical
from jaxcca.metrics.layers import Layers

_METHODS = {
    "cka": alignment.linear_cka,
    "rbf-cka": alignment.rbf_cka,
    "svcca": canonical.held_out_svcca,
    "pwcca": canonical.held_out_pwcca,
    "procrustes": canonical.held_out_procrustes,
}


@outside_any_mesh
def similarity(
    layers: Any,
    other_layers: Any = None,
    method: Literal["cka", "rbf-cka", "svcca", "pwcca", "procrustes"] = "cka",
    *,
    channel_axis: int | None = None,
) -> np.ndarray:
    """Return how alike each layer of one network is to each layer of another, on the same examples.

    Unrelated layers score near 0, however wide they are, and by chance a little below it. A layer and a rotation of it
    score 1.

    Args:
        layers: A list or dict of activations, each with a row for each example. Their widths may differ. A layer with
            more axes is taken by channel, averaged over its positions. For more examples than fit in memory, pass a
            `Stream` or an iterator of batches, each of which is such a list.
        other_layers: The same for the other network. By default the first is compared with itself.
        method: "cka" and "rbf-cka" are centred kernel alignment, debiased. "svcca", "pwcca" and "procrustes" fit a map
            on each half of the examples, and score it on the other. "pwcca" weighs by the narrower layer, or else by
            the first.
        channel_axis: Of the layers that have more than two axes. By default it is the last, or 1 in a PyTorch tensor
            of four axes or more.

    Returns:
        A matrix, with a row for each of `layers` and a column for each of `other_layers`.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500, 300))
    >>> abs(similarity([x, noise], [x[:, ::-1]])).round(1)
    array([[1.],
           [0.]])
    """
    require_choice("method", method, _METHODS)
    return _METHODS[method](Layers.read(layers, other_layers, channel_axis))
