"""Rows in chunks and on disk give the model that rows in memory do."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import CCA, DCCANOI, DPCCA, GCCA, KCCA, PCCA, Batch, InputError, Stream, fit
from jaxcca._core import memory
from jaxcca.train import batches
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
DEEP = DPCCA(2, hidden=(8,), variant="a")
OPTIONS = {"epochs": 3, "batch_size": 64}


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


@functools.cache
def fitted_in_memory():
    return fit(DEEP, (X, Y), Z, **OPTIONS)


@pytest.mark.parametrize("source", ["iterator", "memmap"])
def test_a_deep_model_from_disk_equals_one_in_memory(source, tmp_path, monkeypatch, unrounded):
    expected = fitted_in_memory()
    segments = []
    read = batches.Streamed.segments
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
        (CCA(2), [Batch((X, Y), weights=np.ones(400))], "cannot be weighted"),
        (CCA(2), iter([]), "no rows"),
        (KCCA(2), [(X, Y)], "all its rows"),
        (DCCANOI(2), [(X, Y)], "pass epochs="),
    ],
)
def test_bad_streams(model, source, message):
    with pytest.raises(InputError, match=message):
        fit(model, Stream(source))
