"""The null distributions: what flips together in each design, with seeded samples of their error rates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.quality import null_studies
from jaxcca import (
    CCA,
    PCCA,
    Batch,
    fit,
)
from jaxcca.inference import bootstrap, flips
from jaxcca.inference.dependence import Dependence
from tests.inference.studies import (
    are_seldom_small,
    clustered_rate,
    designed_p_values,
    noise,
    p_value,
    rejected,
    related,
    series,
    slow_series_at_sites,
    subjects,
    uneven_sites,
)

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize("seed", range(4))
def test_residuals_of_different_groups_are_uncorrelated_so_that_they_may_flip(seed):
    rng = np.random.default_rng(seed)
    family = rng.permutation(np.repeat(np.arange(24), 3))
    z = np.c_[rng.normal(size=(72, 2)), rng.normal(size=24)[family]]
    (null,) = flips.nulls(Batch((np.eye(72),), z), Dependence(72, family, family % 2))
    (turn,), dof = null.residuals()
    covariance = turn @ (np.eye(72) + 4 * np.equal.outer(family, family)) @ turn.T
    assert_allclose(turn @ np.c_[z, family % 2], 0, atol=1e-9)
    assert np.linalg.matrix_rank(turn, 1e-6) == dof > 5
    codes, expand = null.draws(5, 1, rng)
    for (signs,) in expand(codes):
        assert_allclose(covariance * np.outer(signs, signs), covariance, atol=1e-9)
        assert (pd.Series(signs).groupby(family).nunique() == 1).all()


def test_p_is_the_share_of_all_sign_flips_that_are_as_extreme():
    """With nothing but group means to go by, a flip of the groups' contrasts changes nothing else."""
    groups, (f, g) = np.arange(40) // 5, related(40, (1, 1), 0.4)
    f, g = (x[:, 0] - x.reshape(8, 5).mean(1)[groups] for x in (f, g))
    sums = np.bincount(groups, f * g)
    signs = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
    expected = np.mean(abs(signs @ sums) >= abs(sums.sum()) - 1e-12)
    found = p_value(CCA(1), (f, g), groups=groups, permutations=20_000, dependence="independent")
    assert found == pytest.approx(expected, abs=0.01)


def test_a_subject_with_one_row_changes_nothing():
    subject, views = np.r_[np.arange(500) // 50, 10], related(501)
    with_it = p_value(CCA(1), views, groups=subject)
    without = p_value(CCA(1), [x[:500] for x in views], groups=subject[:500])
    assert max(with_it, without) < 0.01


def test_weights_change_what_is_tested():
    (x, y), counts = noise(600, 1, 1), np.arange(600) < 300
    y = y + np.where(counts, 0.4, -0.4)[:, None] * x
    weights = np.where(counts, 20.0, 1.0)
    assert p_value(CCA(1), (x, y), sample_weight=weights) < 0.005 < 0.05 < p_value(CCA(1), (x, y))
    assert_allclose(
        bootstrap(CCA(1), (x, y), sample_weight=weights, draws=2).correlations["estimate"],
        fit(CCA(1), (x, y), sample_weight=weights).correlations,
    )


@pytest.mark.parametrize("kind", sorted(set(null_studies.DESIGNS) - {"unit roots"}))
def test_each_design_is_seldom_rejected(kind):
    p = designed_p_values(kind, 5)
    assert are_seldom_small(p)
    assert not np.isnan(p).any()


@pytest.mark.parametrize("kind", ["periodic", "random walks", "copies", "maps", "surveys", "uneven groups"])
def test_a_real_signal_is_found_in_each_design(kind):
    study = null_studies.of_design(0, kind)
    x, y = study.views
    assert study._replace(model=CCA(1), views=[x, y + 2 * x[:, :1]]).p(0, permutations=99) <= 0.05


def test_studies_with_traps_are_seldom_rejected():
    assert are_seldom_small([null_studies.with_traps(seed, (40, 150)).p(seed, permutations=99) for seed in range(8)])


@pytest.mark.parametrize("exchange", ["within", "whole"])
def test_blocks_keep_dependent_rows_from_looking_like_a_finding(exchange):
    assert clustered_rate(10, dependence="independent") > 0.5
    assert clustered_rate(10, blocks=np.repeat(np.arange(10), 6), exchange=exchange) < 0.15


@pytest.mark.parametrize("draw", [uneven_sites, slow_series_at_sites])
def test_unequal_spread_needs_no_stating(draw):
    assert are_seldom_small([p_value(PCCA(1), *draw(seed), permutations=99) for seed in range(8)])


@pytest.mark.parametrize("draw", [series, subjects])
def test_a_real_signal_in_dependent_rows_is_still_found(draw):
    def with_signal(seed):
        (x, y), *_ = draw(seed)
        return ((x, y + 0.7 * np.asarray(x)),)

    assert rejected(with_signal, count=10) >= 0.9
