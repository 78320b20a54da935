"""Streams that change or never end, and training by steps."""

import itertools

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, DCCANOI, PCCA, Batch, InputError, Stream, fit
from jaxcca.data.streams import disk, flow
from jaxcca.train import batches
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = (v.astype(np.float32) for v in reference.views(400))
MODEL, BRIEF = DCCANOI(2, hidden=(8,), linear_start=False), {"batch_size": 16}


def noisy(rng, rows=slice(None)):
    return X[rows] + 0.1 * rng.standard_normal(X[rows].shape, np.float32), Y[rows]


def endless():
    rng = np.random.default_rng(0)
    return (noisy(rng, rng.integers(400, size=37)) for _ in itertools.count())


def of_grain(form):
    grain = pytest.importorskip("grain")
    rows = grain.MapDataset.range(400).shuffle(seed=0).repeat(1 if form == "finite" else None).batch(37)
    chunks = rows.random_map(lambda picked, rng: noisy(rng, picked), seed=1)
    if form in ("finite", "endless"):
        return chunks
    chunks = chunks.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return iter(chunks) if form == "iterator" else chunks


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(flow, "_MOST_SAMPLE", 1024)
    monkeypatch.setattr(batches, "_SEGMENT_NUMBERS", 20 * 16 * (X.shape[1] + Y.shape[1]))


def test_each_epoch_reads_the_stream_afresh_and_the_run_resumes(tmp_path):
    readings, rng = [], np.random.default_rng(0)

    def chunks():
        readings.append(len(readings))
        x, y = noisy(rng)
        return [(x, y if len(readings) < 4 else rng.permutation(y))]

    losses = fit(MODEL, Stream(chunks), epochs=5, checkpoint=tmp_path, **BRIEF).history.loss
    assert len(readings) == 5
    assert losses[3] > losses[2]  # the fourth reading has nothing to correlate
    readings.clear()
    assert len(fit(MODEL, Stream(chunks), epochs=6, checkpoint=tmp_path, **BRIEF).history.loss) == 6


@pytest.mark.parametrize(
    ("form", "stop"), [("function", 100), ("generator", 130), ("endless", 100), ("finite", 130), ("iterator", 130)]
)
def test_a_run_by_steps_resumes_at_its_place(form, stop, tmp_path):
    def stream():
        return Stream(endless if form == "function" else endless() if form == "generator" else of_grain(form))

    steps = []
    unbroken = fit(MODEL, stream(), steps=250, callback=lambda at: steps.append(int(at.state.step)), **BRIEF)
    assert steps == [100, 200, 250]
    fit(MODEL, stream(), steps=stop, checkpoint=tmp_path, **BRIEF)
    chex.assert_trees_all_equal(fit(MODEL, stream(), steps=250, checkpoint=tmp_path, **BRIEF).params, unbroken.params)
    assert unbroken.correlations[0] > 0.8 * reference.correlations(X, Y)[0]


def test_grain_jumps_to_its_place(tmp_path):
    read = []
    chunks = of_grain("iterable").map(lambda chunk: read.append(1) or chunk)
    fit(MODEL, Stream(chunks), steps=300, checkpoint=tmp_path, **BRIEF)
    read.clear()
    fit(MODEL, Stream(chunks), steps=320, checkpoint=tmp_path, **BRIEF)
    assert len(read) < 60  # the sample and two windows, of the 138 chunks


def test_every_row_of_a_flow_is_used_once_whatever_its_chunks():
    buffer = np.empty((7, 1), np.float32)

    def refilled():
        for start in itertools.count(0, 7):
            buffer[:, 0] = np.arange(start, start + 7)
            yield buffer, -buffer

    windows = itertools.islice(flow.Flow(Stream(refilled), False).windows(500, flow.Place()), 5)
    assert_allclose(np.vstack([window.rows.views[0] for window in windows])[:, 0], np.arange(2500))


def test_steps_bound_rows_in_memory_too(tmp_path):
    last = []
    unbroken = fit(MODEL, (X, Y), steps=110, callback=lambda at: last.append(int(at.state.step)), **BRIEF)
    assert last == [25, 50, 75, 100, 110]
    fit(MODEL, (X, Y), steps=37, checkpoint=tmp_path, **BRIEF)
    resumed = fit(MODEL, (X, Y), steps=110, checkpoint=tmp_path, **BRIEF)
    chex.assert_trees_all_close(resumed.params, unbroken.params, atol=1e-5)
    chex.assert_trees_all_equal(
        *(fit(MODEL, (X, Y), **bound, **BRIEF).params for bound in ({"steps": 50}, {"epochs": 2}))
    )


def test_validation_stops_an_endless_stream_early():
    history = fit(MODEL, Stream(endless), steps=10**6, validation=(X, Y), patience=2, **BRIEF).history
    assert 2 < len(history.loss) < 100


def test_a_chunk_may_be_a_dict_a_batch_or_hold_a_tree():
    expected = fit(PCCA(2), (X, Y), Z).correlations
    halves = [{"given": Z[:200], "b": X[:200], "a": Y[:200]}, {"a": Y[200:], "b": X[200:], "given": Z[200:]}]
    named = fit(PCCA(2), Stream(halves))
    assert_allclose(
        [named.correlations, fit(PCCA(2), Stream([Batch((X, Y), Z)])).correlations], [expected] * 2, atol=1e-5
    )
    assert named.transform(Y, "a", Z).shape == (400, 2)

    class OfParts(nn.Module):
        @nn.compact
        def __call__(self, parts):
            return nn.Dense(2)(parts["left"]) + nn.Dense(2)(parts["right"])

    parts, model = {"left": X[:, :2], "right": X[:, 2:]}, DCCANOI(2, encoders=(OfParts(), nn.Dense(2)))
    for bound in ({"steps": 500}, {"epochs": 20}):
        fitted = fit(model, Stream(lambda: [(parts, Y)]), learning_rate=0.02, **bound, **BRIEF)
        assert jaxcca.stats.correlation(fitted.transform(parts), fitted.transform(Y, 1))[0] > 0.6


def test_a_stream_that_cannot_serve_stops_with_the_way_out(monkeypatch):
    with pytest.raises(InputError, match="steps="):
        fit(MODEL, Stream(endless))
    with pytest.raises(InputError, match="never ends"):
        fit(CCA(2), Stream(of_grain("endless")))
    with pytest.raises(InputError, match="ran out after 25 steps"):
        fit(MODEL, Stream(iter([(X, Y)])), steps=26, **BRIEF)
    with pytest.raises(InputError, match='Z as "given"'):
        fit(PCCA(2), Stream([{"x": X, "y": Y, "site": Z}]))
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1e5}))
    with pytest.raises(InputError, match=r"nearly fill.*steps="):
        fit(MODEL, Stream(endless), epochs=1)


def test_a_key_is_a_seed():
    each = [
        fit(MODEL, (X, Y), epochs=1, seed=seed, **BRIEF).params
        for seed in (3, jax.random.key(3), jax.random.PRNGKey(3))
    ]
    chex.assert_trees_all_equal(*each)
