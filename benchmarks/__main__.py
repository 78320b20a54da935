"""Run benchmarks, record their tables, and put those in the manual.

python -m benchmarks                  every one of speed and peers, in about an hour
python -m benchmarks NAME ...         some, or a whole folder: speed, peers or quality
python -m benchmarks NAME -- ARGS     one with its own options, which is printed and not recorded
python -m benchmarks manual           only rewrite the manual from the results file
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import manual, results

ROOT = Path(__file__).parent.parent


def _of_files(folder: str, names: str) -> dict[str, str]:
    return {name: f"{folder}.{name.replace('-', '_')}" for name in names.split()}


# Each is a module and its arguments.
FOLDERS = {
    "speed": _of_files("speed", "own-device first-call shared-cores second-run scale million-cells index text-commands")
    | _of_files("speed", "wide-given streams")
    | {"confound-cost": "quality.confound cost", "linear-z": "quality.confound linear-z"},
    "peers": _of_files("peers", "accelerator search deep deep-families linear-families lstm sweep permutation")
    | _of_files("peers", "defaults sizes resampling pma reading embedding-bag time-to-quality decoder similarity"),
    "quality": _of_files("quality", "calibration null-studies captions held-out-pairs required-words translation")
    | _of_files("quality", "cells mnist mnist-best mfeat scene-pairs scripts")
    | _of_files("quality", "photograph-captions photograph-search whole-translations")
    | {task: f"quality.confound {task}" for task in ("generators", "faces", "nhanes", "impac")}
    | {"multi30k": "quality.multi30k paired", "multi30k-unpaired": "quality.multi30k unpaired"}
    | {"confound-calibration": "quality.confound calibration"}
    | {"factors": "quality.distinct factors", "factor-calibration": "quality.distinct calibration"}
    | {"nhanes-components": "quality.distinct nhanes"}
    | {task: f"quality.text_retrieval {task}" for task in ("translations", "descriptions")}
    | {f"simlex-{language}": f"quality.simlex {language}" for language in ("de", "ru", "it")},
    "by name only": _of_files("speed", "compiler checkouts"),
}
BENCHMARKS = {name: command for folder in FOLDERS.values() for name, command in folder.items()}
SECONDS = {"accelerator": 470}  # a lent card may have little time


def run(name: str, arguments: list[str], file: Path | None) -> bool:
    """In a process of its own, so that its first call is one."""
    print(f"\n## {name}\n", flush=True)
    settings = os.environ | {results.NAME: name, results.FILE: str(file.resolve()) if file else ""}
    command = [sys.executable, "-m", *f"benchmarks.{BENCHMARKS[name]}".split(), *arguments]
    try:
        return not subprocess.run(command, cwd=ROOT, env=settings, timeout=SECONDS.get(name)).returncode
    except subprocess.TimeoutExpired:
        print(f"{name} was stopped after {SECONDS[name]} s; the rows above are whole")
        return False


def main() -> None:
    listing = "\n".join(f"{folder}: {', '.join(names)}" for folder, names in FOLDERS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["speed", "peers"])
    parser.add_argument("--results", type=Path, default=results.OURS, help="another file leaves the manual alone")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, arguments = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    names = [name for given in options.names if given != "manual" for name in FOLDERS.get(given, [given])]
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]} is not a benchmark; choose from\n{listing}")
    failed = [name for name in names if not run(name, arguments, None if arguments else options.results)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}; the manual is as it was")
    if options.results == results.OURS and not arguments:
        for page, text in manual.pages(results.read()).items():
            page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
