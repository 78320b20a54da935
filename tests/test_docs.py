"""The code in the manual runs, and the manual's links lead somewhere."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import manual, results
from tests import reference
from tests.scenes.test_scenes import write_corpus

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]


# `make docs` runs the notebooks.
RUNNABLE = [
    pytest.param(path, marks=[] if path.stem == "confounds" else pytest.mark.tiny, id=path.name)
    for path in PAGES
    if code(path)
]


@pytest.mark.parametrize("path", RUNNABLE)
def test_the_code_runs(path, tmp_path, monkeypatch, request):
    if "JAXCCA_DATA" in "".join(code(path)):
        monkeypatch.setenv("JAXCCA_DATA", str(request.getfixturevalue("data_folder").resolve()))
    pytest.importorskip("matplotlib", reason="install the extra 'plot'").use("agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in code(path):
        exec(compile(block, str(path), "exec"), names)
    assert "jaxcca" in names


def shell(path):
    return "".join(re.findall(r"```sh\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)).splitlines()


@pytest.mark.tiny
@pytest.mark.parametrize("page", [page for page in PAGES if shell(page)], ids=lambda path: path.name)
def test_the_commands_run(page, command):
    pytest.importorskip("openpyxl", reason="install the extra 'tables'")
    x, y, z = reference.views(40, (7, 5, 1))
    study = pd.DataFrame(x, columns=["Control", "Concept", "Motivation", "Read", "Write", "Math", "Science"])
    study.to_csv("study.csv", index_label="id")
    study.to_csv("gene.csv", index=False)
    pd.DataFrame(y).add_prefix("v").to_excel("visits.xlsx", index_label="id")
    np.savetxt("lipid.csv", y)
    np.savetxt("diet.csv", np.where(z > 0, "fish", "sun"), "%s", header="diet", comments="")
    np.save("images.npy", np.arange(200) % 3)
    for stem, rows in (("train", 200), ("test", 9)):
        for language, lines in zip(("en", "de"), reference.corpus(rows), strict=True):
            Path(f"{stem}.{language}").write_text("\n".join(lines), encoding="utf-8")
    write_corpus(Path("AbstractScenes"))
    Path("ids.txt").write_text("85\n")
    for line in shell(page):
        program, arguments = line.split("#")[0].split(maxsplit=1)
        if program == "make":  # running these would run this test again
            assert (
                subprocess.run(["make", "--dry-run", arguments.strip()], cwd=ROOT, capture_output=True).returncode == 0
            )
        else:
            assert command(arguments).out or "--out" in arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_figures_are_those_of_the_results_file_and_the_times_of_one_run():
    tables = results.read()
    for page, text in manual.pages(tables).items():
        assert page.read_text(encoding="utf-8") == text, "run python -m benchmarks manual"
    assert "; and on" not in (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    shown = [name for page in PAGES for name in re.findall("<!-- results: (.+) -->", page.read_text(encoding="utf-8"))]
    assert sorted(name for name in shown if name not in ("headlines", "machine")) == sorted(tables)
