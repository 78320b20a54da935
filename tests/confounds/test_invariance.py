"""What the default DPCCA removes, and how it chooses between networks and the closed form."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

import jaxcca
from benchmarks.quality import confound, confounded
from benchmarks.quality.confounded import Generator
from jaxcca import DPCCA, PCCA, InputError, fit
from jaxcca.linear.invariant import invariant_cca
from tests import reference
from tests.confounds.studies import largest_correlation, noise, scores_of

pytestmark = [pytest.mark.tiny, pytest.mark.filterwarnings("error::jaxcca.JaxccaWarning")]


@pytest.fixture(scope="module")
def small():
    seen, new = Generator("labels", 1000, 10, signal="linear").draw(5, 1000)
    return fit(DPCCA(2), seen[:2], seen.z), seen, new


@pytest.mark.parametrize("shape", ["labels", "index"])
def test_no_false_finding_among_idle_columns(shape):
    seen, new = Generator(shape, 800, 30, heavy=shape in ("stepped", "index")).draw(5)
    assert largest_correlation(fit(DPCCA(2), seen[:2], seen.z), new) < 0.1
    if shape != "linear":
        assert largest_correlation(fit(PCCA(2, splines=()), seen[:2], seen.z), new) > 0.5


def test_without_invariance_the_scores_leak():
    seen, new = Generator("linear", 1000, 2, signal="linear").draw(5, 1000)
    seen, new = (data._replace(x=np.c_[data.x, data.truth + 3 * data.z].astype(float)) for data in (seen, new))
    free, plain = (fit(DPCCA(2, invariance=own), seen[:2], seen.z) for own in (None, 0.0))
    assert confound.leak(scores_of(free), seen, new) < 0.05 < 0.5 < confound.leak(scores_of(plain), seen, new)


def test_few_rows_get_linear_encoders_that_keep_the_signal(small):
    fitted, seen, new = small
    assert confound.signal_kept(scores_of(fitted), seen, new) > 0.95
    assert "the encoders are linear" in str(fitted.summary())
    assert_allclose(fitted.summary().leak["surviving"], 0.67, atol=0.12)
    assert "On the held-out rows" in str(fitted.summary())


def test_an_option_of_training_gets_networks_for_few_rows_and_they_are_kept_for_a_curved_signal(small):
    assert not small[0].history.loss
    z, signal, x, y = noise(1800, 1, 1, 3, 3)
    x = 0.2 * x + np.c_[signal, z, z]
    y = 0.2 * y + np.c_[abs(signal), z, z]  # no line in x predicts it
    seen, new = confounded.Data(x, y, pd.DataFrame(z)).split(900)
    fitted = fit(DPCCA(1), seen[:2], seen.z, patience=5)
    assert fitted.history.loss
    assert fitted.model.hidden is None
    assert confound.correlations(*scores_of(fitted)(new, False)).min() > 0.4
    assert confound.leak(scores_of(fitted), seen, new) < 0.03


def test_correlated_columns_and_outliers_need_no_care():
    seen, new = Generator("smooth", 1200, 2, signal="linear").draw(5)
    mixing = np.eye(10) + 3  # the columns correlate at 0.99
    seen, new = (data._replace(x=data.x @ mixing, y=data.y @ mixing) for data in (seen, new))
    x, y = seen.x.copy(), seen.y.copy()
    x[:3, 0] = y[:3, 4] = 1e6
    assert confound.signal_kept(scores_of(fit(DPCCA(2), (x, y), seen.z)), seen, new) > 0.85


def test_with_z_at_hand_it_is_as_good_as_pcca_where_z_acts_linearly(tmp_path):
    rng = np.random.default_rng(0)
    z, size = pd.DataFrame({"age": rng.normal(size=2000)}), rng.normal(size=(2000, 1))
    x, y = (np.c_[size + z + 0.2 * rng.normal(size=size.shape), rng.normal(size=(2000, 4))] for _ in "xy")
    seen, new = confounded.Data(x, y, z).split(1000)
    fitted, peer = (fit(model, seen[:2], seen.z) for model in (DPCCA(1, invariance=1e3), PCCA(1)))
    found, expected = (confound.correlations(*scores_of(own)(new, True)) for own in (fitted, peer))
    assert found > expected - 0.005 > 0.9
    assert confound.leak(scores_of(fitted), seen, new) < 0.05
    jaxcca.save(tmp_path, fitted)
    traced = jax.jit(lambda own, x, z: own.transform(x, 0, z))(jaxcca.load(tmp_path), new.x, new.z.to_numpy())
    assert_allclose(traced, fitted.transform(new.x, 0, new.z), atol=1e-4)


def test_an_adapted_model_saves_traces_and_goes_on(small, tmp_path):
    fitted, seen, new = small
    jaxcca.save(tmp_path, fitted)
    loaded = jaxcca.load(tmp_path)
    assert_allclose(loaded.transform(new.x, 0, new.z), fitted.transform(new.x, 0, new.z), atol=1e-6)
    pd.testing.assert_frame_equal(loaded.summary().leak, fitted.summary().leak)
    assert_allclose(jax.jit(lambda own, x: own.transform(x))(loaded, new.x), fitted.transform(new.x), atol=1e-4)
    further = fit(DPCCA(2), seen[:2], seen.z, start=fitted, epochs=2)
    assert confound.signal_kept(scores_of(further), seen, new) > 0.9


def test_more_components_than_are_free_of_z_need_z(small):
    with pytest.raises(InputError, match="pass given="):
        fit(DPCCA(10), small[1][:2], small[1].z).transform(small[1].x)


def test_invariant_cca_solves_its_generalised_eigenproblem():
    x, y, z = (v - v.mean(0) for v in reference.views(300, (5, 4, 3)))
    views = np.hstack([x / x.std(0), y / y.std(0)])
    rest = views - z @ np.linalg.lstsq(z, views)[0]
    limit, cross = (rest.T @ rest + 7 * (views - rest).T @ (views - rest)) / 300, rest.T @ rest / 300
    same = (np.arange(9) < 5) == (np.arange(9) < 5)[:, None]
    expected = eigh(cross * ~same, limit * same)[1][:, :-3:-1] * 2**0.5
    found = np.vstack(invariant_cca(np.cov(np.c_[views, z].T, ddof=0), (5, 4), 2, 7.0)[0])
    assert_allclose(found * np.sign(found[0] * expected[0]), expected, atol=1e-4)
