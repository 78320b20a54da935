"""The truncated SVD, against a spectrum that is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca.stats.krylov import truncated_svd


@pytest.mark.parametrize("rank", [1200, 40])
def test_truncated_svd_of_a_slowly_falling_spectrum(rank):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(rows, rank)))[0] for rows in (1250, 1200))
    values = 0.995 ** np.arange(rank)
    matrix = (u * values @ v.T).astype(np.float32)
    left, found, right = truncated_svd(lambda b: matrix @ b, lambda b: matrix.T @ b, 1200, 20)
    assert_allclose(found, values[:20], atol=1e-4)
    assert_allclose(left.T @ matrix @ right, np.diag(values[:20]), atol=1e-4)
