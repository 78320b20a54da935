"""Long simulations of the removal of Z, and real data. tests/confounds has a quick sample of the simulations."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.quality import confound, confounded
from benchmarks.quality.confounded import Generator
from jaxcca import DPCCA, PCCA, PLS, fit, inference
from tests.confounds.studies import count_false_terms, largest_correlation, rejection_rates, scores_of

pytestmark = pytest.mark.filterwarnings("error::jaxcca.JaxccaWarning")


@pytest.mark.parametrize("shape", confounded.SHAPES)
def test_no_false_finding_among_idle_columns(shape):
    seen, new = Generator(shape, 800, 30, heavy=shape in ("stepped", "index")).draw(5)
    assert largest_correlation(fit(DPCCA(2), seen[:2], seen.z), new) < 0.1
    if shape != "linear":
        assert largest_correlation(fit(PCCA(2, splines=()), seen[:2], seen.z), new) > 0.5


@pytest.mark.parametrize("options", [{}, {"epochs": 40}], ids=["held out", "all rows"])
def test_networks_find_nothing_either(options):
    seen, new = Generator("smooth", 2000, 10).draw(5)
    assert largest_correlation(fit(DPCCA(2), seen[:2], seen.z, **options), new) < 0.1


def test_networks_are_kept_for_a_curved_signal_and_their_scores_need_no_z():
    seen, new = Generator("smooth", 4000, 10, signal="curved").draw(5)
    fitted = fit(DPCCA(2), seen[:2], seen.z)
    assert fitted.model.hidden is None
    assert confound.correlations(*scores_of(fitted)(new, False)).min() > 0.4
    assert confound.leak(scores_of(fitted), seen, new) < 0.03
    assert (fitted.summary().leak["p"] < 1e-4).all()


@pytest.mark.parametrize(("rows", "columns"), [(150, 80), (60, 1), (400, 5), (400, 30)])
def test_a_linear_z_seldom_gets_a_term(rows, columns):
    assert count_false_terms(rows, columns, studies=100) <= 2


def test_the_held_out_test_rejects_at_its_rate_with_heavy_tails_and_groups():
    grouped, ignored = rejection_rates(studies=600)
    assert 0.025 < grouped < 0.075 < ignored


@pytest.mark.parametrize("task", ["faces", "impac"])
def test_real_data(task, data_folder):
    seen, new = getattr(confounded, task)(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole numbers")
        fitted, peer = (fit(model(confound.COMPONENTS[task]), seen[:2], seen.z) for model in (DPCCA, PCCA))
    assert confound.leak(scores_of(fitted), seen, new, given=task == "impac") < 0.05
    if task == "faces":
        assert (
            KNeighborsClassifier(5).fit(fitted.transform(seen.x), seen.truth).score(fitted.transform(new.x), new.truth)
            > 0.8
        )
    else:
        ours, theirs = (confound.correlations(*scores_of(own)(new, True)).mean() for own in (fitted, peer))
        assert ours > theirs - 0.005


def test_impac_at_a_new_site(data_folder):
    files = (data_folder / "impac" / name for name in ("anatomy.csv.gz", "participants.csv"))
    table = pd.merge(*(pd.read_csv(file, dtype={"subject_id": str}) for file in files))
    views = table.filter(regex="^[lr]h_"), table.filter(regex="^(Left|Right)-").loc[:, lambda frame: frame.std() > 0]
    z, new = table[["site", "sex", "age", "eTIV"]].astype({"site": "category", "sex": "category"}), table["site"] == 7
    seen = ~new & (np.random.default_rng(0).random(len(table)) > 0.15)
    fitted = fit(PLS(1), [x[seen] for x in views], z[seen])
    f, g = (fitted.transform(x[new], view, z[new])[:, 0] for view, x in enumerate(views))
    assert_allclose(np.corrcoef([f, g, z["eTIV"][new]])[0, 1:], [0.11, 0], atol=0.1)
    by_site = inference.cross_validate(PLS(1), views, z, groups=z["site"], folds="loo")
    assert by_site[1].mean() == pytest.approx(0.41, abs=0.03)


def test_impac_with_each_site_left_out(data_folder):
    """Each site has its own curve of age, which must not go wild on rows that a fit has not seen."""
    seen, new = confounded.impac(0)
    views, z = list(map(np.vstack, zip(seen[:2], new[:2], strict=True))), pd.concat([seen.z, new.z], ignore_index=True)
    by_site = inference.cross_validate(PCCA(4), views, z, folds="loo", groups=z["site"])
    training = fit(PCCA(4), views, z).correlations
    assert by_site.shape == (34, 4)
    for table in (by_site, inference.cross_validate(PCCA(4), views, z)):
        assert (table.mean() < training).all()
        assert (table.mean() > training - 0.2).all()
