"""Single-cell data: counts, sparse streams and AnnData."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca import CCA, PCCA, InputError, Stream, fit

MODEL = PCCA(2, ridge=0.5)


def simulated(rows=600):
    """Counts of three kinds of cell, at depths that both views share, and a batch."""
    rng = np.random.default_rng(0)
    kinds, batch, depth = rng.integers(0, 3, rows), rng.integers(0, 2, rows), rng.lognormal(sigma=0.5, size=(rows, 1))

    def counts(width):
        rates = rng.gamma(0.5, 0.5, (3, width))[kinds] * rng.lognormal(sigma=0.3, size=(2, width))[batch]
        return sparse.csr_array(rng.poisson(rates * depth).astype(np.float32))

    return counts(300), counts(500), np.array(["a", "b"])[batch]


GENES, PEAKS, BATCH = simulated()


def by_hand(x, total):
    return sparse.csr_array(np.log1p(x.toarray() * total / x.sum(1)[:, None]))


@pytest.fixture(scope="module")
def fitted():
    return fit(MODEL, (GENES, PEAKS), BATCH, prepare="counts")


def chunks(size=130):
    return ((GENES[i : i + size], PEAKS[i : i + size], BATCH[i : i + size]) for i in range(0, len(BATCH), size))


def test_counts_are_scaled_by_the_training_rows_and_saved(fitted, tmp_path):
    total = np.median(GENES.sum(1))
    expected = fit(MODEL, (by_hand(GENES, total), by_hand(PEAKS, np.median(PEAKS.sum(1)))), BATCH)
    scores = expected.transform(by_hand(GENES[:5], total), 0, BATCH[:5])
    jaxcca.save(tmp_path, fitted)
    for model in (fitted, jaxcca.load(tmp_path)):
        for rows in (GENES[:5], 3 * GENES[:5].toarray()):
            assert_allclose(model.transform(rows, 0, BATCH[:5]), scores, atol=1e-3)
    with pytest.raises(InputError, match="not affine"):
        fitted.affine(raw=True)


def test_entries_that_repeat_a_cell_are_added_up_first():
    halves = sparse.csr_array(
        (np.repeat(GENES.data / 2, 2), np.repeat(GENES.indices, 2), 2 * GENES.indptr), GENES.shape
    )
    each = [fit(CCA(2, ridge=0.5), (x, PEAKS), prepare="log").correlations for x in (GENES, halves)]
    assert_allclose(*each, atol=1e-6)


def test_ranks_are_spearmans(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 3))
    y = (x + rng.normal(size=x.shape)).round()
    fitted = fit(CCA(2), (np.exp(3 * x), y), prepare="ranks")
    expected = fit(CCA(2), [scipy.stats.rankdata(view, axis=0) for view in (x, y)])
    assert_allclose(fitted.correlations, expected.correlations, atol=1e-6)
    jaxcca.save(tmp_path, fitted)
    traced = jax.jit(lambda model: model.transform(jax.numpy.asarray(y) + 0, 1))
    for model in (fitted, jaxcca.load(tmp_path)):
        assert_allclose(traced(model), fitted.transform(y, 1), atol=1e-4)
    held_out = jaxcca.inference.cross_validate(CCA(1), (np.exp(3 * x), y), prepare="ranks")
    assert held_out.mean().item() > 0.6
    tested = jaxcca.inference.permutation_test(CCA(2), (np.exp(3 * x), y), prepare="ranks", permutations=20)
    assert_allclose(tested.table["correlation"], expected.correlations, atol=1e-6)


@pytest.mark.parametrize(
    ("views", "prepare", "message"),
    [
        ((GENES, -PEAKS), "log", "view 1 holds -.*values of 0 or more"),
        ((GENES, PEAKS), "ranks", "sparse"),
        ((GENES, PEAKS), ["log"], "one for each of the 2 views"),
        ((GENES, PEAKS), "tfidf", "counts"),
        ((GENES, pd.Series(BATCH, dtype="category")), "log", "give None for view 1"),
    ],
)
def test_what_cannot_be_prepared_stops(views, prepare, message):
    with pytest.raises(InputError, match=message):
        fit(CCA(1), views, prepare=prepare)


@pytest.mark.tiny
def test_a_start_keeps_its_preparation():
    model, views = jaxcca.DCCANOI(1, hidden=(4,)), (GENES[:, :9].toarray(), PEAKS[:, :9].toarray())
    start = fit(model, views, epochs=0, prepare=("log", None))
    assert_allclose(fit(model, views, epochs=0, start=start).correlations, start.correlations, atol=1e-5)
    with pytest.raises(InputError, match="view 1 was not prepared"):
        fit(model, views, epochs=0, start=start, prepare="log")


def test_a_sparse_stream_gives_the_fit_in_memory(fitted, tmp_path):
    streamed = fit(MODEL, Stream(chunks), prepare="counts")
    assert_allclose(streamed.correlations, fitted.correlations, atol=1e-4)
    jaxcca.save(tmp_path, streamed)
    streamed = jaxcca.load(tmp_path)
    assert_allclose(streamed.transform(PEAKS, 1, BATCH), fitted.transform(PEAKS, 1, BATCH), atol=5e-3)
    assert_allclose(streamed.predict(GENES, 0, BATCH), fitted.predict(GENES, 0, BATCH), atol=5e-3)
    assert "would take long" in str(streamed.summary())


def test_a_sparse_stream_must_repeat_its_rows():
    with pytest.raises(InputError, match="a function that returns the chunks"):
        fit(MODEL, Stream(chunks()))
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="other rows when it was read again"):
        fit(MODEL, Stream(lambda: ((x * rng.uniform(), y, z) for x, y, z in chunks())))


@pytest.fixture
def annotated():
    """The two views, with the cells of the second in another order; and the batches."""
    anndata = pytest.importorskip("anndata")

    def labels(prefix, count):
        return pd.DataFrame(index=pd.Index([f"{prefix}{i}" for i in range(count)], dtype=object))

    with pd.option_context("future.infer_string", False):  # anndata cannot yet write pandas's own strings
        genes, peaks = (
            anndata.AnnData(sparse.csr_matrix(x), labels("cell", len(BATCH)), labels(name, x.shape[1]))
            for x, name in ((GENES, "gene"), (PEAKS, "peak"))
        )
        shuffled = peaks[np.random.default_rng(0).permutation(len(BATCH))].copy()
    return genes, peaks, shuffled, pd.Series(BATCH, genes.obs_names, name="batch")


def written(adata, path):
    with pd.option_context("future.infer_string", False):
        adata.write_h5ad(path)
    return path


def test_anndata_is_matched_by_its_ids_and_names(fitted, annotated):
    genes, _, shuffled, batch = annotated
    found = fit(MODEL, (genes, shuffled), batch, prepare="counts")
    assert_allclose(found.correlations, fitted.correlations, atol=1e-6)
    assert found.summary().loadings(0).index[7] == "gene7"
    expected = fitted.transform(GENES, 0, BATCH)
    assert_allclose(found.transform(genes[:, ::-1], 0, batch[::-1]), expected, atol=1e-4)
    with pytest.raises(InputError, match="lacks the columns"):
        found.transform(shuffled, 0, batch)
    with pytest.raises(InputError, match=r"row indexes .* differ"):
        fit(MODEL, (genes, shuffled), BATCH)
    assert jaxcca.inference.cross_validate(MODEL, (genes, shuffled), batch, folds=2).min(axis=None) > 0.5


@pytest.mark.parametrize("most_bytes", [0, 2**30], ids=["streamed", "read whole"])
def test_backed_files_are_views(fitted, annotated, tmp_path, monkeypatch, most_bytes):
    import anndata

    monkeypatch.setattr("jaxcca.fitting.reading._STREAMED_BYTES", most_bytes)
    monkeypatch.setattr("jaxcca.data.streams.stream._CHUNK_NUMBERS", 1)
    views = [anndata.read_h5ad(written(x, tmp_path / f"{i}.h5ad"), backed="r") for i, x in enumerate(annotated[:2])]
    found = fit(MODEL, views, annotated[3], prepare="counts")
    assert_allclose(found.correlations, fitted.correlations, atol=1e-4)
    assert ("would take long" in str(found.summary())) == (most_bytes == 0)
    assert_allclose(found.transform(views[0], 0, BATCH), fitted.transform(GENES, 0, BATCH), atol=5e-3)


def test_the_command_reads_h5ad(fitted, annotated, command, tmp_path):
    genes, _, shuffled, batch = annotated
    written(genes, "genes.h5ad"), written(shuffled, "peaks.h5ad")
    batch.rename_axis("cell").to_csv("cells.csv")
    given = "--given cells.csv --id cell"
    shown = command(f"fit genes.h5ad peaks.h5ad {given} --prepare counts --ridge 0.5 --components 2 --out m --report r")
    assert "gene" in shown.out
    assert "median total" in (tmp_path / "r/report.html").read_text()
    command(f"transform m genes.h5ad {given} --out scores.csv")
    scores = pd.read_csv("scores.csv", index_col=0)
    assert scores.index.tolist() == genes.obs_names.tolist()
    assert_allclose(scores, fitted.transform(GENES, 0, BATCH), atol=1e-3)
    assert "layers []" in command("fit genes.h5ad:counts peaks.h5ad", status=2).err
