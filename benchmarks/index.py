"""A query against a stored index of a million sentences, through the command line.

python -m benchmarks.index

Each sentence joins the halves of two German descriptions from Multi30K, so that nearly all differ.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import data_folder, machine, measure, print_table
from jaxcca.data import read_lines


def main() -> None:
    raw = data_folder("multi30k") / "task1" / "raw"
    words = [line.split() for line in read_lines(raw / "train.de.gz")]
    pairs = np.random.default_rng(0).integers(len(words), size=(1_000_000, 2)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        model, query, many, index, cache = (Path(scratch, name) for name in ("model", "q", "c", "index", "cache"))
        query.write_text("A dog runs through the snow.")
        with many.open("w", encoding="utf-8") as file:
            for a, b in ((words[i], words[j]) for i, j in pairs):
                print(*a[: len(a) // 2], *b[len(b) // 2 :], file=file)
        files = raw / "train.en.gz", raw / "train.de.gz"
        measure(["fit", *files, "--text", "--model", "contrastive", "--epochs", "1", "--out", model])
        runs = {
            "embed, store and search": measure(["retrieve", model, query, many, "--index", index], cache=cache),
            "search the stored index": measure(["retrieve", model, query, index], cache=cache),
        }
    print(f"{machine()}\nbest match: {runs['search the stored index'][2]}")
    print_table(["command", "seconds", "peak, GB"], [[n, f"{s:.0f}", f"{gb:.1f}"] for n, (s, gb, _) in runs.items()])


if __name__ == "__main__":
    main()
