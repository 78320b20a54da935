"""Fits on embeddings, with their dead columns, and serving the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import scale

import jaxcca
from jaxcca import CCA, InputError, fit, stats
from jaxcca.estimators import LinearCCA
from jaxcca.retrieval import top_k
from tests import reference

pytestmark = pytest.mark.tiny
X, Y, Z = reference.views(300, (6, 5, 2))
DEAD = [27, 100, 131]


def embeddings(size=1200, width=160):
    rng = np.random.default_rng(0)
    meaning = rng.normal(size=(size, 30))
    x, y = (meaning @ rng.normal(size=(30, width)) / 100 + rng.normal(size=(size, width)) / 50 for _ in range(2))
    x[:, DEAD] *= [1e-32, 1e-31, 1e-7]
    y[:, DEAD[0]] = x[:, DEAD[0]] * (1 + 0.1 * rng.normal(size=size))
    return x.astype(np.float32), y.astype(np.float32)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: fit(CCA(8, ridge=0.1), (x, y)),
        lambda x, y: fit(CCA(8), (pd.DataFrame(x.astype(float)).add_prefix("d"), jnp.asarray(y))),
        lambda x, y: fit(CCA(8), jaxcca.Stream.from_arrays(x, y)),
        lambda x, y: fit(jaxcca.SparseCCA(8), (x, y)),
        lambda x, y: fit(jaxcca.DCCANOI(8, hidden=(16,)), jaxcca.Stream.from_arrays(x, y), epochs=2),
    ],
)
def test_dead_columns_cannot_move_the_scores(build, tmp_path):
    x, y = embeddings()
    jaxcca.save(tmp_path, build(x, y))
    fitted, noisy = jaxcca.load(tmp_path), x + 1e-6 * np.random.default_rng(1).normal(size=x.shape)
    assert_allclose(fitted.transform(x).mean(0), 0, atol=1e-4)
    for scores in (fitted.transform(noisy), fitted.transform(x.astype(np.float16)), jax.jit(fitted.transform)(noisy)):
        assert_allclose(scores, fitted.transform(x), atol=0.01)


def test_nor_can_they_through_z_or_a_transform_or_half_precision():
    x, y = embeddings()
    partial = fit(jaxcca.PCCA(2, splines=()), (y[:, 1:9], y[:, 9:20]), x)
    half = x.astype(np.float16)
    half[5, DEAD[0]] = 6e-8  # rounding leaves a few such cells
    maps = [jaxcca.transforms.standardize(x), jaxcca.transforms.whiten(half), fit(CCA(2), (half, y)).transform]
    for call in (*maps, lambda z: partial.transform(y[:, 1:9], 0, z)):
        assert_allclose(call(x + 1e-6), call(x), atol=0.01)


def test_the_pure_function_leaves_them_out_too():
    x, y = embeddings()
    solution = jaxcca.linear.cca(x, y, 3, 0.1)
    assert not solution.x_weights[np.array(DEAD)].any()
    assert_allclose(solution.correlations, fit(CCA(3, ridge=0.1), (x, y)).correlations, atol=1e-4)


@pytest.mark.parametrize("width", [6, 200])
def test_a_column_in_tiny_units_still_counts(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, width)), rng.normal(size=(1000, 4))
    y[:, 0] += x[:, :3].sum(1)
    expected, x[:, 0] = reference.correlations(x, y)[:1], 1e-12 * x[:, 0]
    assert_allclose(fit(CCA(1), (x, y)).correlations, expected, atol=1e-5)
    assert_allclose(jaxcca.linear.cca(x, y, 1).correlations, expected, atol=1e-4)


def test_named_columns_always_count():
    x, y = embeddings()
    table = pd.DataFrame(x.astype(float)).add_prefix("gene").rename(columns={"gene131": "dose"})
    assert fit(CCA(2), (table, y[:, 50:60])).weights()[DEAD].all()


def test_affine_is_transform():
    for fitted in (fit(CCA(2), (X + 9, Y)), fit(jaxcca.PLS(2), (X + 9, Y)), fit(jaxcca.SparseCCA(2), (X + 9, Y))):
        weights, bias = fitted.affine(0)
        assert_allclose(X @ weights + bias, fitted.transform(X), atol=1e-5)
    partial = fit(jaxcca.PCCA(2, splines=()), {"a": X, "b": Y}, Z)
    weights, bias = partial.affine("b", raw=True)
    assert_allclose(Y @ weights + bias, partial.transform(Y, 1, raw=True), atol=1e-5)
    with pytest.raises(InputError, match="raw=True"):
        partial.affine(0)
    with pytest.raises(InputError, match="not linear"):
        fit(jaxcca.KCCA(1), (X, Y)).affine(0)


@pytest.mark.parametrize(
    ("model", "method"), [(CCA(3), "csls"), (CCA(3), "order"), (jaxcca.Contrastive(3, hidden=(8,)), "cosine")]
)
def test_a_search_is_exported_for_any_number_of_queries(model, method):
    fitted = fit(model, (X, Y), **({"epochs": 1} if isinstance(model, jaxcca.DeepModel) else {}))
    options = {"method": method, "reference": fitted.embed(X) if method == "csls" else None}

    def search(x):
        return tuple(top_k(fitted.embed(x), fitted.embed(Y, 1), 2, **options))

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6"), np.float32)
    exported = jax.export.export(jax.jit(search))(rows)
    expected_indices, expected_scores = search(X[:70])
    for count in (1, 70):
        indices, scores = exported.call(X[:count].astype(np.float32))
        assert_allclose(scores, expected_scores[:count], atol=1e-4)
        assert np.mean(indices == expected_indices[:count]) > 0.97


def test_tensors_of_pytorch_are_arrays():
    torch = pytest.importorskip("torch")
    x, y = (torch.tensor(v, requires_grad=True).bfloat16() for v in (X, Y))
    a, b = (v.detach().float().numpy() for v in (x, y))
    calls = [
        lambda x, y: fit(CCA(2), (x, y)).transform(x[0]),
        lambda x, y: jaxcca.linear.cca(x, y, 2).correlations,
        lambda x, y: jaxcca.metrics.cka(x, y),
        lambda x, y: jaxcca.transforms.whiten(x)(x),
        lambda x, y: top_k(x, x, 2).scores,
        lambda x, y: jaxcca.inference.cross_validate(CCA(1), (x, y), folds=2),
    ]
    for call in calls:
        assert_array_equal(call(x, y), call(a, b))


@pytest.mark.parametrize(
    "call", [lambda x: jaxcca.linear.cca(x, Y, 1), stats.covariance, lambda x: top_k(x, X), jaxcca.linalg.svd]
)
def test_complex_numbers_stop(call):
    with pytest.raises(InputError, match="complex"):
        call(X + 1j * X[::-1])


def test_what_users_of_scikit_learn_expect():
    counts = np.arange(300) % 3
    weighted, repeated = LinearCCA(2).fit(X, Y, sample_weight=counts), (v.repeat(counts, 0) for v in (X, Y))
    assert_allclose(weighted.correlations_, reference.correlations(*repeated)[:2], atol=1e-5)
    leading = [PCA(0.8).fit_transform(scale(v)) for v in (X, Y)]
    assert_allclose(LinearCCA(1, pca=0.8).fit(X, Y).correlations_, reference.correlations(*leading)[:1], atol=1e-5)
    assert fit(CCA(1, pca=0.8), (X, Y)).ranks == tuple(v.shape[1] for v in leading)
    by_fold = jaxcca.inference.cross_validate(CCA(1), (X, Y), folds=TimeSeriesSplit(3))
    expected = [LinearCCA().fit(X[a], Y[a]).score(X[b], Y[b]) for a, b in TimeSeriesSplit(3).split(X)]
    assert_allclose(by_fold[1], expected, atol=1e-4)
