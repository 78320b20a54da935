"""The projections of inputs and phrases, against dense linear algebra."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca.caption.projections import ridge_cca
from tests import reference

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize("columns", [30, 1400], ids=["exact", "lanczos"])
def test_figure_one_matches_the_dense_svd(columns):
    x, y = ((v > 3).astype(float) for v in reference.views(500, (columns, 50, 1))[:2])
    x[:, 0] = 0
    a, values, b = jaxcca.linear.diagonal_cca(sparse.csr_array(x), sparse.csr_array(y), 3)
    dx, dy = (np.maximum(v.sum(0), 1) ** -0.5 for v in (x, y))
    u, expected, vt = np.linalg.svd(dx[:, None] * (x.T @ y) * dy, full_matrices=False)
    assert_allclose(values, expected[:3], rtol=1e-4)
    assert_allclose(a @ b.T, (dx[:, None] * u[:, :3]) @ (vt[:3] * dy), atol=1e-5)


def test_figure_one_needs_no_dense_matrix():
    rng = np.random.default_rng(0)
    x, y = (sparse.random_array((2000, d), density=20 / d, rng=rng) for d in (20_000, 30_000))
    tracemalloc.start()
    jaxcca.linear.diagonal_cca(x, y, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 20_000 * 30_000 / 4


def test_dense_inputs_get_the_projections_that_sparse_ones_do():
    x, y = reference.views(400, (60, 90, 1))[:2]
    x, y = (x - x.mean(0)) / x.std(0, ddof=1), sparse.csr_array((y > y.mean(0)).astype(np.float32))
    found = [ridge_cca(rows, y, 40, 0.1) for rows in (x, sparse.csr_array(x))]
    assert_allclose(found[0][1], found[1][1], rtol=0.01)
    products = [project.weights[:, :5] @ v[:, :5].T for project, _, v in found]
    assert_allclose(*products, atol=0.02 * abs(products[1]).max())
