"""Retrieval of translations on Multi30K, through the command line with its default settings.

python -m benchmarks text-commands -- [MODEL ...]

Each fit is a process of its own, so its time and memory include the imports and the compilation.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import jaxcca
from benchmarks.common import COMMAND, data_folder, measure, print_table
from jaxcca.fitting.zoo import lookup

MODELS = ["contrastive", "dpcca", "cca", "sparse-cca"]


def run(name: str, raw: Path, given: Path, out: Path) -> list[str]:
    extra = ["--given", given] if lookup(name).cls.needs_given else []
    files = [raw / "train.en.gz", raw / "train.de.gz"]
    seconds, memory, _ = measure(["fit", *files, *extra, "--text", "--model", name, "--out", out])
    test = [*COMMAND, "retrieve", out, *(raw / f"test_2016_flickr.{language}.gz" for language in ("en", "de"))]
    cosine, csls = (
        json.loads(subprocess.check_output([*test, "--evaluate", "--json", *flags])).values()
        for flags in ([], ["--csls"])
    )
    return [
        name,
        " / ".join(f"{scores['R@1']:.3f}" for scores in cosine),
        " / ".join(f"{scores['R@1']:.3f}" for scores in csls),
        " / ".join(f"{scores['BLEU+1']:.1f}" for scores in cosine),
        f"{seconds:.0f}",
        f"{memory:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    names, folder = parser.parse_args().models, data_folder("multi30k")
    with tempfile.TemporaryDirectory() as scratch:
        given = Path(scratch, "given.txt")
        given.write_text("\n".join(jaxcca.data.load_multi30k(folder).given), encoding="utf-8")
        rows = [run(name, folder / "task1" / "raw", given, Path(scratch, name)) for name in names]
    print("Test 2016, EN→DE / DE→EN. Z is a stand-in for the image: its five German descriptions.\n")
    print_table(["model", "R@1", "R@1 with CSLS", "BLEU+1", "fit, s", "peak, GB"], rows)


if __name__ == "__main__":
    main()
