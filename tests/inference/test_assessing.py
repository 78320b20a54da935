"""The held-out correlations that a summary leads with."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import (
    CCA,
    PCCA,
    PLS,
    InputError,
    fit,
)
from jaxcca.inference import cross_validate
from tests import reference
from tests.inference.studies import (
    noise,
    related,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


@pytest.mark.parametrize(
    ("model", "shape"),
    [(CCA(1), (40, 120, 21)), (CCA(1, 0.1), (40, 120, 21)), (CCA(1), (50, 24, 24)), (PLS(1), (40, 120, 21))]
    + [(model, (100, 20, 20)) for model in (jaxcca.SparseCCA(1), jaxcca.KCCA(1), jaxcca.NCCA(1), jaxcca.DCCANOI(1))],
    ids=lambda value: type(value).__name__,
)
def test_the_first_figure_for_noise_is_near_zero(model, shape):
    summary = fit(model, noise(*shape)).summary()
    rho, low, high = summary.held_out_interval.loc[1]
    assert low < 0 < high < 0.75
    assert repr(summary).index(f"{rho:.4f}") < repr(summary).index("training rows")


def test_held_out_correlations_are_of_the_rows_as_they_were_fitted():
    x, expected = X.copy(), cross_validate(CCA(2), (X, Y)).mean()
    fitted = fit(CCA(2), (x, Y))
    x[:] = 0
    assert_allclose(copy.deepcopy(fitted).summary().held_out, expected, atol=1e-6)


def test_z_that_is_changed_in_place_before_the_summary_gives_no_figure(monkeypatch):
    monkeypatch.setattr("jaxcca.inference.assessing._COPIED_BYTES", 0)
    x, y, z = reference.views()
    fitted = fit(PCCA(1), (x, y), z)
    z[:] = z[::-1]
    with pytest.raises(InputError, match="changed since the fit"):
        _ = fitted.summary().held_out


def test_the_summary_names_the_rows_that_a_component_rests_on(tmp_path):
    x, y = noise(200, 3, 3)
    assert not fit(CCA(2), (x, y)).summary().notes
    x[[17, 40], 0], y[[17, 40], 1] = 15, 15
    fitted = fit(CCA(2), (pd.DataFrame(x, [f"p{i:03}" for i in range(200)]), y))
    assert "Component 1 rests on a few rows: 17 (p017), 40 (p040)" in str(fitted.summary())
    jaxcca.save(tmp_path, fitted)
    assert "p017" not in (tmp_path / "model.json").read_text()
    assert "rests on a few rows: 17, 40" in str(jaxcca.load(tmp_path).summary())


def test_few_groups_of_many_rows_give_the_interval_of_a_cluster_bootstrap():
    unit, (f, g) = np.arange(3600) % 30, related(3600, (1, 1), 0.37)
    rng = np.random.default_rng(0)
    draws = (np.concatenate([np.flatnonzero(unit == u) for u in rng.integers(30, size=30)]) for _ in range(300))
    width = np.ptp(np.quantile([np.corrcoef(f[rows, 0], g[rows, 0])[0, 1] for rows in draws], [0.025, 0.975]))
    _, low, high = fit(CCA(1), (f, g), groups=unit).summary().held_out_interval.loc[1]
    assert width < high - low < 2 * width
