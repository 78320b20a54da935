"""The sparse models select the columns that matter."""

import numpy as np
import pytest

from jaxcca import PLS, SGCCA, InputError, SparseCCA, fit
from tests import reference
from tests.reference import assert_same_columns

X, Y, Z = reference.views()


@pytest.mark.parametrize("seed", range(3))
def test_sparse_cca_recovers_a_planted_support(seed):
    rng = np.random.default_rng(seed)
    signal, x, y = rng.normal(size=(150, 2)), rng.normal(size=(150, 200)), rng.normal(size=(150, 200))
    for view in (x, y):
        view[:, :12] += np.repeat(signal * [2.5, 1.5], 6, axis=1)
    fitted = fit(SparseCCA(2, bound=2.3 / 200**0.5), (x, y))
    for view in (0, 1):
        assert [list(np.flatnonzero(w)) for w in fitted.weights(view).T] == [list(range(6)), list(range(6, 12))]


def test_sparse_cca_with_no_bound_is_pls():
    assert_same_columns(fit(SparseCCA(3, bound=1.0), (X, Y)).transform(X), fit(PLS(3), (X, Y)).transform(X))


def test_sgcca_refuses_more_components_than_columns_before_it_iterates(monkeypatch):
    monkeypatch.delattr("jaxcca.linear.sparse_generalized._ascend")
    with pytest.raises(InputError, match="view 1 has no more to share after 5; use n_components <= 5"):
        fit(SGCCA(300), (X, Y))


def test_sgcca_refuses_more_components_than_the_rank():
    with pytest.raises(InputError, match="view 0 has no more to share after 2; use n_components <= 2"):
        fit(SGCCA(3), (X[:, [0, 1, 0]], Y))
