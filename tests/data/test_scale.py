"""Rows that do not fit in memory, wide rows, and work that is split over devices."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, GCCA, KCCA, PCCA, InputError, Stream, fit
from jaxcca._core import memory
from jaxcca.train import batches
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
DEEP, OPTIONS = DPCCA(2, hidden=(8,), variant="a"), {"epochs": 3, "batch_size": 64}


def chunks(*arrays):
    return zip(*(np.split(x, [1, 1, 50, 333]) for x in arrays), strict=True)


def assert_same_model(found, expected, z, tolerance=1e-4):
    assert_allclose(found.correlations, expected.correlations, atol=tolerance)
    for method in ("transform", "predict"):
        for given in (None, z):
            raw = {"raw": given is None} if method == "transform" else {}
            assert_allclose(*(getattr(f, method)(Y, 1, given, **raw) for f in (found, expected)), atol=10 * tolerance)


def test_one_pass_over_ragged_chunks_is_exact():
    x = X * [1e-6, 1e6, 1, 1, 1, 1] + [0, 0, 1.7e9, 0, 0, 0]
    streamed = fit(PCCA(5), Stream(chunks(x, Y, Z)))
    assert_allclose(streamed.correlations, reference.correlations(X, Y, Z), atol=1e-6)
    assert_allclose(streamed.predict(x, given=Z), Y - reference.residuals(Y, np.c_[X, Z]), atol=1e-4)
    assert_allclose(
        fit(GCCA(2), Stream(chunks(X, Y, Z))).transform(Z, 2), fit(GCCA(2), (X, Y, Z)).transform(Z, 2), atol=1e-5
    )


@pytest.mark.parametrize("source", ["iterator", "memmap"])
def test_a_deep_model_from_disk_equals_one_in_memory(source, tmp_path, monkeypatch, unrounded):
    expected, segments, read = fit(DEEP, (X, Y), Z, **OPTIONS), [], batches.Streamed.segments
    monkeypatch.setattr(batches, "_SEGMENT_NUMBERS", 4 * 64 * 14)
    monkeypatch.setattr(batches.Streamed, "segments", lambda *own: (segments.append(s) or s for s in read(*own)))
    views = [Stream(chunks(X, Y, Z))]
    if source == "memmap":
        monkeypatch.setattr(memory, "capacity", lambda: 60_000)
        with pytest.raises(InputError, match=r"GB.*memory-mapped"):
            fit(DEEP, (X, Y), Z, **OPTIONS)
        np.save(tmp_path / "x.npy", X)
        views = [(np.load(tmp_path / "x.npy", mmap_mode="r"), Y), Z]
    assert_same_model(fit(DEEP, *views, **OPTIONS), expected, Z)
    assert [len(data.given) for data, _ in segments] == [256, 128] * 3


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        (CCA(2), [(X, Y), (X, Y[:9])], "chunk 1 of view 1 has 9"),
        (CCA(2), [(X, Y), (X, Y * np.nan)], "chunk 1 of view 1 holds NaN"),
        (CCA(2), [(X, Y, Z)], "two views"),
        (CCA(2), [X], "yield tuples"),
        (CCA(2), iter([]), "no rows"),
        (KCCA(2), [(X, Y)], "all its rows"),
        (DCCANOI(2), [(X, Y)], "pass epochs="),
    ],
)
def test_bad_streams(model, source, message):
    with pytest.raises(InputError, match=message):
        fit(model, Stream(source))


def test_the_dual_form_equals_the_primal():
    x, y, z = reference.views(30, (80, 60, 2))
    found = fit(PCCA(3, ridge=0.5), (x, y), z)
    pure = jaxcca.linear.pcca(x, y, z, 3, 0.5)
    assert_allclose(found.correlations, pure.correlations, atol=1e-4)
    assert_allclose(found.weights(0), pure.x_weights, atol=1e-4)
    assert found.ranks == (27, 27)


def test_what_cannot_fit_is_refused_at_once():
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6))
    with pytest.raises(InputError, match=r"[\d,]+\.\d GB.*Stream"):
        fit(DCCANOI(2), (huge, huge))
    with pytest.raises(InputError, match=r"GB.*narrower layers"):
        fit(DCCANOI(2, hidden=(10**6, 10**6)), (X, Y))


@pytest.fixture
def mesh():
    return jax.make_mesh((jax.device_count(),), ("anything",))


def test_a_sweep_splits_its_settings(mesh):
    options = {"grid": {"rho": [0.2, 0.5, 0.7]}, "validation": 0.2, **OPTIONS}
    model = DCCANOI(2, hidden=(8,), linear_start=False)
    split, whole = (jaxcca.sweep(model, (X, Y), mesh=own, **options) for own in (mesh, None))
    assert_allclose(split.table["score"], whole.table["score"], atol=1e-4)


def test_decoding_splits_its_inputs(mesh):
    settings = jaxcca.caption.Settings(n_components=16, max_phrase=2, history=0, cooling=0.9)
    captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(100), settings)
    scenes = jaxcca.scenes.synthetic(70, seed=1).scenes
    assert captioner.decode(scenes, mesh=mesh) == captioner.decode(scenes)


def test_the_bench_command(command):
    result = json.loads(command("bench --small --json").out)
    assert {job["unit"] for job in result["jobs"]} == {"steps", "rows", "queries", "proposals"}
    assert all(job["per_second"] > 0 for job in result["jobs"])
