"""Each component is a finding of its own, and can be read."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcca
from benchmarks.quality import confounded, distinct
from jaxcca import CCA, DCCANOI, DPCCA, InputError, InvariantCCA, fit, inference, plot
from jaxcca.confounds.evidence import Evidence
from jaxcca.deep.base import Task
from tests import reference

pytestmark = pytest.mark.tiny


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def test_the_second_component_does_not_repeat_the_first():
    seen, new = distinct.draw("normal", 20)
    fitted = fit(DCCANOI(2, distinct=True, linear_start=False), seen[:2])
    scores = distinct.scores(fitted, new)
    assert confounded.repeated(distinct.scores(fitted, seen), scores).max() <= 0.05
    assert confounded.correlations(*scores).min() > 0.5


def test_the_closed_form_passes_over_a_column_that_is_the_square_of_another():
    (strong, weak, z), errors = noise(1, 3, 900), noise(2, 2, 900, 4)
    views = [np.c_[strong, strong**2, weak, 0 * z] + e * [0.1, 0.3, 0.8, 1] for e in errors]
    plain, apart = (fit(model, views, z) for model in (InvariantCCA(2, distinct=False), DPCCA(2)))
    assert abs(np.corrcoef(apart.transform(views[0])[:, 1], weak)[0, 1]) > 0.7
    assert apart.summary().leak["repeated"][2] < 0.05 < 0.8 < plain.summary().leak["repeated"][2]
    assert ["Component 2 is not a finding of its own" in str(x.summary()) for x in (plain, apart)] == [True, False]


def test_it_is_the_default_only_for_dpcca_of_tables():
    x, y, z = reference.views(60)
    models = DPCCA(2), DPCCA(11), DPCCA(2, variant="a"), DPCCA.published(2, variant="b"), DCCANOI(2)
    task = Task()
    assert [model.settle(task).traits.distinct for model in models] == [True, False, False, False, False]
    assert not any(DPCCA(2).settle(task._replace(**{name: False})).distinct for name in ("is_flat", "is_tabular"))
    with pytest.raises(InputError, match="leave out contrast or distinct"):
        fit(DPCCA(2, distinct=True, contrast=1.0), (x, y), z)


@pytest.mark.thorough
def test_a_distinct_step_can_be_mapped_over_seeds():
    x, y, z = reference.views(64)
    model, optimizer = DPCCA(3, hidden=(8,), distinct=True), jaxcca.default_optimizer()
    batch, keys = jaxcca.Batch((x, y), z), jax.random.split(jax.random.key(0), 2)

    @jax.jit
    def loss(key):
        return jaxcca.step(model, optimizer, jaxcca.init(model, optimizer, key, batch), batch)[1].loss

    assert_allclose(jax.vmap(loss)(keys)[1], loss(keys[1]), rtol=1e-2)


def test_a_score_whose_spread_depends_on_z_gives_it_away():
    z = np.random.default_rng(0).uniform(-1.5, 1.5, (2000, 1))
    scores = [noise(seed, 2000, 2) * np.c_[np.ones(2000), np.exp(z)] for seed in (1, 2)]
    table = Evidence.of(scores, None, np.c_[noise(3, 2000, 30), z]).table()
    expected = confounded.forest_r2(scores[0][:1500], z[:1500], scores[0][1500:], z[1500:])
    assert_allclose(table["recovered"], [0, *expected], atol=0.08)
    assert table["leak 0"].max() < 0.03 < 0.2 < table["recovered"][2]


@pytest.fixture(scope="module")
def planted():
    """Column "u" acts through its square. "old" only goes with Z, and "line" acts weakly."""
    x, z = pd.DataFrame(noise(4, 4000, 5), columns=["a", "line", "old", "u", "b"]), noise(5, 4000, 1)
    x["old"] = z[:, 0] + 0.3 * x["old"]
    x["kind"] = np.where(noise(6, 4000) > 0, "p", "q")
    y = noise(7, 4000, 3) + np.c_[1.5 * x["u"] ** 2 + 0.5 * x["line"], 2 * z, 0 * z]
    fitted = fit(DPCCA(1, hidden=(32, 32)), {"x": x[:3000], "y": y[:3000]}, z[:3000])
    return fitted, x, y, z


def test_importance_ranks_first_a_column_with_no_linear_effect(planted):
    fitted, x, y, z = planted
    tables = inference.importance(fitted, (x[3000:], y[3000:]), z[3000:])
    ranked = tables["x"][1].sort_values(ascending=False)
    assert (list(ranked.index[:2]), tables[0].shape, tables[1][1].idxmax()) == (["u", "line"], (6, 1), "column 1")
    assert ranked[2:].abs().max() < 0.01
    assert abs(fitted.summary().loadings("x")[1]["u"]) < 0.1
    with pytest.raises(InputError, match="pass other rows"):
        inference.importance(fitted, (x, y), z)


def test_the_plot_of_an_effect_has_its_shape(planted):
    pyplot = pytest.importorskip("matplotlib.pyplot", reason="install the extra 'plot'")
    fitted, x, y, z = planted
    panels = plot.effects(fitted, (x[3000:], y[3000:]), z[3000:], top=6).child_axes
    values, effect = panels[0].lines[0].get_data()
    pyplot.close("all")
    assert (len(panels), panels[0].get_xlabel().split()[0]) == (6, "u")
    assert abs(np.corrcoef(np.square(values), effect)[0, 1]) > 0.98


def test_a_deep_model_has_loadings_given_z(planted, tmp_path):
    fitted, x, y, z = planted
    jaxcca.save(tmp_path, fitted)
    summary, (f, g) = (
        jaxcca.load(tmp_path).summary(),
        (fitted.transform(v[:3000], i, z[:3000]) for i, v in enumerate((x, y))),
    )
    rest = reference.residuals(y[:3000], z[:3000])
    assert_allclose(summary.loadings("y")[1], np.corrcoef(g.T, rest.T)[0, 1:], atol=0.01)
    assert_allclose(summary.cross_loadings("y")[1], np.corrcoef(f.T, rest.T)[0, 1:], atol=0.01)
    assert_allclose(summary.kurtosis, stats.kurtosis(np.c_[f, g], fisher=False).max(), rtol=1e-3)


def test_a_component_that_rests_on_a_few_rows_is_named():
    x, y = noise(8, 2, 600, 3)
    assert not fit(DCCANOI(1, hidden=()), (x, y), epochs=0, validation=0.4).summary().notes
    x[:4, 0] = y[:4, 1] = 30
    summary = fit(DCCANOI(1, hidden=(), linear_start=True), (x, y), epochs=0, validation=0.4).summary()
    assert "Component 1 rests on a few rows" in str(summary)
    with pytest.raises(InputError, match="deep models"):
        fit(CCA(1), (x, y)).summary().kurtosis  # noqa: B018
