"""The results file: for each table, its `machine`, `date`, `header` and `rows`."""

import json
import os
import re
from pathlib import Path

OURS = Path(__file__).with_name("results.json")
NAME, FILE = "JAXCCA_BENCHMARK", "JAXCCA_RESULTS"  # the variables by which the suite tells a benchmark


def read(file: Path = OURS) -> dict[str, dict]:
    return json.loads(file.read_text("utf-8")) if file.exists() else {}


def write(name: str, table: dict, file: Path) -> None:
    text = json.dumps(dict(sorted((read(file) | {name: table}).items())), ensure_ascii=False, indent=1)
    text = re.sub(r"\[\n\s+(\".*?\")\n\s+\]", lambda row: "[" + re.sub(r"\n\s+", " ", row[1]) + "]", text, flags=re.S)
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(".draft")).write_text(text + "\n", encoding="utf-8")
    draft.replace(file)


def record(part: str, table: dict) -> None:
    """Under the benchmark's name, if the suite has asked for that."""
    if file := os.environ.get(FILE):
        write(f"{os.environ[NAME]} {part}".strip(), table, Path(file))


def markdown(row: list[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row)
