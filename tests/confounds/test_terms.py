"""The functions that terms stand for, and labels as users pass them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

from jaxcca import CCA, PCCA, InputError, JaxccaWarning, Stream, fit
from jaxcca.confounds.terms import Spline
from jaxcca.inference import cross_validate
from tests.confounds.studies import AGE, EFFECTS, Z, moved_by

pytestmark = pytest.mark.tiny


def test_a_natural_spline_is_scipys_inside_and_straight_beyond():
    spline = Spline.at_quantiles(np.random.default_rng(0).exponential(size=200), 5, runs_on=True)
    peer, points = CubicSpline(spline.knots, np.eye(6), bc_type="natural"), np.linspace(-3, 12, 99)
    inside = points.clip(*spline.knots[[0, -1]])
    assert_allclose(spline(points), peer(inside) + (points - inside)[:, None] * peer(inside, 1), atol=1e-10)


def test_a_curve_is_level_past_the_training_rows():
    fitted = fit(PCCA(1, terms="s(age)"), moved_by(EFFECTS["curve"]), Z)
    rows = np.zeros((2, 4))
    at_the_end, far_out = fitted.transform(rows, 0, Z[:2].assign(age=[AGE.max(), 800]))
    assert_allclose(far_out, at_the_end, atol=1e-6)


def by_site(sites, rows):
    """Views whose only link is their site, and the correlation that is left within sites."""
    rng = np.random.default_rng(0)
    site = rng.permutation(rows) % sites
    effect = 4 * rng.normal(size=(sites, 1))[site]
    views = [effect + rng.normal(size=(rows, 1)) for _ in "xy"]
    rest = [x - np.bincount(site, x[:, 0])[site, None] / np.bincount(site)[site, None] for x in views]
    return views, site, abs(np.corrcoef(rest[0].T, rest[1].T)[0, 1])


@pytest.mark.parametrize("form", ["family{}", "St Mary clinic {}"])
def test_a_list_of_over_a_thousand_labels_is_labels(form):
    views, site, expected = by_site(1100, 3300)
    assert_allclose(fit(PCCA(1), views, list(map(form.format, site))).correlations, expected, atol=1e-5)


def test_a_list_of_ids_is_refused():
    views, site, _ = by_site(90, 100)
    with pytest.raises(InputError, match="90 different labels in 100 rows"):
        fit(PCCA(1), views, [f"family{number}" for number in site])


def test_a_stream_takes_labels_that_its_first_chunk_lacks():
    (x, y), site, expected = by_site(30, 600)
    z = pd.DataFrame({"site": pd.Categorical(site)})
    for given in (z, z["site"]):
        chunks = [(x[own], y[own], given.iloc[own]) for own in np.split(np.argsort(site), 6)]
        assert_allclose(fit(PCCA(1), Stream(chunks)).correlations, expected, atol=1e-5)


def test_whole_numbers_in_z_can_be_marked_as_labels():
    views, site, expected = by_site(12, 300)
    z = pd.DataFrame({"site": site, "sex": site % 2})
    assert_allclose(fit(PCCA(1), views, z.astype({"site": "category"})).correlations, expected, atol=1e-5)
    assert_allclose(fit(PCCA(1, splines=["site"], spline_dof=11), views, z).correlations, expected, atol=1e-5)


def test_cross_validation_takes_a_constant_z_and_a_level_that_occurs_once():
    views, site, _ = by_site(3, 300)
    for constant in (np.ones(300), ["one"] * 300, pd.DataFrame({"a": ["one"] * 300, "b": 2.0})):
        assert_allclose(cross_validate(PCCA(1), views, constant), cross_validate(CCA(1), views), atol=1e-5)
    with pytest.warns(JaxccaWarning, match=r"1 row\(s\) were not scored"):
        assert abs(cross_validate(PCCA(1), views, ["rare", *(f"site {own}" for own in site[1:])])[1].mean()) < 0.2
