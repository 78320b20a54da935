"""Tables as laboratories export them give the clean table's result, or stop with the cause."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose
from scipy import sparse

from jaxcca import CCA, PCCA, InputError, fit
from jaxcca.cli.reading import Reader, Study
from jaxcca.data import read_table
from jaxcca.data.files.suspects import require_measurements
from tests import reference

X, Y, Z = ((50 + 10 * own).round(2) for own in reference.views(30))
IDS = pd.Index([f"S{i:02d}" for i in range(30)], name="id")
FX, FY = pd.DataFrame(X[:, :3], IDS, list("abc")), pd.DataFrame(Y[:, :2], IDS, list("uv"))
CLEAN = reference.correlations(FX.to_numpy(), FY.to_numpy())
SHUFFLED = FX.sample(frac=1, random_state=0)


def correlations(command, line):
    return json.loads(command(f"fit {line} --json").out)["correlations"]


def across(frame, name, **annotations):
    return pd.DataFrame(annotations, frame.columns).join(frame.T).to_csv(sep="\t", index_label=name)


def with_cell(value, rows=(3,)):
    frame = FX.astype(object)
    frame.iloc[list(rows), 1] = value
    return frame


def with_rows(frame, **statistics):
    return pd.concat([frame, frame.agg(list(statistics.values())).set_axis(list(statistics)).round(2)]).rename_axis(
        "id"
    )


GEO = '!Series_title\t"A study"\n\n' + "!Sample_status" + '\t"Public"' * 30 + "\n!series_matrix_table_begin\n"
POSITION = {"Chr": "chr1", "Start": [1, 2, 3], "End": [5, 6, 9], "Strand": "+", "Length": [1500, 2200, 900]}
EXPORTS = {
    "geo": (GEO + across(SHUFFLED, "ID_REF") + "!series_matrix_table_end\n", "--transpose"),
    "numbered probes": (GEO + across(SHUFFLED.set_axis([7001, 7002, 7003], axis=1), "ID_REF"), "--transpose"),
    "gct": ("#1.2\n3\t30\n" + across(SHUFFLED, "Name", Description="na"), "--transpose"),
    "counts": ('# Program:featureCounts; Command:"fc" "-a"\n' + across(SHUFFLED, "Geneid", **POSITION), "--transpose"),
    "biom": ("# Constructed from biom file\n" + across(SHUFFLED, "#OTU ID", taxonomy="k__B; p__F"), "--transpose"),
    "left out": (across(SHUFFLED, "gene", gc=[0.4, 0.5, 0.6]), "--transpose --columns-a !gc"),
    "variables": (across(SHUFFLED.assign(d=X[:, 4]), "gene"), "--transpose --columns-a a:c"),
    "qiime": (
        SHUFFLED.to_csv(sep="\t", index_label="#SampleID").replace("c\n", "c\n#q2:types" + "\tnumeric" * 3 + "\n"),
        "",
    ),
    "other order": (SHUFFLED.to_csv(), "--columns-a a:c --columns-b u,v"),
    "total": (with_rows(FX, Total="sum", SD="std").to_csv(), "--drop-rows total,sd"),
    "units": (FX.to_csv().replace("c\n", "c\nunit,kg,cm,s\n"), "--drop-rows unit"),
}


@pytest.mark.parametrize("key", ["", "--id id"])
@pytest.mark.parametrize("kind", EXPORTS)
def test_exports_are_joined_on_their_ids(command, kind, key):
    text, flags = EXPORTS[kind]
    Path("x.txt").write_text(text.replace("#SampleID", "id") if key else text)
    FY.to_csv("y.csv")
    assert_allclose(correlations(command, f"x.txt y.csv {flags} {key}"), CLEAN, atol=1e-6)


def test_the_same_in_python(tmp_path):
    for kind in ("geo", "gct", "counts", "biom", "qiime", "other order"):
        text, flags = EXPORTS[kind]
        (tmp_path / "x.txt").write_text(text)
        x = read_table(tmp_path / "x.txt", transpose="transpose" in flags)
        for y in (FY, FY.reset_index()):
            assert_allclose(fit(CCA(2), (x, y)).correlations, CLEAN, atol=1e-6, err_msg=kind)


def test_row_numbers_pair_the_files_and_a_header_may_have_spaces(command):
    numbers = pd.Index(range(1, 31), name="#")
    FX.set_axis(numbers)[::-1].to_csv("x.csv")
    FY.set_axis(numbers).to_csv("y.csv")
    assert_allclose(correlations(command, "x.csv y.csv"), CLEAN, atol=1e-6)
    Path("x.txt").write_text("a b c\n" + FX.to_csv(sep="\t", header=False, index=False))
    for header in (None, True):
        pd.testing.assert_frame_equal(read_table("x.txt", header=header), FX.reset_index(drop=True))


FAULTS = {
    "not detected": (with_cell("n.d.", range(20)), r"'n\.d\.'.*--na"),
    "below a limit": (with_cell("<0.05", range(20)), "'<0.05'.*--na"),
    "code": (with_cell(-999.0).astype(float), "-999.* looks like a code"),
    "high code": (with_cell(999.0).astype(float), "999.* looks like a code"),
    "total": (with_rows(FX, **{"Grand Total": "sum"}), "summarises.*(--drop-rows|drop the row)"),
    "mean and sd": (with_rows(FX, Mean="mean", SD="std"), "summarises"),
    "in German": (with_rows(FX, Summe="sum"), "summarises"),
    "at the top": (with_rows(FX, Alle="sum")[::-1], "summarises"),
    "subtotal": (pd.concat([with_rows(FX[:12], Subtotal="sum"), FX[12:]]), "summarises"),
    "second header": (pd.concat([pd.DataFrame([[0, 7, 14]], ["day"], FX.columns), FX]), "headings"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_what_is_no_measurement_stops_files_and_frames_alike(command, kind):
    frame, message = FAULTS[kind]
    other = pd.DataFrame(np.random.default_rng(0).normal(size=(len(frame), 2)), frame.index, ["u", "v"])
    frame.to_csv("x.csv", index_label="id")
    other.to_csv("y.csv", index_label="id")
    for line in ("x.csv y.csv", "y.csv x.csv --id id", "y.csv y.csv --columns-a u --columns-b v --given x.csv --id id"):
        assert re.search(rf"csv, line \d+, column \d.*{message}", command(f"fit {line}", status=2).err)
    for model, views, given in ((CCA(1), (frame, other), None), (PCCA(1), (other[["u"]], other[["v"]]), frame)):
        with pytest.raises(InputError, match=message):
            fit(model, views, given)


@pytest.mark.parametrize(
    ("cell", "flag"),
    [("NULL", ""), ("#NULL!", ""), (".a", ""), ("#DIV/0!", ""), ("n.d.", "--na n.d."), (-999, "--na x --na 7,-999")],
)
def test_spellings_of_a_gap(command, cell, flag):
    with_cell(cell, range(18)).to_csv("x.csv", index=False)
    FY.to_csv("y.csv", index=False)
    assert "is missing" in command(f"fit x.csv y.csv {flag}", status=2).err
    expected = reference.correlations(X[18:, :3], Y[18:, :2])
    assert_allclose(correlations(command, f"x.csv y.csv --missing drop {flag}"), expected, atol=1e-6)


def test_a_code_may_be_a_true_value_and_stops_in_new_rows_too(command):
    (x := with_cell(-999.0).astype(float)).to_csv("x.csv")
    FY.to_csv("y.csv")
    expected = fit(CCA(2), (x.to_numpy(), FY)).correlations
    assert_allclose(correlations(command, "x.csv y.csv --na none"), expected, atol=1e-6)
    with pytest.raises(InputError, match="-999"):
        fit(CCA(2), (FX, FY)).transform(x)


@pytest.mark.parametrize("name", ["Subject ID", "n", "Unnamed: 0"])
def test_an_id_among_the_variables_stops(name):
    with pytest.raises(InputError, match="looks like an id"):
        fit(CCA(1), (FX.reset_index(drop=True).reset_index(names=name), Y))


def test_labels_in_another_order_or_in_both_views_stop():
    subjects = pd.Series([f"P{i // 3}" for i in range(30)], IDS)
    x, y = (own.assign(who=subjects).reset_index(drop=True) for own in (FX, FY))
    with pytest.raises(InputError, match="are one column"):
        fit(CCA(1), (x, y))
    with pytest.raises(InputError, match="'who' in different orders"):
        fit(CCA(1), (x, y[::-1].reset_index(drop=True)))


def test_parquet_keeps_its_index_and_its_categories(command):
    x, y = FX.reset_index(drop=True).sort_values("a"), FY.reset_index(drop=True)
    x.to_parquet("x.parquet")
    y.to_parquet("y.parquet")
    assert_allclose(correlations(command, "x.parquet y.parquet"), CLEAN, atol=1e-6)
    assert_allclose(fit(CCA(2), (read_table("x.parquet"), read_table("y.parquet"))).correlations, CLEAN, atol=1e-6)
    y.to_csv("y.csv", index=False)
    assert "row labels differ" in command("fit x.parquet y.csv", status=2).err

    visits, site = pd.MultiIndex.from_product([range(10), [1, 2, 3]], names=["subject", "visit"]), np.arange(30) % 3
    FX.set_axis(visits)[::-1].to_parquet("x.parquet")
    FY.set_axis(visits).to_parquet("y.parquet")
    expected = reference.correlations(X[:, :3], Y[:, :2], np.eye(3)[site, :2])
    for labels in (site, site.astype(str)):
        pd.DataFrame({"site": pd.Categorical(labels)}, visits).to_parquet("z.parquet")
        assert_allclose(correlations(command, "x.parquet y.parquet --given z.parquet --out m"), expected, atol=1e-6)
    assert command("transform m x.parquet --given z.parquet").out.startswith("subject,visit,component 1")


def test_a_formula_with_no_result_and_a_vast_sparse_matrix(tmp_path):
    FX.assign(d=[f"=B{i}*2" for i in range(2, 32)]).to_excel(tmp_path / "x.xlsx", engine="openpyxl")
    with pytest.raises(InputError, match="cell E2: the formula has no result"):
        read_table(tmp_path / "x.xlsx")
    scipy.io.savemat(tmp_path / "x.mat", {"x": sparse.eye_array(200_000, 50_000, format="csc")}, do_compression=True)
    assert read_table(tmp_path / "x.mat").nnz == 50_000


@pytest.mark.parametrize("above", [0, 3000])
def test_a_dot_between_semicolons_needs_its_meaning(tmp_path, above):
    (file := tmp_path / "x.csv").write_text("a;b\n" + "5;1\n7;2\n" * above + "1.200;3\n2.500;4\n")
    with pytest.raises(InputError, match=r"'1\.200'.*--decimal"):
        read_table(file)
    assert [read_table(file, decimal=mark)["a"].iloc[-2] for mark in ".,"] == [1.2, 1200]


def measurements(rng, rows, width):
    """As real tables have them: rounded, counted, skewed, rated or ranked."""
    normal = rng.normal(size=(rows, 1)) + rng.normal(size=(rows, width))
    kinds = [
        lambda: (normal * 10.0 ** rng.integers(0, 3, width) + rng.choice([0, 50, 200])).round(rng.choice([1, 2, 4])),
        lambda: rng.poisson(np.exp(normal + rng.integers(4))).astype(float),
        lambda: np.exp(normal).round(3),
        lambda: (normal + 3).round().clip(1, 5),
        lambda: normal.argsort(0).argsort(0) + 1.0,
    ]
    return kinds[rng.choice(5, p=[0.5, 0.15, 0.15, 0.1, 0.1])]()


def test_clean_frames_do_not_stop():
    for seed in range(1500):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(measurements(rng, rng.integers(8, 200), rng.integers(1, 30)))
        require_measurements(frame.rename("S{}".format) if seed % 2 else frame, f"seed {seed}")
    states = pd.DataFrame(measurements(rng, 8, 4), ["SD", "Max", "All", "N", "Min", "SE", "Var", "Count"])
    require_measurements(states, "names that are also statistics")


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
    """With the ids named, only a spoiled table may stop. With none, so may numeric ids that are not joined unasked."""
    read = 0
    for seed in range(400):
        rng = np.random.default_rng(seed)
        rows = rng.integers(12, 50)
        ids = named_rows(rng, rows)
        clean = [pd.DataFrame(measurements(rng, rows, rng.integers(2, 6))).add_prefix(own) for own in "xy"]
        each = [export(rng, frame, ids, tmp_path / f"{name}.csv") for name, frame in zip("xy", clean, strict=True)]
        paths, keys, traits, causes = zip(*each, strict=True)
        study = Study(paths, [",".join(frame) for frame in clean])
        for key in (None, [*keys[0], *keys[1]]):
            allowed = [
                *causes[0],
                *causes[1],
                *["different orders|labels differ"] * (not key and str(ids.iloc[0, 0]) != "S0"),
            ]
            try:
                x, y = Reader(key, transpose="across" in traits[0]).for_fit(study)[0]
            except InputError as error:
                assert re.search("|".join(allowed) or "never", str(error)), f"seed {seed}: {error}"  # noqa: PT017
                continue
            pairs = (sorted(np.hstack(views).tolist()) for views in ((x, y), clean))
            assert_allclose(*pairs, err_msg=f"seed {seed}")
            assert [list(x), list(y)] == [list(frame) for frame in clean], f"seed {seed}"
            read += 1
    assert read > 200
