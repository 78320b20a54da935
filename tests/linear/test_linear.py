import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca import CCA, PCCA, InputError, JaxccaWarning, fit
from tests import reference
from tests.reference import H

X, Y, Z = reference.views()


@pytest.mark.parametrize("trouble", ["none", "offset", "twins", "late twins", "late and tiny", "late and huge"])
def test_large_views_are_right_whether_or_not_float32_products_suffice(trouble):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 5000, 130))
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    expected, x = reference.correlations(x, y)[:3], x + 1.7e9 * (trouble == "offset")
    if trouble == "twins":
        x[:, 0] = x[:, 5] + 1e-4 * x[:, 0]
    elif trouble.startswith("late"):  # the first rows look harmless
        late = np.arange(5000) > 2000
        shared = 1e4 * late * rng.normal(size=5000)
        x[:, 0] = x[:, 0] + shared if trouble == "late twins" else x[:, 0] * late
        x[:, 5] += shared * (trouble == "late twins")
        expected = reference.correlations(x, y)[:3]
        x[:, 0] *= {"late twins": 1, "late and tiny": 1e-30, "late and huge": 1e30}[trouble]
    assert_allclose(jaxcca.fit(jaxcca.CCA(3), (x, y)).correlations, expected, atol=2e-6)


@pytest.mark.parametrize("unit", [1e-30, 1e-21, 1e-13, 1e16, 1e19, 1e60])
def test_large_views_are_right_in_any_units(unit):
    x, y = np.random.default_rng(0).normal(size=(2, 5000, 130))
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    fitted = jaxcca.fit(jaxcca.CCA(3), (x * np.resize([unit, 1], 130), y))
    assert_allclose(fitted.correlations, reference.correlations(x, y)[:3], atol=2e-6)


@pytest.mark.parametrize("form", [np.asarray, jax.numpy.asarray])
def test_components_that_share_nothing_are_still_white(form):
    x, y = H[:, [0, 1, 1, 2, 3]], np.c_[H[:, 0], H[:, 1] + H[:, 4], H[:, 5:8]]
    found = fit(CCA(3), (form(x), form(y)))
    assert_allclose(np.cov(found.transform(x).T), np.eye(3), atol=1e-6)
    assert_allclose(found.correlations, [0.5**0.5, 0, 0], atol=1e-7)
    assert_allclose(np.cov(found.transform(y, 1).T), np.eye(3), atol=1e-6)


def test_mmreg_matches_r(data_folder):
    table = pd.read_csv(data_folder / "mmreg" / "mmreg.csv")
    x, y = table.iloc[:, :3], table.iloc[:, 3:]
    published = [0.4640861, 0.1675092, 0.1039911]
    assert_allclose(fit(CCA(3), (x, y)).correlations, published, atol=1e-5, rtol=0)
    pure = jaxcca.linear.cca(x.to_numpy(), y.to_numpy(), 3)
    assert_allclose(pure.correlations, published, atol=1e-5, rtol=0)
    assert_allclose(pure.x_weights[:, 0], [1.2538339, -0.3513499, 1.2624204], atol=1e-4)


def fitted(x, y, z=None, k=2):
    return fit(CCA(k) if z is None else PCCA(k), (x, y), given=z).correlations


def pure(x, y, z=None, k=2):
    return (jaxcca.linear.cca(x, y, k) if z is None else jaxcca.linear.pcca(x, y, z, k)).correlations


@pytest.mark.tiny
@pytest.mark.parametrize("solve", [fitted, pure])
class TestNumbers:
    @pytest.mark.parametrize("seed", range(3))
    def test_reference(self, solve, seed):
        x, y, z = reference.views(seed=seed)
        assert_allclose(solve(x, y, k=5), reference.correlations(x, y), atol=1e-5)
        assert_allclose(solve(x, y, z, k=5), reference.correlations(x, y, z), atol=1e-5)

    def test_the_larger_correlation_comes_first(self, solve):
        y = np.c_[0.3 * H[:, 1] + 0.954 * H[:, 3], 0.9 * H[:, 2] + 0.436 * H[:, 4]]
        assert_allclose(solve(H[:, 1:3], y, k=1), [0.9], atol=1e-4)

    @pytest.mark.parametrize("z", [None, Z], ids=["cca", "pcca"])
    @pytest.mark.parametrize("extra", [X[:, 0], np.full(300, 0.1), X[:, 0] - X[:, 1]], ids=["copy", "constant", "sum"])
    def test_a_redundant_column(self, solve, extra, z):
        assert_allclose(solve(np.c_[X, extra], Y, z), reference.correlations(X, Y, z)[:2], atol=1e-5)

    def test_a_large_offset(self, solve):
        x, y, _ = reference.views(100_000)
        shifted = ((v + 10_000).astype(np.float32) for v in (x, y))
        assert_allclose(solve(*shifted), reference.correlations(x, y)[:2], atol=1e-4)

    @pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e6, 1e30])
    def test_the_scale_of_a_column(self, solve, scale):
        assert_allclose(solve(X * [scale, 1, 1, 1, 1, 1], Y), reference.correlations(X, Y)[:2], atol=1e-5)

    def test_signal_in_the_difference_of_near_copies(self, solve):
        common, signal, a, b = np.random.default_rng(0).normal(size=(4, 2000))
        x, y = np.c_[common, common + 1.414e-3 * signal], np.c_[signal + 0.5 * a, b]
        assert np.corrcoef(x.T)[0, 1] > 0.9999989
        assert_allclose(solve(x, y), reference.correlations(x, y), atol=1e-3)

    def test_z_of_mixed_scales(self, solve):
        assert_allclose(solve(X, Y, Z * [1e-6, 1, 1e6]), reference.correlations(X, Y, Z)[:2], atol=1e-5)

    def test_a_column_that_z_determines(self, solve):
        x = np.c_[X, Z @ [1, 2, 3]]
        assert_allclose(solve(x, np.c_[Y, x[:, -1]], Z), reference.correlations(X, Y, Z)[:2], atol=1e-5)


def test_float64_detail_is_kept():
    times = 1.7e9 + np.arange(300.0)
    x, y = np.c_[times, X[:, 0]], np.c_[times - 1.7e9 + 30 * Y[:, 0], Y[:, 1]]
    result = fit(CCA(2), (x, y))
    assert_allclose(result.correlations, reference.correlations(x, y), atol=1e-5)
    assert_allclose(result.transform(x).std(0, ddof=1), 1, atol=1e-4)


def test_the_rank_is_reported_and_limits_the_components():
    x = np.c_[X[:, :2], X[:, 0], np.ones(300)]
    assert fit(CCA(2), (x, Y)).ranks == (2, 5)
    with pytest.raises(InputError, match="n_components <= 2"):
        fit(CCA(3), (x, Y))


@pytest.mark.parametrize("seed", range(3))
def test_signs_and_order_do_not_depend_on_the_order_of_rows(seed):
    order = np.random.default_rng(seed).permutation(300)
    assert_allclose(fit(CCA(5), (X[order], Y[order])).transform(X), fit(CCA(5), (X, Y)).transform(X), atol=1e-3)


def test_forced_correlations_warn_and_a_ridge_is_the_remedy():
    x, y, _ = reference.views(21, (15, 6, 1))
    with pytest.warns(JaxccaWarning, match="forced.*ridge"):
        assert fit(CCA(2, ridge=0.0), (x, y)).correlations[0] > 0.9999
    assert fit(CCA(2, ridge=0.5), (x, y)).correlations[0] < 0.999


def test_prediction_with_all_components_is_least_squares():
    assert_allclose(fit(CCA(5), (X, Y)).predict(X), Y - reference.residuals(Y, X), atol=1e-4)
    assert_allclose(fit(CCA(5), (X, Y)).predict(Y, view=1), X - reference.residuals(X, Y), atol=1e-4)
    partial = fit(PCCA(5), (X, Y), given=Z)
    assert_allclose(partial.predict(X, given=Z), Y - reference.residuals(Y, np.c_[X, Z]), atol=1e-4)


def ridge_scores(x, y, x_ridge, y_ridge, count):
    """Unit-variance scores of x from the generalised eigenproblem."""
    x, y = x - x.mean(0), y - y.mean(0)
    xx, yy, xy = x.T @ x + np.diag(x_ridge) * (len(x) - 1), y.T @ y + np.diag(y_ridge) * (len(x) - 1), x.T @ y
    scores = x @ scipy.linalg.eigh(xy @ np.linalg.solve(yy, xy.T), xx)[1][:, ::-1][:, :count]
    return scores / scores.std(0, ddof=1)


def assert_same_components(found, expected, tolerance):
    assert_allclose(np.abs(found.T @ expected).max(1) / (len(found) - 1), 1, atol=tolerance)


@pytest.mark.parametrize("ridge", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("rows", [300, 20])
def test_ridge_solves_the_generalised_eigenproblem(ridge, rows):
    x, y, _ = reference.views(rows, (30, 5, 1))
    expected = ridge_scores(x, y, ridge * x.var(0, ddof=1), ridge * y.var(0, ddof=1), 2)
    assert_same_components(fit(CCA(2, ridge=ridge), (x, y)).transform(x), expected, 1e-3)


@pytest.mark.parametrize("columns", [40, 1300], ids=["exact", "lanczos"])
@pytest.mark.parametrize("partial", [False, True])
def test_sparse_views_match_the_dense_reference(columns, partial):
    *dense, z = reference.views(2000, (columns, columns, 2))
    x, y = (np.where(v > 4, v, 0) for v in dense)
    result = fit(
        (PCCA if partial else CCA)(2, ridge=0.5), (sparse.csr_array(x), sparse.coo_matrix(y)), z if partial else None
    )
    rx, ry = (reference.residuals(v, z) if partial else v for v in (x, y))
    expected = ridge_scores(rx, ry, *(np.full(columns, 0.5 * v.var(0, ddof=1).mean()) for v in (rx, ry)), 2)
    assert_same_components(result.transform(sparse.csr_array(x), given=z if partial else None), expected, 1e-4)


def test_sparse_beside_dense_with_no_ridge():
    x = sparse.csr_array(np.c_[X * [1e-6, 1e6, 1, 1, 1, 1], X[:, 2], np.zeros(300), np.full(300, 0.1)])
    assert_allclose(fit(CCA(3, ridge=0), (x, Y + 1e9)).correlations, reference.correlations(X, Y)[:3], atol=1e-4)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("gap", [None, 0, 1e-6, 1e-5, 1e-4, 1e-3])
def test_gradient_of_the_correlations_however_close_they_are(gap):
    x, y = (X, Y) if gap is None else (H[:, 1:5], H[:, 1:5] + H[:, 5:9] * (1 + gap * np.arange(4)))
    count, direction = y.shape[1], np.random.default_rng(0).normal(size=x.shape)
    gradient = jax.grad(lambda x: jaxcca.linear.cca(x, y, count).correlations.sum())(x)
    expected = reference.finite_difference(lambda x: reference.correlations(x, y).sum(), x, direction)
    assert_allclose((gradient * direction).sum(), expected, rtol=2e-3)


@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_components_beyond_the_rank_are_zero_and_last_with_bounded_gradients(ridge):
    def solve(x, count):
        return jaxcca.linear.cca(jax.numpy.hstack([x, x[:, :1] - x[:, 1:], 0 * x[:, :1]]), Y, count, ridge)

    found, real = solve(X[:, :2], 4), solve(X[:, :2], 2)
    for ours, expected in zip(found[:3], real[:3], strict=True):
        assert_allclose(ours, np.concatenate([expected, 0 * expected], -1), atol=1e-5)

    def gradient(count):
        return jax.grad(lambda x: sum(part.sum() for part in solve(x, count)[:3]))(X[:, :2].astype(float))

    with jax.enable_x64(True):  # float32 rounds differently in programs of other shapes
        assert_allclose(gradient(4), gradient(2), atol=1e-5)


def test_vmap_over_ridges_and_lowering():
    ridges = np.array([0.0, 0.1, 10.0], np.float32)
    sweep = jax.jit(jax.vmap(lambda ridge: jaxcca.linear.pcca(X, Y, Z, 2, ridge).correlations))
    assert_allclose(sweep(ridges), [fit(PCCA(2, ridge=r), (X, Y), Z).correlations for r in ridges], atol=1e-5)
    module = jax.export.export(sweep, platforms=["cuda", "tpu"])(ridges).mlir_module()
    products = [line for line in module.splitlines() if "dot_general" in line and "precision" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
