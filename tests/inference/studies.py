"""Drawn studies and checks that these tests share with the long simulations, of which they are seeded samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.quality import null_studies
from jaxcca import (
    CCA,
    PCCA,
    fit,
)
from jaxcca.inference import bootstrap, permutation_test

SAME_COLUMN = "its y is a column of its X, which fit refuses, since that gives a correlation of 1"
EXPECTED_FAILURES = {
    "check_sample_weights_shape": SAME_COLUMN,
    "check_sample_weights_not_overwritten": SAME_COLUMN,
    "check_sample_weight_equivalence_on_dense_data": (
        "it has more columns than rows, so a ridge is chosen on folds, which part a row's copies; and a deep model "
        "draws its batches at random"
    ),
    "check_sample_weight_equivalence_on_sparse_data": "it asks for agreement to 1e-7, and sparse rows are float32",
}


def noise(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, width)) for width in widths]


def related(rows, widths=(3, 3), strength=1.0, seed=0):
    """Views that share one factor."""
    shared, *views = noise(rows, 1, *widths, seed=seed)
    return [x + strength * shared for x in views]


def moved_by(effect, seed=0):
    """Two views that share nothing else."""
    return [x + 2 * effect[:, None] / effect.std() for x in noise(len(effect), 4, 3, seed=seed)]


def wide(seed, signal=1.0):
    """Views of 500 and 30 columns, of which 50 and 10 share a factor; and that factor."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(60, 1))
    loads = [signal * (np.arange(width) < count) for width, count in ((500, 50), (30, 10))]
    return [shared * own + rng.normal(size=(60, len(own))) for own in loads], shared[:, 0]


def confounded_views(seed, signal=0.0, rows=40):
    """Two views that a Z of 12 columns moves, and that Z."""
    rng = np.random.default_rng(seed)
    z, shared = rng.normal(size=(rows, 12)), signal * rng.normal(size=(rows, 1))
    return [z @ rng.normal(size=(12, 3)) + shared + rng.normal(size=(rows, 3)) for _ in "xy"], z


def series(seed):
    return ([signal.lfilter([1], [1, -0.9], x, axis=0) for x in noise(300, 6, 6, seed=seed)],)


def subjects(seed):
    subject = np.arange(150) // 5
    return ([pd.DataFrame(x[subject] + x[30:], subject) for x in noise(180, 3, 3, seed=seed)],)


def copies(seed):
    rows = np.random.default_rng(seed).permutation(150) % 50
    return ([x[rows] for x in noise(50, 3, 3, seed=seed)],)


def uneven_sites(seed):
    site = np.arange(200) // 50
    return [x * (1 + (site == 0))[:, None] for x in noise(200, 6, 6, seed=seed)], pd.Categorical(site)


def slow_series_at_sites(seed, shared=0.0):
    site = np.random.default_rng(seed).integers(4, size=150)
    x, y = (signal.lfilter([1], [1, -0.98], x, axis=0) for x in noise(150, 6, 6, seed=seed))
    return [view * 1.5 ** site[:, None] for view in (x, y + shared * x)], pd.Categorical(site)


def labelled_views(seed, effect=0.0):
    (x, y), labels = noise(60, 8, 8, seed=seed), np.random.default_rng(seed).integers(3, size=60)
    return ((x + effect * labels[:, None], x + y, pd.Categorical(labels)),)


def correlations(f, g):
    return [np.corrcoef(a, b)[0, 1] for a, b in zip(f.T, g.T, strict=True)]


def p_value(model, views, given=None, **options):
    return permutation_test(model, views, given, **options).table["p"][1]


def rejected(draw, model=None, count=100, **options):
    """The share of `count` drawn studies in which the first component has p ≤ 0.05."""
    tests = (permutation_test(model or CCA(1), *draw(seed), permutations=99, **options) for seed in range(count))
    return np.mean([test.table["p"][1] <= 0.05 for test in tests])


def are_seldom_small(p):
    """Whether no more of these p-values are 0.05 or less than a valid test gives 99 times in 100."""
    return np.sum(np.less_equal(p, 0.05)) <= stats.binom.ppf(0.99, len(p), 0.05)


def designed_p_values(kind, count):
    """Of null studies of one design, such as a survey. A study that stops has NaN."""
    studies = (null_studies.of_design(seed, kind) for seed in range(5000, 5000 + count))
    return [study._replace(model=(CCA if study.given is None else PCCA)(1)).p(0, permutations=99) for study in studies]


def clustered_rate(count, **options):
    """How often unrelated views of 10 clusters of 6 rows are rejected."""
    clusters = np.repeat(np.arange(10), 6)
    draws = (np.random.default_rng(seed).normal(size=(2, 70, 2)) for seed in range(count))
    pairs = (list(3 * draw[:, clusters] + draw[:, 10:]) for draw in draws)
    return np.mean([p_value(CCA(1), views, permutations=99, **options) <= 0.05 for views in pairs])


def one_signal_p_values(model, seed):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(30, 1))
    views = [shared * rng.normal(size=width) + rng.normal(size=(30, width)) for width in (60, 15)]
    return np.sort(permutation_test(model, views, permutations=99, seed=seed).table["p"])


def survey_intervals_cover(seed, has_units):
    """Whether the bootstrap's interval, and the summary's, hold the true correlation."""
    rng, unit = np.random.default_rng(seed), np.arange(600) % 12
    shared, *views = (x + has_units * 0.4 * rng.normal(size=(12, 1))[unit] for x in noise(600, 1, 1, 1, seed=seed))
    views = [x + shared for x in views]  # the true correlation is 0.5
    design = {
        "sample_weight": np.random.default_rng([seed, 1]).lognormal(size=600),
        "groups": unit if has_units else None,
    }
    drawn = bootstrap(CCA(1), views, draws=2, **design).correlations
    held = fit(CCA(1), views, **design).summary().held_out_interval
    return [table["low"][1] < 0.5 < table["high"][1] for table in (drawn, held)]


def random_study(seed):
    """Some have a signal, a curved confound, sites, a series, copies or discrete items."""
    rng, size = np.random.default_rng(seed), 300
    z = pd.DataFrame(
        {"age": rng.uniform(20, 80, size), "dose": rng.normal(size=size), "sex": rng.choice(["f", "m"], size)}
    )
    z["site"] = rng.choice(list("abcde"), size)
    effect = [z.age / 20, np.square(z.age - 50) / 300, z.dose * (z.sex == "f")][seed % 3].to_numpy()[:, None]
    views = related(size, (4, 3), seed % 2, seed=[seed, 1])
    views = [x.cumsum(0) / 3 if seed % 5 == 4 else x.round() if seed % 5 == 3 else x for x in views]
    rows = np.arange(size) % (size // 2 if seed % 5 == 2 else size)
    return [(x + effect)[rows] for x in views], z.iloc[rows].reset_index(drop=True)


def conclusions(views, z):
    test = permutation_test(PCCA(1), views, z, permutations=199)
    summary = test.fitted.summary()
    return summary.held_out_method, test.fitted.correlations[0], summary.held_out[1], test.table["p"][1]


def check_invariance(seed):
    """Assert that no conclusion of a random study depends on units, order, spelling or one added row."""
    (views, z), rng = random_study(seed), np.random.default_rng([seed, 2])
    method, *figures = conclusions(views, z)
    rescaled = [x * rng.lognormal(0, 3, x.shape[1]) * rng.choice([-1, 1], x.shape[1]) + 7 for x in views]
    respelled = z.assign(
        sex=z.sex.map({"f": "woman", "m": "man"}), site=z.site.map(dict(zip("abcde", "zyxwv", strict=True)))
    )
    for changed in [
        (rescaled, z.assign(age=12 * z.age, dose=32 + 1.8 * z.dose)),
        ([x[:, ::-1] for x in views], z.iloc[:, ::-1]),
        (views, respelled),
    ]:
        other, *found = conclusions(*changed)
        assert other == method
        assert_allclose(found[:2], figures[:2], atol=1e-4)
        assert (found[2] <= 0.05) == (figures[2] <= 0.05)
    longer = [np.vstack([x, x[-1] + rng.normal(size=x.shape[1])]) for x in views]
    other, rho, _, p = conclusions(longer, pd.concat([z, z[-1:].assign(age=z.age.iloc[-1] + 0.5)], ignore_index=True))
    assert [kind in other for kind in ("series", "groups")] == [kind in method for kind in ("series", "groups")]
    assert rho == pytest.approx(figures[0], abs=0.05)
    assert max(p, figures[2]) <= 0.05 or min(p, figures[2]) > 0.01


def check_scikit_learn(estimator):
    """Assert that the estimator passes all of scikit-learn's own checks but those that cannot hold for it."""
    results = check_estimator(estimator, on_skip=None, expected_failed_checks=EXPECTED_FAILURES)  # raises on any other
    not_passed = {result["check_name"] for result in results if result["status"] != "passed"}
    assert not_passed - {"check_array_api_input"} == set(EXPECTED_FAILURES)
    assert "check_sample_weights_list" in {result["check_name"] for result in results}
    assert {"check_transformer_general", "check_fit_idempotent"} <= {result["check_name"] for result in results}
