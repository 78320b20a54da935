"""Nonlinear orthogonal iterations follow the published algorithm, and converge to CCA."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality.confounded import Generator, correlations
from jaxcca import DCCANOI, DPCCA, InputError, fit
from tests import algorithm_one, reference
from tests.deep.helpers import twenty_steps
from tests.marks import thorough

pytestmark = pytest.mark.tiny

VARIANTS = ["noi", "a", "b"]


def networks(params):
    return [params["view0"]["network"], params["view1"]["network"], *([params["given"]] if "given" in params else [])]


@pytest.mark.parametrize(("whitening", "like_authors"), [("newton", False), ("eigh", True)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_twenty_steps_match_the_published_algorithm_and_program(variant, whitening, like_authors, unrounded):
    batches, start, end, losses = twenty_steps(variant, optax.sgd(0.02), like_authors, whitening=whitening)
    expected, expected_losses = algorithm_one.run(variant, start, batches, 0.75, 0.02, 1e-4, like_authors)
    assert_allclose(losses, expected_losses, rtol=1e-4)
    for before, after, network in zip(networks(start), networks(end), expected.values(), strict=False):
        assert np.abs(after["Dense_0"]["kernel"] - before["Dense_0"]["kernel"]).max() > 0.01
        for ours, theirs in zip(jax.tree.leaves(after), jax.tree.leaves(network.layers), strict=True):
            assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(("width", "batch_size"), [(3, 64), pytest.param(300, 16, marks=pytest.mark.thorough)])
def test_online_regression_converges_to_partial_cca_with_rare_categories(width, batch_size):
    rng = np.random.default_rng(0)
    z = np.c_[rng.normal(size=(4000, width)) @ rng.normal(size=(width, width)), rng.random((4000, 2)) < 0.002]
    confound = z @ rng.normal(size=(width + 2, 2))
    x, y = (np.c_[confound / confound.std(0), np.zeros((4000, 3))] + 0.3 * v[:, :5] for v in reference.views(4000)[:2])
    model = jaxcca.OnlineDPCCA(2, hidden=(), linear_start=False)
    fitted = jaxcca.fit(model, (x, y), z, epochs=20, batch_size=batch_size, optimizer=optax.adam(3e-3))
    assert_allclose(fitted.correlations, reference.correlations(x, y, z)[:2], atol=0.02)


@pytest.mark.parametrize("whitening", ["cholesky", *thorough("newton")])
def test_linear_networks_converge_to_cca_on_batches_smaller_than_the_components(whitening):
    x, y, _ = reference.views(600, (10, 10, 3))
    model = DCCANOI(4, hidden=(), rho=0.98, whitening=whitening)
    fitted = jaxcca.fit(model, (x, y), epochs=60, batch_size=3, optimizer=optax.adam(5e-4))
    assert_allclose(fitted.correlations, reference.correlations(x, y)[:4], atol=0.01)


def test_a_batch_too_small_for_its_average_is_refused():
    x, y, z = reference.views()
    with pytest.raises(InputError, match=r"batch_size=4 .*4 components.*batch_size > 4"):
        jaxcca.fit(DCCANOI(4, rho=0.0), (x, y), batch_size=4)
    with pytest.raises(InputError, match="3 columns of Z"):
        jaxcca.fit(DPCCA(4, rho=0.0, variant="a"), (x, y), z, batch_size=6)


def test_the_targets_do_not_depend_on_the_scale_of_the_outputs():
    x, y, _ = reference.views(widths=(4, 4, 1))
    losses = [jaxcca.losses.noi(x, s * y, np.cov(x.T), np.cov(s * y.T), 0.1) for s in (1e-3, 1e-6)]
    assert_allclose(*losses, rtol=2e-3)


@pytest.mark.parametrize("cls", [jaxcca.OnlineDPCCA, *thorough(DPCCA)])
def test_outputs_that_move_by_far_more_than_they_vary_keep_their_statistics(cls):
    x, y, z = (v.astype(np.float32) for v in reference.views(400))
    model = cls(2, hidden=(256,) * 4, activation="sigmoid", linear_start=False, rho=0.0)
    assert np.isfinite(fit(model, (x, y), z, epochs=5, batch_size=128).history.loss).all()


@pytest.mark.parametrize("model", [DPCCA(2, variant="a"), *thorough(jaxcca.OnlineDPCCA(2))], ids=["a", "online"])
def test_default_training_finds_a_curved_signal_under_a_strong_linear_confound(model):
    seen, new = Generator("linear", 4000, 10, signal="curved").draw(3)
    fitted = jaxcca.fit(model.replace(splines=()), seen[:2], seen.z)
    scores = [fitted.transform(new[view], view, new.z) for view in (0, 1)]
    assert correlations(*scores)[0] > 0.9
