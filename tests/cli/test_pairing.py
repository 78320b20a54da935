"""Rows are paired by their ids wherever those stand, and tables with no ids are left as they are."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import CCA, PCCA, InputError, fit
from jaxcca.data import read_table
from jaxcca.data.tables.order import require_same_order
from tests import reference
from tests.cli.helpers import correlations

X, Y, Z = reference.views(60)
FX, FY = pd.DataFrame(X).add_prefix("x"), pd.DataFrame(Y).add_prefix("y")
CLEAN = reference.correlations(X, Y)
SHUFFLE = np.random.default_rng(0).permutation(60)
IDS = {
    "counted": np.arange(1, 61),
    "scattered": np.random.default_rng(1).choice(90_000, 60, replace=False),
    "fractional": np.array([f"10317.{1000 + 10 * i:09d}" for i in range(60)]),
}
VISITS = pd.DataFrame({"subject": np.arange(60) // 3 + 101, "visit": np.arange(60) % 3 + 1})
NEWEST_FIRST = np.arange(60).reshape(20, 3)[:, ::-1].ravel()
CHOSEN = "--columns-a x0:x5 --columns-b y0:y4"


@pytest.mark.parametrize("kind", IDS)
def test_numeric_ids_under_two_headings(command, kind):
    FX.assign(pat=IDS[kind]).to_csv("x.csv", index=False)
    FY.assign(subj=IDS[kind]).iloc[SHUFFLE].to_csv("y.csv", index=False)
    assert "'pat' and 'subj' in different orders" in command(f"fit x.csv y.csv {CHOSEN}", status=2).err
    for ids in ("pat,subj", "pat --id SUBJ", "x.csv=pat,y.csv=subj"):
        assert_allclose(correlations(command, f"x.csv y.csv --id {ids}"), CLEAN, atol=1e-6)
    by_position = reference.correlations(X, Y[SHUFFLE])
    assert_allclose(correlations(command, f"x.csv y.csv {CHOSEN} --id none"), by_position, atol=1e-6)

    x, y = pd.read_csv("x.csv"), pd.read_csv("y.csv")
    with pytest.raises(InputError, match="'pat' and 'subj' in different orders"):
        fit(CCA(5), (x, y))
    assert_allclose(fit(CCA(5), (x.set_index("pat"), read_table("y.csv", id="subj"))).correlations, CLEAN, atol=1e-6)
    assert fit(CCA(5), (x.rename_axis("row"), y.rename_axis("row"))).n_views == 2


@pytest.mark.parametrize("heading", ["subj", "#SampleID"])
@pytest.mark.parametrize("kind", IDS)
def test_numeric_ids_as_row_labels_in_one_file(command, kind, heading):
    FX.set_axis(IDS[kind]).to_csv("x.csv")
    FY.set_axis(IDS[kind]).iloc[SHUFFLE].to_csv("y.csv", index_label=heading)
    if heading == "subj" or kind == "counted":
        assert "in different orders" in command(f"fit x.csv y.csv {CHOSEN}", status=2).err
        with pytest.raises(InputError, match=r"different orders|not in every table"):
            fit(CCA(5), (read_table("x.csv"), read_table("y.csv")))
    else:
        assert_allclose(correlations(command, "x.csv y.csv"), CLEAN, atol=1e-6)
        assert_allclose(fit(CCA(5), (read_table("x.csv"), read_table("y.csv"))).correlations, CLEAN, atol=1e-6)
    assert_allclose(correlations(command, f"x.csv y.csv --id {heading}"), CLEAN, atol=1e-6)


def test_the_row_numbers_of_r_hide_no_ids_and_a_spreadsheet_may_drop_their_zeros(command):
    ids = np.random.default_rng(2).permutation(60) + 1
    FX.assign(pat=[f"{i:04d}" for i in ids]).set_axis(range(1, 61)).to_csv("x.csv")
    FY.assign(subj=ids).set_axis(range(1, 61)).to_csv("y.csv")
    assert_allclose(correlations(command, f"x.csv y.csv {CHOSEN}"), CLEAN, atol=1e-6)
    FY.assign(subj=ids).iloc[SHUFFLE].set_axis(range(1, 61)).to_csv("y.csv")
    assert "in different orders" in command(f"fit x.csv y.csv {CHOSEN}", status=2).err
    assert_allclose(correlations(command, "x.csv y.csv --id pat,subj"), CLEAN, atol=1e-6)


def test_visits_in_another_order(command):
    x, y = VISITS.join(FX), VISITS.join(FY).iloc[NEWEST_FIRST].reset_index(drop=True)
    x.to_csv("x.csv", index=False)
    y.to_csv("y.csv", index=False)
    assert "'visit'" in command(f"fit x.csv y.csv {CHOSEN}", status=2).err
    assert "line 3: the id '101' is missing or repeated" in command("fit x.csv y.csv --id subject", status=2).err
    assert_allclose(correlations(command, "x.csv y.csv --id subject,visit --out m"), CLEAN, atol=1e-6)
    assert command("transform m y.csv --view 1").out.splitlines()[1].startswith("101,3,")

    for views in ((x, y), (x.set_index("subject"), y.set_index("subject"))):
        with pytest.raises(InputError, match=r"'visit'.* in different orders"):
            fit(CCA(5), views)
    views = [read_table(name, id=["subject", "visit"]) for name in ("x.csv", "y.csv")]
    assert_allclose(fit(CCA(5), views).correlations, CLEAN, atol=1e-6)


def test_visits_among_items_that_share_their_headings():
    before, after = (VISITS.join(pd.DataFrame(own > 0, dtype=int).add_prefix("q")) for own in (X[:, :5], Y))
    require_same_order({"before": before, "after": after})
    with pytest.raises(InputError, match="'subject' and 'visit'"):
        require_same_order({"before": before, "after": after.iloc[NEWEST_FIRST].reset_index(drop=True)})


@pytest.mark.parametrize("kind", ["ranks", "quantiles", "halves", "items", "counts"])
def test_variables_with_the_same_values_are_no_ids(kind):
    assert_variables_are_no_ids(kind, 8)


def assert_variables_are_no_ids(kind, count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        normal = rng.normal(size=(2, rng.integers(8, 100), rng.integers(4, 20)))
        ranks = normal.argsort(1).argsort(1)
        values = {
            "ranks": ranks,
            "quantiles": np.sort(normal[0, :, 0])[ranks],
            "halves": 2 * ranks // ranks.shape[1],
            "items": normal.round().clip(-2, 2),
            "counts": rng.poisson(np.exp(normal)),
        }[kind]
        # Headings may be the same in both, as for a test and a retest.
        prefixes = "ab" if seed % 2 or kind == "halves" else "aa"
        require_same_order({str(i): pd.DataFrame(values[i]).add_prefix(prefixes[i]) for i in range(2)})


def test_transform_writes_the_ids_that_fit_found(command):
    names = [f"mouse {i}" for i in range(60)]
    FX.set_axis(names).to_csv("x.csv", index_label="animal")
    FY.set_axis(names).iloc[SHUFFLE].to_csv("y.csv", index_label="label")
    command("fit x.csv y.csv --out m")
    for line, order, heading in (("x.csv", slice(None), "animal"), ("y.csv --view 1", SHUFFLE, "label")):
        scores = pd.read_csv(io.StringIO(command(f"transform m {line}").out))
        assert list(scores[heading]) == list(np.array(names)[order])
    FX.to_csv("bare.csv", index=False)
    assert command("transform m bare.csv").out.startswith("row,")


@pytest.mark.parametrize("headings", [("age", "bmi"), ("x", "x"), None])
def test_every_file_of_z_counts(command, headings):
    np.savez("v.npz", x=X, y=Y)
    for name, column, heading in zip("ab", Z.T, headings or [False] * 2, strict=False):
        pd.Series(column).to_csv(f"{name}.csv", index=False, header=heading and [heading])
    given = "--given a.csv --given b.csv"
    found = correlations(command, f"v.npz:x v.npz:y {given} --set splines=() --out m")
    assert_allclose(found, reference.correlations(X, Y, Z[:, :2]), atol=1e-6)
    scores = pd.read_csv(io.StringIO(command(f"transform m v.npz:x {given}").out), index_col=0)
    expected = fit(PCCA(5, splines=()), (X, Y), Z[:, :2]).transform(X, given=Z[:, :2])
    assert_allclose(scores, expected, atol=1e-4)


def test_files_of_z_are_joined_and_chosen_from_together(command):
    ids, site = pd.Index([f"S{i}" for i in range(60)], name="id"), np.arange(60) % 3
    FX.set_axis(ids).to_csv("x.csv")
    FY.set_axis(ids).to_csv("y.csv")
    pd.DataFrame({"age": Z[:, 0], "note": np.nan}, ids).iloc[SHUFFLE].to_csv("a.csv")
    pd.DataFrame({"site": site, "bmi": Z[:, 1]}, ids)[::-1].to_csv("b.csv")
    given = "--given a.csv --given b.csv"
    found = correlations(
        command, f"x.csv y.csv {given} --columns-z site,age --categorical site --set splines=() --out m"
    )
    assert_allclose(found, reference.correlations(X, Y, np.c_[Z[:, 0], np.eye(3)[site, :2]]), atol=1e-6)
    assert command(f"transform m x.csv {given}").out.startswith("id,component 1")


@pytest.mark.parametrize(
    "line",
    [
        "fit a b --seed 1 --seed=2",
        "fit a b --header --no-header",
        "retrieve m a b --top 1 --top 2",
        "caption decode m s --eta 0 --eta 1",
    ],
)
def test_any_other_option_is_given_once(command, line):
    assert "is given twice" in command(line, status=2).err


@pytest.mark.parametrize("form", ["labelled", "covariance", "lower", "bare", "spss"])
def test_a_matrix_of_correlations_is_no_table_of_samples(command, form):
    both = FX.iloc[:, :3].join(FY.iloc[:, :3])
    matrix = both.cov() if form == "covariance" else both.corr().round(3)
    matrix = matrix.where(np.tri(6, dtype=bool)) if form == "lower" else matrix
    matrix = pd.concat([both.agg(["mean", "std"]), matrix]).assign(kind="CORR") if form == "spss" else matrix
    matrix.to_csv("r.csv", index=form != "bare", index_label="variable" if form == "spss" else None)
    line = "fit r.csv r.csv --columns-a x0:x2 --columns-b y0:y2 --missing mean"
    assert "r.csv is a matrix of correlations or covariances" in command(line, status=2).err
    if form != "bare":
        with pytest.raises(InputError, match="matrix of correlations"):
            fit(CCA(1), (matrix.filter(like="x"), matrix.filter(like="y")))


def test_distances_between_samples_are_variables():
    names = [f"S{i}" for i in range(60)]
    distances = pd.DataFrame(np.linalg.norm(X[:, None] - X, axis=-1), names, names)
    assert fit(CCA(1, ridge=1.0), (distances, FY.set_axis(names))).correlations[0] > CLEAN[0] / 2


def test_a_sorted_frame_of_r_is_not_paired_with_a_plain_file(command):
    FX.set_axis(range(1, 61)).sort_values("x0").to_csv("x.csv")
    FY.to_csv("y.csv", index=False)
    assert "row labels differ" in command("fit x.csv y.csv", status=2).err


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.set_axis(pd.MultiIndex.from_product([[x.columns[0]], range(x.shape[1])]), axis=1),
        lambda x: x.set_axis(["same"] * x.shape[1], axis=1),
        lambda x: x.set_axis(pd.date_range("2020", periods=60)).sample(frac=1, random_state=x.shape[1]),
        lambda x: x.convert_dtypes(),
    ],
    ids=["headings in levels", "one heading", "dates", "nullable"],
)
def test_other_kinds_of_frame_are_paired(change):
    for x, y in ((FX, FY), (FX.rename("S{}".format), FY.rename("S{}".format))):
        assert_allclose(fit(CCA(5), (change(x), change(y))).correlations, CLEAN, atol=1e-6)
