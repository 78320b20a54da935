"""Default deep fits beside the plain loop, cca-zoo and ridge CCA. Needs the extra `peers`.

python -m benchmarks defaults -- [PART OF A TASK'S NAME]

Each fit has a new process, with nothing compiled, and its time includes the imports. The rows come from a file that is
ready, so no time goes on parsing.
"""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

RACERS = ["DCCANOI", "DCCA"]
OTHERS = ["DCCAE", "DCCAEY", "DCCASDL", "BarlowTwins", "VICReg"]  # whose own measure is correlation too
PEER_SECONDS = 30


def correlation(f: np.ndarray, g: np.ndarray) -> float:
    return float(np.diag(np.corrcoef(f.T, g.T), f.shape[1]).mean())


def scaled(train: list, test: list, are_pixels: bool) -> tuple[list, list]:
    """Standardise the columns of a table, as a researcher would for a loop or for cca-zoo."""
    if are_pixels:
        return train, test
    moments = [(x.mean(0), x.std(0).clip(1e-6)) for x in train]
    train, test = ([(x - mean) / sd for x, (mean, sd) in zip(part, moments, strict=True)] for part in (train, test))
    return train, test


def ours(name: str, train: list, components: int) -> Callable:
    import jaxcca

    model = getattr(jaxcca, name)(components)
    if name == "CCA":
        model = jaxcca.inference.choose_ridge(model, train, ridges=(0.001, 0.01, 0.1, 0.3, 1, 3))[0]
    fitted = jaxcca.fit(model, train)
    return lambda *views: [fitted.transform(x, view) for view, x in enumerate(views)]


def cca_zoo(train: list, test: list, components: int, target: float, begun: float) -> tuple[float, float]:
    """Train its DCCA, with the loop's networks, until it reaches the target on the test rows or runs out of time.

    It has a bare loop in place of Lightning, and its scoring is not timed.
    """
    import torch
    from cca_zoo.deep import DCCA
    from torch import nn

    def network(inputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(inputs, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, components)
        )

    torch.manual_seed(0)
    train, test = ([torch.from_numpy(x) for x in part] for part in (train, test))
    model = DCCA(components, [network(x.shape[1]) for x in train])
    optimizer = torch.optim.Adam(model.parameters(), model.learning_rate, fused=True)
    best, spent = 0.0, time.perf_counter() - begun
    from benchmarks.peers.plain_loop import linear_cca

    while best < target and spent < PEER_SECONDS:
        begun = time.perf_counter()
        for rows in torch.randint(len(train[0]), (50, 256)):
            optimizer.zero_grad()
            model.loss({"views": [x[rows] for x in train]})["objective"].backward()
            optimizer.step()
        spent += time.perf_counter() - begun
        with torch.no_grad():
            weights = linear_cca(*(h.numpy() for h in model([x[:10_000] for x in train])))
            best = max(best, correlation(*(h.numpy() @ w for h, w in zip(model(test), weights, strict=True))))
    return best, spent


def work(name: str, file: str, components: int, are_pixels: bool, target: float) -> tuple[float, float]:
    """Return the mean test correlation, and the seconds until the model was ready."""
    begun = time.perf_counter()
    warnings.simplefilter("ignore")
    x, y, *test = np.load(file).values()
    if name in ("loop", "cca-zoo"):
        (x, y), test = scaled([x, y], test, are_pixels)
    if name == "cca-zoo":
        return cca_zoo([x, y], test, components, target, begun)
    if name == "loop":
        from benchmarks.peers import plain_loop

        scores = plain_loop.fit(x, y, components)
    else:
        scores = ours(name, [x, y], components)
    spent = time.perf_counter() - begun
    return correlation(*scores(*test)), spent


def main() -> None:
    from benchmarks.common import measure, print_table
    from benchmarks.peers.default_tasks import TASKS

    tasks = {name: task for name, task in TASKS.items() if " ".join(sys.argv[1:]) in name}
    folder = tempfile.TemporaryDirectory()
    for name, task in tasks.items():
        train, test = task.split()
        np.savez(Path(folder.name, f"{name}.npz"), *train, *test)

    def run(model: str, name: str, target: float = 0) -> list[float]:
        arguments = model, str(Path(folder.name, f"{name}.npz")), tasks[name].components, tasks[name].are_pixels, target
        return json.loads(measure(["--work", json.dumps(arguments)], [sys.executable, "-m", __spec__.name])[2])

    def race() -> Iterator[list[str]]:
        for name, task in tasks.items():
            rho, seconds = run("loop", name)
            cells = [name, f"{task.rows:,}", str(task.components), f"{rho:.3f} in {seconds:.1f} s"]
            for own, spent in (run(model, name) for model in RACERS):
                cells += [f"{own:.3f} in {spent:.1f} s", f"{spent / seconds:.2f}"]
            reached, spent = run("cca-zoo", name, rho)
            yield [*cells, f"{spent:.1f} s" if reached >= rho else f"only {reached:.3f}"]

    timed = [column for model in RACERS for column in (model, f"{model}, × the loop's time")]
    print_table(["task", "rows", "components", "the loop", *timed, "cca-zoo to the loop's figure"], race())
    rows = (
        [name, *(f"{run(model, name)[0]:.3f}" for model in ("CCA", *OTHERS))]
        for name in tasks
        if tasks[name].rows < 10_000
    )
    print_table(["task", "ridge CCA", *OTHERS], rows, part="others")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        print(json.dumps(work(*json.loads(sys.argv[2]))))
    else:
        main()
