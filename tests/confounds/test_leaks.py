"""The check that Z has gone, which every fit runs, and the table of leaks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality.confounded import Generator
from jaxcca import CCA, DPCCA, PCCA, InputError, JaxccaWarning, fit
from jaxcca.inference import held_out_test, leak
from tests.confounds.studies import EFFECTS, Z, moved_by, noise, rejection_rates

pytestmark = [pytest.mark.tiny, pytest.mark.filterwarnings("error::jaxcca.JaxccaWarning")]


@pytest.mark.parametrize("groups", [np.arange(1500).clip(1), np.arange(1500) // 3], ids=["one pair", "triples"])
def test_a_confound_stops_the_fit_of_grouped_rows_too(groups):
    z = np.random.default_rng(0).uniform(-1, 1, (1500, 3))
    with pytest.raises(InputError, match="Z still predicts both views"):
        fit(PCCA(1), moved_by(np.sign(z).prod(1)), z, groups=groups)


def test_what_stated_terms_leave_in_is_in_the_first_lines():
    summary = fit(PCCA(1, terms="age"), moved_by(EFFECTS["curve"]), Z).summary()
    assert summary.notes[0].startswith("Z still predicts both views")


def test_the_summary_says_first_that_a_z_of_text_was_not_checked():
    text = [f"note {i % 7} of the ward {i % 11} on day {i}" for i in range(200)]
    summary = fit(PCCA(1), noise(200, 3, 3), text, text=jaxcca.TextFeatures()).summary()
    assert str(summary).split("\n\n")[1].startswith("Z was not searched or checked, since it is text")


def test_a_published_variant_warns_and_gives_no_p_value():
    seen, new = Generator("smooth", 500, 2).draw(5, 300)
    with pytest.warns(JaxccaWarning, match="Z may still be in both views"):
        fitted = fit(DPCCA(2, variant="a", hidden=(), splines=()), seen[:2], seen.z, epochs=1, validation=0.2)
    assert "p" not in fitted.summary().leak
    with pytest.warns(JaxccaWarning, match="no p-value is valid"):
        assert list(held_out_test(fitted, new[:2], new.z)) == ["correlation"]


@pytest.mark.parametrize("shape", ["smooth", "interaction", "linear"])
def test_a_published_variant_warns_of_a_curve_in_two_of_many_columns_and_of_no_line(shape, recwarn):
    seen, _ = Generator(shape, 500, 50).draw(5, 1)
    fit(DPCCA(2, variant="a", hidden=(), splines=()), seen[:2], seen.z, epochs=30, learning_rate=0.03)
    assert any("Z may still be in both views" in str(warning.message) for warning in recwarn) == (shape != "linear")


def test_the_forests_grow_only_for_their_table(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("jaxcca.confounds.evidence._out_of_bag")
        summary = fit(DPCCA(2), moved_by(EFFECTS["curve"]), Z).summary()
        assert "Held-out correlations" in str(summary)
    assert summary.leak["leak given Z"].max() < 0.05


def test_leak_measures_known_shares():
    rng = np.random.default_rng(0)
    z, signal = rng.uniform(-2, 2, (6000, 3)), rng.normal(size=(6000, 1))
    wave = np.cos(2 * z[:, :1]) / np.cos(2 * z[:, 0]).std()
    x, y = wave + signal, wave + signal + 2**0.5 * rng.normal(size=signal.shape)
    table = leak(fit(CCA(1), (x[:2000], y[:2000])), (x[2000:], y[2000:]), z[2000:]).loc[1]
    expected = {"leak 0": 1 / 2, "leak 1": 1 / 4, "correlation": 0.5**0.5, "surviving": 3**-0.5}
    assert_allclose(table[list(expected)], list(expected.values()), atol=0.04)


def test_the_held_out_test_allows_for_groups():
    grouped, ignored = rejection_rates(studies=60)
    assert grouped < 0.075 < ignored


def test_checks_name_what_is_wrong():
    seen, new = Generator("linear", 100, 1).draw(5, 100)
    fitted = fit(PCCA(1), seen[:2], seen.z)
    for arguments, message in [
        ((fitted.model, new[:2], new.z), "is not fitted"),
        ((fitted, new.x, new.z), "pass them together"),
        ((fitted, new[:2], None), "pass given="),
        ((fitted, (new.x[:9], new.y[:9]), new.z[:9]), "too few rows"),
        ((fitted, new[:2], new.z[:50]), "row counts differ"),
    ]:
        with pytest.raises(InputError, match=message):
            leak(*arguments)
