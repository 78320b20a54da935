"""Views that are pytrees."""

from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import DCCANOI, Batch, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny

Y = reference.views(300, (6, 5, 2))[1]
KEY, ADAM, RNG = jax.random.key(0), optax.adam(1e-2), np.random.default_rng(0)
TOKENS = {"ids": RNG.integers(20, size=(300, 7)), "mask": np.arange(7) < RNG.integers(1, 8, (300, 1))}
MEANING = (RNG.normal(size=(20, 4))[TOKENS["ids"]] * TOKENS["mask"][..., None]).sum(1)


class Tokens(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray


class Bag(nn.Module):
    @nn.compact
    def __call__(self, x):
        ids, mask = (x["ids"], x["mask"]) if isinstance(x, dict) else (x.ids, x.mask)
        assert (ids.dtype.kind, mask.dtype.kind) == ("i", "b")
        return (nn.Embed(20, 2)(ids) * mask[..., None]).sum(1)


@pytest.mark.parametrize("form", [dict, lambda tokens: Tokens(**tokens)])
def test_a_view_may_be_a_pytree(form, tmp_path):
    model = DCCANOI(2, encoders=(Bag(), nn.Dense(2)))
    fitted = fit(model, (form(TOKENS), MEANING), learning_rate=0.05, batch_size=64)
    assert fitted.correlations.min() > 0.98
    assert fitted.summary().held_out.to_numpy().min() > 0.9
    jaxcca.save(tmp_path, fitted)
    longer = form({name: np.pad(x, ((0, 0), (0, 3))) for name, x in TOKENS.items()})
    for call in (fitted.transform, jax.jit(fitted.transform), jaxcca.load(tmp_path, model).transform):
        assert_allclose(call(longer), fitted.transform(form(TOKENS)), atol=1e-5)
    assert fitted.predict(longer).shape == MEANING.shape
    assert_allclose(fitted.heads[0].scores(fitted.encoder(0)(longer)), fitted.transform(longer), atol=1e-5)
    with pytest.raises(InputError, match="same parts"):
        fitted.transform({"ids": TOKENS["ids"]})


def test_a_pytree_in_your_own_loop():
    model, batch = DCCANOI(2, encoders=(Bag(), nn.Dense(2))), Batch((TOKENS, MEANING))
    state = jaxcca.init(model, ADAM, KEY, batch)
    state, _ = jax.lax.scan(lambda state, _: jaxcca.step(model, ADAM, state, batch), state, length=300)
    assert jaxcca.finish(model, state, batch.views).correlations.min() > 0.98
    assert model.encode(state.params, TOKENS, 0).shape == (300, 2)


@pytest.mark.parametrize(
    ("model", "view", "message"),
    [
        (jaxcca.CCA(1), TOKENS, "pytree"),
        (DCCANOI(1), TOKENS, "encoders="),
        (DCCANOI(2, encoders=(Bag(), nn.Dense(2))), TOKENS | {"mask": TOKENS["mask"][1:]}, "same rows"),
        (DCCANOI(2, encoders=(Bag(), nn.Dense(2))), TOKENS | {"ids": TOKENS["ids"] + 2**30}, "number the ids"),
    ],
)
def test_bad_input(model, view, message):
    with pytest.raises(InputError, match=message):
        fit(model, (view, Y))
