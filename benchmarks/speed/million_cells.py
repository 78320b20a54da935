"""A million simulated cells from disk: 20,000 genes and 200,000 peaks, with 200 million non-zeros.

python -m benchmarks million-cells -- [CELLS]

It writes 1.6 GB to a temporary folder. The fit is a default `PCCA(10)` given batch, from raw counts, in a new process.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import jaxcca
from benchmarks.common import measure, print_table

WIDTHS, CHUNK, DRAWS = (20_000, 200_000), 20_000, (108, 98)  # some draws of a cell hit the same column
KINDS, BATCHES, COMPONENTS = 15, 12, 10


def simulated(seed: int) -> tuple[list[sparse.csr_array], np.ndarray]:
    """Columns are as unevenly used as words. A fifth of a cell's reads follow its kind, and a twentieth its batch."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(2, KINDS + 2)
    kind, batch = rng.choice(KINDS, (CHUNK, 1), p=shares / shares.sum()), rng.integers(BATCHES, size=(CHUNK, 1))

    def counts(width: int, draws: int) -> sparse.csr_array:
        ranks = (20 * (1 + width / 20) ** rng.random((CHUNK, draws)) - 20).astype(np.int32)
        source = rng.random(ranks.shape)
        owner = np.where(source < 0.2, 1 + kind, np.where(source < 0.25, 1 + KINDS + batch, 0))
        columns = ((ranks + owner * (width // 29)) % width).astype(np.int32)
        starts = np.arange(0, columns.size + 1, draws, dtype=np.int32)
        x = sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), starts), (CHUNK, width))
        x.sum_duplicates()
        return x

    return list(map(counts, WIDTHS, DRAWS)), batch[:, 0].astype(str)


def fit_folder(folder: Path) -> None:
    passes = 0

    def chunks():
        nonlocal passes
        passes += 1
        for path in sorted(folder.glob("*.npy")):
            yield *(sparse.load_npz(path.with_suffix(f".{view}.npz")) for view in (0, 1)), np.load(path)

    fitted = jaxcca.fit(jaxcca.PCCA(COMPONENTS), jaxcca.Stream(chunks), prepare="counts")
    views, batch = simulated(seed=10**6)
    f, g = (fitted.transform(x, view, batch) for view, x in enumerate(views))
    print(json.dumps([passes, float(fitted.correlations.mean()), np.corrcoef(f.T, g.T).diagonal(COMPONENTS).mean()]))


def main() -> None:
    argument = sys.argv[1] if sys.argv[1:] else "1000000"
    if not argument.isdecimal():
        return fit_folder(Path(argument))
    count, non_zeros = int(argument) // CHUNK, 0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            views, batch = simulated(number)
            np.save(f"{folder}/{number}.npy", batch)
            for view, x in enumerate(views):
                sparse.save_npz(f"{folder}/{number}.{view}.npz", x, compressed=False)
                non_zeros += x.nnz
        seconds, peak, output = measure([folder], [sys.executable, "-m", __spec__.name])
    passes, seen, new = json.loads(output)
    print_table(
        ["cells", "non-zeros", "passes", "seconds", "peak, GB", "mean correlation", "on new cells"],
        [
            [
                f"{count * CHUNK:,}",
                f"{non_zeros:,}",
                str(passes),
                f"{seconds:.0f}",
                f"{peak:.2f}",
                f"{seen:.3f}",
                f"{new:.3f}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
