"""The search for the terms of Z."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca import PCCA, PLS, InputError, fit, inference
from jaxcca.confounds import adjusting
from jaxcca.transforms import given_features
from tests.confounds.studies import AGE, EFFECTS, VIEWS, Z, count_false_terms, moved_by, noise

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize("name", EFFECTS)
def test_found_terms_remove_the_effect_and_can_be_pasted_back(name):
    views = moved_by(EFFECTS[name])
    fitted = fit(PCCA(1), views, Z)
    (pasted,) = re.findall('terms="(.*?)"', str(fitted.summary()))
    again = fit(PCCA(1, terms=pasted), views, Z)
    assert fitted.correlations[0] < 0.2
    assert_allclose(again.transform(views[0], 0, Z), fitted.transform(views[0], 0, Z), atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(150, 80), (60, 1), (400, 5), (400, 30)])
def test_a_linear_z_gets_no_term(rows, columns):
    assert count_false_terms(rows, columns, studies=3) == 0


@pytest.mark.parametrize(("columns", "form"), [(258, np.asarray), (1, sparse.csr_array)], ids=["wide Z", "sparse"])
def test_a_square_is_removed_from_sparse_views_and_among_many_columns(columns, form):
    z = np.random.default_rng(1).uniform(-1, 1, (2000, columns))
    x, y = moved_by(z[:, -1] ** 2)
    assert fit(PCCA(1), (form(x), y), z).correlations[0] < 0.15


def test_what_subjects_share_is_no_effect_of_their_z():
    subject = np.arange(1000) // 20
    shared, age = noise(50, 1, 1, seed=1)
    fitted = fit(PCCA(1), [x + shared[subject] for x in noise(1000, 3, 3)], age[subject], groups=subject)
    assert fitted.terms is None
    assert fitted.correlations[0] > 0.6


@pytest.mark.parametrize("model", [PCCA(1), PLS(1), jaxcca.PPCCA(1)], ids=str)
def test_refits_reuse_the_search(model, monkeypatch):
    searches, search = [], adjusting._searched
    monkeypatch.setattr(adjusting, "_searched", lambda *arguments: searches.append(1) or search(*arguments))
    views = moved_by(EFFECTS["curve"])
    assert abs(fit(model, views, Z).summary().held_out[1]) < 0.12
    assert len(searches) == 1
    if not isinstance(model, jaxcca.PPCCA):
        assert abs(inference.cross_validate(model, views, Z, missing="mean")[1].mean()) < 0.12
        assert len(searches) == 2


def test_rounding_does_not_choose_the_features_of_z_for_views_of_unequal_width():
    rng = np.random.default_rng(0)
    z, x, y = rng.uniform(-2, 2, (2000, 1)), rng.normal(size=(2000, 2)), rng.normal(size=(2000, 20))
    y += 0.15 * np.cos(z * np.arange(1, 21) / 2)
    first, *others = (given_features(z, (x, y[:, rng.permutation(20)]))(z) for _ in range(4))
    for other in others:
        assert_allclose(abs(other), abs(first), atol=1e-4)


def test_given_features_needs_two_views_of_known_values():
    z = AGE[:, None]
    with pytest.raises(InputError, match="two views with the same rows"):
        given_features(z[1:], VIEWS)
    with pytest.raises(InputError, match="outside jit"):
        jax.eval_shape(given_features, z, VIEWS)
