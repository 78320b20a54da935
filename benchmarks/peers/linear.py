"""Linear CCA of 29,000 × (500 + 500) beside cca-zoo, statsmodels and scikit-learn. Needs the extra `peers`.

python -m benchmarks linear

Each fits 10 components. scikit-learn finds them one at a time, so it gets 2 and one round.
"""

import warnings

import numpy as np
from cca_zoo import linear
from sklearn import cross_decomposition
from statsmodels.multivariate.cancorr import CanCorr

import jaxcca
from benchmarks.common import print_table, seconds

ROWS, WIDTH, COMPONENTS, ROUNDS = 29_000, 500, 10, 6


def main() -> None:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(ROWS, COMPONENTS)) * np.geomspace(0.2, 0.04, COMPONENTS)
    x, y = (signal @ rng.normal(size=(COMPONENTS, WIDTH)) + rng.normal(size=(ROWS, WIDTH)) for _ in "xy")
    fit, model, fitted = jaxcca.fit, jaxcca.CCA(COMPONENTS), {}  # imports are timed for no library
    fits = {
        "jaxcca": lambda: fit(model, (x, y)),
        "cca-zoo, CCA": lambda: linear.CCA(COMPONENTS).fit([x, y]),
        "cca-zoo, MCCA without PCA": lambda: linear.MCCA(COMPONENTS, pca=False).fit([x, y]),
        "statsmodels": lambda: CanCorr(x, y),
        "scikit-learn": lambda: cross_decomposition.CCA(2).fit(x, y),
    }
    times: dict[str, list[float]] = {name: [] for name in fits}
    for round_ in range(ROUNDS):
        for name in list(fits)[: -1 if round_ else None]:
            times[name].append(seconds(lambda name=name: fitted.update({name: fits[name]()})))

    def first_correlation(name: str) -> float:
        if name in ("jaxcca", "statsmodels"):
            return fitted[name].correlations[0] if name == "jaxcca" else fitted[name].cancorr[0]
        f, g = fitted[name].transform(x, y) if name == "scikit-learn" else fitted[name].transform([x, y])
        return np.corrcoef(f[:, 0], g[:, 0])[0, 1]

    rows = []
    for name, own in times.items():
        later = own[1:] or own
        spread = f"{np.median(later):.2f} ({min(later):.2f} to {max(later):.2f})"
        ratio = np.median(later) / np.median(times["jaxcca"][1:])
        first = f"{own[0]:.2f}", f"{own[0] / times['jaxcca'][0]:.1f}"
        rows.append([name, *first, spread, f"{ratio:.1f}", f"{first_correlation(name):.5f}"])
    print_table(
        ["library", "first call, s", "× jaxcca's first", "later calls, s", "× jaxcca", "first correlation"], rows
    )


if __name__ == "__main__":
    main()
