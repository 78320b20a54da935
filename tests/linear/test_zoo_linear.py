"""Each closed-form model does its own job, and agrees with a peer or a reference."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.cross_decomposition import PLSSVD

import jaxcca
from jaxcca import CCA, GCCA, KCCA, NCCA, PCCA, PLS, PPCCA, InputError, JaxccaWarning, SparseCCA, fit
from jaxcca.linear import probabilistic
from jaxcca.linear.probabilistic import _variational
from tests import reference
from tests.reference import assert_same_columns

X, Y, Z = reference.views()
THREE = X, Y, Z + 0.3 * X[:, :3]


def standard(x):
    return (x - x.mean(0)) / x.std(0, ddof=1)


def held_out(fitted, x, y):
    return np.asarray(jaxcca.stats.correlation(fitted.transform(x), fitted.transform(y, 1)))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_pls_matches_scikit_learn(form):
    x, y = standard(X), standard(Y)
    ours, (f, g) = fit(PLS(3), (form(x), form(y))), PLSSVD(3).fit_transform(X, Y)
    assert_same_columns(ours.transform(x), f)
    assert_same_columns(ours.transform(y, 1), g)


@pytest.mark.parametrize("form", ["shared", "pairwise"])
def test_gcca_of_two_views_is_cca(form):
    assert_allclose(fit(GCCA(4, form=form), (X, Y)).correlations, reference.correlations(X, Y)[:4], atol=1e-6)


@pytest.mark.parametrize(("ridge", "weights"), [(0.0, (1, 1, 1)), (0.3, (1, 4, 0.5))])
def test_pairwise_gcca_solves_the_generalised_eigenproblem(ridge, weights):
    views, owner = [standard(v) for v in THREE], np.repeat(range(3), [6, 5, 3])
    joint, same, root = np.cov(np.hstack(views).T), owner[:, None] == owner, np.sqrt(weights)[owner]
    vectors = scipy.linalg.eigh(joint * ~same * np.outer(root, root), joint * same + ridge * np.eye(14))[1][:, -2:]
    ours = fit(GCCA(2, ridge, "pairwise", weights), THREE)
    pure = jaxcca.linear.gcca(views, 2, ridge)
    for i, view in enumerate(views):
        assert_same_columns(ours.transform(THREE[i], i), view @ vectors[owner == i])
        if not ridge:
            assert_same_columns(view @ np.asarray(pure[i]), view @ vectors[owner == i])


@pytest.mark.parametrize(("ridge", "share"), [(0.0, 0.0), (0.2, 0.0), (0.0, 0.3)])
def test_shared_gcca_matches_the_sum_of_projections(ridge, share):
    present, weights = np.random.default_rng(0).random((3, 300)) >= share, np.array([1, 3, 0.5])
    filled = [np.where(has[:, None], (v - v[has].mean(0)), 0) for v, has in zip(THREE, present, strict=True)]
    filled = [standard(v) for v in filled]
    solvers = [np.linalg.solve(v.T @ v + ridge * 299 * np.eye(v.shape[1]), v.T) for v in filled]
    total = sum(w * v @ solver for w, v, solver in zip(weights, filled, solvers, strict=True))
    target = scipy.linalg.eigh(total, np.diag(np.maximum(weights @ present, 1e-9)))[1][:, -2:]
    gappy = [np.where(has[:, None], v, np.nan) for v, has in zip(THREE, present, strict=True)]
    ours = fit(GCCA(2, ridge, weights=tuple(weights)), gappy)
    for i, has in enumerate(present):
        scores = ours.transform(THREE[i][has], i)
        assert_same_columns(scores, (filled[i] @ solvers[i] @ target)[has])
        assert_allclose(scores.std(0, ddof=1), 1, atol=1e-5)


def test_many_views_predict_a_named_view():
    fitted = fit(GCCA(3), THREE)
    assert_allclose(fitted.predict(THREE[2], 2, to=1), Y - reference.residuals(Y, THREE[2]), atol=1e-6)
    with pytest.raises(InputError, match="to=None"):
        fitted.predict(X)


def test_missing_rows_must_be_whole_and_leave_the_views_linked():
    x, y = X.copy(), Y.copy()
    x[:150], y[150:] = np.nan, np.nan
    with pytest.raises(InputError, match="view 1 is not linked"):
        fit(GCCA(2), (x, y))
    x[200, 3] = np.nan
    with pytest.raises(InputError, match="view 0 holds NaN in row 200, column 3"):
        fit(GCCA(2), (x, Y))


def test_gcca_of_text_with_missing_sentences():
    source, target = reference.corpus(500)
    third = [None if i % 3 else sentence[::-1] for i, sentence in enumerate(source)]
    fitted = fit(GCCA(30), (source, target, third))
    queries, answers = reference.corpus(50, seed=1)
    ranks = jaxcca.retrieval.ranks(fitted.embed([q[::-1] for q in queries], 2), fitted.embed(answers, 1))
    assert jaxcca.metrics.recall_at_k(ranks) > 0.9


def circle(rows, seed):
    """y is x's angle doubled, so that no linear function of the one correlates with the other."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, rows)
    return [np.c_[np.cos(k * angle), np.sin(k * angle)] + 0.05 * rng.normal(size=(rows, 2)) for k in (1, 2)]


@pytest.mark.parametrize(
    "model", [NCCA(2), KCCA(2, landmarks=None), KCCA(2, landmarks=40)], ids=["ncca", "kcca", "nyström"]
)
def test_a_circular_dependence_that_cca_misses(model):
    assert np.abs(held_out(fit(CCA(2), circle(1000, 0)), *circle(1000, 1))).max() < 0.15
    assert held_out(fit(model, circle(1000, 0)), *circle(1000, 1)).min() > 0.95


@pytest.mark.parametrize(
    "model", [NCCA(3), NCCA(3, neighbours=20, kernel="local"), NCCA.published(3)], ids=["global", "local", "published"]
)
def test_ncca_spans_the_singular_vectors_of_the_dense_product(model):
    kernels = []
    for view in (X, Y) if model.like_authors else map(standard, (X, Y)):
        distances = np.square(view[:, None] - view).sum(-1)
        near = distances <= np.sort(distances)[:, 19:20]
        scale = (
            (distances * near).sum(1, keepdims=True) / 20 if model.kernel == "local" else 2 * 0.5**2 * view.var(0).sum()
        )
        weights = np.exp(-distances / scale) * near
        kernels.append(weights / weights.sum(1, keepdims=True))
    product, centre, factors = kernels[0] @ kernels[1].T, np.eye(300) - 1 / 300, np.ones((300, 1))
    for _ in range(15 * model.like_authors):
        product /= product.sum(0)
        product, factors = product / product.sum(1, keepdims=True), factors * product.sum(1, keepdims=True)
    expected = factors * np.linalg.svd(centre @ product @ centre)[0][:, :3]  # a row's own weights sum to 1
    assert_allclose(reference.correlations(fit(model, (X, Y)).transform(X), expected), 1, atol=1e-3)


def test_ncca_needs_no_square_matrix():
    tracemalloc.start()
    fit(NCCA(2, neighbours=10), circle(10_000, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 10_000**2 / 2


def test_exact_kernel_cca_spans_the_dual_solution():
    centre, smoothers = np.eye(300) - 1 / 300, []
    for view in map(standard, (X, Y)):
        distances = np.square(view[:, None] - view).sum(-1)
        kernel = centre @ np.exp(-distances / np.median(distances[distances > 0])) @ centre
        smoothers.append(kernel @ np.linalg.inv(kernel + 299 * 0.01 * np.eye(300)))
    values, vectors = np.linalg.eig(smoothers[0] @ smoothers[1])
    expected = vectors[:, np.argsort(-values.real)[:3]].real
    assert_allclose(reference.correlations(fit(KCCA(3, 0.01), (X, Y)).transform(X), expected), 1, atol=1e-4)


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


def test_maximum_likelihood_ppcca_reproduces_the_conditional_covariance():
    fitted = fit(PPCCA(5), (X, Y), Z)
    assert_same_columns(fitted.transform(X, given=Z), fit(PCCA(5), (X, Y), Z).transform(X, given=Z))
    (wx, factor), (wy, _) = ((part["loadings"], part["posterior"]) for part in fitted.params.values())
    x, y = reference.residuals(X, Z), reference.residuals(Y, Z)
    assert_allclose(wx @ wy.T, x.T @ y / 299, atol=1e-5)
    assert_allclose(fitted.transform(X, given=Z) * factor, x @ np.linalg.solve(np.cov(x.T), wx), atol=1e-5)


def latent(count, seed, rows=500):
    rng = np.random.default_rng(seed)
    t, z = rng.normal(size=(rows, count)), rng.normal(size=(rows, 3))
    mixed = [np.c_[0.5 * t, 2 * z, rng.normal(size=(rows, w))] for w in (12, 10)]
    return [
        np.c_[m[:, : count + 3] @ rng.normal(size=(count + 3, w)) + m[:, count + 3 :]] @ rng.normal(size=(w, w))
        for m, w in zip(mixed, (12, 10), strict=True)
    ], z


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [1, 2, 4])
def test_bayesian_ppcca_finds_the_number_of_components(count, seed):
    fitted = fit(PPCCA(9, bayesian=True), *latent(count, seed))
    assert len(fitted.correlations) == count
    assert_allclose(fitted.summary().pairs.iloc[0], fitted.correlations, atol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_authors_bayesian_ppcca_finds_the_number_of_components(count):
    (x, y), z = latent(count, 0, 2000)
    fitted = fit(PPCCA.published(9), (np.c_[x, np.ones(2000)], y), z)
    assert_allclose(fitted.correlations, reference.correlations(x, y, z)[:count], atol=0.01)


def test_the_authors_posterior_is_where_their_updates_on_the_rows_stand_still(monkeypatch):
    monkeypatch.setattr(probabilistic, "_TOLERANCE", 1e-8)
    views, z, n = [standard(own) for own in (X, Y)], standard(Z), 299
    weights = [fit(PCCA(2), views, z).weights(view) for view in (0, 1)]
    spans = np.split(np.arange(14), [6, 11])
    found = probabilistic._posteriors(np.cov(np.hstack([*views, z]).T), spans, weights, np.array([0.8, 0.6]), n)
    square = np.eye(5) * n
    for _ in range(200):  # the variances of t and of W depend on each other
        rows = [[np.linalg.inv(np.diag(v.alpha) + own * square) for own in v.noise.diagonal()] for v in found]
        both = sum(
            v.w.T @ v.noise @ v.w + np.tensordot(v.noise.diagonal(), r, 1) for v, r in zip(found, rows, strict=True)
        )
        spread = np.linalg.inv(np.eye(2) + both[3:, 3:])
        t = (sum(x @ v.noise @ v.w[:, 3:] for x, v in zip(views, found, strict=True)) - z @ both[:3, 3:]) @ spread
        square = np.c_[z, t].T @ np.c_[z, t] + scipy.linalg.block_diag(np.zeros((3, 3)), n * spread)
    for x, (w, noise, alpha, *_), each in zip(views, found, rows, strict=True):
        cross = x.T @ np.c_[z, t]
        others = noise @ w - noise.diagonal()[:, None] * w
        assert_allclose(np.einsum("ij,ijk->ik", noise @ cross - others @ square, each), w, atol=1e-3)
        assert_allclose(len(w) / np.diag(w.T @ w + sum(each)), alpha, rtol=1e-2)
        rest = x.T @ x - w @ cross.T - cross @ w.T + w @ square @ w.T + np.diag([np.sum(own * square) for own in each])
        assert_allclose(rest / (n + len(w)), np.linalg.inv(noise), atol=1e-3)


def test_bayesian_ppcca_says_so_when_nothing_is_shared():
    with pytest.raises(InputError, match="no component beyond chance"):
        fit(PPCCA(9, bayesian=True), *latent(0, 0))


def test_the_diagonal_updates_equal_variational_bayes_with_full_matrices():
    rho, widths, n = np.array([0.8, 0.4, 0.1]), (4, 3), 200
    turns = [np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0][:, :3] for d in widths]
    cross = turns[0] * rho @ turns[1].T
    data, parts = np.block([[np.eye(4), cross], [cross.T, np.eye(3)]]), (slice(4), slice(4, 7))
    w = np.vstack(turns) * np.sqrt(rho)
    noise = scipy.linalg.block_diag(*(np.linalg.inv((data - w @ w.T)[p, p]) for p in parts))
    spread = np.zeros((7, 3, 7, 3))
    for _ in range(3000):
        latent_covariance = np.linalg.inv(np.eye(3) + w.T @ noise @ w + np.einsum("ij,ikjl->kl", noise, spread))
        gain = latent_covariance @ w.T @ noise
        products, square = data @ gain.T, latent_covariance + gain @ data @ gain.T
        alpha = (1e-6 + 3.5) / (1e-6 + ((w**2).sum(0) + np.einsum("ikik->k", spread)) / 2)
        covariance = np.linalg.inv(np.kron(np.eye(7), np.diag(alpha)) + n * np.kron(noise, square))
        w, spread = (covariance @ (n * noise @ products).ravel()).reshape(7, 3), covariance.reshape(7, 3, 7, 3)
        rest = data - w @ products.T - products @ w.T + w @ square @ w.T + np.einsum("ikjl,kl->ij", spread, square)
        blocks = ((d + n) * np.linalg.inv(d * np.eye(d) + n * rest[p, p]) for d, p in zip(widths, parts, strict=True))
        noise = scipy.linalg.block_diag(*blocks)
    assert_allclose(_variational(rho, widths, n)[0], [np.linalg.norm(w[p], axis=0) for p in parts], atol=2e-3)


def test_too_few_rows():
    x, y, z = reference.views(21, (15, 6, 1))
    with pytest.warns(JaxccaWarning, match="forced"):
        fit(GCCA(2, 0.0), (x, y, z[:, [0, 0]] + y[:, :2]))
    with pytest.raises(InputError, match="forced"):
        fit(PPCCA(2), (x, y), z)


@pytest.mark.parametrize(
    "model",
    [PLS(40), SparseCCA(40), KCCA(40), NCCA(40), PPCCA(40), jaxcca.TCCA(40), jaxcca.RobustCCA(40)],
    ids=lambda model: type(model).__name__,
)
def test_every_closed_form_model_takes_text(model):
    views, (queries, answers) = reference.corpus(900), reference.corpus(30, seed=1)
    fitted = fit(model, views, np.arange(900) % 7 / 2 if model.needs_given else None)
    assert jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(fitted.embed(queries), fitted.embed(answers, 1))) > 0.7
