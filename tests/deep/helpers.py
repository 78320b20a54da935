"""What the tests of deep models, of encoders and of training share."""

import jax
import numpy as np

import jaxcca
from jaxcca import DCCANOI, DPCCA, Batch
from tests import reference


def save_quickly(path, fitted):
    """Save a model without the held-out figures of its summary, which would take five more fits."""
    jaxcca.save(path, fitted.replace(findings=jaxcca.Fitted.findings))  # the field's default


def twenty_steps(variant, optimizer, like_authors=False, **settings):
    """Return the batches, the first and last parameters, and the losses of a published model's steps."""
    data = [v.astype(np.float32) for v in reference.views(21 * 32)[: 2 if variant == "noi" else 3]]
    batches = list(zip(*(np.split(v, 21) for v in data), strict=True))
    settings |= {"hidden": (8, 7), "rho": 0.75, "ridge": 1e-4} | (
        {} if like_authors or variant == "noi" else {"like_authors": False}
    )
    model = DCCANOI.published(3, **settings) if variant == "noi" else DPCCA.published(3, variant=variant, **settings)
    first, *rest = (Batch(batch[:2], *batch[2:]) for batch in batches)
    start = state = jaxcca.init(model, optimizer, jax.random.key(0), first)
    losses = []
    for batch in rest:
        state, info = jaxcca.step(model, optimizer, state, batch)
        losses.append(info.loss)
    return batches, start.params, state.params, losses
