"""Totals, headings and words among the numbers stop with their cause, and clean tables do not."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import CCA, PCCA, InputError, fit
from jaxcca.data.files.suspects import may_be_headings, require_measurements
from tests import reference
from tests.cli.helpers import correlations

X, Y, Z = ((50 + 10 * own).round(2) for own in reference.views(30))
IDS = pd.Index([f"S{i:02d}" for i in range(30)], name="id")
FX, FY = pd.DataFrame(X[:, :3], IDS, list("abc")), pd.DataFrame(Y[:, :2], IDS, list("uv"))


def with_cell(value, rows=(3,)):
    frame = FX.astype(object)
    frame.iloc[list(rows), 1] = value
    return frame


def with_rows(frame, **statistics):
    return pd.concat([frame, frame.agg(list(statistics.values())).set_axis(list(statistics)).round(2)]).rename_axis(
        "id"
    )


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
    assert_clean_frames_pass(100)


def assert_clean_frames_pass(count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(measurements(rng, rng.integers(8, 200), rng.integers(1, 30)))
        require_measurements(frame.rename("S{}".format) if seed % 2 else frame, f"seed {seed}")
    states = pd.DataFrame(measurements(rng, 8, 4), ["SD", "Max", "All", "N", "Min", "SE", "Var", "Count"])
    require_measurements(states, "names that are also statistics")


def test_which_first_rows_may_be_headings():
    rows = np.random.default_rng(0).normal(size=(10, 5))
    assert may_be_headings(np.vstack([[0.5, 1.0, 1.5, 2.0, 2.5], rows]))  # evenly spaced
    assert may_be_headings(np.vstack([[400.5, 410.2, 433.3, 450.1, 490.9], rows]))  # far off, and rising
    assert not may_be_headings(np.vstack([np.full(5, np.nan), rows]))
    assert not may_be_headings(rows)


def test_a_constant_column_does_not_hide_a_total():
    frame = with_rows(FX, Summe="sum").assign(batch=1.0)
    with pytest.raises(InputError, match="summarises"):
        require_measurements(frame, "x")
