"""Simulated studies with a known effect of Z, which the quick tests and the long simulations share."""

import numpy as np
import pandas as pd

from benchmarks.quality import confound
from jaxcca import PCCA, fit
from jaxcca.confounds.evidence import Evidence

RNG, SIZE = np.random.default_rng(3), 900
Z = pd.DataFrame(
    {"age": RNG.uniform(20, 80, SIZE), "body mass": RNG.normal(25, 3, SIZE), "dose": RNG.normal(size=SIZE)}
)
Z = Z.assign(sex=RNG.choice(["f", "m"], SIZE), site=RNG.integers(9, size=SIZE))
AGE, MASS, IS_MALE, SITES = (
    Z["age"].to_numpy(),
    Z["body mass"].to_numpy(),
    1.0 * (Z["sex"] == "m"),
    np.eye(9)[Z["site"]],
)
EFFECTS = {
    "curve": np.sin(AGE / 10),
    "step": MASS > 26,
    "interaction": (AGE - 50) * (IS_MALE - 0.5),
    "codes": SITES @ RNG.normal(size=9),
    "surface": np.sin(AGE / 15) * np.tanh(Z["dose"]),
    "sum": np.cos((AGE - 50) / 17 + (MASS - 25) / 3 - Z["dose"]),
}


def noise(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, width)) for width in widths]


def moved_by(effect, seed=0):
    effect = np.asarray(effect, float)
    return [x + effect[:, None] / effect.std() for x in noise(len(effect), 4, 3, seed=seed)]


VIEWS = moved_by(sum(np.asarray(effect, float) / np.std(effect) for effect in EFFECTS.values()))


def scores_of(fitted):
    return lambda data, given: [
        fitted.transform(data[view], view, data.z if given else None, raw=not given) for view in (0, 1)
    ]


def largest_correlation(fitted, new):
    return max(np.abs(confound.correlations(*scores_of(fitted)(new, given))).max() for given in (False, True))


def count_false_terms(rows, columns, studies):
    """Return how many studies of a Z that acts linearly get a term from the search."""

    def has_terms(seed):
        z, shared, *views = noise(rows, columns, 1, 4, 4, seed=seed)
        slopes = np.random.default_rng([seed, 1]).normal(size=(2, columns, 4))
        return bool(fit(PCCA(2), [x + shared + z @ own for x, own in zip(views, slopes, strict=True)], z).terms)

    return sum(map(has_terms, range(studies)))


def rejection_rates(studies):
    """Return how often the held-out test finds that unrelated groups correlate: told of the groups, and not."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 5)
    draws = [[rng.standard_t(3, (40, 1))[groups] + rng.normal(size=(200, 1)) for _ in "fg"] for _ in range(studies)]
    return [
        np.mean([Evidence.of(scores, None, None, groups=labels).p[0] <= 0.05 for scores in draws])
        for labels in (groups, None)
    ]
