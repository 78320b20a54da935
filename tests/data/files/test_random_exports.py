"""Tables with a random mix of laboratories' habits give the clean rows, or stop with the cause."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError
from jaxcca.cli.fit_options import FitOptions
from jaxcca.cli.reading import Reader
from jaxcca.cli.study import read_study
from tests.data.files.test_suspects import measurements


def named_rows(rng, rows):
    """Ids of a random kind, as a frame of one column or two."""
    numbers = rng.choice(90_000, rows, replace=False) + 100
    kinds = [
        {"id": [f"S{i}" for i in range(rows)]},
        {"id": numbers},
        {"id": np.arange(1, rows + 1)},
        {"id": [f"10317.{number:09d}" for number in numbers]},
        {"subject": np.arange(rows) // 3 + 1, "visit": np.arange(rows) % 3},
    ]
    return pd.DataFrame(kinds[rng.choice(5, p=[0.5, 0.15, 0.1, 0.1, 0.15])])


def spoiled(rng, frame, traits):
    """Add what is no measurement. Returns the frame, and the causes for which reading may stop."""
    frame, causes, width = frame.astype(object), [], frame.shape[1]
    statistics = frame.astype(float).agg(["sum", "mean", "std"]).round(2).set_axis(["Total", "Mean", "SD"])
    is_rated = frame.isin(range(1, 6)).all(axis=None)
    for trait, cells, cause in [
        ("gap", ["NULL", "#DIV/0!", ".a", "NA"], "is missing"),
        ("word", ["n.d.", "<0.05", "low"], "is not a finite number"),
        ("code", [-8, -9, 99] if is_rated else [-999, -9999, 99999], "code for a missing"),
    ]:
        if trait in traits:
            rows = rng.choice(len(frame), rng.integers(1, len(frame) // 2))
            frame.iloc[rows, rng.integers(width)] = cells[rng.integers(3)]
            causes.append(cause)
    if "total" in traits:
        frame = pd.concat([frame, statistics.iloc[[[0], [1, 2], [0, 1]][rng.integers(3)]]])
        causes.append("summarises")
    if "second" in traits:
        frame = pd.concat([pd.DataFrame([["mg"] * width], ["unit"], frame.columns), frame])
        causes.append("not a finite number|has no columns of numbers")
    return frame, causes


def as_text(rng, frame, heading, traits):
    """Delimited as people do it. A table with its samples in columns may be a GCT file."""
    delimiter = rng.choice(list(",;\t|") + [" "] * bool(heading and frame.index.nlevels == 1))
    if delimiter == ";":
        frame = frame.map(lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)
    preamble = rng.choice(["", "", "Results 2024\n\n", "# exported\n", "#1.2\n"])
    if "across" in traits and rng.random() < 0.5:
        preamble, heading = f"#1.3\n{frame.shape[1]}\t{len(frame)}\t1\t1\n", "id"
        frame = frame.assign(dose=np.arange(len(frame))).T.iloc[np.arange(-1, frame.shape[1])]
        frame.insert(0, "length", 900)
    elif "across" in traits:
        frame, heading = frame.T.assign(taxonomy="k__B"), "#OTU_ID"
    lines = frame.to_csv(sep=delimiter, index_label=heading or None).splitlines(keepends=True)
    if delimiter == " ":
        lines = [re.sub(" ", lambda _: rng.choice([" ", " ", "\t"]), line) for line in lines]
    elif heading == "#SampleID":
        lines.insert(3, f"#{lines[2]}")
    return preamble + "".join(lines) + "\n" * rng.integers(3)


def export(rng, frame, ids, path):
    """Write it with random traits. Returns its path, the headings of its ids, its traits, and the causes of a stop."""
    traits = {name for name in ["across", "gap", "word", "code", "total", "second"] if rng.random() < 0.1}
    traits -= {"across"} if path.stem == "y" else set()
    heading = rng.choice(["id", "ID", "#SampleID", "", path.stem + "code"])
    frame = frame.set_axis(ids["id"] if "id" in ids else pd.MultiIndex.from_frame(ids))
    if "id" not in ids:
        traits, heading = traits & {"gap", "word", "code"}, ""
    frame, causes = spoiled(rng, frame.sample(frac=1, random_state=rng) if rng.random() < 0.4 else frame, traits)
    kind = rng.choice(["csv", "dta", "sav", "xlsx"], p=[0.7, 0.1, 0.1, 0.1])
    if traits - {"code"} or heading[:1] == "#" or kind == "csv":
        text = as_text(rng, frame.rename_axis(None) if "id" in ids else frame, heading, traits)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        path.write_bytes(text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding))
    else:
        flat = frame.astype(float).rename_axis([heading or "id"] if "id" in ids else list(ids)).reset_index()
        path, heading = path.with_suffix(f".{kind}"), heading or "id"
        pyreadstat = pytest.importorskip("pyreadstat", reason="install the extra 'tables'")
        flat.to_excel(path, index=False) if kind == "xlsx" else getattr(pyreadstat, f"write_{kind}")(flat, path)
    return path, [heading or "id"] if "id" in ids else list(ids), traits, causes


def test_tables_with_traits_mixed_at_random_give_the_clean_rows_or_stop_with_the_cause(tmp_path):
    assert_random_exports_are_read(tmp_path, 20)


def assert_random_exports_are_read(tmp_path, count):
    """With the ids named, only a spoiled table may stop. With none, so may numeric ids that are not joined unasked."""
    read = 0
    for seed in range(count):
        rng = np.random.default_rng(seed)
        rows = rng.integers(12, 50)
        ids = named_rows(rng, rows)
        clean = [pd.DataFrame(measurements(rng, rows, rng.integers(2, 6))).add_prefix(own) for own in "xy"]
        each = [export(rng, frame, ids, tmp_path / f"{name}.csv") for name, frame in zip("xy", clean, strict=True)]
        paths, keys, traits, causes = zip(*each, strict=True)
        study = FitOptions(None, *paths, columns_a=",".join(clean[0]), columns_b=",".join(clean[1]))
        for key in (None, [*keys[0], *keys[1]]):
            allowed = [
                *causes[0],
                *causes[1],
                *["different orders|labels differ"] * (not key and str(ids.iloc[0, 0]) != "S0"),
            ]
            try:
                x, y = read_study(Reader(key, transpose="across" in traits[0]), study).inputs
            except InputError as error:
                assert re.search("|".join(allowed) or "never", str(error)), f"seed {seed}: {error}"  # noqa: PT017
                continue
            pairs = (sorted(np.hstack(views).tolist()) for views in ((x, y), clean))
            assert_allclose(*pairs, err_msg=f"seed {seed}")
            assert [list(x), list(y)] == [list(frame) for frame in clean], f"seed {seed}"
            read += 1
    assert read > count / 2
