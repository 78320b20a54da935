"""A query against a stored index of a million sentences, and one of a thousand, through the command line.

python -m benchmarks index

Each sentence joins the halves of two German descriptions from Multi30K, so that nearly all differ.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import data_folder, measure, print_table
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
        few, small = Path(scratch, "few"), Path(scratch, "small")
        few.write_text("\n".join(map(" ".join, words[:1000])), encoding="utf-8")
        built = measure(["retrieve", model, query, many, "--index", index], cache=cache)[:2]
        measure(["retrieve", model, query, few, "--index", small], cache=cache)
        # The first round fills the cache of compiled code.
        rounds = [[measure(["retrieve", model, query, at], cache=cache)[:2] for at in (index, small)] for _ in range(6)]
    figures = [built, *np.median(rounds[1:], axis=0)]
    names = "embed, store and search a million", "search the stored million", "search a stored thousand"
    rows = [
        [name, f"{s:.1f}", f"{s / figures[2][0]:.2f}", f"{gb:.1f}"]
        for name, (s, gb) in zip(names, figures, strict=True)
    ]
    print_table(["command", "seconds", "× a thousand", "peak, GB"], rows)


if __name__ == "__main__":
    main()
