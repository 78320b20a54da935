"""The pure functions give the numbers that fit gives, and can be differentiated and mapped."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, PCCA, fit
from tests import reference
from tests.reference import H

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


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
