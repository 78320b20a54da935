"""Tables as people save them give the same numbers, or a refusal that names the flag to add."""

import csv
import gzip
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError
from jaxcca.data import read_table
from tests.cli.helpers import correlations

CASES = Path(__file__).with_name("cases")


def first(command, line):
    return correlations(command, line)[0]


@pytest.mark.parametrize(
    ("line", "flag", "expected"),
    [
        ("a.csv b.csv", "", 0.7888),
        ("a_gap.csv b_gap.csv", "--missing drop", 0.7880),
        ("a_wavelengths.csv b_wavelengths.csv", "--header", 0.7888),
        ("a_one_comma.csv b.csv", "--decimal ,", 0.6262),
        ("a_thousands.csv b.csv", "--decimal ,", 0.7414),
        ("a.csv b.csv --given z_dots.csv", "--missing drop", 0.7924),
        ("a_one_labelled.csv b_labelled.csv", "", 0.6262),
        ("a_percent.csv b.csv", "", 0.7888),
        ("a_hash.tsv b_hash.tsv --id #SampleID", "", 0.7888),
        ("a_transposed.csv b_labelled.csv", "--transpose", 0.7888),
    ],
)
def test_the_cases_give_their_value_or_name_the_flag_that_does(command, line, flag, expected):
    shutil.copytree(CASES, ".", dirs_exist_ok=True)
    if flag:
        assert flag.split()[0] in command(f"fit {line}", status=2).err
    assert first(command, f"{line} {flag}") == pytest.approx(expected, abs=5e-5)


def written(rng):
    """A table, and its bytes in a random dialect."""
    rows, width = rng.integers(6, 30), rng.integers(1, 6)
    values = (rng.normal(size=(rows, width)) * 10.0 ** rng.integers(0, 5, width)).round(rng.choice([0, 1, 2, 3, 6]))
    delimiter, decimal, style = (rng.choice(own) for own in (list(",;\t| "), list("..,"), ["{}", "{:e}", "{:,}"]))
    style = "{}" if delimiter == decimal and style == "{:,}" else style  # 12.037,140 is a clean file of other numbers
    cells = [[style.format(int(v) if v % 1 == 0 else v) for v in row] for row in values.tolist()]
    cells = [[own.translate(str.maketrans(".,", ",.")) if decimal == "," else own for own in row] for row in cells]
    names, labels = [f"größe {j}" for j in range(width)], rng.choice(["none", "pandas", "R", "headless"])
    if labels in ("pandas", "R"):
        cells, names = [[f"S{i}", *row] for i, row in enumerate(cells)], [""] * (labels == "pandas") + names
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=rng.choice([0, 0, 1]).item(), lineterminator="\n")
    file.write(rng.choice(["", "", "# made by hand\n", "Results\n\n"]) * (labels != "headless"))
    writer.writerows([names] * (labels != "headless") + cells)
    text = (file.getvalue() + "\n" * rng.integers(3)).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    raw = text.encode(encoding := rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    # Only the user can say that 12.037 is whole if no cell has a comma, or that a bare 1,5 is one number.
    is_moot = (style == "{:,}" and (values % 1 == 0).all()) or (width, labels) == (1, "headless")
    said = "," if decimal == "," and is_moot else None
    return (
        values,
        gzip.compress(raw) if rng.random() < 0.2 else raw,
        {"decimal": said, "encoding": "cp1252" if encoding == "cp1252" else None},
    )


def test_a_table_in_a_random_dialect_gives_the_same_numbers_or_a_refusal(tmp_path):
    assert_random_dialects_are_read(tmp_path, 80)


def assert_random_dialects_are_read(tmp_path, count):
    refused = 0
    for seed in range(count):
        values, raw, said = written(np.random.default_rng(seed))
        (tmp_path / "table.txt").write_bytes(raw)
        try:
            found = read_table(tmp_path / "table.txt", **said).to_numpy(float)
            assert_allclose(found, values, 1e-5, err_msg=f"seed {seed}")
        except InputError:
            refused += 1
    assert refused < 0.15 * count
