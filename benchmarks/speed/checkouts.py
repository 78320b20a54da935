"""This checkout beside another, such as the last release, on the main jobs. It uses only public names.

python -m benchmarks checkouts -- FOLDER [JOB ...]

Each job has a new process for each checkout, and the two take turns. A ratio is the median over rounds.
"""

import functools
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

ROUNDS, STARTS = 7, 3
STEPS = "dcca-noi", "dcca", "dpcca-a", "dpcca-b", "dpcca", "dpcca-online"
JOBS = [*STEPS, "linear fit", "top_k", "text fit", "decoder", "sweep", "permutations", "bootstrap"]
JOBS += ["folds", "ridges", "default dpcca"]


def job(name: str):
    import jaxcca
    from jaxcca import inference

    rng, fit = np.random.default_rng(0), functools.partial(jaxcca.fit, progress=False)
    if name in STEPS:
        x, y, z = rng.standard_normal((3, 5120, 500), np.float32)
        cls = {"dcca-noi": jaxcca.DCCANOI, "dcca": jaxcca.DCCA, "dpcca-online": jaxcca.OnlineDPCCA}.get(name)
        cls = cls or functools.partial(jaxcca.DPCCA, adapt=False, variant=name.partition("-")[2] or "predictive")
        model = cls(128, (500,) * 3, "tanh", linear_start=False)
        # As for retrieval, so that there is no check for a leak, and the steps take most of the time.
        options = {"epochs": 4, "validation": 0.05, "monitor": "retrieval", "batch_size": 256}
        return functools.partial(fit, model, (x, x + y), z if model.needs_given else None, **options)
    if name == "default dpcca":
        from benchmarks.quality import confounded

        seen = confounded.nhanes(0, 16_000)[0]
        return functools.partial(fit, jaxcca.DPCCA(4), seen[:2], seen.z)
    if name == "linear fit":
        return functools.partial(fit, jaxcca.CCA(10), list(rng.normal(size=(2, 29_000, 500))))
    if name in ("folds", "ridges"):
        views, ridges = list(rng.standard_normal((2, 29_000, 500), np.float32)), np.logspace(-4, 0, 8).tolist()
        call = inference.cross_validate if name == "folds" else functools.partial(inference.choose_ridge, ridges=ridges)
        return functools.partial(call, jaxcca.CCA(10), views)
    if name == "top_k":
        vectors = rng.standard_normal((100_000, 128), np.float32)
        return functools.partial(jaxcca.retrieval.top_k, vectors[:4096], vectors, 10)
    if name == "text fit":
        words = (20_000 ** rng.random((8192, 12))).astype(int)
        views = [[" ".join(f"{letter}{word}" for word in row) for row in words] for letter in "ab"]
        return functools.partial(fit, jaxcca.Contrastive(256), views, epochs=3)
    if name == "decoder":
        captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(1000))
        return functools.partial(captioner.decode, jaxcca.scenes.synthetic(512, seed=1).scenes)
    if name == "sweep":
        grid, views = {"learning_rate": [1e-3, 3e-3], "seed": [0, 1]}, jaxcca.data.digit_halves()[:2]
        return functools.partial(jaxcca.sweep, jaxcca.DCCANOI.published(8), views, grid=grid, epochs=30, patience=30)
    views = list(rng.normal(size=(2, 1000, 50)))
    if name == "permutations":
        return functools.partial(inference.permutation_test, jaxcca.CCA(5), views, permutations=3000)
    return functools.partial(inference.bootstrap, jaxcca.CCA(5), views, draws=200)


def serve(name: str) -> None:
    warnings.simplefilter("ignore")
    call = job(name)
    print(flush=True)
    for _ in sys.stdin:
        begun = time.perf_counter()
        call()
        print(time.perf_counter() - begun, flush=True)


def race(name: str, checkouts: list[Path], rounds: int) -> np.ndarray:
    """Rounds × checkouts."""
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['serve']({name!r})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, cwd=checkouts[0], **pipes) as ours,
        subprocess.Popen(command, cwd=checkouts[1], **pipes) as theirs,
    ):

        def seconds(worker: subprocess.Popen) -> float:
            time.sleep(0.2)
            print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        for worker in (ours, theirs):
            worker.stdout.readline()
        return np.array([[seconds(ours), seconds(theirs)] for _ in range(rounds)])


def main() -> None:
    from benchmarks.common import print_table

    if len(sys.argv) < 2:
        sys.exit(__doc__)
    checkouts = [Path(__file__).parents[2], Path(sys.argv[1])]

    def row(name: str) -> list[str]:
        runs = [race(name, checkouts, 1 + ROUNDS * (not start)) for start in range(STARTS)]
        kinds = np.array([times[0] for times in runs]), runs[0][1:]
        return [name, *(f"{x:.2f}" for t in kinds for x in (np.median(t[:, 0]), np.median(t[:, 0] / t[:, 1])))]

    print_table(
        ["job", "first call, s", "× the other", "later calls, s", "× the other"], map(row, sys.argv[2:] or JOBS)
    )


if __name__ == "__main__":
    main()
