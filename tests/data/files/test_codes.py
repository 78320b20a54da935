"""Codes for missing values stop at their cell, and true values do not."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import CCA, InputError, fit
from jaxcca.data import read_table
from jaxcca.data.files.codes import first_code
from tests import reference


def items(low, high, rows=400, seed=0):
    """Two sets of five answers, which share a factor."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=(rows, 1)) + rng.normal(size=(2, rows, 5))
    answers = ((low + high) / 2 + normal * (high - low) / 4).round().clip(low, high)
    return [pd.DataFrame(x).add_prefix(name) for x, name in zip(answers, "ab", strict=True)]


@pytest.mark.parametrize(
    ("low", "high", "code", "rows", "columns"),
    [
        (1, 7, -8, 10, 1),
        (1, 7, -8, 10, 5),
        (0, 3, 7, 1, 5),
        (0, 3, 9, 1, 5),
        (1, 5, 9, 6, 1),
        (1, 5, -1, 12, 1),
        (0, 10, 96, 2, 1),
        (1, 5, 9, 120, 1),
        (1, 2, 7, 4, 1),
    ],
)
def test_a_code_stops_at_its_cell(command, low, high, code, rows, columns):
    x, y = items(low, high)
    x.iloc[20 : 20 + rows, :columns] = code
    x.to_csv("x.csv", index=False, float_format="%d")
    y.to_csv("y.csv", index=False)
    message = command("fit x.csv y.csv", status=2).err
    assert f"line 22, column 1 (a0): '{code}' looks like a code" in message
    assert f"--na {code}" in message
    with pytest.raises(InputError, match=f"row 20, column 'a0': {code} looks like a code") as stop:
        fit(CCA(1), (x, y))
    assert "--" not in str(stop.value)

    kept = x.index[x["a0"] != code]
    expected = reference.correlations(x.loc[kept].to_numpy(), y.loc[kept].to_numpy())
    found = json.loads(command(f"fit x.csv y.csv --na={code} --missing drop --json").out)["correlations"]
    assert_allclose(found, expected, atol=1e-6)


def test_several_codes_beside_skewed_measurements():
    x = items(1, 5)[0].join(pd.DataFrame(np.exp(2 * np.random.default_rng(0).normal(size=(400, 40))).round(1)))
    assert first_code(x) is None
    x.iloc[:12, 2] = [-9, 8, 9] * 4
    assert first_code(x)[1] == 2


def test_a_code_in_too_few_rows_to_matter_passes():
    x, y = items(1, 7, 20_000)
    clean = fit(CCA(1), (x, y)).correlations
    x.iloc[:2, 0] = -8
    assert_allclose(fit(CCA(1), (x, y)).correlations, clean, atol=1e-3)


def test_a_true_count_goes_on_with_its_names(tmp_path):
    x, y = items(0, 6)
    x["a0"] = np.random.default_rng(0).negative_binomial(1, 0.08, 400)
    x.iloc[7, 0] = 99
    assert fit(CCA(1), (x, y)).schemas.views[0].columns == list(x)

    x.iloc[7, 1] = 99
    with pytest.raises(InputError, match=r'set frame\.attrs\["na"\] = "none"'):
        fit(CCA(1), (x, y))
    x.to_csv(tmp_path / "x.csv", index=False)
    with pytest.raises(InputError, match='na="none"'):
        read_table(tmp_path / "x.csv")
    x.attrs["na"] = "none"
    for frame in (x, read_table(tmp_path / "x.csv", na="none")):
        fitted = fit(CCA(5), (frame, y))
        assert_allclose(fitted.correlations, reference.correlations(x.to_numpy(), y.to_numpy()), atol=1e-6)
        assert list(fitted.summary().loadings(0).index) == list(x)
        assert len(fitted.transform(frame[:50])) == 50


@pytest.mark.parametrize("levels", [[0, 1, 10, 100], [0, 1, 2, 3, 6, 12], [-2, -1, 1, 2], [0, 5, 50, 500], [-1, 1]])
def test_the_levels_of_a_design_are_true(levels):
    assert first_code(pd.DataFrame(np.resize(levels, 240))) is None


def test_public_tables_do_not_stop(data_folder):
    files = [
        file for file in data_folder.glob("*/*.csv*") if not pd.read_csv(file, nrows=9).select_dtypes("number").empty
    ]
    assert len(files) > 15
    for file in files:
        # DIQ010 does have a code: 9, for "does not know".
        assert first_code(pd.read_csv(file).select_dtypes("number").drop(columns="DIQ010", errors="ignore")) is None, (
            file
        )
    assert "DIQ010" in read_table(data_folder / "nhanes" / "nhanes_2005_2018.csv.gz")
