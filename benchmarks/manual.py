"""The manual's tables and the README's headlines, from the results file.

A page has `<!-- results: NAME -->` and `<!-- end -->` round each part that is made here. NAME is a table, or "machine",
or "headlines" for headlines.md, in which {table | row | column} stands for a cell.
"""

import re
from pathlib import Path

from benchmarks.results import markdown

ROOT = Path(__file__).parent.parent
_PART = re.compile(r"(<!-- results: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages(tables: dict[str, dict]) -> dict[Path, str]:
    def made(text: str) -> str:
        shown = [tables[name] for _, name, _ in _PART.findall(text) if name in tables]
        parts = {"headlines": lambda: _headlines(tables), "machine": lambda: _machines(shown)}
        return _PART.sub(lambda at: f"{at[1]}{parts.get(at[2], lambda: _table(tables[at[2]]))()}\n{at[3]}", text)

    return {page: made(page.read_text("utf-8")) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def _table(table: dict) -> str:
    return "\n".join(map(markdown, [table["header"], ["---"] * len(table["header"]), *table["rows"]])) + "\n"


def _machines(shown: list[dict]) -> str:
    runs = dict.fromkeys(f"{table['machine']}, on {table['date']}" for table in shown)
    return "Measured on " + "; and on ".join(runs) + "."


def _headlines(tables: dict[str, dict]) -> str:
    def cell(place: re.Match) -> str:
        name, first, column = place[1].split(" | ")
        row = next(row for row in tables[name]["rows"] if row[0] == first)
        value = row[tables[name]["header"].index(column.removesuffix("%"))].split()[0]  # without any spread
        return f"{float(value):.0%}" if column.endswith("%") else value

    template = Path(__file__).with_name("headlines.md").read_text("utf-8")
    return re.sub(r"\{(.+?)\}", cell, template)
