"""Does a model find what two views share, and leave out a confound that Z determines?

python -m benchmarks generators|faces|nhanes|impac [-- MODEL ...]
python -m benchmarks confound-calibration confound-cost linear-z

Models have their default settings. A leak is the largest held-out R² of a score from Z, by 100 extra trees with
leaves of 5; `repeated` is that from the earlier scores, and `recovered` that of a column of Z from a view's scores.
"cca-zoo" needs the extra `peers`.
"""

import functools
import sys
import time
import warnings
from collections.abc import Callable
from unittest import mock

import numpy as np
import pandas as pd

import jaxcca
from benchmarks.common import measure, print_table, seconds
from benchmarks.quality import confounded, zoo
from benchmarks.quality.confounded import Data, Generator, correlations, forest_r2, repeated
from jaxcca._core.errors import LeakError

MODELS = ["cca", "pcca-linear", "pcca", "dcca-noi", "dpcca-a", "dpcca-b", "cca-zoo", "dpcca"]
COMPONENTS = {"faces": 30, "nhanes": 4, "impac": 4}
# Each seed draws other sizes for each shape, so that three seeds make 18 different generators.
SIZES = [(500, 50, False), (2000, 10, False), (20_000, 3, True), (2000, 50, True), (500, 1, True), (5000, 25, False)]

Scores = Callable[[Data, bool], list[np.ndarray]]  # of both views, with Z or without


def fit(name: str, components: int, seen: Data, new: Data, seed: int) -> tuple[Scores, bool, bool]:
    """The scores; whether the model told of a leak, in `fit` or at the `new` rows; and whether it has networks."""
    if name == "cca-zoo":
        return cca_zoo(components, seen, seed), False, True
    settings = {"splines": ()} if name in ("pcca-linear", "dpcca-a", "dpcca-b") else {}
    settings |= {"ridge": 0.01} if seen.x.shape[1] > 100 and name in MODELS[:3] else {}
    model = zoo.build(name.removesuffix("-linear"), components, **settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            fitted = zoo.fit(model, seen[:2], seen.z, seed)
            has_told = any("Z may still" in str(warning.message) for warning in caught)
        except LeakError as error:
            fitted, has_told = error.fitted, True

    def checked_scores(data: Data, given: bool) -> list[np.ndarray]:
        z = data.z if given and model.needs_given else None
        return [fitted.transform(data[view], view, z, raw=z is None) for view in (0, 1)]

    def scores(data: Data, given: bool) -> list[np.ndarray]:
        # Rows that `transform` refuses are the worst ones, and to leave them out would flatter the model.
        with mock.patch("jaxcca.fitting.result.require_within_curves"):
            return checked_scores(data, given)

    try:
        checked_scores(new, True)
    except jaxcca.InputError:
        has_told = True

    return scores, has_told, isinstance(model, jaxcca.DeepModel) and not fitted.diagnostics.fallback


def cca_zoo(components: int, seen: Data, seed: int) -> Scores:
    """Its DPCCA with a network of Z, at jaxcca's widths, for 1,000 steps; then PCCA of the outputs given Z and H."""
    import torch
    from cca_zoo.deep import DPCCA
    from torch import nn

    def inputs(data: Data) -> list:
        each = zip((*data[:2], numbers(data.z)), (*seen[:2], numbers(seen.z)), strict=True)
        return [torch.tensor((x - base.mean(0)) / base.std(0).clip(1e-6), dtype=torch.float32) for x, base in each]

    def network(x, outputs: int, width: int = max(64, 8 * components)) -> nn.Module:
        layers = nn.Linear(x.shape[1], width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs)
        return nn.Sequential(*layers)

    torch.manual_seed(seed)
    x, y, z = inputs(seen)
    networks = [network(x, components), network(y, components), network(z, 32)]
    model = DPCCA(components, networks[:2], networks[2], reg_covar=1e-2)
    optimizer = torch.optim.Adam(model.parameters(), model.learning_rate)
    for rows in torch.randint(len(x), (1000, 256)):
        optimizer.zero_grad()
        model.loss({"views": [x[rows], y[rows]], "partials": z[rows]})["objective"].backward()
        optimizer.step()

    def outputs(data: Data) -> tuple[list, np.ndarray]:
        f, g, h = (own(x).detach().numpy() for own, x in zip(networks, inputs(data), strict=True))
        return [f, g], np.c_[numbers(data.z), h]

    head = jaxcca.fit(jaxcca.PCCA(components, splines=()), *outputs(seen))

    def scores(data: Data, given: bool) -> list[np.ndarray]:
        views, z = outputs(data)
        return [head.transform(own, view, z if given else None, raw=not given) for view, own in enumerate(views)]

    return scores


def numbers(z: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(z).to_numpy(float)


def leak(scores: Scores, seen: Data, new: Data, given: bool = False) -> float:
    pairs = zip(scores(seen, given), scores(new, given), strict=True)
    return max(0, *(forest_r2(numbers(seen.z), before, numbers(new.z), after).max() for before, after in pairs))


def recovered(scores: Scores, seen: Data, new: Data) -> float:
    pairs = zip(scores(seen, False), scores(new, False), strict=True)
    return max(
        0, *(forest_r2(before, standard(seen, seen), after, standard(new, seen)).max() for before, after in pairs)
    )


def standard(data: Data, base: Data) -> np.ndarray:
    """Z, without the indicators of levels that are too rare to have an R²."""
    z, known = numbers(data.z), numbers(base.z)
    common = (known != 0).mean(0) > 0.05
    return z[:, common] / known[:, common].std(0)


def signal_kept(scores: Scores, seen: Data, new: Data) -> float:
    """The signal's held-out R² from view 0's scores without Z, as a share of that from all its columns."""
    from sklearn.linear_model import LinearRegression

    pairs = (scores(seen, False)[0], scores(new, False)[0]), (seen.x, new.x)
    found, best = (LinearRegression().fit(a, seen.truth).score(b, new.truth) for a, b in pairs)
    return found / best


def generators(name: str) -> list[str]:
    null, signal, networks, shares = [], [], [], []
    for seed in range(3):
        for number, shape in enumerate(confounded.SHAPES):
            generator = Generator(shape, *SIZES[(number + seed) % len(SIZES)])
            seen, new = generator.draw(seed)
            scores, warned, has_networks = fit(name, 2, seen, new, seed)
            networks.append(has_networks)
            null.append((np.abs(correlations(*scores(new, True))).max(), warned))
            if generator.rows >= 2000:
                seen, new = generator._replace(signal="linear").draw(seed)
                scores, warned, has_networks = fit(name, 2, seen, new, seed)
                networks.append(has_networks)
                signal.append((signal_kept(scores, seen, new), warned))
                shares.append((repeated(scores(seen, False), scores(new, False)).max(), recovered(scores, seen, new)))
            print(name, generator, null[-1], signal[-1:], file=sys.stderr, flush=True)
    (rho, warned), (kept, alarmed) = np.transpose(null), np.transpose(signal)
    return [
        f"{sum(networks)} of {len(networks)}",
        f"{np.median(rho):.2f}, {rho.max():.2f}",
        f"{((rho > 0.1) & (warned == 0)).sum()} of {len(rho)}",
        f"{np.median(kept):.2f}, {kept.min():.2f}",
        *(f"{np.median(share):.2f}, {share.max():.2f}" for share in np.transpose(shares).clip(0)),
        f"{warned.sum() + alarmed.sum():.0f} of {len(rho) + len(kept)}",
    ]


def real(task: str, name: str) -> list[str]:
    from sklearn.neighbors import KNeighborsClassifier

    found, networks = [], 0
    for seed in range(3):
        seen, new = getattr(confounded, task)(seed)
        scores, _, has_networks = fit(name, COMPONENTS[task], seen, new, seed)
        networks += has_networks
        found.append([])
        for given in (False, True):
            found[-1] += [correlations(*scores(new, given)).mean(), leak(scores, seen, new, given)]
        found[-1] += [max(*repeated(scores(seen, False), scores(new, False)), 0), recovered(scores, seen, new)]
        if seen.truth is not None:
            voter = KNeighborsClassifier(5).fit(scores(seen, False)[0], seen.truth)
            found[-1].append(voter.score(scores(new, False)[0], new.truth))
    return [f"{networks} of 3", *(f"{each.mean():.3f} ± {each.std(ddof=1):.3f}" for each in np.transpose(found))]


def calibration(draws: int = 200) -> None:
    """With no signal: the p-value in a fit's summary, and that of `held_out_test` on 1,000 new rows."""
    shapes, found = list(confounded.SHAPES), []
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        sizes = (
            rng.choice([500, 800, 1200, 2000], p=[0.35, 0.3, 0.3, 0.05]),
            rng.choice([1, 3, 10, 50]),
            rng.random() < 0.5,
        )
        seen, new = Generator(shapes[seed % len(shapes)], *sizes).draw(seed, 1000)
        fitted = jaxcca.fit(jaxcca.DPCCA(2), seen[:2], seen.z, seed=seed)
        try:
            held_out = jaxcca.inference.held_out_test(fitted, new[:2], new.z)
        except jaxcca.InputError:  # a new row lies past a curve of Z
            held_out = pd.DataFrame()
        tables = fitted.summary().leak, held_out
        found.append([table["p"].min() <= 0.05 if "p" in table else np.nan for table in tables])
    rows = zip(("summary", "held_out_test"), np.nanmean(found, 0), np.isnan(found).sum(0), strict=True)
    print_table(["p-value", "rejects at 5%", "withheld"], [[a, f"{b:.1%}", f"{c} of {draws}"] for a, b, c in rows])


def one_fit(task: str) -> None:
    seen = (getattr(confounded, task)(0) if task in COMPONENTS else Generator("smooth", 2000, 10).draw(0))[0]
    begun = time.perf_counter()
    jaxcca.fit(jaxcca.DPCCA(COMPONENTS.get(task, 2)), seen[:2], seen.z)
    print(time.perf_counter() - begun)


def linear_z(draws: int = 200) -> None:
    """Where Z acts linearly: how often a default fit adds a term, and what it costs beside one with `splines=()`."""

    def draw(rows: int, width: int, columns: int, seed: int) -> tuple:
        rng = np.random.default_rng(seed)
        z, shared = rng.normal(size=(rows, columns)), rng.normal(size=(rows, 1))
        return [rng.normal(size=(rows, width)) + shared + z @ rng.normal(size=(columns, width)) for _ in "xy"], z

    def row(*shape: int) -> list[str]:
        count = draws if shape[0] <= 2000 else draws // 4
        added = sum(bool(jaxcca.fit(jaxcca.PCCA(2), *draw(*shape, seed)).terms) for seed in range(count))
        calls = (functools.partial(jaxcca.fit, jaxcca.PCCA(2, splines=own), *draw(*shape, 0)) for own in ((), None))
        plain, default = (1000 * np.median([seconds(call) for _ in range(15)]) for call in calls)
        return [
            f"{shape[0]:,} × {shape[1]} + {shape[1]}",
            str(shape[2]),
            f"{added} of {count}",
            f"{plain:.0f}",
            f"{default:.0f}",
            f"{3 * plain + 30:.0f}",
        ]

    shapes = [
        (150, 5, 80),
        (500, 5, 3),
        (2000, 10, 10),
        (2000, 10, 50),
        (2000, 10, 258),
        (20_000, 100, 3),
        (200_000, 10, 5),
    ]
    header = ["rows × columns", "columns of Z", "fits with a term", "plain fit, ms", "default, ms", "3 × plain + 30"]
    print_table(header, (row(*shape) for shape in shapes))


def cost() -> None:
    """Each fit is a process of its own, which must compile everything."""
    tasks, command = [*COMPONENTS, "generator"], [sys.executable, "-m", __spec__.name, "one"]
    found = zip(tasks, (measure([task], command) for task in tasks), strict=True)
    print_table(["task", "fit, s", "peak, GB"], [[task, f"{float(s):.0f}", f"{gb:.2f}"] for task, (_, gb, s) in found])


def main() -> None:
    task, *names = sys.argv[1:] or [""]
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    if task == "one":
        return one_fit(*names)
    if other := {"calibration": calibration, "cost": cost, "linear-z": linear_z}.get(task):
        return other()
    if task == "generators":
        run, header = (
            generators,
            [
                "no signal: median, worst",
                "false in silence",
                "signal kept: median, worst",
                "repeated",
                "recovered",
                "warned",
            ],
        )
    elif task in COMPONENTS:
        run, header = functools.partial(real, task), ["correlation", "leak", "with Z: correlation", "with Z: leak"]
        header += ["repeated", "recovered"]
    else:
        sys.exit(__doc__)
    print_table(
        ["model", "networks", *header, *["identity"] * (task == "faces")],
        ([name, *run(name)] for name in names or MODELS),
    )


if __name__ == "__main__":
    main()
