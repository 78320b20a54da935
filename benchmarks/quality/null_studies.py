"""Studies with nothing to find, and traps mixed at random. How often do the defaults report a finding?

python -m benchmarks null-studies -- [--studies 1000]
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import jaxcca
from benchmarks.common import print_table
from jaxcca import CCA, GCCA, PCCA, PLS, inference

SIZES = (40, 80, 150, 400, 1000, 4000, 20_000)
TRAPS = ("curve", "interaction", "numbered sites", "unequal spread", "series", "subjects", "wide", "labels", "tails")
CURVES = (lambda t: t**2, lambda t: np.sin(2.5 * t), lambda t: 1.0 * (t > 0.4), np.abs, np.exp)


class Study(NamedTuple):
    model: object
    views: list
    given: pd.DataFrame | None
    kinds: list[str]

    def p(self, seed: int, **options) -> float:
        """Of the first component, or NaN if the call stops."""
        try:
            return inference.permutation_test(self.model, self.views, self.given, seed=seed, **options).table["p"][1]
        except jaxcca.InputError:
            return np.nan


def with_traps(seed: int, sizes: tuple = SIZES) -> Study:
    """One to three of them. Given Z and the subjects, the views are independent; or the labels are, of the views."""
    rng = np.random.default_rng(seed)
    traps = list(rng.choice(TRAPS, rng.integers(1, 4), replace=False))
    traps = [trap for trap in traps if trap != "series" or "subjects" not in traps]
    size = rng.choice(sizes[:2] if "wide" in traps else sizes)
    widths = (120, 21) if "wide" in traps else ((3, 3), (6, 6), (12, 5))[rng.integers(3)]
    n_subjects = max(20, size // rng.choice([2, 5]))
    subject = np.sort(rng.integers(n_subjects, size=size)) if "subjects" in traps else np.arange(size)
    age, sex = rng.uniform(-1.7, 1.7, size)[subject], rng.integers(2, size=size)[subject]
    site = rng.integers(min(rng.choice([4, 12, 60]), size // 8), size=size)[subject]
    persistence, spread = rng.choice([0.5, 0.7, 0.9, 0.98]), np.exp(rng.normal(0, 0.5, size))[site, None]
    effects, z = [], {}
    if "curve" in traps:
        effects.append(CURVES[rng.integers(len(CURVES))](age))
    if "interaction" in traps:
        effects.append(age * (2 * sex - 1))
    if effects or rng.random() < 0.3:
        effects, z = [*effects, age], {"age": 50 + 15 * age, "sex": pd.Categorical(sex)}
    if {"numbered sites", "unequal spread"} & set(traps):
        effects.append(rng.normal(size=size)[site])
        z["site"] = site if "numbered sites" in traps else pd.Categorical(site)
    strength = rng.choice([0.3, 1.0, 2.0])

    def view(width: int) -> np.ndarray:
        x = rng.standard_t(4, (size, width)) if "tails" in traps else rng.normal(size=(size, width))
        if "series" in traps:
            x = signal.lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], x, axis=0)
        x = x + rng.normal(size=(size, width))[subject] * ("subjects" in traps)
        x = x * spread if "unequal spread" in traps else x
        return x + sum(strength * np.outer(effect / effect.std(), rng.normal(size=width)) for effect in effects)

    views, model = list(map(view, widths)), (PLS if rng.random() < 0.2 else PCCA if z else CCA)(1)
    if "labels" in traps:
        views[1][:, :3] += views[0][:, :3]
        views, model = [*views, pd.Categorical(np.array(list("abc"))[rng.integers(3, size=size)[subject]])], GCCA(1)
    frames = [pd.DataFrame(x).set_axis(subject) for x in views]
    return Study(model, frames, pd.DataFrame(z, subject) if z else None, traps)


def clean(seed: int, strength: float, sizes: tuple = SIZES) -> Study:
    """Independent rows, on which any Z acts linearly. The views share a signal that falls with the root of the rows."""
    rng = np.random.default_rng(seed)
    size, n_given, is_sorted = rng.choice(sizes), rng.choice([0, 1, 3]), rng.random() < 0.5
    z, shared = rng.normal(size=(size, n_given)), rng.normal(size=(size, 1)) * np.sqrt(strength / np.sqrt(size))
    widths = ((3, 3), (6, 6), (12, 5))[rng.integers(3)]
    views = [rng.normal(size=(size, width)) + z @ rng.normal(size=(n_given, width)) + shared for width in widths]
    columns = np.hstack([*views, z])
    order = columns[:, rng.integers(columns.shape[1])].argsort() if is_sorted else np.arange(size)
    given = pd.DataFrame(z[order]) if n_given else None
    return Study(PCCA(1) if n_given else CCA(1), [x[order] for x in views], given, ["sorted" if is_sorted else "clean"])


def unaided(study: Study, seed: int, **options) -> float:
    """With the rows taken as independent, and only Z's linear effect removed."""
    return study._replace(model=study.model.replace(splines=())).p(seed, dependence="independent", **options)


def rows_by_kind(studies: list[tuple[list[str], float, float]], kinds: tuple) -> list[list[str]]:
    def row(name: str, p: np.ndarray) -> list[str]:
        default, without = (np.mean(column[~np.isnan(column)] <= 0.05) for column in p.T)
        return [name, f"{len(p):,}", f"{default:.1%}", f"{np.isnan(p[:, 0]).mean():.1%}", f"{without:.1%}"]

    chosen = {"all": studies} | {kind: [study for study in studies if kind in study[0]] for kind in kinds}
    return [row(name, np.array([study[1:] for study in part])) for name, part in chosen.items()]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--studies", type=int, default=1000)
    count = parser.parse_args().studies
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)

    def run(draw, seeds: range) -> list:
        studies = zip(seeds, map(draw, seeds), strict=True)
        return [(study.kinds, study.p(seed), unaided(study, seed, early_stop=True)) for seed, study in studies]

    print_table(
        ["trap", "studies", "rejected", "stopped", "rejected, unaided"],
        rows_by_kind(run(with_traps, range(count)), TRAPS),
    )
    studies = run(lambda seed: clean(seed, 1.1), range(count * 2 // 5))
    print_table(
        ["rows", "studies", "power", "stopped", "power, unaided"], rows_by_kind(studies, ("clean", "sorted")), "power"
    )


if __name__ == "__main__":
    main()
