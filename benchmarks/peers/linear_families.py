"""TCCA and RobustCCA beside cca-zoo's, on planted signals. Needs the extra `peers`.

python -m benchmarks linear-families

Each figure is the mean of five draws. Quality is measured on new, clean rows.
"""

import time
import warnings

import numpy as np
from cca_zoo import linear as peers

import jaxcca
from benchmarks.common import print_table

SEEDS = range(5)
FAULTS = {
    "clean": lambda x, y, rng: (x, y),
    "scattered": lambda x, y, rng: (10 * rng.normal(size=x.shape), 10 * rng.normal(size=y.shape)),
    "a far cluster": lambda x, y, rng: (0.3 * x + 4, 0.3 * y - 4),
    "reversed": lambda x, y, rng: (x, -y),
    "mispaired": lambda x, y, rng: (x, np.roll(y, 1, 0)),
}


def planted(rng, rows: int, widths: tuple[int, ...], count: int, draw) -> tuple[list, list, np.ndarray]:
    """Training views, test views and the test rows' signal."""
    signal = draw(size=(2 * rows, count))
    views = [2 * signal @ rng.normal(size=(count, w)) / w**0.5 + 0.7 * rng.normal(size=(2 * rows, w)) for w in widths]
    return [x[:rows] for x in views], [x[rows:] for x in views], signal[rows:]


def timed(model, train: list, test: list) -> tuple[list, float]:
    begun = time.perf_counter()
    if hasattr(model, "fit"):
        seconds = model.fit(train) and time.perf_counter() - begun
        return model.transform(test), seconds
    fitted, seconds = jaxcca.fit(model, train), time.perf_counter() - begun
    return [fitted.transform(x, view) for view, x in enumerate(test)], seconds


def tensor(model, widths: tuple[int, ...], seed: int) -> tuple[float, float]:
    """Each skewed signal's best correlation with one of the scores, averaged."""
    rng = np.random.default_rng(seed)
    train, test, signal = planted(rng, 3000, widths, 3, rng.exponential)
    scores, seconds = timed(model, train, test)
    return np.mean([np.abs(np.corrcoef(signal.T, f.T)[:3, 3:]).max(1) for f in scores]), seconds


def robust(model, fault, seed: int) -> tuple[float, float]:
    """The first correlation, after a fault in a fifth of the training rows."""
    rng = np.random.default_rng(seed)
    (x, y), test, _ = planted(rng, 1000, (20, 20), 1, rng.normal)
    x[:200], y[:200] = fault(x[:200], y[:200], rng)
    (f, g), seconds = timed(model, [x, y], test)
    return np.corrcoef(f[:, 0], g[:, 0])[0, 1], seconds


def cell(measure, *arguments) -> str:
    return "{:.3f} in {:.3f} s".format(*np.mean([measure(*arguments, seed) for seed in SEEDS], 0))


def main() -> None:
    warnings.simplefilter("ignore")
    models = {"jaxcca": jaxcca.TCCA(3), "cca-zoo": peers.TCCA(3, random_state=0), "GCCA": jaxcca.GCCA(3)}
    for model in models.values():  # imports
        tensor(model, (5, 5, 5), 0)
    shapes = (20,) * 3, (100,) * 3, (25,) * 4
    print_table(
        ["views × columns", *models],
        ([f"{len(w)} × {w[0]}", *(cell(tensor, m, w) for m in models.values())] for w in shapes),
    )
    models = {"RobustCCA": jaxcca.RobustCCA(1), "CCA": jaxcca.CCA(1)}
    models |= {
        f"cca-zoo's {cls.__name__}": cls(1, random_state=0)
        for cls in (peers.HuberCCA, peers.RANSACCCA, peers.TrimmedCCA)
    }
    robust(models["RobustCCA"], FAULTS["clean"], 0)
    print_table(
        ["fault", *models],
        ([name, *(cell(robust, m, own) for m in models.values())] for name, own in FAULTS.items()),
        "robust",
    )


if __name__ == "__main__":
    main()
