"""The product of sparse rows with a dense matrix."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxcca.encoders import SparseRows

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]


@pytest.mark.parametrize("form", ["native", "portable"])
@pytest.mark.parametrize("seed", range(3))
def test_the_product_and_its_gradient_are_scipys(form, seed, monkeypatch):
    if form == "portable":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    rng = np.random.default_rng(seed)
    x = sparse.csr_array(
        (rng.normal(size=(9, 40)) * (rng.random((9, 40)) < 0.1 * rng.integers(3, size=(9, 1)))).astype("f")
    )
    table, change = rng.normal(size=(40, 3)).astype("f"), rng.normal(size=(9, 3)).astype("f")

    @jax.jit
    def product_and_gradient(rows, table, change):
        product, backward = jax.vjp(rows.times, table)
        return product, backward(change)[0]

    for rows in (SparseRows.of(x), SparseRows.for_training(x, 100, 41)):
        product, gradient = product_and_gradient(rows, table, change)
        assert_allclose(product, x @ table, atol=1e-5)
        assert_allclose(gradient, x.T @ change, atol=1e-5)
        assert_allclose(rows.folded(20), x[:, :20].toarray() + x[:, 20:].toarray(), atol=1e-6)
