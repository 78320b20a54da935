"""Sparse views: their batches, the step that skips rows, and what `fit` builds on them."""

import tracemalloc

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcca
from jaxcca import DCCAEY, DCCANOI, DPCCA, Batch, Contrastive, InputError, fit
from jaxcca.encoders import SparseRows
from jaxcca.encoders.sparse_rows import pack
from jaxcca.fitting.zoo import registry
from jaxcca.train.loop import run_epoch
from jaxcca.train.optimizer import default_optimizer
from jaxcca.train.sparse_batches import Packed
from jaxcca.train.sparse_step import step_on_used_rows
from tests.marks import sampled, thorough

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

BRIEF = {"epochs": 4, "batch_size": 64}


def counts(rows, width=300, seed=0):
    """Two views of the same six items out of 60, each under its own columns."""
    items = np.random.default_rng(seed).integers(60, size=(rows, 6))
    places = [np.random.default_rng(view).choice(width, 60, replace=False)[items].ravel() for view in (1, 2)]
    return [sparse.csr_array((np.ones(6 * rows), (np.arange(rows).repeat(6), own)), (rows, width)) for own in places]


TRAIN, NEW = counts(400), counts(50, seed=1)
Z = np.random.default_rng(0).normal(size=(400, 2))
KEY = jax.random.key(0)
DEEP_MODELS = [name for name, entry in registry().items() if issubclass(entry.cls, jaxcca.DeepModel)]


def recall(fitted, views=NEW):
    return np.mean(jaxcca.retrieval.ranks(fitted.embed(views[0], 0), fitted.embed(views[1], 1)) == 1)


def test_skipping_the_unused_rows_changes_nothing_and_lowers_for_accelerators():
    rows, model, optimizer = (
        Batch(tuple(x.astype("f") for x in TRAIN)),
        Contrastive(4),
        default_optimizer(steps_per_epoch=3),
    )
    start = state = jaxcca.init(model, optimizer, jax.random.key(0), pack(rows))
    ((data, count),) = Packed(rows).segments(np.arange(24).reshape(3, 8))
    assert data.views[0].used.shape[1] < 300
    for number in range(count):
        state = jaxcca.step(model, optimizer, state, jax.tree.map(lambda x, at=number: x[at], data))[0]
    segment = jax.jit(lambda state: run_epoch(model, optimizer, state, data, count)[0].params)
    chex.assert_trees_all_close(segment(start), state.params, atol=1e-4)
    moved = np.any(state.params["sparse_tables"]["view0"] != start.params["sparse_tables"]["view0"], 1)
    assert 0 < moved.sum() <= len(np.unique(TRAIN[0][:24].indices))
    assert "custom_call" not in jax.export.export(segment, platforms=["cuda", "tpu"])(start).mlir_module()


def test_a_tied_table_moves_as_with_a_dense_gradient():
    views = [sparse.random_array((20, 90), density=0.03, rng=seed, dtype=np.float32).tocsr() for seed in (0, 1)]
    model, optimizer = jaxcca.Contrastive(3, tied=True), jaxcca.default_optimizer()
    state = jaxcca.init(model, optimizer, KEY, Batch(tuple(views)))
    quick, _ = jax.jit(step_on_used_rows, static_argnums=1)(
        model, optimizer, state, Batch(tuple(SparseRows.for_training(x, 99, 60) for x in views))
    )
    plain, _ = jaxcca.step(model, optimizer, state, Batch(tuple(views)))
    assert not np.allclose(plain.params["sparse_tables"]["view0"], state.params["sparse_tables"]["view0"])
    chex.assert_trees_all_close(quick.params, plain.params, atol=1e-6)


def test_a_batch_far_larger_than_usual_gets_room():
    x = sparse.vstack([sparse.eye_array(2000, 500), np.ones((1, 500))], "csr")
    ((data, _),) = Packed(Batch((x, x))).segments(np.array([[0, 1, 2, 2000]]))
    first = jax.tree.map(lambda leaf: leaf[0], data.views[0])
    assert_array_equal(first.folded(500), x[[0, 1, 2, 2000]].toarray())


@pytest.mark.parametrize("name", DEEP_MODELS)
def test_every_deep_model_takes_sparse_rows_through_embedding_tables(name):
    cls, _, settings = registry()[name]
    model = cls(16, tables=True, **settings)
    batch = pack(Batch(tuple(x.astype(np.float32) for x in TRAIN), Z if model.needs_given else None))

    def first_loss(batch):
        params = model.init_params(KEY, batch)
        return params, model.loss(params, model.init_stats(params, batch), batch, KEY)[0]

    params, loss = jax.eval_shape(first_loss, batch)
    assert params["sparse_tables"]["view1"].shape == (300, 16)
    assert loss.shape == ()


@pytest.mark.parametrize("name", sampled(DEEP_MODELS, ["dpcca"]))
def test_a_model_learns_its_tables(name):
    cls, _, settings = registry()[name]
    model = cls(16, tables=True, **settings)
    fitted = fit(model, TRAIN, Z if model.needs_given else None, epochs=10, batch_size=64)
    assert fitted.params["sparse_tables"]["view1"].shape == (300, 16)
    assert recall(fitted) > 0.3  # chance is 0.02


@pytest.mark.parametrize("cls", [DCCAEY, *thorough(jaxcca.Contrastive)])
def test_a_view_of_any_width_needs_no_dense_matrix(cls):
    train, new = counts(400, 100_000), counts(50, 100_000, seed=1)
    tracemalloc.start()
    fitted = fit(cls(8), train, epochs=10, batch_size=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 400 * 100_000
    assert recall(fitted, new) > 0.3


@pytest.fixture(scope="module")
def fitted():
    return fit(Contrastive(8), TRAIN, **BRIEF)


@pytest.mark.parametrize(
    "convert", [sparse.coo_matrix, sparse.csc_array, lambda x: 1e-30 * x, lambda x: x.astype("i2")]
)
def test_the_format_and_the_unit_do_not_matter(fitted, convert):
    other = fit(Contrastive(8), [convert(TRAIN[0]), TRAIN[1]], **BRIEF)
    assert_allclose(other.embed(convert(NEW[0])), fitted.embed(NEW[0]), atol=1e-3)


def test_dense_rows_give_the_same_and_can_be_traced(fitted):
    rows = NEW[0].toarray()
    assert_allclose(jax.jit(lambda own, x: own.transform(x))(fitted, rows), fitted.transform(NEW[0]), atol=1e-4)
    assert_allclose(fitted.transform(rows), fitted.transform(NEW[0]), atol=1e-4)
    design = np.c_[np.ones(400), fitted.transform(TRAIN[0])]
    expected = design @ np.linalg.lstsq(design, TRAIN[1].toarray(), rcond=None)[0]
    assert_allclose(fitted.predict(TRAIN[0]), expected, atol=1e-4)


def test_a_partial_model_predicts_by_least_squares_with_and_without_z():
    z, weights = np.random.default_rng(0).normal(3, 2, (400, 2)), 1 + np.arange(400) % 3
    fitted = fit(DPCCA(4, variant="a", tables=True), TRAIN, z, sample_weight=weights, **BRIEF)
    scores, root = fitted.transform(TRAIN[0], raw=True), weights[:, None] ** 0.5

    def expected(target, *columns):
        design = np.column_stack([np.ones(400), *columns])
        return design @ np.linalg.lstsq(root * design, root * target, rcond=None)[0]

    assert_allclose(fitted.predict(TRAIN[0]), expected(TRAIN[1].toarray(), scores), atol=1e-3)
    assert_allclose(fitted.predict(TRAIN[0], given=z), expected(TRAIN[1].toarray(), scores, z), atol=1e-3)
    assert_allclose(fitted.transform(TRAIN[0], given=z), scores - expected(scores, z), atol=1e-3)


def test_it_saves_resumes_shards_sweeps_and_goes_on(fitted, tmp_path):
    expected = fitted.embed(NEW[0])
    jaxcca.save(tmp_path, fitted)
    assert_array_equal(jaxcca.load(tmp_path).embed(NEW[0]), expected)
    fit(Contrastive(8), TRAIN, epochs=2, batch_size=64, checkpoint=tmp_path)
    assert_array_equal(fit(Contrastive(8), TRAIN, checkpoint=tmp_path, **BRIEF).embed(NEW[0]), expected)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    assert_allclose(fit(Contrastive(8), TRAIN, mesh=mesh, **BRIEF).embed(NEW[0]), expected, atol=1e-3)
    assert_array_equal(fit(Contrastive(8), TRAIN, start=fitted, epochs=0).embed(NEW[0]), expected)
    swept = jaxcca.sweep(Contrastive(8), TRAIN, grid={"learning_rate": [0.0, 2e-3]}, **BRIEF)
    assert swept.table["score"][1] > 3 * swept.table["score"][0]


def test_a_checkpoint_without_tables_is_another_run(tmp_path):
    fit(DCCANOI(4, tables=False), TRAIN, epochs=1, checkpoint=tmp_path)
    with pytest.raises(InputError, match=r"differs in .*tables"):
        fit(DCCANOI(4), TRAIN, epochs=2, checkpoint=tmp_path)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(16)(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))


def test_own_encoders_and_optimisers_follow_a_table_beside_a_dense_view(tmp_path):
    model = Contrastive(16, encoders=(Normalized(), Normalized()))
    fitted = fit(model, (TRAIN[0], TRAIN[1].toarray()), optimizer=optax.adam(3e-2), epochs=8, batch_size=64)
    jaxcca.save(tmp_path, fitted)
    assert list(fitted.params["sparse_tables"]) == ["view0"]
    assert recall(jaxcca.load(tmp_path, model)) > 0.8


def test_noi_embeds_what_its_contrastive_term_saw():
    fitted = fit(DCCANOI(8), (TRAIN[0], TRAIN[1].toarray()), **BRIEF)
    outputs = TRAIN[0] @ np.asarray(fitted.params["sparse_tables"]["view0"]) / np.sqrt((TRAIN[0] ** 2).sum() / 400)
    assert_allclose(fitted.embed(TRAIN[0]), outputs - outputs.mean(0), atol=1e-4)
    assert_allclose(jax.jit(lambda own, x: own.embed(x, 1))(fitted, TRAIN[1].toarray()).mean(0), 0, atol=1e-4)


@pytest.mark.parametrize(
    "model", [DPCCA(4, variant="a"), DPCCA(4, variant="b"), DCCANOI.published(4)], ids=["a", "b", "noi"]
)
def test_the_published_forms_have_no_tables(model):
    assert not model.traits.embeds_sparse


def test_divergence_keeps_a_finite_state():
    with pytest.raises(jaxcca.DivergenceError, match=r"at step \d") as caught:
        fit(DCCANOI(4), TRAIN, learning_rate=1e30, **BRIEF)
    chex.assert_tree_all_finite(caught.value.state.params)


def test_a_table_has_no_linear_start():
    with pytest.raises(InputError, match="leave out tables or linear_start"):
        fit(DCCANOI(4, tables=True, linear_start=True), TRAIN)
