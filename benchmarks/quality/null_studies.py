"""Studies with nothing to find, and traps mixed at random. How often do the defaults report a finding?

python -m benchmarks null-studies -- [--studies 2000]
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage, signal, spatial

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
    design: dict | None = None  # what its author would state: weights, groups, blocks or coordinates

    def p(self, seed: int, **options) -> float:
        """Of the first component, or NaN if the call stops."""
        options = (self.design or {}) | options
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


def smooth(rng, widths):
    """A transect. Half have a rising column of distances, as the Doubs river data do."""
    size = rng.choice([30, 60, 200])
    curves = (ndimage.gaussian_filter1d(rng.normal(size=(3 * size, k)), size / 10, 0)[size:-size] for k in widths)
    views = [x / x.std() + 0.5 * rng.normal(size=x.shape) for x in curves]
    if rng.random() < 0.5:
        views[0][:, 0] = rng.random(size).cumsum()
    return views, None, {}


def periodic(rng, widths):
    """A lag of 12, or AR(2) with a period of 4."""
    size, poles = rng.choice([120, 240, 1000]), ([1, *[0] * 11, -0.8], [1, 0, 0.9])[rng.integers(2)]
    return [signal.lfilter([1], poles, rng.normal(size=(size + 200, k)), 0)[200:] for k in widths], None, {}


def random_walks(rng, widths):
    size, noise = rng.choice([60, 200, 1000]), rng.choice([0, 2])
    return [rng.normal(size=(size, k)).cumsum(0) + noise * rng.normal(size=(size, k)) for k in widths], None, {}


def unit_roots(rng, widths):
    """The changes of some random walks, against their own levels one step before."""
    walks = rng.normal(size=(rng.choice([60, 200, 1000]), rng.integers(1, 4))).cumsum(0)
    return [np.diff(walks, axis=0), walks[:-1]], None, {}


def copies(rng, widths):
    """Whole numbers, with each row entered twice and then shuffled."""
    size = rng.choice([60, 200])
    rows = rng.permutation(2 * size) % size
    return [rng.integers(1, 6, (size, 8))[rows] for _ in widths], None, {}


def stacked_visits(rng, widths):
    """A baseline, repeated beside each of five visits. Nothing says who is who."""
    size = rng.choice([20, 40, 100])
    baseline, level = (np.tile(rng.normal(size=(size, k)), (5, 1)) for k in widths)
    return [baseline, level + rng.normal(size=level.shape)], None, {}


def unlabelled_runs(rng, widths):
    count, length = ((6, 40), (20, 12), (10, 100))[rng.integers(3)]
    offsets = (np.repeat(rng.normal(size=(count, k)), length, 0) for k in widths)
    return [x + rng.normal(size=x.shape) for x in offsets], None, {}


def spread_by_interaction(rng, widths):
    z = rng.normal(size=(rng.choice([80, 400, 2000]), 2))
    return [rng.normal(size=(len(z), k)) * np.exp(0.5 * z.prod(1, keepdims=True).clip(-3, 3)) for k in widths], z, {}


def maps(rng, widths):
    """Smooth fields on a sphere, with their coordinates stated."""
    places = rng.normal(size=(rng.choice([68, 200, 400]), 3))
    places /= np.linalg.norm(places, axis=1, keepdims=True)
    kernel = np.exp(-np.square(spatial.distance.cdist(places, places) / rng.choice([0.3, 0.6, 1.0])))
    fields = (kernel @ rng.normal(size=(len(places), k)) for k in widths)
    return [x / x.std() + 0.3 * rng.normal(size=x.shape) for x in fields], None, {"coordinates": places}


def surveys(rng, widths):
    """Log-normal weights. Half of these surveys have two sampling units in each of 15 strata."""
    size = rng.choice([300, 1000, 4000])
    design, views = {"sample_weight": rng.lognormal(size=size)}, [rng.normal(size=(size, k)) for k in widths]
    if rng.random() < 0.5:
        unit = rng.integers(30, size=size)
        views = [x + 0.3 * rng.normal(size=(30, x.shape[1]))[unit] for x in views]
        design |= {"groups": unit, "blocks": unit // 2}
    return views, None, design


def uneven_groups(rng, widths):
    """11 or 30 groups of 1 to 60 rows."""
    count = rng.choice([11, 30])
    group = np.repeat(np.arange(count), rng.integers(1, 61, count))
    return (
        [rng.normal(size=(count, k))[group] + rng.normal(size=(len(group), k)) for k in widths],
        None,
        {"groups": group},
    )


DESIGNS = {
    draw.__name__.replace("_", " "): draw
    for draw in (
        smooth,
        periodic,
        random_walks,
        unit_roots,
        copies,
        stacked_visits,
        unlabelled_runs,
        spread_by_interaction,
        maps,
        surveys,
        uneven_groups,
    )
}


def of_design(seed: int, kind: str) -> Study:
    rng = np.random.default_rng(seed)
    views, z, design = DESIGNS[kind](rng, ((1, 1), (3, 3), (6, 4))[rng.integers(3)])
    return Study((PLS if rng.random() < 0.2 else CCA if z is None else PCCA)(1), views, z, [kind], design)


def null_study(seed: int) -> Study:
    """Every other one has traps, and the rest take the designs in turn."""
    return of_design(seed, list(DESIGNS)[seed // 2 % len(DESIGNS)]) if seed % 2 else with_traps(seed // 2)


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
    return study._replace(model=study.model.replace(splines=()), design=None).p(
        seed, dependence="independent", **options
    )


def rows_by_kind(studies: list[tuple[list[str], float, float]], kinds: tuple) -> list[list[str]]:
    def row(name: str, p: np.ndarray) -> list[str]:
        default, without = (np.mean(column[~np.isnan(column)] <= 0.05) for column in p.T)
        return [name, f"{len(p):,}", f"{default:.1%}", f"{np.isnan(p[:, 0]).mean():.1%}", f"{without:.1%}"]

    chosen = {"all": studies} | {kind: [study for study in studies if kind in study[0]] for kind in kinds}
    return [row(name, np.array([study[1:] for study in part])) for name, part in chosen.items()]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--studies", type=int, default=2000)
    count = parser.parse_args().studies
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)

    def run(draw, seeds: range) -> list:
        studies = zip(seeds, map(draw, seeds), strict=True)
        return [(study.kinds, study.p(seed), unaided(study, seed, early_stop=True)) for seed, study in studies]

    print_table(
        ["kind", "studies", "rejected", "stopped", "rejected, unaided"],
        rows_by_kind(run(null_study, range(count)), (*TRAPS, *DESIGNS)),
    )
    studies = run(lambda seed: clean(seed, 1.1), range(count // 5))
    print_table(
        ["rows", "studies", "power", "stopped", "power, unaided"], rows_by_kind(studies, ("clean", "sorted")), "power"
    )


if __name__ == "__main__":
    main()
