"""The iterative solver, against generalised eigenproblems in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy import sparse

import jaxcca
from jaxcca import CCA, GCCA, PCCA, PLS, fit
from jaxcca._core import platforms
from jaxcca._core.batch import Batch
from jaxcca.caption import projections
from jaxcca.encoders import SparseRows
from jaxcca.linear import _lanczos, _spectral, _wide, diagonal_cca, iterative_cca
from jaxcca.linear._spectral import standardizes


def scaled_residuals(x, z, weights, standardize):
    """Rows whose plain products are the covariances that a ridge is added to, and each column's factor."""
    standardize &= not sparse.issparse(x)
    x = x.toarray().astype(float) if sparse.issparse(x) else np.asarray(x, float)
    roots = np.sqrt(np.ones(len(x)) if weights is None else weights)[:, None]
    basis = roots * np.column_stack([np.ones(len(x)), *([] if z is None else [z])])
    rest = roots * x - basis @ np.linalg.lstsq(basis, roots * x)[0]
    squares = np.square(rest).sum(0)
    factors = 1 / np.sqrt(np.where(squares > 1e-20, squares, np.inf) if standardize else squares.mean())
    return rest * factors


def exact_scores(views, count, ridges, z=None, weights=None, links=None, standardize=True):
    rests = [scaled_residuals(x, z, weights, standardize) for x in views]
    whites = []
    for x, ridge in zip(rests, ridges, strict=True):
        u, s, _ = np.linalg.svd(x, full_matrices=False)
        whites.append((u * (s if ridge == np.inf else s / np.sqrt(s**2 + ridge + 1e-300)))[:, s > 1e-7 * s[0]])
    links = 1 - np.eye(len(views)) if links is None else links
    matrix = np.block([[links[i][j] * f.T @ g for j, g in enumerate(whites)] for i, f in enumerate(whites)])
    vectors = scipy.linalg.eigh(matrix)[1][:, ::-1][:, :count]
    parts = np.split(vectors, np.cumsum([f.shape[1] for f in whites])[:-1])
    scores = [f @ part for f, part in zip(whites, parts, strict=True)]
    return [f / np.linalg.norm(f, axis=0) for f in scores]


def exact(views, count, ridges, **options):
    scores = exact_scores(views, count, ridges, **options)
    return np.mean([(f * g).sum(0) for i, f in enumerate(scores) for g in scores[:i]], 0)


def planted(rng, rows, widths, strengths, condition=1.0, thin=(), z=None):
    """A `thin` view is sparse. The others have singular values that span `condition`, and offsets."""
    signal, views = rng.normal(size=(rows, len(strengths))), []
    for view, width in enumerate(widths):
        x = rng.normal(size=(rows, width))
        x[:, -len(strengths) :] += signal * strengths
        axes = np.linalg.qr(rng.normal(size=(width, width)))[0]
        x = x * np.geomspace(1, 1 / condition, width) @ axes
        x += 0 if z is None else z @ rng.normal(size=(z.shape[1], width)) * x.std()
        if view in thin:
            views.append(sparse.csr_array(x * (x > x.std()) * rng.lognormal(size=width)))
        else:
            views.append(x * rng.lognormal(sigma=3, size=width) + rng.normal(size=width) * 100)
    return views


def assert_exact_on_a_random_problem(seed):
    """The signal lies in the directions of least variance, and two correlations are close."""
    rng = np.random.default_rng(seed)
    rows, widths = rng.choice([150, 600]), rng.integers(6, 260, rng.choice([2, 2, 3]))
    z = rng.normal(size=(rows, 3)) + 5 if rng.random() < 0.5 else None
    weights = rng.uniform(0.5, 3, rows) if rng.random() < 0.3 else None
    thin = np.flatnonzero(rng.random(len(widths)) < 0.4)
    views = planted(rng, rows, widths, [3, 2.99, 1], rng.choice([1, 30, 3000]), thin, z)
    may_lack = widths.sum() < rows / 2
    ridges = [float(rng.choice([0.0] * 3 * int(may_lack) + [1e-5, 1e-3, 0.01, 0.3, 5, np.inf])) for _ in widths]
    found = iterative_cca(views, 4, ridges, given=z, weights=weights)
    assert found.converged
    np.testing.assert_allclose(found.correlations, exact(views, 4, ridges, z=z, weights=weights), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_the_exact_solution(seed):
    assert_exact_on_a_random_problem(seed)


def test_no_ridge_finds_a_signal_in_the_difference_of_two_columns():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 2000, 60))
    x[:, 1] = x[:, 0] + 1e-4 * (y[:, 0] + 0.3 * rng.normal(size=2000))
    x[:, 2], x[:, 3] = x[:, 4] + x[:, 5], 7.0
    fitted = fit(CCA(2, ridge=0.0), (sparse.csr_array(x), y))
    np.testing.assert_allclose(fitted.correlations, exact((x, y), 2, [0, 0]), atol=1e-4)
    assert fitted.correlations[0] > 0.95
    assert not fitted.weights(0)[3].any()


def test_it_says_when_it_has_not_converged(monkeypatch):
    views = planted(np.random.default_rng(0), 300, (60, 80), [1], thin=[0, 1])
    assert not iterative_cca(views, 3, 1.0, max_passes=3).converged
    monkeypatch.setattr(_wide, "_TOLERANCE", 1e-12)
    with pytest.raises(jaxcca.InputError, match="had not converged after 1,001 passes"):
        fit(CCA(3, ridge=1.0), views)


@pytest.mark.parametrize(
    ("model", "ridges", "links"),
    [
        (PCCA(3, ridge=(0.5, 2.0), splines=()), [0.5, 2], None),
        (PLS(3, splines=()), [np.inf] * 2, None),
        (PLS(3, standardize=False, splines=()), [np.inf] * 2, None),
        (GCCA(3, ridge=0.5, form="pairwise", splines=()), [0.5] * 3, None),
        (GCCA(3, ridge=0.5, splines=()), [0.5] * 3, np.ones((3, 3))),
    ],
)
def test_a_model_of_a_sparse_and_a_dense_view(model, ridges, links):
    rng = np.random.default_rng(1)
    z, weights = rng.normal(size=(500, 2)) + 3, rng.integers(1, 4, 500).astype(float)
    views = planted(rng, 500, (90, 40, 30)[: len(ridges)], [4, 3, 2], thin=[0], z=z)
    fitted = fit(model, views, z, sample_weight=weights)
    expected = exact(views, 3, ridges, z=z, weights=weights, links=links, standardize=standardizes(model))
    np.testing.assert_allclose(fitted.correlations, expected, atol=1e-4)

    scores, roots = fitted.transform(views[0], 0, z), np.sqrt(weights)[:, None]
    np.testing.assert_allclose(np.cov(scores.T, fweights=weights).diagonal(), 1, atol=1e-3)
    np.testing.assert_allclose((scores * roots**2).T @ np.c_[z, np.ones(500)] / 500, 0, atol=1e-3)
    for given, predictors in ((z, np.c_[scores, z]), (None, fitted.transform(views[0], raw=True))):
        predictors = np.c_[predictors, np.ones(500)]
        expected = predictors @ np.linalg.lstsq(roots * predictors, roots * views[1])[0]
        errors = (fitted.predict(views[0], 0, given, to=1) - expected) / views[1].std(0)
        assert abs(errors).max() < 1e-3


@pytest.mark.parametrize("model", [CCA(3, ridge=0.5), PLS(3), PLS(3, standardize=False)])
@pytest.mark.parametrize("rows", [60, 400])
def test_dense_views_give_one_result_by_either_way(model, rows, monkeypatch):
    views = planted(np.random.default_rng(2), rows, (80, 50), [9, 6, 4])
    views = [x / x.std(0) * np.linspace(1, 2, x.shape[1]) for x in views]
    by_moments = fit(model, views)
    expected = exact(views, 3, model.ridges(2), standardize=standardizes(model))
    np.testing.assert_allclose(by_moments.correlations, expected, atol=1e-6)
    monkeypatch.setattr(_spectral, "affordable_passes", lambda *_: 500)
    by_passes = fit(model, views)
    assert (by_moments.ranks is None, by_passes.ranks is None) == (False, True)
    np.testing.assert_allclose(by_passes.correlations, expected, atol=1e-4)
    for ours, theirs in zip(*(f.diagnostics.structure[:4] for f in (by_passes, by_moments)), strict=True):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), ours, theirs)
    np.testing.assert_allclose(by_passes.transform(views[1], 1), by_moments.transform(views[1], 1), atol=1e-2)
    assert "in 5 folds" in str(by_passes.summary())

    monkeypatch.setattr(_spectral, "affordable_passes", lambda *_: 2)
    monkeypatch.setattr(_wide, "_TOLERANCE", 1e-12)
    assert fit(model, views).ranks == by_moments.ranks  # too few passes, so the moments serve after all


def test_inference_keeps_the_units_of_an_unstandardised_pls():
    """The shared columns are in such small units that only standardising finds them."""
    rng = np.random.default_rng(8)
    x, y = rng.normal(size=(2, 200, 6))
    y[:, 0] = x[:, 0] + 0.3 * y[:, 0]
    views = x * [1e-3, 1, 1, 1, 1, 1], y * [1e-3, 1, 1, 1, 1, 1]
    for standardize in (True, False):
        model = PLS(2, standardize=standardize)
        assert (jaxcca.inference.permutation_test(model, views).table["p"].iloc[0] < 0.01) == standardize
        assert (jaxcca.inference.cross_validate(model, views)[1].mean() > 0.5) == standardize


def test_there_is_no_limit_on_columns():
    rng = np.random.default_rng(3)
    kinds = rng.integers(0, 3, 1500)

    def counts(width):
        columns = rng.integers(0, width, (1500, 40))
        columns[:, :8] = 50 * kinds[:, None] + rng.integers(0, 50, (1500, 8))
        return sparse.csr_array(
            (np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, 40)), (1500, width)
        )

    x, y = counts(30_000), counts(60_000)
    fitted = fit(CCA(2), (x[:1000], y[:1000]))
    f, g = fitted.transform(x[1000:]), fitted.transform(y[1000:], 1)
    assert np.corrcoef(f.T, g.T).diagonal(2).min() > 0.95
    with pytest.raises(jaxcca.InputError, match="needs a ridge"):
        fit(CCA(2, ridge=0.0), (x, y))


def test_held_out_rows_choose_the_ridges():
    """The signal lies in directions of little variance, which the default ridge would hide."""
    rng = np.random.default_rng(4)
    views = [sparse.csr_array(x / x.std(0)) for x in planted(rng, 3000, (110, 110), [3], condition=30)]
    seen, new = [x[:2000] for x in views], [x[2000:] for x in views]

    def held_out(fitted):
        return np.corrcoef(fitted.transform(new[0]).T, fitted.transform(new[1], 1).T)[0, 1]

    chosen = fit(CCA(1), seen)
    assert held_out(chosen) > held_out(fit(CCA(1, ridge=0.11), seen)) + 0.1
    assert f"chose ridge={chosen.model.ridge}" in str(chosen.summary())
    np.testing.assert_allclose(fit(CCA(1, ridge=chosen.model.ridge), seen).correlations, chosen.correlations)


@pytest.mark.tiny
def test_it_works_under_jit_and_vmap():
    rng = np.random.default_rng(5)
    z = rng.normal(size=(200, 2))
    x, y = planted(rng, 200, (70, 30), [4, 2], thin=[0], z=z)
    y, weights = (y - y.mean(0)) / y.std(0), rng.uniform(1, 2, (2, 200))

    def solve(x, y, weights):
        return iterative_cca((x, y), 2, (0.5, 0.0), given=jnp.asarray(z), weights=weights)

    found = jax.jit(jax.vmap(solve, (None, None, 0)))(SparseRows.of(x.astype(np.float32)), y, weights)
    assert found.converged.all()
    for rho, own in zip(found.correlations, weights, strict=True):
        np.testing.assert_allclose(rho, exact((x, y), 2, (0.5, 0), z=z, weights=own), atol=1e-4)


@pytest.mark.tiny
def test_an_accelerator_gives_the_hosts_result(monkeypatch):
    monkeypatch.setattr("jaxcca._core.devices.SMALL_TABLE", 1)
    monkeypatch.setattr("jaxcca.linear._products._DEVICE_NUMBERS", 6000)
    rng = np.random.default_rng(6)
    z = rng.normal(size=(300, 1))
    views, model = planted(rng, 300, (70, 30), [4, 2], thin=[0], z=z), PCCA(2, ridge=0.5, splines=())
    expected = fit(model, views, z)
    with platforms.assumed(platforms.GPU._replace(options={})):
        assert isinstance(
            _wide.Problem.of(Batch(tuple(views)), [1, 1]).solve(1, [1.0, 1.0], tolerance=0.1).values,
            jax.Array,
        )
        found = fit(model, views, z)
    np.testing.assert_allclose(found.transform(views[0], 0, z), expected.transform(views[0], 0, z), atol=1e-3)


def test_many_components_of_sparse_views_are_exact_by_either_way(monkeypatch):
    rng = np.random.default_rng(9)
    z, weights = rng.normal(size=(400, 2)), rng.uniform(1, 2, 400)
    views, model = planted(rng, 400, (90, 150), [9, 6, 4], thin=[0, 1], z=z), PCCA(40, ridge=0.5, splines=())
    expected, solve = exact(views, 40, [0.5, 0.5], z=z, weights=weights), _lanczos.solve
    np.testing.assert_allclose(fit(model, views, z, sample_weight=weights).correlations, expected, atol=1e-4)
    monkeypatch.setattr(_lanczos, "solve", lambda *arguments: (None, solve(*arguments)[1] + 1))  # as if unconverged
    np.testing.assert_allclose(fit(model, views, z, sample_weight=weights).correlations, expected, atol=1e-3)


def test_the_captioners_projections_agree_by_either_way(monkeypatch):
    x, y = planted(np.random.default_rng(7), 400, (60, 150), [9, 6, 4], thin=[0, 1])
    by_passes = projections.ridge_cca(x, y, 3, 0.2), diagonal_cca(x, y, 3)
    monkeypatch.setattr(_lanczos, "FEW_COMPONENTS", 0)
    by_lanczos = projections.ridge_cca(x, y, 3, 0.2), diagonal_cca(x, y, 3)

    def unit_product(u, _, v):
        product = getattr(u, "weights", u) @ v.T
        return product / np.linalg.norm(product)

    for ours, theirs in zip(by_passes, by_lanczos, strict=True):
        assert np.linalg.norm(unit_product(*ours) - unit_product(*theirs)) < 0.01
    np.testing.assert_allclose(by_passes[1][1], by_lanczos[1][1], rtol=1e-4)
