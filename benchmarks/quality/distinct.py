"""Is each component a factor of its own?

python -m benchmarks factors factor-calibration nhanes-components

`repeated` and the factors' R² are by 100 extra trees with leaves of 5, which learn from the training rows.
"""

import subprocess
import sys
import time
import warnings
from collections.abc import Iterator

import numpy as np

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality import confounded
from benchmarks.quality.confounded import Data, forest_r2, repeated

NOISE = np.array([0.15, 0.7, 1.0])
FAMILIES = ("normal", "smooth", "interaction", "labels")


def draw(family: str, seed: int, rows: int = 8000) -> tuple[Data, Data]:
    """Three factors with noise, and seven columns of noise, rotated, times 0.8, through tanh. There are 2,000 new rows.

    In all but the "normal" family, two of the seven are confounds of that shape. The factors are uniform under
    "interaction", and skewed under "labels". The `truth` is the factors, and then view 0's noisy copies of them.
    """
    rng, size = np.random.default_rng([seed, FAMILIES.index(family)]), (rows + 2000, 3)
    others = {"interaction": rng.uniform(-(3**0.5), 3**0.5, size), "labels": rng.gamma(4, 0.5, size) - 2}
    factors, z, sources = others.get(family, rng.normal(size=size)), None, rng.normal(size=(2, size[0], 10))
    sources[..., :3] = factors + NOISE * sources[..., :3]
    if family != "normal":
        confound, z = confounded.confound(family, rng.uniform(-2, 2, (size[0], 2)), rng)
        sources[..., 3:5] = confound + 0.2 * sources[..., 3:5]
    x, y = (np.tanh(0.8 * source @ np.linalg.qr(rng.normal(size=(10, 10)))[0]) for source in sources)
    return Data(x, y, z, np.hstack([factors, sources[0, :, :3]])).split(rows)


def fit(seen: Data, count: int, seed: int, **settings: object) -> jaxcca.Fitted:
    model = (jaxcca.DCCANOI if seen.z is None else jaxcca.DPCCA)(count, **settings)
    return jaxcca.fit(model, seen[:2], seen.z, seed=seed)


def scores(fitted: jaxcca.Fitted, data: Data) -> list[np.ndarray]:
    return [fitted.transform(data[view], view, raw=True) for view in (0, 1)]


def recovery(fitted: jaxcca.Fitted, seen: Data, new: Data) -> np.ndarray:
    """Each factor's R² from view 0's scores, as a share of that from its noisy copy by a polynomial of degree 7."""
    factors, copies = np.hsplit(new.truth, 2)
    best = [
        np.polynomial.Polynomial.fit(x, factor, 7)(x).var() / factor.var()
        for x, factor in zip(copies.T, factors.T, strict=True)
    ]
    return forest_r2(scores(fitted, seen)[0], seen.truth[:, :3], scores(fitted, new)[0], factors) / best


def listed(values: np.ndarray) -> str:
    return ", ".join(f"{max(value, 0):.2f}" for value in values)


def factors() -> Iterator[list[str]]:
    for family in FAMILIES:
        for distinct in (False, True):
            shares, repeats = [], []
            for seed in range(3):
                seen, new = draw(family, seed)
                fitted = fit(seen, 3, seed, distinct=distinct)
                shares.append(recovery(fitted, seen, new))
                repeats.append(repeated(scores(fitted, seen), scores(fitted, new)))
            yield [family, "yes" if distinct else "no", listed(np.min(shares, 0)), listed(np.max(repeats, 0))]


def calibration(draws: int = 100) -> Iterator[list[str]]:
    """Of a fourth component: in the summary, if the model takes Z, and on new rows. Networks are always kept."""
    summaries, tests = [], []
    for seed in range(draws):
        seen, new = draw(FAMILIES[seed % len(FAMILIES)], 100 + seed)
        fitted = fit(seen, 4, seed, distinct=True, hidden=(64, 64))
        tests.append(jaxcca.inference.held_out_test(fitted, new[:2], new.z)["p"] <= 0.05)
        summaries += [] if seen.z is None else [fitted.summary().leak["p"] <= 0.05]
    for name, rejected in (("summary", np.array(summaries)), ("held_out_test", np.array(tests))):
        yield [name, *(f"{count} of {len(rejected)}" for count in rejected.sum(0)[2:])]


SETTINGS = {"linear encoders": {"hidden": ()}, "`distinct=False`": {"distinct": False}, "default": {}}


def nhanes() -> Iterator[list[str]]:
    """The times are of a process of its own, which must compile everything."""
    for name, settings in SETTINGS.items():
        rho, repeats, leaks = [], [], []
        for seed in range(3):
            seen, new = confounded.nhanes(seed, 16_000)
            fitted = fit(seen, 4, seed, **settings)
            before, after = scores(fitted, seen), scores(fitted, new)
            rho.append(confounded.correlations(*after))
            repeats.append(repeated(before, after))
            leaks += [forest_r2(seen.z, a, new.z, b).max() for a, b in zip(before, after, strict=True)]
        seconds = subprocess.check_output([sys.executable, "-m", __spec__.name, "time", name], text=True).split()
        yield [name, listed(np.mean(rho, 0)), listed(np.max(repeats, 0)), listed([max(leaks)]), *seconds]


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    if (task := sys.argv[1]) == "time":
        seen = confounded.nhanes(0, 16_000)[0]
        for _ in range(2):
            begun = time.perf_counter()
            fit(seen, 4, 0, **SETTINGS[sys.argv[2]])
            print(f"{time.perf_counter() - begun:.1f}")
    elif task == "factors":
        print_table(["family", "distinct", "each factor's R², of the best possible", "repeated"], factors())
    elif task == "calibration":
        print_table(["p ≤ 0.05", "third component", "fourth"], calibration())
    else:
        print_table(["`DPCCA(4)`", "correlations", "repeated", "leak", "first fit, s", "second, s"], nhanes())


if __name__ == "__main__":
    main()
