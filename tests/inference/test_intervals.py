"""The bootstrap and the stability of a selection, with seeded samples of their coverage."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.quality.calibration import INTERVALS
from jaxcca import (
    CCA,
    PLS,
    InputError,
    SparseCCA,
    fit,
)
from jaxcca.inference import bootstrap, stability, tune
from jaxcca.inference.intervals import _draw_half
from tests import reference
from tests.inference.studies import (
    survey_intervals_cover,
    wide,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


@pytest.mark.parametrize(("name", "signal", "truth"), [("plain", 0.577, 0.5), ("plain", 0, 0)])
def test_an_interval_covers_the_true_correlation(name, signal, truth):
    low, high = np.transpose([INTERVALS[name][0].interval(seed, signal) for seed in range(10)])
    assert np.mean((low <= truth) & (truth <= high)) >= 0.88
    assert np.mean(high - low) < (0.32 if signal else 0.5)


@pytest.mark.parametrize("has_units", [False, True])
def test_intervals_cover_under_survey_weights(has_units):
    assert np.all([survey_intervals_cover(seed, has_units) for seed in range(4)])


def test_intervals_of_loadings_cover_the_truth_with_signs_aligned():
    x, y, _ = reference.views(50_000, (4, 4, 1))
    truth = fit(CCA(1), (x, y)).summary().loadings(0)[1].to_numpy()
    table = bootstrap(CCA(1), (x[:300], y[:300]), draws=100).loadings[0]
    truth = truth * np.sign(truth @ table["estimate"].to_numpy())
    assert np.mean((table["low"] <= truth) & (truth <= table["high"])) >= 0.75
    assert (table["high"] - table["low"]).max() < 0.8


def test_stability_parts_the_factors_columns_from_the_rest():
    views = dict(zip("ab", wide(0, 1.5)[0], strict=True))
    shares = stability(SparseCCA(1, keep=(50, 10)), views, draws=20)
    assert shares[0][1][:50].mean() > 0.8 > 0.05 > shares[0][1][50:].mean()
    assert (shares[1].index.name, shares[1][1].sum()) == ("b", pytest.approx(10))
    assert tune(SparseCCA(1), views, grid={"keep": [(2, 2), (50, 10)]})[0].keep == (50, 10)
    with pytest.raises(InputError, match="keeps every column"):
        stability(PLS(1), views)


def test_draws_on_the_device_match_those_on_the_host(device_path):
    views = [own.astype(np.float32) for own in (X, Y)]
    found, expected = (bootstrap(PLS(2), own, Z, draws=10) for own in (list(map(jnp.asarray, views)), views))
    assert_allclose(
        pd.concat([found.correlations, *found.loadings]),
        pd.concat([expected.correlations, *expected.loadings]),
        atol=1e-4,
    )


@pytest.mark.parametrize("sizes", [(1,) * 9, (1, 3, 4, 1, 5), (7,)])
def test_every_unit_is_in_half_of_the_halves_whatever_the_size_of_its_stratum(sizes):
    strata, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(0)
    halves = np.array([_draw_half(strata, rng) for _ in range(2000)])
    np.testing.assert_allclose(halves.mean(0), 0.5, atol=0.04)
    for stratum, size in enumerate(sizes):
        assert set(halves[:, strata == stratum].sum(1)) == {size // 2, size - size // 2}
