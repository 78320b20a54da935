"""`init` and `step` in a loop of the user's: sparse rows, meshes and saved states."""

from typing import NamedTuple

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcca
from jaxcca import DCCAEY, DCCANOI, DPCCA, Batch, Contrastive, InputError, fit
from tests import reference
from tests.marks import thorough

pytestmark = pytest.mark.tiny

X, Y, Z = (x.astype(np.float32) for x in reference.views(300, (6, 5, 2)))
KEY, ADAM = jax.random.key(0), optax.adam(1e-2)


def test_sparse_rows_in_your_own_loop():
    x = sparse.csr_matrix(X * (X > 0))
    model, batch = DCCANOI(2, hidden=()), Batch((x, Y))
    state = jaxcca.init(model, ADAM, KEY, batch)
    for _ in range(400):
        state, _ = jaxcca.step(model, ADAM, state, batch)
    fitted = jaxcca.finish(model, state, (x, Y))
    assert_allclose(fitted.correlations, reference.correlations(x.toarray(), Y)[:2], atol=0.02)
    assert_allclose(fitted.transform(x).std(0), 1, atol=0.01)
    packed = Batch((jaxcca.encoders.SparseRows.of(x), Y))
    loss = jax.jit(lambda batch: jaxcca.step(model, ADAM, state, batch)[1].loss)(packed)
    assert_allclose(loss, jaxcca.step(model, ADAM, state, batch)[1].loss, rtol=1e-5)


@pytest.mark.parametrize(
    "model", [DPCCA(2, hidden=(8,)), *thorough(Contrastive(2, hidden=(8,)))], ids=["dpcca", "contrastive"]
)
def test_step_on_a_mesh_of_explicit_axes(model):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    optimizer = optax.sgd(1e-3)
    x, y, z = np.random.default_rng(0).normal(size=(3, 64, 5)).astype(np.float32)
    batch = Batch((x, x + y), z if model.needs_given else None)
    split = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("rows")))

    def three_steps(state, rows):
        state, _ = jaxcca.step(model, optimizer, state, rows)
        return jax.lax.scan(lambda state, _: jaxcca.step(model, optimizer, state, rows), state, length=2)

    start = state = jaxcca.init(model, optimizer, KEY, batch)
    expected = []
    for _ in range(3):
        state, info = jaxcca.step(model, optimizer, state, batch)
        expected.append(info.loss)
    assert_allclose(three_steps(start, split)[1].loss, expected[1:], rtol=1e-4)
    with jax.set_mesh(mesh):
        state, info = three_steps(jaxcca.init(model, optimizer, KEY, split), split)
    assert_allclose(info.loss, expected[1:], rtol=1e-4)
    assert jaxcca.finish(model, state, split.views, split.given).correlations.shape == (2,)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (DCCANOI(2, hidden=()), ADAM),
        (DPCCA(2, hidden=(8,)), jaxcca.default_optimizer()),
        (DCCAEY(2, hidden=()), optax.MultiSteps(optax.adamw(1e-2), 2)),
    ],
)
def test_a_saved_state_goes_on_with_the_same_bits(model, optimizer, tmp_path):
    batch = Batch((X, Y), Z if model.needs_given else None)
    state, _ = jaxcca.step(model, optimizer, jaxcca.init(model, optimizer, KEY, batch), batch)
    jaxcca.save(tmp_path, state)
    for loaded in (jaxcca.load(tmp_path), jaxcca.load(tmp_path, state)):
        chex.assert_trees_all_equal(
            *(jaxcca.step(model, optimizer, s, batch)[0]._replace(key=0) for s in (loaded, state))
        )
        assert loaded.key == state.key


class OwnStats(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def test_a_state_with_your_own_classes_needs_one_like_it(tmp_path):
    state = jaxcca.init(DCCANOI(2, hidden=()), ADAM, KEY, Batch((X, Y)))
    jaxcca.save(tmp_path, own := state._replace(stats=OwnStats(X, Y)))
    assert_array_equal(jaxcca.load(tmp_path, own).stats.y, Y)
    with pytest.raises(InputError, match="classes of your own"):
        jaxcca.load(tmp_path)
    with pytest.raises(InputError, match="differs"):
        jaxcca.load(tmp_path, state)
    with pytest.raises(InputError, match="holds a state"):
        jaxcca.save(tmp_path, fit(jaxcca.CCA(1), (X, Y)))
