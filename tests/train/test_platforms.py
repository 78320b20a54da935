"""The code that an accelerator gets, run here against the references; and the command that times it."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca import CCA, DPCCA, PCCA, Batch, fit, linalg
from jaxcca._core import memory, platforms
from jaxcca.cli.throughput import cards
from jaxcca.train import batches
from jaxcca.train.batches import in_memory
from tests import algorithm_one, reference
from tests.deep.helpers import twenty_steps

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = (v.astype(np.float32) for v in reference.views(400))


def assuming(platform):
    jax.clear_caches()  # they hold this machine's choices
    with platforms.assumed(platform):
        yield
    jax.clear_caches()


@pytest.fixture(scope="class")
def gpu():
    yield from assuming(platforms.GPU)


@pytest.fixture
def tpu():
    yield from assuming(platforms.TPU)


@pytest.mark.usefixtures("gpu")
class TestAsOnAGPU:
    @pytest.mark.parametrize("variant", ["a", "b"])
    def test_steps_from_products_alone_match_the_published_algorithm(self, variant):
        rows, start, _, losses = twenty_steps(variant, optax.sgd(0.02))
        assert_allclose(losses, algorithm_one.run(variant, start, rows, 0.75, 0.02, 1e-4, False)[1], rtol=1e-4)

    @pytest.mark.parametrize("kind", ["labels", "low rank", "units"])
    def test_the_regression_on_a_singular_z_is_that_of_float64(self, kind):
        rng = np.random.default_rng(0)
        z = {
            "labels": np.eye(200)[rng.zipf(1.5, 1000) % 200],
            "low rank": np.tanh(rng.normal(size=(1000, 2)) @ rng.normal(size=(2, 128))),
            "units": rng.normal(size=(1000, 50)) * np.geomspace(1e-2, 1e2, 50),
        }[kind]
        z -= z.mean(0)
        f = z @ rng.normal(size=(z.shape[1], 4))
        f /= f.std(0)
        ridged = z.T @ z + 1e-4 * np.square(z).sum(0).mean() * np.eye(z.shape[1])
        white = z @ np.asarray(linalg.inverse_factor(jnp.asarray(ridged, jnp.float32)))
        left = 1 - np.square(white.T @ f).sum(0) / len(f)  # of a variance that Z determines
        assert_allclose(left, 1 - (f * (z @ np.linalg.solve(ridged, z.T @ f))).mean(0), atol=2e-4)
        assert left.min() > 0

    @pytest.mark.parametrize("rows", [100, 256])
    def test_a_z_that_explains_the_whole_batch_leaves_a_positive_covariance(self, rows):
        x, y, z = np.random.default_rng(0).normal(size=(3, rows, 500)).astype(np.float32)
        model, optimizer = DPCCA(64, variant="a", hidden=(), rho=0.75, linear_start=False), optax.adam(1e-4)
        state = jaxcca.init(model, optimizer, jax.random.key(0), batch := Batch((x, y), z))
        assert np.isfinite(jaxcca.step(model, optimizer, state, batch)[1].loss)

    @pytest.mark.parametrize(("shape", "rank"), [((40, 50), 40), ((50, 40), 40), ((40, 40), 7)])
    def test_mapped_svds_are_lapacks_at_any_rank(self, shape, rank):
        rng = np.random.default_rng(0)
        stack = rng.normal(size=(2, 3, shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
        with jax.enable_x64(True):
            u, s, v = map(np.asarray, jax.vmap(jax.vmap(linalg.svd))(stack))
        assert_allclose(s, np.linalg.svd(stack, compute_uv=False), atol=1e-8)
        assert_allclose(u * s[..., None, :] @ v.mT, stack, atol=1e-8)
        assert max(np.abs(w.mT @ w - np.eye(40)).max() for w in (u, v)) < 1e-5

    @pytest.mark.parametrize(("columns", "density"), [(30, 0.9), (5000, 0.01), (100_000, 2e-5)])
    def test_a_batch_packed_on_the_device_has_scipys_product_and_gradient(self, columns, density):
        rng = np.random.default_rng(0)
        x = sparse.random_array((300, columns), density=density, format="csr", dtype=np.float32, rng=rng)
        table, change = rng.normal(size=(columns, 3)), rng.normal(size=(200, 3))
        picked = rng.integers(300, size=(1, 200))
        data = next(in_memory(Batch((x,))).segments(picked, 0.0))[0].views[0]

        @jax.jit
        def both(table):
            rows = data.batch(picked[0], jax.random.key(0), 0.0)
            product, backwards = jax.vjp(rows.times, table)
            return product, backwards(jnp.asarray(change))[0]

        chex.assert_trees_all_close(both(table), (x[picked[0]] @ table, x[picked[0]].T @ change), atol=1e-4)
        values = data.batch(picked[0], jax.random.key(0), 0.3).values
        assert np.count_nonzero(values) / x[picked[0]].nnz == pytest.approx(0.7, abs=0.08)
        assert values.sum() / x[picked[0]].sum() == pytest.approx(1, abs=0.12)

    @pytest.mark.parametrize("groups", [None, np.arange(200) // 2])
    def test_sparse_views_train_there_as_they_do_from_the_host(self, groups, monkeypatch):
        def train():
            model = jaxcca.Contrastive(8, sparse_dropout=0.0)
            return fit(model, reference.corpus(200), epochs=2, batch_size=32, groups=groups)

        with monkeypatch.context() as patch:
            patch.delattr(batches, "Packed")
            resident = train()
        monkeypatch.setattr(memory, "fits_on_device", lambda *_, **__: False)
        assert_allclose(resident.history.loss, train().history.loss, rtol=1e-4)

    @pytest.mark.parametrize("weights", [None, 1 + np.arange(len(X)) % 3])
    def test_rows_that_do_not_fit_are_streamed_to_the_same_result(self, weights, monkeypatch):
        def train():
            model = DPCCA(2, hidden=(8,), variant="a", linear_start=True)
            return fit(model, (X, Y), Z, epochs=2, batch_size=64, sample_weight=weights)

        expected = train().transform(X, raw=True)
        monkeypatch.setattr(memory, "fits_on_device", lambda *_, **__: False)
        monkeypatch.setattr(batches, "_SEGMENT_NUMBERS", 2000)
        monkeypatch.setattr(batches.InMemory, "segments", None)
        assert_allclose(train().transform(X, raw=True), expected, atol=1e-3)

    def test_an_index_is_uploaded_once(self, monkeypatch):
        fitted, sizes, put = fit(CCA(3), (X, Y)), [], jax.device_put
        index = jaxcca.Index.build(fitted, Y, reference=fitted.embed(X))

        def counted(arrays, *where):
            sizes.extend(x.size for x in jax.tree.leaves(arrays) if isinstance(x, np.ndarray))
            return put(arrays, *where)

        expected = jaxcca.retrieval.top_k(
            fitted.embed(X[:5]), index.vectors, 3, method="csls", reference=fitted.embed(X)
        )
        monkeypatch.setattr(jax, "device_put", counted)
        for _ in range(3):
            matches = index.search(fitted, X[:5], k=3)
        assert sizes.count(index.vectors.size) == 1
        assert isinstance(matches.indices, np.ndarray)
        chex.assert_trees_all_close(matches, expected, atol=1e-5)


def test_no_program_for_a_tpu_has_float64(tpu, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcca._core.devices.SMALL_TABLE", 10)
    monkeypatch.setattr("jaxcca.inference.reweighting._COMPILING", 0)
    x, y, z = jax.device_put((X, Y, Z))
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        linear = fit(PCCA(2), (x, y), z)
        deep = fit(DPCCA(2, hidden=(8,), linear_start=True), (x, y), z, epochs=1, validation=0.2)
        scores = [fitted.transform(x, given=z) for fitted in (linear, deep)]
        fit(CCA(2), jaxcca.Stream([(x, y)]))
        fit(jaxcca.SparseCCA(2, 0.7), reference.views(400)[:2])
        jaxcca.Index.build(deep, y).search(deep, x[:3])
        jaxcca.transforms.whiten(x)(x)
        jaxcca.inference.bootstrap(PCCA(2), (x, y), z, draws=3)
        jaxcca.inference.permutation_test(PCCA(2), (x, y), z, permutations=19)
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert any("run_epoch" in name for name in programs)
    assert not [name for name, text in programs.items() if "f64>" in text]
    assert all(isinstance(values, jax.Array) for values in scores)
    assert_allclose(linear.correlations, reference.correlations(X, Y, Z)[:2], atol=1e-6)


def test_the_bench_command_takes_a_users_model_and_sizes(command, monkeypatch):
    line = "bench --model dcca-ey --model pcca --batch 64 --width 8 --components 2 --columns 6 --dtype bfloat16 --json"
    monkeypatch.setattr(
        "jaxcca.cli.throughput.timing.product_rate", lambda *_: 1e5
    )  # as if it were taken on a busy machine
    output = command(line)
    result = json.loads(output.out)
    assert [job["job"] for job in result["jobs"]] == ["bare networks", "dcca-ey step", "pcca fit"]
    assert result["sizes"] == {"batch": 64, "width": 8, "components": 2, "columns": 6, "dtype": "bfloat16", "depth": 3}
    assert result["versions"]["flax"]
    assert result["busy"]
    assert output.err.count("warning") == output.err.count("machine was busy") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model dcca --batch 64", "cannot estimate 128 components"),
        ("--width 3000000", "smaller --batch or --width"),
        ("--batch 0", "at least 1"),
        ("--model dpca", "dpcca"),
        ("--dtype float8", "bfloat16"),
        ("--cards 2", "--compile-for"),
    ],
)
def test_the_bench_command_refuses(options, message, command, monkeypatch):
    monkeypatch.setattr("jaxcca.cli.throughput.timing.product_rate", lambda *_: 1e11)
    assert message in command(f"bench {options}", status=2).err


def test_the_compilers_listing_is_read_by_its_indentation():
    listing = """\
001: kWhile [source | sink]
condition:
    002: kCustomKernel [source | sink] compare
  body:
    000: kCommandBuffer [source | next=005 (1)]
        003: kCublasLtMatmul [source | next=004 (1)]
        004: kConditional [prev=003 (1) | sink]
    005: kConditional [prev=000 (1) | sink]
      false_branch:
        006: kCopy [source | sink]
"""
    (turn,) = cards._read_thunks(listing).parts
    assert [thunk.kind for thunk in turn.within(graphs=False)] == ["CommandBuffer", "Conditional", "Copy"]
    assert len(turn.within()) == 5
