"""The settings that every deep model has: a linear start, tied views, images and bfloat16."""

import re
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import DCCAE, DCCANOI, DPCCA, Batch, Contrastive, InputError, fit
from jaxcca.deep.base import start_rows
from tests import reference
from tests.deep.helpers import save_quickly
from tests.marks import thorough

pytestmark = pytest.mark.tiny

X, Y, Z = (v.astype(np.float32) for v in reference.views(400))
KEY, ADAM, RNG = jax.random.key(0), optax.adam(1e-2), np.random.default_rng(0)
SMALL = {"hidden": (8,), "linear_start": False}


def test_the_linear_start_is_the_linear_solution():
    x, y, z = reference.views(4000)
    start = fit(DPCCA(3, variant="a", linear_start=True), (x, y), z, epochs=0)
    assert_allclose(start.correlations, reference.correlations(x, y, z)[:3], atol=3e-3)


def test_more_components_than_columns():
    assert fit(DCCANOI(4, linear_start=True), (X[:, :2], Y[:, :2]), epochs=2).ranks == (4, 4)


def test_a_linear_start_takes_a_bounded_sample_of_paired_rows():
    rows = np.arange(300_000.0)[:, None]
    sample = start_rows(Batch((rows, -rows), 2 * rows))
    assert len(sample.given) == 2**17
    assert_array_equal(sample.views[0] - sample.views[1], sample.given)
    assert sample.given.mean() == pytest.approx(300_000, rel=0.01)


@pytest.mark.parametrize("cls", [jaxcca.VICReg, Contrastive, DPCCA, jaxcca.DVCCA])
def test_tied_views_have_one_encoder(cls):
    batch = Batch((X, X), Z if cls.needs_given else None)
    params = jax.eval_shape(cls(2, hidden=(8,), tied=True).init_params, KEY, batch)
    assert [name for name in params if name.startswith("view")] == ["view0"]


@pytest.mark.parametrize("cls", [DPCCA, *thorough(jaxcca.VICReg, Contrastive, jaxcca.DVCCA)])
def test_tied_views_share_their_scaling_too(tmp_path, cls):
    views = X, 2 * X + RNG.normal(size=X.shape)
    settings = {"distinct": False} if cls is DPCCA else {}
    model = cls(2, hidden=(8,), tied=True, **settings)
    save_quickly(tmp_path, fit(model, views, Z if cls.needs_given else None, epochs=2))
    fitted = jaxcca.load(tmp_path)
    assert "view1" not in fitted.params
    assert_array_equal(*(fitted.encoder(view)(fitted.transforms.views[view](X)) for view in (0, 1)))


@pytest.mark.filterwarnings("ignore:.*unknown words")
def test_tied_text_needs_fewer_pairs():
    words = ["".join(RNG.choice(list("abcdefgh"), 6)) for _ in range(200)]
    first = [list(RNG.choice(words, 4)) for _ in range(500)]
    views = [" ".join(own) for own in first], [" ".join([*own[:3], RNG.choice(words)]) for own in first]

    def recall(tied):
        fitted = fit(jaxcca.Contrastive(32, tied=tied), [x[:300] for x in views], epochs=3)
        return jaxcca.metrics.retrieval_scores(fitted.embed(views[0][300:]), fitted.embed(views[1][300:], 1))["R@1"]

    assert recall(True) > max(0.7, recall(False) + 0.2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DCCANOI(2, tied=True), "same columns"),
        (DCCANOI(2, tied=True, encoders=(nn.Dense(2), nn.Dense(3))), "one encoder"),
    ],
)
def test_views_that_cannot_be_tied_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        fit(model, (X, Y))


@pytest.mark.thorough
def test_the_built_in_networks_flatten_images():
    model = DCCAE(2, hidden=(4,), linear_start=True)
    images = X.reshape(400, 3, 2, 1)
    of_images, of_rows = (fit(model, (x, Y), epochs=1).transform(x, raw=True) for x in (images, X))
    assert_allclose(of_images, of_rows, atol=1e-4)


def test_a_literal_setting_is_static():
    class Own(DCCANOI):
        precision: Literal["float32", "bfloat16"] = "float32"

    assert jaxcca.init(Own(2, hidden=(), precision="bfloat16"), ADAM, KEY, Batch((X, Y))).step == 0


@pytest.mark.parametrize("cls", [DCCANOI, DPCCA, jaxcca.DCCAE])
def test_bfloat16_is_for_the_layers_alone(cls):
    model, optimizer = cls(2, dtype=jnp.bfloat16, **SMALL), optax.adam(1e-3)
    batch = Batch((X, Y), Z if cls.needs_given else None)
    state = jax.eval_shape(lambda: jaxcca.init(model, optimizer, KEY, batch))
    with jax.default_matmul_precision(None):  # a user's, and not that of this file's other tests
        lowered = jaxcca.step.lower(model, optimizer, state, batch)
    products = re.findall(r"dot_general.*", lowered.as_text())
    assert all(("bf16" in line) != ("HIGHEST" in line) for line in products)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(lowered.out_info)} <= {"float32", "int32", "key<fry>"}


def test_bfloat16_learns_as_float32_does_and_is_saved(tmp_path):
    half, full = (
        fit(DCCANOI(2, dtype=dtype, **SMALL), (X, Y), epochs=30, batch_size=64) for dtype in ("bfloat16", None)
    )
    assert half.history.loss != full.history.loss
    assert_allclose(half.correlations, full.correlations, atol=0.01)
    save_quickly(tmp_path, half)
    assert jaxcca.load(tmp_path).model == half.model
    in_float32 = half.replace(model=full.model)
    assert_array_equal(jaxcca.load(tmp_path).transform(X), in_float32.transform(X))
    words = fit(jaxcca.ImagePivot(4, width=8, dtype=jnp.bfloat16), reference.corpus(60), epochs=3, batch_size=20)
    assert words.history.loss[-1] < words.history.loss[0]


@pytest.mark.parametrize("dtype", [jnp.float16, "half precision", 3])
def test_another_type_is_refused(dtype):
    with pytest.raises(InputError, match="use one of 'float32', 'bfloat16'"):
        fit(DCCANOI(2, dtype=dtype), (X, Y))
